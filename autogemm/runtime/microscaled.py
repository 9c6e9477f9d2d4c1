"""MXFP8, MXFP4 and NVFP4 in torch's own operations. problem/microscaling.py describes how they lie."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autogemm.problem.formats import Mxfp4
from autogemm.problem.microscaling import MICROSCALINGS, TILE_LINES, TILE_SCALES, Microscaling
from autogemm.runtime import host, stock


def unswizzled(scales: Tensor, micro: Microscaling, lines: int, k: int) -> Tensor:
    """In fp32, with a row for each line and a column for each block."""
    down, along = micro.tiles(lines, k)
    tiles = scales.float().reshape(down, along, 32, TILE_LINES // 32, TILE_SCALES)
    padded = tiles.permute(0, 3, 2, 1, 4).reshape(down * TILE_LINES, along * TILE_SCALES)
    return padded[:lines, : -(-k // micro.block)]


def dequantized(lines: Tensor, scales: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    """The values of rows of A or columns of B, which run along the last dimension, as their scales do."""
    if lines.dtype is torch.float4_e2m1fn_x2:  # the first of a pair is in the low bits
        pairs = lines.view(torch.int8)
        lines = Mxfp4.level(torch.stack((pairs & 15, pairs >> 4 & 15), -1).flatten(-2))
    return lines.to(dtype) * scales.repeat_interleave(block, -1)[..., : lines.shape[-1]]


def scaled_mm(
    a: Tensor, b: Tensor, scales: Sequence[Tensor], scaling: str, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """torch's GEMM; or a plain formula where that refuses, or a gradient is needed, which it lacks.

    `scales` are in the order of their slots: any global ones of A and B, and then the swizzled ones.
    """
    micro, (*whole, scale_a, scale_b) = MICROSCALINGS[scaling], scales
    # torch's kernel for MXFP4 is not cuBLAS's: it is one for bf16, and is never told of the bias.
    is_bare = scaling == "mxfp4"
    is_offered = a.is_cuda and (out_dtype is torch.bfloat16 or not is_bare)
    if is_offered and not host.needs_grad([x for x in (a, b, bias, *scales) if x is not None]):
        of_a, of_b = ([x.flatten() for x in reversed(scales[side::2])] for side in (0, 1))
        how, fused = (micro.recipe, micro.swizzles), None if is_bare else bias
        with stock.unless_refused():
            product = stock.scaled_mm_v2(a, b, of_a, *how, of_b, *how, fused, out_dtype)
            return product if bias is None or bias is fused else product.add_(bias)

    def values(lines: Tensor, swizzled: Tensor) -> Tensor:
        """TF32 holds them exactly."""
        plain = unswizzled(swizzled, micro, len(lines), a.shape[1] * micro.values_per_byte)
        return dequantized(lines, plain, micro.block, torch.float32)

    product = stock.mm(values(a, scale_a), values(b.mT, scale_b).mT)
    for scale in whole:
        product = product * scale.reshape(())
    return (product if bias is None else product + bias).to(out_dtype)
