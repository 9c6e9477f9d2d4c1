"""What a compiled graph holds for int8, scaled and grouped GEMMs.

Where torch's own operation takes the call, that: any backend can compile it, and ours can fuse into it.
A graph cannot catch a refusal, so any other call is an opaque operator that runs the tensor function.
Dynamo cannot read a storage offset, and so is kept out of these choices.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from autogemm.ops import grouped, products, scaled
from autogemm.ops.routing import needs_grad
from autogemm.problem.signature import ALIGNED
from autogemm.runtime import aten, groups, stock

_MOST_GROUPS = 1023  # of torch's kernel
_E4M3 = torch.float8_e4m3fn

int_matmul = torch.compiler.allow_in_graph(aten.traceable_int_matmul)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    scaling: str,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    tensors = [each for each in (a, b.mT, scale_a, scale_b, bias) if each is not None]
    if needs_grad(tensors):  # torch's operation has no derivative
        return aten.dequantized_mm(a, b, scale_a, scale_b, scaling, bias, out_dtype)
    if scaling == "tensor":
        scale_a, scale_b = scale_a.reshape(()), scale_b.reshape(())
        takes_scales = _E4M3 in (a.dtype, b.dtype)
    else:
        takes_scales = a.is_cuda and b.dtype == _E4M3 and out_dtype == torch.bfloat16
        if scaling == "row":
            takes_scales &= scale_a.is_contiguous() and scale_b.is_contiguous()
        else:
            takes_scales = takes_scales and bias is None and _suit_cublas(scale_a, scale_b)
    takes_bias = bias is None or (bias.dtype == out_dtype != torch.float32 and bias.stride() == (1,))
    takes_matrices = _are_multiples(b.shape, 16) and _has_aligned_rows(a) and _has_aligned_rows(b.mT)
    if takes_scales and takes_bias and takes_matrices and all(map(_starts_aligned, tensors)):
        return stock.scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype, fast_accum)
    result: Tensor = _scaled_mm(a, b, scale_a, scale_b, scaling, bias, out_dtype, fast_accum)
    return result


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    takes_sizes = _are_multiples(b.shape[1:], 8) and 0 < b.shape[0] <= _MOST_GROUPS
    takes_layout = _has_aligned_rows(a) and (_has_aligned_rows(b) or _has_aligned_rows(b.mT))
    if a.dtype == torch.bfloat16 and takes_sizes and takes_layout and all(map(_starts_aligned, (a, b))):
        return stock.grouped_mm(a, b, offs.contiguous())
    return groups.masked_grouped_mm(a, b, offs) if needs_grad((a, b)) else _grouped_mm(a, b, offs)


def _suit_cublas(scale_a: Tensor, scale_b: Tensor) -> bool:
    """Of block scales, which torch._scaled_mm passes on without the padding that cuBLAS expects."""
    m, k_blocks = scale_a.shape
    return (
        torch.cuda.get_device_capability(scale_a.device)[0] == 9
        and _are_multiples((m, k_blocks), aten.SCALE_PADDING)
        and (scale_a.stride(), scale_b.stride()) == ((1, m), (1, k_blocks))
    )


def _are_multiples(sizes: tuple[int, ...], step: int) -> bool:
    return all(guard_or_false(size > 0) and guard_or_false(size % step == 0) for size in sizes)


def _has_aligned_rows(tensor: Tensor) -> bool:
    *pitches, step = tensor.stride()
    is_row_major = step == 1 and all(guard_or_false(pitch >= tensor.shape[-1]) for pitch in pitches)
    return is_row_major and _are_multiples(tuple(pitches), ALIGNED // tensor.element_size())


def _starts_aligned(tensor: Tensor) -> bool:
    return guard_or_false(tensor.storage_offset() * tensor.element_size() % ALIGNED == 0)


_scaled_mm = torch.library.custom_op("autogemm::scaled_fp8", scaled.run_fp8, mutates_args=())
_grouped_mm = torch.library.custom_op("autogemm::grouped", grouped.run, mutates_args=())


@_scaled_mm.register_fake
def _(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    *_, out_dtype, _ = rest
    return a.new_empty(a.shape[0], b.shape[1], dtype=out_dtype)


@_grouped_mm.register_fake
def _(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[2])


torch.compiler.allow_in_graph(products.WHOLE)
