"""The `triton` family: one kernel for any stride, alignment and GPU, which builds without nvcc."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from autogemm.families.base import Family
from autogemm.gemm import dtypes
from autogemm.gemm.kernel import BuildCost, Candidate, Kernel, Knobs, Source, Tiling
from autogemm.gemm.problem import ALIGNED, Problem
from autogemm.hardware.device import Device
from autogemm.templates.render import render

# Rows, accumulator columns, bytes along K, and warps.
_TENSOR_CORE_TILES = (
    (16, 32, 512, 2),
    (16, 64, 256, 4),
    (32, 64, 256, 4),
    (64, 32, 256, 4),
    (64, 64, 256, 4),
    (64, 128, 128, 4),
    (128, 64, 128, 4),
    (128, 128, 128, 8),
    (128, 256, 128, 8),
    (256, 128, 128, 8),
)
# fp32 is multiplied by plain FMA instructions, with both operands in registers, so its tiles are smaller.
_FMA_TILES = ((16, 32, 128, 2), (32, 64, 128, 4), (64, 64, 64, 4), (128, 64, 64, 4), (128, 128, 64, 8))
_MAX_STAGES = 5
_BARRIER_BYTES = 1024
_ASYNC_COPY_BYTES = 4  # the least that cp.async moves; Triton pipelines no narrower load
_PROMOTED_EVERY = 128  # fp8 products, as in cuBLAS
_SWIZZLES = (8, 1, 4, 16)

_TYPES = {"tf32": "fp32", "e4m3": "fp8e4nv", "e5m2": "fp8e5", "int8": "i8", "int32": "i32"}
_SIZELESS_FIELDS = ("op", "dtype", "b_dtype", "out_dtype", "layout", "epilogue", "scaling", "fast_accum")


class TritonFamily(Family):
    def candidates(self, problem: Problem, device: Device) -> Iterator[Candidate]:
        if not _is_supported(problem, device):
            return
        fields = {name: getattr(problem, name) for name in _SIZELESS_FIELDS}
        shared = {"problem": fields, "alignment": list(problem.alignment), "multiples": _multiples(problem)}
        for tiling, warps in _tilings(problem, device):
            tile = [tiling.m, tiling.n, tiling.k]
            kernel = Kernel(
                "triton",
                f"{'x'.join(map(str, tile))}_w{warps}_s{tiling.stages}",
                {**shared, "tile": tile, "warps": warps, "stages": tiling.stages},
            )
            has_order = problem.m > tiling.m and problem.n > tiling.n
            first, *others = [Knobs(swizzle=width) for width in _SWIZZLES] if has_order else [Knobs()]
            yield Candidate(kernel, first, tiling, tuple(others))

    def source(self, kernel: Kernel) -> Source:
        config = kernel.config
        problem = Problem(1, 1, 1, alignment=tuple(config["alignment"]), **config["problem"])
        tensors = _tensors(problem)
        text = render(
            "triton/gemm.py.j2",
            problem=problem,
            epilogue=problem.scaled_expression,
            config=config,
            tensors=[tensor for group in tensors.values() for tensor in group],
            multiples=_plan_multiples(tensors, config),
            **tensors,
        )
        return Source(kernel.symbol, text, "triton", cost=BuildCost(seconds=2, seconds_each=2))


def _is_supported(problem: Problem, device: Device) -> bool:
    if problem.op == "grouped_mm" or problem.scaling == "block" or problem.parts:
        return False
    return device.capability >= (89 if problem.dtype in dtypes.FP8 else 80)


def _multiples(problem: Problem) -> dict[str, int]:
    """What the sizes along unit strides divide by: a load is as wide as its mask is constant.

    A kernel that assumes this of M declines other values.
    """
    widest: dict[str, int] = {}
    matrices = (("mk", problem.dtype), ("kn", problem.b_dtype), ("mn", problem.out_dtype))
    for (axes, dtype), order, alignment in zip(matrices, problem.layout, problem.alignment, strict=True):
        axis = axes[order == "r"]
        widest[axis] = max(widest.get(axis, 1), alignment // dtypes.size(dtype))
    steps = {axis: math.gcd(getattr(problem, axis), widest[axis]) for axis in sorted(widest)}
    return {axis: step for axis, step in steps.items() if step > 1}


def _load_bytes(problem: Problem) -> int:
    """The width of the narrower of the loads of A and B."""
    size = dtypes.size(problem.dtype)
    extents = problem.contiguous_extents[:2]
    return min(
        math.gcd(alignment or size, extent * size)
        for alignment, extent in zip(problem.alignment, extents, strict=False)
    )


def _tilings(problem: Problem, device: Device) -> Iterator[tuple[Tiling, int]]:
    """Each with its number of warps."""
    size, load_bytes, products = dtypes.size(problem.dtype), _load_bytes(problem), len(problem.b_widths)
    for m, columns, depth, warps in _FMA_TILES if problem.dtype == "fp32" else _TENSOR_CORE_TILES:
        if m * columns > 128 * 128 and _is_short_of_registers(problem):
            continue
        k = max(min(depth, 32 * load_bytes) // size, 16 if size > 1 else 32)
        if problem.dtype in dtypes.FP8 and not problem.fast_accum:
            k = min(k, _PROMOTED_EVERY)
        fitting = (device.shared_memory - _BARRIER_BYTES) // ((m + columns) * k * size)
        stages = min(fitting, 2 if load_bytes < _ASYNC_COPY_BYTES else _MAX_STAGES if m < 64 else 4)
        if stages >= 2:
            n = columns // products
            efficiency = _efficiency(problem, device, m, load_bytes)
            yield Tiling(m, n, k, stages, instruction=(min(m, 64), n), efficiency=efficiency), warps


def _is_short_of_registers(problem: Problem) -> bool:
    """Narrow loads and stores, TF32's rounding, fp8's promotion and a residual all need more of them."""
    return (
        min(_load_bytes(problem), problem.alignment[2]) < ALIGNED
        or problem.dtype == "tf32"
        or (problem.dtype in dtypes.FP8 and not problem.fast_accum)
        or any(node.kind == "full" for node in problem.expression.inputs)
    )


def _efficiency(problem: Problem, device: Device, rows: int, load_bytes: int) -> float:
    """Estimates. Triton's loop has no TMA and no producer warp, and under 64 rows it has no wgmma."""
    share = {80: 0.9, 86: 0.9, 89: 0.9, 90: 0.8 if rows >= 64 else 0.6}.get(device.capability, 0.55)
    if problem.dtype == "fp32":
        share = 0.7
    elif problem.dtype == "tf32":
        share *= 0.6
    return share * math.sqrt(load_bytes / ALIGNED)


@dataclass(frozen=True)
class _Tensor:
    """A pointer parameter, and the strides that come with it."""

    name: str
    field: str  # in autogemm.h
    dtype: str
    order: str = "r"
    alignment: int = 0  # as in Problem; 0 promises nothing
    axes: tuple[str, ...] = ("row", "col")  # those that it varies along

    @property
    def pointer_type(self) -> str:
        return "*" + _TYPES.get(self.dtype, self.dtype)

    @property
    def strides(self) -> tuple[str, ...]:
        """Those that are parameters. A unit stride is compiled in."""
        unit = self.alignment and ("col" if self.order == "r" else "row")
        return ("batch", *(axis for axis in self.axes if axis != unit))

    @property
    def vector(self) -> int:
        """How many elements its alignment spans."""
        return max(1, self.alignment // dtypes.size(self.dtype))


def _tensors(problem: Problem) -> dict[str, list[_Tensor]]:
    """In the order of autogemm_call."""
    types = (problem.dtype, problem.b_dtype, problem.out_dtype)
    a, b, out = zip(types, problem.layout, problem.alignment, strict=True)
    axes = {"row": ("col",), "col": ("row",), "full": ("row", "col"), "one": ()}
    epilogue = problem.scaled_expression
    b_names = ("b", "b_up") if problem.op == "gated_linear" else ("b",)
    return {
        "lefts": [_Tensor("a", "a", *a)],
        "rights": [_Tensor(name, f"b.{index}", *b) for index, name in enumerate(b_names)],
        "inputs": [
            _Tensor(f"in{x.index}", f"inputs.{x.index}", problem.input_dtype(x), axes=axes[x.kind])
            for x in epilogue.inputs
        ],
        "outs": [_Tensor(f"out{index}", f"out.{index}", *out) for index in range(len(epilogue.outputs))],
    }


def _plan_multiples(tensors: Mapping[str, list[_Tensor]], config: Mapping[str, Any]) -> dict[str, int]:
    aligned = [tensor for group in tensors.values() for tensor in group if tensor.vector > 1]
    strides = {f"{tensor.field}.{axis}": tensor.vector for tensor in aligned for axis in tensor.strides}
    return {**config["multiples"], **strides}
