"""Renders a Spec as CUDA C++."""

from dataclasses import dataclass
from pathlib import Path

from autogemm.families.cutlass.spec import SCHEDULES, Spec
from autogemm.kernel import BuildCost, Kernel, Source
from autogemm.templates.render import render

_TYPES = {
    "fp16": "cutlass::half_t",
    "bf16": "cutlass::bfloat16_t",
    "fp32": "float",
    "tf32": "float",
    "e4m3": "cutlass::float_e4m3_t",
    "e5m2": "cutlass::float_e5m2_t",
    "int8": "int8_t",
    "int32": "int32_t",
}
_LAYOUTS = {"r": "RowMajor", "c": "ColumnMajor"}
_MATH = {
    "multiply_add": "OpMultiplyAdd",
    "multiply_add_saturate": "OpMultiplyAddSaturate",
    "multiply_add_fast_accum": "OpMultiplyAddFastAccum",
}
_COST = BuildCost(seconds=60, seconds_each=7, gigabytes=3.4, gigabytes_each=0.3)


@dataclass(frozen=True)
class Leaf:
    """An input of the epilogue."""

    index: int
    kind: str
    type: str


class View:
    """The operands as the kernel sees them, after any swap, with their C++ types."""

    def __init__(self, spec: Spec) -> None:
        self.a, self.b, self.out = (_TYPES[operand.dtype] for operand in spec.operands)
        self.accumulator = _TYPES["int32" if spec.dtype == "int8" else "fp32"]
        self.layouts = [_LAYOUTS[operand.order] for operand in spec.operands]
        epilogue = spec.signature.scaled_expression
        self.epilogue = epilogue.transposed() if spec.swapped else epilogue
        self.inputs = [Leaf(x.index, x.kind, _TYPES[x.dtype or spec.out_dtype]) for x in self.epilogue.inputs]


def source(kernel: Kernel, include: Path) -> Source:
    spec = Spec.from_config(kernel.config)
    interface = "grouped" if spec.is_grouped else "3x" if spec.is_3x else "2x"
    text = render(
        f"cutlass/{interface}.cu.j2",
        symbol=kernel.symbol,
        name=spec.name,
        spec=spec,
        slots=spec.signature.slots,
        schedule=SCHEDULES[spec.schedule],
        tag=_tag(spec.schedule),
        view=View(spec),
    )
    preamble = f'#include "autogemm/cutlass/{interface}.cuh"\n'
    return Source(kernel.symbol, text, "nvcc", preamble, _flags(spec), (include,), _COST)


def _tag(schedule: str) -> str:
    """The C++ name of a 3.x kernel schedule, or of a 2.x math operation."""
    if schedule.endswith("Sm120"):  # whose builder knows a grouped kernel by its layouts
        schedule = schedule.removeprefix("PtrArray")
    before, blockwise, after = schedule.partition("BlockwiseTmaWarpSpecialized")
    if blockwise:
        ending = f"Blockwise{after}" if "Sm1" in after else f"{after}FP8Blockwise"
        return f"Kernel{before}TmaWarpSpecialized{ending}"
    return _MATH.get(schedule, f"Kernel{schedule}")


def _flags(spec: Spec) -> tuple[str, ...]:
    flags = []
    # Dependent launch. Stream-K follows a memset, so it has nothing to gain, and 4.2 cannot compile both.
    # With block scales, the warp that loads them does not wait for the kernel that wrote them.
    # A grouped kernel does not wait at all.
    if spec.generation == 90 and not (spec.stream_k or spec.is_grouped or spec.scaling == "block"):
        flags.append("-DCUTLASS_ENABLE_GDC_FOR_SM90")
    # Without this, such a tile is made of narrow instructions. With it, every build takes longer.
    if spec.has_rare_width:
        flags.append("-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED")
    return tuple(flags)
