"""The `triton` family: one kernel for any stride, alignment and GPU, which builds without nvcc."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict

import msgspec

from autogemm.compiler.backends import package_version
from autogemm.families.base import EPILOGUE_SCALES, FUSIONS, TENSOR_CORE_TYPES, Family
from autogemm.gemm import dtypes
from autogemm.gemm.kernel import BuildCost, Candidate, Kernel, Knobs, Source, Tiling
from autogemm.gemm.problem import Problem
from autogemm.gemm.signature import ALIGNED, Signature, Slot
from autogemm.hardware.arch import OLDEST
from autogemm.hardware.device import Device
from autogemm.templates import headers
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


class TritonFamily(Family):
    supports = (TENSOR_CORE_TYPES | EPILOGUE_SCALES | FUSIONS | {"fp32", "strided"},)

    def candidates(self, problem: Problem, device: Device) -> Iterator[Candidate]:
        if device.capability < OLDEST or (problem.dtype in dtypes.FP8 and not device.facts.has_fp8):
            return
        shared = {"signature": asdict(problem.signature), "multiples": _multiples(problem)}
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
        signature = msgspec.convert(kernel.config["signature"], Signature)
        tensors = [_Tensor(slot) for slot in signature.slots.values()]
        aligned = [tensor for tensor in tensors if tensor.vector > 1]
        strides = {f"{tensor.field}.{axis}": tensor.vector for tensor in aligned for axis in tensor.strides}
        text = render(
            "triton/gemm.py.j2",
            signature=signature,
            config=kernel.config,
            tensors=tensors,
            multiples={**kernel.config["multiples"], **strides},
        )
        return Source(kernel.symbol, text, "triton", cost=BuildCost(seconds=2, seconds_each=2))

    def toolchain(self) -> dict[str, str | None]:
        return {"triton": package_version("triton"), "triton templates": headers.version("triton")}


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
    """Estimates. Under 64 rows, Triton has no wgmma."""
    share = min(device.facts.triton_share, 1 if rows >= 64 else device.facts.mma_sync_share)
    if problem.dtype == "fp32":
        share = 0.7
    elif problem.dtype == "tf32":
        share *= 0.6
    return share * math.sqrt(load_bytes / ALIGNED)


class _Tensor:
    """A slot as a pointer parameter, and the strides that come with it."""

    def __init__(self, slot: Slot) -> None:
        dtype, self.alignment = slot.operand.dtype, slot.operand.alignment
        self.name, self.role, self.kind = slot.name, slot.role, slot.kind
        self.field = "a" if slot.role == "a" else f"{slot.array}.{slot.index}"  # in autogemm.h
        self.pointer_type = "*" + _TYPES.get(dtype, dtype)
        self.vector = max(1, self.alignment // dtypes.size(dtype))  # how many elements its alignment spans
        unit = self.alignment and ("col" if slot.operand.order == "r" else "row")  # compiled in
        varying = itertools.compress(("row", "col"), slot.varies)
        self.strides = ("batch", *(axis for axis in varying if axis != unit))
