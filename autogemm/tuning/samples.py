"""Random operands for a problem, laid out as it says, in buffers whose gaps and ends are poisoned."""

import math

import torch
from torch import Tensor

from autogemm.gemm import dtypes
from autogemm.gemm.epilogue import Input
from autogemm.gemm.problem import ALIGNED, SCALE_BLOCK, STRIDED, Problem
from autogemm.runtime.host import torch_dtype
from autogemm.runtime.operands import Operands

POISON = 0xFF  # NaN in every float type
_GUARD_BYTES = 1 << 14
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
    """The products come out near 1 in size, which is where activations bend. int8 uses its whole range."""
    random = torch.Generator(where).manual_seed(seed)
    m, n, k, batch = problem.m, problem.n, problem.k, problem.out_batch

    def filled(matrix: Tensor, scale: float) -> Tensor:
        if matrix.dtype == torch.int8:
            return matrix.copy_(
                torch.randint(-128, 128, matrix.shape, generator=random, device=where, dtype=torch.int8)
            )
        return matrix.copy_(torch.randn(matrix.shape, generator=random, device=where).mul_(scale))

    def scales(rows: int, cols: int, size: float) -> Tensor:
        return (torch.rand((1, rows, cols), generator=random, device=where) + 0.5) * size

    def like_output(dtype: str) -> Tensor:
        alignment = max(problem.alignment[2], dtypes.size(dtype))
        return poisoned((batch, m, n), dtype, problem.layout[2], alignment, where)

    def epilogue_input(node: Input) -> Tensor:
        if node.kind == "full":
            return filled(like_output(problem.input_dtype(node)), 1)
        shape = (1, m if node.kind == "col" else 1, n if node.kind == "row" else 1)
        vector = poisoned(
            shape, problem.input_dtype(node), "c" if node.kind == "col" else "r", ALIGNED, where
        )
        return filled(vector, 2**-7 if problem.dtype == "int8" else 1).expand(batch, m, n)

    a = filled(poisoned((batch, m, k), problem.dtype, problem.layout[0], problem.alignment[0], where), 1)
    bs = tuple(
        filled(
            poisoned(
                (problem.batch, k, width), problem.b_dtype, problem.layout[1], problem.alignment[1], where
            ),
            1 if problem.scaling else k**-0.5,
        )
        for width in problem.b_widths
    )
    inputs = [epilogue_input(node) for node in problem.expression.inputs]
    if problem.scaling == "block":
        k_blocks, n_blocks = math.ceil(k / SCALE_BLOCK), math.ceil(n / SCALE_BLOCK)
        inputs += [scales(k_blocks, m, 1).mT, scales(n_blocks, k_blocks, k**-0.5).mT]
    elif problem.scaling:
        rows, cols = (m, n) if problem.scaling == "row" else (1, 1)
        inputs += [scales(rows, 1, 1).expand(1, m, n), scales(1, cols, k**-0.5).expand(1, m, n)]
    elif problem.op == "grouped_mm":
        inputs.append(group_ends(m, problem.batch, where, skew=0.5).view(1, 1, -1))
    outs = tuple(like_output(problem.out_dtype) for _ in problem.expression.outputs)
    return Operands(a, bs, tuple(inputs), outs, _SCALARS[: problem.expression.scalar_count])


def group_ends(rows: int, groups: int, where: torch.device, skew: float, seed: int = 0) -> Tensor:
    """Offsets of groups in a shuffled order, sized by Zipf's law with exponent `skew`; 0 is even."""
    ranks = 1 + torch.randperm(groups, generator=torch.Generator().manual_seed(seed), device="cpu")
    shares = (ranks.double() ** -skew).cumsum(0)
    return (shares / shares[-1] * rows).round().to(where, torch.int32)


def duplicate(operands: Operands) -> Operands:
    """The same values and layout in other memory."""

    def copy(tensor: Tensor) -> Tensor:
        return (
            raw_bytes(tensor)
            .clone()
            .view(tensor.dtype)
            .as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        )

    a, bs, inputs, outs = (
        tuple(map(copy, group)) for group in ((operands.a,), operands.bs, operands.inputs, operands.outs)
    )
    return Operands(a[0], bs, inputs, outs, operands.scalars)
