"""Random operands for a problem, laid out as it says, in buffers whose gaps and ends are poisoned."""

import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.problem import Problem
from autogemm.problem.formats import Packing
from autogemm.problem.microscaling import TILE_BYTES, TILE_SCALES
from autogemm.problem.signature import ALIGNED, GROUPS, SCALE_BLOCK, STRIDED, Slot
from autogemm.runtime import packing
from autogemm.runtime.host import torch_dtype
from autogemm.runtime.operands import Operands

POISON = 0xFF  # NaN in every float type
_GUARD_BYTES = 1 << 14
_DRAWN_AT_ONCE = 1 << 27
_MAGNIFIED = {"fp16": 2**12, "bf16": 2**18, "tf32": 2**18, "fp32": 2**18}
_E2M1_RMS = 2.93  # of its 16 codes
_SCALARS = (0.75, -1.25, 0.5, 1.5)


def raw_bytes(tensor: Tensor) -> Tensor:
    """The whole buffer that `tensor` is a view of."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def poisoned(
    shape: tuple[int, int, int], dtype: str, order: str, alignment: int, where: torch.device
) -> Tensor:
    """A matrix with just this alignment, and guard bytes at both ends."""
    size, (batch, rows, cols) = dtypes.size(dtype), shape
    lines, length = (rows, cols) if order == "r" else (cols, rows)
    step, unit = (2, 1) if alignment == STRIDED else (1, alignment // size)
    pitch = math.ceil(length * step / unit) * unit
    start = _GUARD_BYTES + (alignment % ALIGNED if math.gcd(ALIGNED, pitch * size) > alignment else 0)
    buffer = torch.full(
        (start + batch * lines * pitch * size + _GUARD_BYTES,), POISON, dtype=torch.uint8, device=where
    )
    strides = (lines * pitch, pitch, step) if order == "r" else (lines * pitch, step, pitch)
    return buffer.view(torch_dtype(dtype)).as_strided(shape, strides, start // size)


def sample(problem: Problem, where: torch.device, seed: int = 0) -> Operands:
    """The products come out near 1 in size, which is where activations bend. int8 and fp4 use all codes."""
    random = torch.Generator(where).manual_seed(seed)
    signature = problem.signature
    of_b = 1 if signature.microscaling else problem.k**-0.5  # in B's scales, if it has any
    if (how := problem.packing) and not how.scale_bytes:
        of_b *= 3 / packing.levels(how.format, where).max().item()

    def filled(matrix: Tensor, scale: float) -> Tensor:
        if matrix.dtype == torch.int8:
            return matrix.copy_(
                torch.randint(-128, 128, matrix.shape, generator=random, device=where, dtype=torch.int8)
            )
        if matrix.dtype == torch.float4_e2m1fn_x2:
            return filled(matrix.view(torch.int8), scale).view(matrix.dtype)
        for part in matrix.split(max(1, _DRAWN_AT_ONCE // matrix[0].numel())):
            part.copy_(torch.randn(part.shape, generator=random, device=where).mul_(scale))
        return matrix

    def spread(*shape: int) -> Tensor:
        return torch.rand(shape, generator=random, device=where).add_(0.5)

    def make(slot: Slot) -> Tensor:
        dtype, order, (matrices, rows, cols) = slot.operand.dtype, slot.operand.order, problem.shape(slot)
        if slot.role == "groups":
            return grouping(problem, where, skew=0.5, seed=seed)
        if slot.is_swizzled:
            return poisoned((1, rows, cols), dtype, "r", ALIGNED, where).copy_(
                _swizzled(problem, slot, random)
            )
        if slot.role == "norm":
            return filled(poisoned((1, 1, cols), dtype, "r", ALIGNED, where), 0.3).add_(slot.name == "norm0")
        if slot.role == "factor":  # dense, so that a kernel has to repack what it would in a model
            alignment = math.gcd(ALIGNED, (cols if order == "r" else rows) * dtypes.size(dtype))
            return filled(poisoned((1, rows, cols), dtype, order, alignment, where), problem.low_rank**-0.25)
        if slot.role in ("a", "b"):
            matrix = poisoned((matrices, rows, cols), dtype, order, slot.operand.alignment, where)
            if how and slot.role == "b":
                n = problem.b_widths[slot.index]
                for part in matrix.split(max(1, _DRAWN_AT_ONCE // (n * problem.k))):
                    part.copy_(_packed((len(part), n, problem.k), how, problem.dtype, random))
                return matrix
            if slot.role == "a" and signature.norm:  # each row has a mean and a size of its own
                return filled(matrix, 1).add_(spread(1, rows, 1) - 1).mul_(spread(1, rows, 1) ** 3)
            return filled(matrix, of_b if slot.role == "b" and not slot.operand.scaling else 1)
        if slot.is_sum:
            return poisoned((1, rows, cols), dtype, "r", dtypes.size(dtype), where)
        if slot.role == "out" or slot.kind in ("full", "head"):
            elements = max(1, signature.out.alignment // dtypes.size(signature.out.dtype))
            alignment = min(ALIGNED, max(signature.out.alignment, elements * dtypes.size(dtype)))
            matrix = poisoned((matrices, rows, cols), dtype, order, alignment, where)
            return matrix if slot.role == "out" else filled(matrix, 1)
        shape = (
            matrices if GROUPS in slot.axes else 1,
            rows if slot.varies[0] else 1,
            cols if slot.varies[1] else 1,
        )
        if slot.scales == "a" and problem.dtype == "int8":
            return spread(*shape).mul_(2**-6)
        if slot.role == "scale" and how and slot.scales != "a":  # powers of two: torch rounds no weight again
            return spread(*shape).square_().mul_(of_b).log2_().round_().exp2_()
        if slot.role == "scale":  # column-major, as cuBLAS wants those of blocks
            return spread(shape[0], shape[2], shape[1]).mul_(1 if slot.name == "scale_a" else of_b).mT
        vector = poisoned(shape, dtype, "c" if slot.kind == "col" else "r", ALIGNED, where)
        return filled(vector, 2**-7 if problem.dtype == "int8" else 1)

    tensors = {name: make(slot).expand(problem.shape(slot)) for name, slot in signature.slots.items()}
    return Operands(signature, tensors, _SCALARS[: signature.expression.scalar_count])


def _swizzled(problem: Problem, slot: Slot, random: torch.Generator) -> Tensor:
    """Scales that differ by up to 8 times, so that a misplaced one shows. Past the end of K they are 0."""
    (_, rows, cols), where = problem.shape(slot), random.device
    size = problem.k**-0.25 / (_E2M1_RMS if problem.dtype == "e2m1" else 1)  # e4m3 could not hold all of it
    scales = torch.rand(rows, cols, generator=random, device=where).mul_(3).sub_(2).exp2_().mul_(size)
    places = torch.arange(cols, device=where)
    starts = (places // TILE_BYTES * TILE_SCALES + places % TILE_SCALES) * slot.axes[2].block // TILE_SCALES
    return scales.masked_fill_(starts >= problem.k, 0)


def _packed(shape: tuple[int, int, int], how: Packing, dtype: str, random: torch.Generator) -> Tensor:
    """Levels in a bell curve, as a real weight's are. Scales bring them near 1, where there are any."""
    (*leading, k), where = shape, random.device
    table = packing.levels(how.format, where)
    odds = (-((2 * table / table.max()) ** 2)).exp()
    lots = torch.cat([torch.arange(len(table), device=where), odds.multinomial(1024, True, generator=random)])

    def drawn(*size: int) -> Tensor:
        return lots.byte()[torch.randint(len(lots), size, generator=random, device=where, dtype=torch.int32)]

    groups = (*leading, how.groups_in(k))
    wanted = torch.rand(groups, generator=random, device=where).add_(0.3).div_(table[lots].std())
    offsets = wanted.roll(1) - 0.3 if how.format.scale == "affine" else None
    half = packing.scale_dtype(how, torch_dtype(dtype))
    scales = packing.narrowed(wanted, how.format, half, offsets) if how.scale_bytes else None
    zeros = drawn(*groups) if how.zero_points else None
    return packing.pack(packing.Unpacked(drawn(*shape), scales, zeros), how)


def grouping(problem: Problem, where: torch.device, skew: float, seed: int = 0) -> Tensor:
    """A grouped problem's offsets or indices. A row of A goes to different groups, where there are enough."""
    if not problem.top:
        rows = problem.k if problem.along_k else problem.m
        return group_ends(rows, problem.batch, where, skew, seed)[None, None]
    random = torch.Generator().manual_seed(seed)
    odds = (1.0 + torch.randperm(problem.batch, generator=random, device="cpu")) ** -skew
    odds = odds.expand(math.ceil(problem.m / problem.top), -1)
    chosen = odds.multinomial(problem.top, not 1 < problem.top <= problem.batch, generator=random)
    return chosen.flatten()[None, : problem.m, None].to(where, torch.int32)


def group_ends(rows: int, groups: int, where: torch.device, skew: float, seed: int = 0) -> Tensor:
    """Offsets of groups in a shuffled order, sized by Zipf's law with exponent `skew`; 0 is even."""
    ranks = 1 + torch.randperm(groups, generator=torch.Generator().manual_seed(seed), device="cpu")
    shares = (ranks.double() ** -skew).cumsum(0)
    return (shares / shares[-1] * rows).round().to(where, torch.int32)


def duplicate(operands: Operands, but: Collection[str] = ()) -> Operands:
    """The same values and layout in other memory, `but` for the slots of these roles."""

    def copy(tensor: Tensor) -> Tensor:
        return (
            raw_bytes(tensor)
            .clone()
            .view(tensor.dtype)
            .as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        )

    slots = operands.signature.slots
    copies = {name: x if slots[name].role in but else copy(x) for name, x in operands.tensors.items()}
    return replace(operands, tensors=copies)


def cancelling(problem: Problem, operands: Operands) -> Operands:
    """A copy in which the second half of K undoes the first. All that is left is rounding, made large."""
    copy, slots = duplicate(operands), operands.signature.slots
    unit = SCALE_BLOCK if problem.packing or problem.scaling == "block" else 1
    half = problem.k // 2 // unit * unit
    for name, tensor in copy.tensors.items():
        for dim, axis in enumerate(slots[name].axes):
            if axis.size == "k":
                length = half // axis.block * axis.each
                tensor.narrow(dim, length, length).copy_(tensor.narrow(dim, 0, length))
    factors = torch.zeros(problem.k, device=copy["a"].device)
    factors[:half] = _MAGNIFIED.get(problem.dtype, 1)
    factors[half : 2 * half] = -factors[:half]
    copy["a"].copy_(copy["a"].float() * factors)
    if problem.signature.a.scaling:
        raw_bytes(copy["scale_a"]).view(torch.float32).mul_(_MAGNIFIED["fp16"])
    return copy


def rotation(problem: Problem, first: Operands, count: int, l2_bytes: int) -> list[Operands]:
    """`first` and copies of it. Even groups and skewed ones favour different tiles, so copies have both.

    Experts that are far larger than L2 are not copied: each copy's routing takes it to others.
    """
    is_shared = problem.op == "grouped_mm" and first["b0"].nbytes > 4 * l2_bytes
    copies = [first, *(duplicate(first, but=("b",) * is_shared) for _ in range(count - 1))]
    for index, copy in enumerate(copies[1:], 1):
        for groups in copy.having("groups"):
            groups.copy_(grouping(problem, groups.device, skew=0 if index % 2 else 0.5, seed=index))
    return copies
