"""The kernels that a check builds and runs: a sample, and those that the user's results rely on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from autogemm import dtypes
from autogemm.cache import store
from autogemm.device import Device
from autogemm.families.cutlass import CutlassFamily
from autogemm.families.cutlass.spec import FAMILY, SCHEDULES, Spec
from autogemm.kernel import Candidate, digest
from autogemm.problem import Problem
from autogemm.tuning.cost import estimate_us

Feature = tuple[object, ...]  # of a kernel's structure: what sends CUTLASS down another path as it compiles

MAIN_LOOPS = ("multistage", "dense", "fp8", "grouped", "block-scaled", "grouped block-scaled", "microscaled")


@dataclass(frozen=True)
class Case:
    problem: Problem
    candidate: Candidate

    @property
    def key(self) -> str:
        problem = self.problem.to_json()
        return digest(problem, self.candidate.kernel.symbol, self.candidate.knobs.to_json())

    @cached_property
    def spec(self) -> Spec:
        return Spec.from_config(self.candidate.kernel.config)

    @property
    def main_loop(self) -> str:
        """One of MAIN_LOOPS. Each is a header of its own in CUTLASS, with its own limits."""
        if not self.spec.is_3x:
            return "multistage"
        if self.spec.is_microscaled:
            return "microscaled"
        if self.spec.is_grouped:
            return "grouped block-scaled" if self.spec.scaling else "grouped"
        if self.spec.scaling == "block":
            return "block-scaled"
        return "fp8" if self.spec.dtype in dtypes.FP8 else "dense"

    @cached_property
    def features(self) -> frozenset[Feature]:
        """What one main loop takes, another may refuse. The rest is shared by all of an interface."""
        problem, spec = self.problem, self.spec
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
            [(self.main_loop, *feature) for feature in of_main_loop.items()]
            + [("3.x" if spec.is_3x else "2.x", *feature) for feature in of_interface]
        )

    def __str__(self) -> str:
        return f"{self.candidate} for {self.problem}"


def _width_class(spec: Spec) -> str:
    """Widths of one class differ only in which instruction they name."""
    width = spec.tile[1]
    if spec.has_rare_width:
        return "rare"
    return "narrowest" if width == 8 else "narrow" if width <= 32 else "wide" if width > 128 else "usual"


class Workhorse(NamedTuple):
    """A fast kernel for `problem`: of the first of these schedules that the GPU has, and near this tile."""

    problem: Problem
    schedules: tuple[str, ...]
    tile: tuple[int, int] = (128, 128)
    stream_k: bool = False


_TOGETHER, _APART = ("cooperative", "2sm", "multistage"), ("pingpong", "1sm", "multistage")

# The kernels whose speed matters most. Users' snapshots hold their builds and times: leave them be.
WORKHORSES = (
    Workhorse(Problem(4096, 4096, 4096), _TOGETHER, (128, 256)),
    Workhorse(Problem(4096, 4096, 1024, dtype="fp16", epilogue="bias,gelu"), _APART),
    Workhorse(Problem(16, 4096, 4096, epilogue="bias,residual"), ("plain", *_APART), (64, 16)),
    Workhorse(
        Problem(768, 768, 16384, layout="crr", epilogue="s0 * acc + s1 * full0"), _TOGETHER, stream_k=True
    ),
    Workhorse(Problem(2048, 2048, 2048, dtype="tf32"), _TOGETHER),
    Workhorse(Problem(4096, 4096, 4096, dtype="int8"), _TOGETHER),
    Workhorse(Problem(4096, 4096, 4096, dtype="e4m3", scaling="row", fast_accum=True), _APART),
    Workhorse(Problem(4096, 4096, 4096, dtype="e4m3", scaling="tensor"), _TOGETHER),
    Workhorse(Problem(4096, 4096, 4096, dtype="e4m3", scaling="block"), _TOGETHER),
    Workhorse(Problem(8192, 2048, 2048, op="grouped_mm", batch=8), _TOGETHER),
    Workhorse(Problem(2048, 2050, 2052, epilogue="bias"), ("multistage",)),
)

_EVERY_INPUT = "s0 * acc * one0 + full1 + full2_fp32 * col3 + row4"

# With the workhorses' problems, these bring out every feature that the search can choose.
OTHER_PROBLEMS = (
    Problem(256, 4096, 4096, layout="ccc", out_dtype="fp32", epilogue=_EVERY_INPUT),
    Problem(8, 4096, 4096),
    Problem(256, 4096, 4096, dtype="e5m2", b_dtype="e4m3", scaling="row"),
    Problem(256, 4096, 4096, dtype="e4m3", b_dtype="e5m2", fast_accum=True),
    Problem(16, 4096, 4096, dtype="e4m3", scaling="block"),
    Problem(2048, 2048, 2048, op="grouped_mm", batch=8, layout="rrr"),
    Problem(2050, 2048, 2048, dtype="fp16", layout="crc", epilogue=_EVERY_INPUT),
    Problem(2048, 2048, 2049, dtype="tf32"),
    Problem(2048, 2049, 2048, dtype="int8"),
    Problem(2048, 2048, 2048, op="grouped_mm", batch=8, dtype="e4m3", scaling="block"),
    Problem(256, 4096, 4096, dtype="e4m3", scaling="mxfp8"),
    Problem(256, 4096, 4096, dtype="e2m1", scaling="mxfp4"),
    Problem(256, 4096, 4096, dtype="e2m1", scaling="nvfp4"),
    Problem(256, 4096, 4096, dtype="e2m1", scaling="nvfp4_global"),
)


def search_space(family: CutlassFamily, device: Device) -> list[Case]:
    """What the search may try for the problems above. An even split of K builds as Stream-K does."""
    problems = dict.fromkeys([*(workhorse.problem for workhorse in WORKHORSES), *OTHER_PROBLEMS])
    return [Case(p, c) for p in problems for c in family.offers(p, device) if c.knobs.splits <= 1]


def sample(offered: Sequence[Case], device: Device) -> list[Case]:
    """The workhorses, then few kernels that have all other features: each costs seconds to build."""
    chosen = [case for workhorse in WORKHORSES if (case := _nearest(workhorse, offered, device))]
    covered = {feature for case in chosen for feature in case.features}
    # One main loop at a time, so that a change in what one of them offers leaves the earlier picks alone.
    for loop in MAIN_LOOPS:
        pool = [case for case in offered if case.main_loop == loop]
        pool.sort(key=lambda case: (case.spec.has_rare_width, _cost(case, device)))  # those build slowly
        while pool := [case for case in pool if not case.features <= covered]:
            chosen.append(max(pool, key=lambda case: len(case.features - covered)))
            covered |= chosen[-1].features
    return chosen


def _nearest(workhorse: Workhorse, offered: Iterable[Case], device: Device) -> Case | None:
    def label(case: Case) -> str:
        return SCHEDULES[case.spec.schedule].label

    def rank(case: Case) -> tuple[int, bool, tuple[float, str]]:
        is_another_tile = case.spec.tile[:2] != workhorse.tile
        return workhorse.schedules.index(label(case)), is_another_tile, _cost(case, device)

    suitable = (
        case
        for case in offered
        if (case.problem, case.spec.stream_k) == (workhorse.problem, workhorse.stream_k)
        and label(case) in workhorse.schedules
    )
    return min(suitable, key=rank, default=None)


def _cost(case: Case, device: Device) -> tuple[float, str]:
    """By the data sheet, so that snapshots from before and after a card is measured have the same cases."""
    return estimate_us(case.problem, replace(device, index=None), case.candidate), case.spec.name


def relied_on(device: Device) -> list[Case]:
    """This architecture's stored winners that are CUTLASS kernels. One with many ranges runs at its last."""
    last = {
        (store.lock_key(model, result.span), result.winner.candidate): result
        for model, result in store.everything()
        if result.arch == device.arch and result.measured and result.family == FAMILY
    }
    return [Case(result.problem, result.winner.candidate) for result in last.values()]
