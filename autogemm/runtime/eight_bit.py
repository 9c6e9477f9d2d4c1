"""Products of int8 and fp8 in torch's own operations, at the sizes that its kernels refuse too."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import ScalingType

from autogemm.problem import Problem
from autogemm.problem.signature import SCALE_BLOCK
from autogemm.runtime import groups, host, stock

SCALE_PADDING = 4  # cuBLAS reads each column of block scales as a multiple of this


def int_matmul(a: Tensor, b: Tensor) -> Tensor:
    """The exact product, in torch.matmul's shapes. Tracers, vmap and subclasses can follow it."""
    if not (a.is_cuda and a.dim() > 1 and a.numel() and b.numel()):
        return stock.matmul(a.double(), b.double()).long().int()  # it wraps as int32 sums do
    if b.dim() == 1:
        return int_matmul(a, b[:, None])[..., 0]
    if b.dim() > 2:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        pairs = zip(*(x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b)), strict=True)
        return torch.stack([int_matmul(*pair) for pair in pairs]).view(*batch, a.shape[-2], b.shape[-1])
    # cuBLAS takes other layouts and sizes than these only in part.
    rows, (k, n) = a.flatten(0, -2), b.shape
    m = rows.shape[0]
    product = stock.int_mm(_padded(rows, 0 if m > 16 else 32 - m, -k % 16), _padded(b.mT, -n % 8, -k % 16).mT)
    return product[:m, :n].reshape(*a.shape[:-1], n)


def int_grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """torch has no grouped call for int8."""
    out = a.new_zeros(a.shape[0], b.shape[2], dtype=torch.int32)
    return groups.one_by_one(lambda group, rows: int_matmul(a[rows], b[group]), offs, out)


def _padded(matrix: Tensor, rows: int, cols: int) -> Tensor:
    """Row-major and on 16 bytes, with so many more rows and columns of zeros."""
    if rows or cols:
        return F.pad(matrix, (0, cols, 0, rows)).contiguous()
    pitch, step = matrix.stride()
    is_usable = step == 1 and pitch >= matrix.shape[1] and pitch % 16 == matrix.storage_offset() % 16 == 0
    return matrix if is_usable else matrix.clone(memory_format=torch.contiguous_format)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    scaling: str | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    out: Tensor | None = None,
) -> Tensor:
    """torch's fp8 GEMM; or a plain formula where that refuses, or a gradient is needed, which it lacks.

    It gives `out` where it could write there.
    """
    if scaling != "block":  # torch refuses an expanded or strided vector, and the formula is 35 times slower
        scale_a, scale_b = scale_a.reshape(-1, 1).contiguous(), scale_b.reshape(1, -1).contiguous()
    if not host.needs_grad([x for x in (a, b, scale_a, scale_b, bias) if x is not None]):
        with stock.unless_refused():
            if scaling == "block":
                return _block_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, fast_accum)
            into = out if out is not None and _is_like_new(out, out_dtype) else None
            bias = None if bias is None else bias.contiguous()
            return stock.scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype, fast_accum, out=into)
    if scaling == "block":
        product = stock.mm(_unblocked(a, scale_a, 1), _unblocked(b, scale_b, SCALE_BLOCK))
    else:  # scaled afterwards, since TF32 holds fp8 values exactly
        product = stock.mm(a.float(), b.float()) * scale_a * scale_b
    return (product if bias is None else product + bias).to(out_dtype)


def _is_like_new(out: Tensor, dtype: torch.dtype) -> bool:
    """torch hands it to its kernels unchecked, and cuBLASLt assumes that it lies on 256 bytes."""
    is_aligned = not out.is_cuda or out.data_ptr() % 256 == 0
    return out.dim() == 2 and out.dtype is dtype and out.is_contiguous() and is_aligned


def needs_padded_scales(problem: Problem) -> bool:
    """Whether torch._scaled_mm, which hands B's block scales to cuBLAS as they are, would misread them."""
    return problem.scaling == "block" and math.ceil(problem.k / SCALE_BLOCK) % SCALE_PADDING != 0


def _block_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    """Pads what cuBLAS would refuse or misread. Its refusal comes too late for a capture, which it spoils."""
    m = a.shape[0]
    if rows := -m % SCALE_PADDING:
        a = F.pad(a.view(torch.uint8), (0, 0, 0, rows)).view(a.dtype)
    scales = [
        (F.pad(x.mT, (0, more)) if more else x.mT).contiguous().mT
        for x, more in ((scale_a, rows), (scale_b, -len(scale_b) % SCALE_PADDING))
    ]
    of_a, of_b = [ScalingType.BlockWise1x128.value], [ScalingType.BlockWise128x128.value]
    product = stock.scaled_mm_v2(
        a, b, scales[:1], of_a, [], scales[1:], of_b, [], bias, out_dtype, [], fast_accum
    )
    return product[:m] if rows else product


def _unblocked(matrix: Tensor, scales: Tensor, block_rows: int) -> Tensor:
    spread = scales.repeat_interleave(block_rows, 0).repeat_interleave(SCALE_BLOCK, 1)
    return matrix.float() * spread[: matrix.shape[0], : matrix.shape[1]]


def scaled_grouped_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor, scaling: str, out_dtype: torch.dtype
) -> Tensor:
    """Row scales are (M, 1) and (groups, N). torch has no grouped call for block scales."""
    is_usual = a.is_cuda and out_dtype == torch.bfloat16 and b.dtype == a.dtype == torch.float8_e4m3fn
    if scaling == "row" and is_usual and not host.needs_grad((a, b, scale_a, scale_b)):
        with stock.unless_refused():
            scales = scale_a[:, 0].contiguous(), scale_b.contiguous()
            ends = groups.in_range(offs, len(a))
            return stock.scaled_grouped_mm(a, b, *scales, ends, out_dtype=out_dtype).contiguous()

    def product(group: int, rows: slice) -> Tensor:
        return scaled_mm(a[rows], b[group], scale_a[rows], scale_b[group], scaling, None, out_dtype, False)

    return groups.one_by_one(product, offs, a.new_zeros(a.shape[0], b.shape[2], dtype=out_dtype))
