"""The structural features of a kernel: what sends CUTLASS down another path as it compiles."""

from autogemm import dtypes
from autogemm.families.cutlass.spec import Spec
from autogemm.problem import Problem

Feature = tuple[object, ...]

MAIN_LOOPS = ("multistage", "dense", "fp8", "grouped", "block-scaled", "grouped block-scaled")


def main_loop(spec: Spec) -> str:
    """Each is a header of its own in CUTLASS, with its own limits."""
    if not spec.is_3x:
        return "multistage"
    if spec.is_grouped:
        return "grouped block-scaled" if spec.scaling else "grouped"
    if spec.scaling == "block":
        return "block-scaled"
    return "fp8" if spec.dtype in dtypes.FP8 else "dense"


def features(problem: Problem, spec: Spec) -> frozenset[Feature]:
    """What one main loop takes, another may refuse. The rest is shared by all of an interface."""
    rows, _, depth = spec.tile
    of_main_loop = {
        "schedule": spec.schedule,
        "rows": rows,
        "cluster": spec.cluster,
        "stream_k": spec.stream_k,
        "swapped": spec.swapped,
    }
    of_interface = [
        ("width", _width_class(spec)),
        ("depth", depth * dtypes.size(spec.dtype)),
        ("a", spec.dtype),
        ("b", spec.b_dtype),
        ("out", spec.out_dtype),
        ("scaling", spec.scaling),
        ("has_scalars", problem.expression.scalar_count > 0),
        *(("layout", operand, order) for operand, order in enumerate(spec.layout)),
        *(("alignment", elements * dtypes.size(spec.dtype)) for elements in spec.alignment[:2]),
        *(("input", node.kind) for node in problem.scaled_expression.inputs),
    ]
    return frozenset(
        [(main_loop(spec), *feature) for feature in of_main_loop.items()]
        + [("3.x" if spec.is_3x else "2.x", *feature) for feature in of_interface]
    )


def _width_class(spec: Spec) -> str:
    """Widths of one class differ only in which instruction they name."""
    width = spec.tile[1]
    if spec.has_rare_width:
        return "rare"
    return "narrowest" if width == 8 else "narrow" if width <= 32 else "wide" if width > 128 else "usual"
