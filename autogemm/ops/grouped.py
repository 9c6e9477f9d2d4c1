"""grouped_mm and scaled_grouped_mm."""

import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.ops import checks
from autogemm.ops.gemms import gemm_of
from autogemm.ops.operator import call, opaque_to_dynamo
from autogemm.ops.overrides import hand_over, is_claimed
from autogemm.ops.quantized import PackedTensor, QuantizedWeight, Weight, as_tensor, stacked
from autogemm.problem.signature import SCALE_BLOCK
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
        checks.stack_of_weights(a, "b", b)
        _check_groups(a, b.shape[:2], offs, bias)
        assert offs is not None
        return _grouped(a, b, offs, bias, True)
    checks.tensors(a=a, b=b)
    if (a.dim(), b.dim()) != (2, 3):
        if bias is not None:
            raise InputError("a bias needs a to be (M, K), and b to be (groups, K, N)")
        return stock.grouped_mm(a, b, offs)
    if offs is None:
        raise InputError("rows by a stack of matrices need offs, the row at which each group ends")
    checks.same_dtype(a=a, b=b)
    checks.product_shape(a, b)
    if a.dtype not in checks.FLOATS:
        raise InputError(f"grouped_mm takes bfloat16, float16 and float32, not {a.dtype}")
    _check_groups(a, (b.shape[0], b.shape[2]), offs, bias)
    return _grouped(a, b, offs, bias, False)


@opaque_to_dynamo
def _grouped(a: Tensor, b: Tensor, offs: Tensor, bias: Tensor | None, is_weight: bool) -> Tensor:
    """`is_weight` says that b is (groups, N, K)."""
    matrices, row_scales, keywords = (
        stacked(a, b, not is_weight) if isinstance(b, PackedTensor) else (b, (), {})
    )
    gemm = gemm_of(op="grouped_mm", epilogue="" if bias is None else "acc + row0", **keywords)
    return call(gemm, (a, matrices, *(() if bias is None else (bias,)), *row_scales, offs))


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
    _check_groups(a, (b.shape[0], b.shape[2]), offs, None)
    checks.product_shape(a, b)
    (count, k, n), m = b.shape, a.shape[0]
    if (a.stride(1) != 1 or b.stride(1) != 1) and k > 1 and a.numel() and b.numel():
        raise InputError("scaled_grouped_mm takes a row-major a and a column-major b, such as weight.mT")
    depth, width = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
    rows, blocks = ((m,), (count, n)), ((m, depth), (count, depth, width))
    shapes = tuple(scale_a.shape), tuple(scale_b.shape)
    if (
        shapes != (rows if scale_a.dim() == 1 else blocks)
        or not scale_a.dtype == scale_b.dtype == torch.float32
    ):
        raise InputError(
            f"the scales are {shapes} of {scale_a.dtype}; they must be float32, "
            f"and {rows} for rows or {blocks} for blocks"
        )
    if out_dtype not in checks.FLOATS:
        raise InputError(f"out_dtype must be bfloat16, float16 or float32, not {out_dtype!r}")
    return _scaled_product(a, b, scale_a, scale_b, offs, out_dtype)


@opaque_to_dynamo
def _scaled_product(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor, out_dtype: torch.dtype
) -> Tensor:
    scaling, scale_a = ("row", scale_a[:, None]) if scale_a.dim() == 1 else ("block", scale_a)
    gemm = gemm_of(op="grouped_mm", scaling=scaling, out_dtype=dtypes.parse(out_dtype))
    return call(gemm, (a, b, scale_a, scale_b, offs))


def _check_groups(a: Tensor, of_b: tuple[int, ...], offs: Tensor | None, bias: Tensor | None) -> None:
    """`of_b` is the number of groups, and N."""
    checks.tensors(a=a, offs=offs)
    assert offs is not None
    if a.dim() != 2:
        raise InputError(f"a is {checks.shape_of(a)}, and must be (M, K)")
    if offs.dtype != torch.int32 or offs.shape != of_b[:1]:
        given = f"{checks.shape_of(offs)} of {offs.dtype}"
        raise InputError(f"offs must hold {of_b[0]} int32, one for each group, not {given}")
    if bias is not None:
        checks.tensors(a=a, bias=bias)
        checks.same_dtype(a=a, bias=bias)
        if bias.shape != of_b:
            raise InputError(
                f"bias is {checks.shape_of(bias)}, and must be {of_b[0]}×{of_b[1]}: a row for each group"
            )
