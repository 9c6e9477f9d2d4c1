"""grouped_mm and scaled_grouped_mm."""

from typing import Any

import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.ops import checks
from autogemm.ops.eligibility import hand_over, is_claimed
from autogemm.ops.gemms import gemm_of
from autogemm.ops.operator import call, opaque_to_dynamo
from autogemm.ops.quantized import PackedTensor, QuantizedWeight, Weight, as_tensor, eight_bit
from autogemm.problem.layout import block_shapes
from autogemm.runtime import stock


def grouped_mm(a: Tensor, b: Weight, offs: Tensor | None, *, bias: Tensor | None = None) -> Tensor:
    """Multiplies rows `offs[g - 1]` to `offs[g]` of a (M, K) by `b[g]` (K, N), as torch._grouped_mm.

    `bias[g]` (N,) is added to the same rows. The int32 offsets are read on the device, so a captured call
    can be replayed with others. Rows past the last offset are left unspecified. A QuantizedWeight is
    (groups, N, K). Other ranks go to torch.
    """
    if is_claimed(a, b, offs, bias):
        return hand_over(grouped_mm, a, b, offs, bias=bias)
    if isinstance(b, QuantizedWeight):
        b = as_tensor(a, "b", b)
        checks.tensors(a=a, b=b)
        if b.dim() != 3 or a.shape[-1:] != b.shape[-1:]:
            shapes = f"a is {checks.shape_of(a)} and b is {checks.shape_of(b)}"
            raise InputError(f"{shapes}; they must be (M, K) and (groups, N, K)")
        _check_groups(a, b.shape[0], b.shape[1], offs, bias)
        return product(a, b, offs, bias)
    checks.tensors(a=a, b=b)
    if (a.dim(), b.dim()) != (2, 3):
        if bias is not None:
            raise InputError("a bias needs a to be (M, K), and b to be (groups, K, N)")
        return stock.grouped_mm(a, b, offs)
    if offs is None:
        raise InputError("rows by a stack of matrices need offs, the row at which each group ends")
    checks.alike(a=a, b=b)
    checks.product_shape(a, b)
    if a.dtype not in checks.FLOATS:
        raise InputError(f"grouped_mm takes bfloat16, float16 and float32, not {a.dtype}")
    _check_groups(a, b.shape[0], b.shape[2], offs, bias)
    return product(a, b, offs, bias, is_transposed=True)


@opaque_to_dynamo
def product(
    x: Tensor,
    weight: Tensor,
    groups: Any,
    bias: Tensor | None,
    *inputs: Tensor,
    top: int = 0,
    is_gated: bool = False,
    is_transposed: bool = False,
    **keywords: Any,
) -> Tensor:
    """By a plain or packed weight of (groups, N, K), or its transpose. `groups` are offsets, or indices.

    `keywords` are the signature's, and `inputs` the tensors that they need after any bias. The epilogue by
    default adds that bias. Gating halves the weight and the bias.
    """
    if bias is not None:
        inputs, keywords = (bias, *inputs), {"epilogue": "acc + row0", **keywords}
    if encoded := isinstance(weight, PackedTensor) and weight.for_kernels(x, is_transposed):
        if encoded.packing.activations:
            weights = encoded.halves() if is_gated else (encoded,)
            inputs = tuple(half for each in inputs for half in each.chunk(2, 1)) if is_gated else inputs
            return eight_bit.product(x, weights, inputs, groups=groups, top=int(top), **keywords)
        tensors, keywords = [encoded.words, *inputs, encoded.row_scales], keywords | encoded.packing.keywords
    else:
        weight = weight.plain() if isinstance(weight, PackedTensor) else weight
        tensors = [weight if is_transposed else weight.mT, *inputs]
    if is_gated:
        tensors = [half for each in tensors for half in each.chunk(2, 1 if encoded else -1)]
    gemm = gemm_of(op="grouped_mm", b_count=1 + is_gated, top=int(top), **keywords)
    return call(gemm, (x, *tensors, groups))


def scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`grouped_mm` in fp8, of a row-major a (M, K) by b (groups, K, N), whose matrices are column-major.

    The scales are fp32: (M,) and (groups, N) for rows, or (M, K/128) and (groups, K/128, N/128) for blocks.
    """
    if is_claimed(a, b, scale_a, scale_b, offs):
        return hand_over(scaled_grouped_mm, a, b, scale_a, scale_b, offs, out_dtype=out_dtype)
    checks.tensors(a=a, b=b, scale_a=scale_a, scale_b=scale_b)
    if a.dtype not in checks.FP8 or b.dtype not in checks.FP8 or b.dim() != 3:
        raise InputError(
            f"a and b must be fp8, and b (groups, K, N), not {a.dtype} and {checks.shape_of(b)} of {b.dtype}"
        )
    _check_groups(a, b.shape[0], b.shape[2], offs, None)
    checks.product_shape(a, b)
    (count, k, n), m = b.shape, a.shape[0]
    if (a.stride(1) != 1 or b.stride(1) != 1) and k > 1 and a.numel() and b.numel():
        raise InputError("scaled_grouped_mm takes a row-major a and a column-major b, such as weight.mT")
    of_a, of_b = block_shapes(m, n, k)
    rows, blocks = ((m,), (count, n)), (of_a, (count, *of_b))
    shapes = tuple(scale_a.shape), tuple(scale_b.shape)
    are_fp32 = scale_a.dtype == scale_b.dtype == torch.float32
    if shapes != (rows if scale_a.dim() == 1 else blocks) or not are_fp32:
        raise InputError(
            f"the scales are {shapes} of {scale_a.dtype}; they must be float32, "
            f"and {rows} for rows or {blocks} for blocks"
        )
    if out_dtype not in checks.FLOATS:
        raise InputError(f"out_dtype must be bfloat16, float16 or float32, not {out_dtype!r}")
    scaling, scale_a = ("row", scale_a[:, None]) if scale_a.dim() == 1 else ("block", scale_a)
    keywords: dict[str, Any] = {"scaling": scaling, "out_dtype": dtypes.parse(out_dtype)}
    return product(a, b, offs, None, scale_a, scale_b, is_transposed=True, **keywords)


def _check_groups(a: Tensor, count: int, n: int, offs: Any, bias: Tensor | None) -> None:
    checks.tensors(a=a, offs=offs)
    if a.dim() != 2:
        raise InputError(f"a is {checks.shape_of(a)}, and must be (M, K)")
    if offs.dtype != torch.int32 or offs.shape != (count,):
        given = f"{checks.shape_of(offs)} of {offs.dtype}"
        raise InputError(f"offs must hold {count} int32, one for each group, not {given}")
    checks.bias_of_groups(a, "bias", bias, count, n)
