"""scaled_mm."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.ops import checks
from autogemm.ops.eligibility import hand_over, is_claimed, is_ours
from autogemm.ops.gemms import gemm_of
from autogemm.ops.operator import call, opaque_to_dynamo
from autogemm.problem.layout import block_shapes, scaling_by_shapes
from autogemm.problem.signature import SCALE_BLOCK
from autogemm.runtime import eight_bit, invariance, stock
from autogemm.runtime.dispatch import Gemm

_TORCHS_OUT_DTYPES = (*checks.FP8, None)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    use_fast_accum: bool = False,
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias` for fp8 or int8, laid out as for torch._scaled_mm.

    a is row-major (M, K), and b column-major (K, N). The scales are fp32: one number each; (M, 1) and
    (1, N); or, for fp8, (M, K/128) and (K/128, N/128). torch's other recipes, and calls that need
    gradients, go to torch.
    """
    if is_claimed(a, b, scale_a, scale_b, bias):
        options = {"bias": bias, "out_dtype": out_dtype, "use_fast_accum": use_fast_accum}
        return hand_over(scaled_mm, a, b, scale_a, scale_b, **options)
    tensors = (a, b, scale_a, scale_b) if bias is None else (a, b, bias, scale_a, scale_b)
    if not is_ours(tensors) or a.dim() != 2 or b.dim() != 2:  # else a Gemm checks each new layout
        _check(*tensors)
    scaling = scaling_of(a, b, scale_a, scale_b)
    if scaling is None or out_dtype not in checks.FLOATS:
        return _torchs_recipe(tensors, out_dtype, bool(use_fast_accum))
    return _scaled(tensors, scaling, out_dtype, bool(use_fast_accum))


@opaque_to_dynamo
def _scaled(tensors: Sequence[Tensor], scaling: str, out_dtype: torch.dtype, fast_accum: bool) -> Tensor:
    a, b, *biases, scale_a, scale_b = tensors
    gemm = _gemm(is_int8 := a.dtype is torch.int8, scaling, len(biases) > 0, out_dtype, fast_accum)
    return call(gemm, (a, b, scale_a, scale_b, *biases) if is_int8 else tensors)


@functools.cache
def _gemm(is_int8: bool, scaling: str, has_bias: bool, out_dtype: torch.dtype, fast_accum: bool) -> Gemm:
    """The scales of int8 are inputs of its epilogue."""
    output = dtypes.parse(out_dtype)
    if is_int8:
        scaled = "acc * one0 * one1" if scaling == "tensor" else "acc * col0 * row1"
        return gemm_of(_check_int8, epilogue=scaled + " + row2" * has_bias, out_dtype=output)
    epilogue = "acc + row0" * has_bias
    return gemm_of(_check, epilogue=epilogue, out_dtype=output, scaling=scaling, fast_accum=fast_accum)


def _torchs_recipe(tensors: Sequence[Tensor], out_dtype: torch.dtype, fast_accum: bool) -> Tensor:
    """For scales or an output that no kernel of ours takes: MX formats, other blocks, fp8."""
    _check(*tensors)
    a, b, *biases, scale_a, scale_b = tensors
    if out_dtype not in checks.FLOATS and (a.dtype == torch.int8 or out_dtype not in _TORCHS_OUT_DTYPES):
        raise InputError(f"out_dtype must be one of {', '.join(map(str, checks.FLOATS))}, not {out_dtype!r}")
    (m, k_blocks), _ = block_shapes(a.shape[0], b.shape[1], b.shape[0])
    has_b_by_column = scale_b.shape == (k_blocks, b.shape[1])
    has_a_by_block = scale_a.shape == (-(-m // SCALE_BLOCK), k_blocks)
    if has_b_by_column and has_a_by_block and k_blocks % eight_bit.SCALE_PADDING:
        scale_a = scale_a.mT.repeat_interleave(SCALE_BLOCK, 1)[:, :m].contiguous().mT  # these need no padding
    are_fp32 = scale_a.dtype == scale_b.dtype == torch.float32
    are_usual = scale_a.numel() == scale_b.numel() == 1 or scaling_of(a, b, scale_a, scale_b) == "row"
    are_blocks = has_b_by_column and (has_a_by_block or scale_a.shape == (m, k_blocks))
    if a.dtype == torch.int8 or not (scale_a.element_size() == 1 or (are_fp32 and (are_usual or are_blocks))):
        raise InputError(_accepted(a, b, scale_a, scale_b))
    if not torch.compiler.is_compiling():
        invariance.forbid_torch(a, "only torch takes these scales", "use row or block scales")
    bias = biases[0] if biases else None
    try:
        return stock.scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype, fast_accum)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise InputError(_accepted(a, b, scale_a, scale_b)) from error


def scaling_of(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> str | None:
    """None for a recipe that no kernel takes."""
    if not scale_a.dtype == scale_b.dtype == torch.float32 or a.dtype not in (*checks.FP8, torch.int8):
        return None
    scaling = scaling_by_shapes(a.shape[0], b.shape[1], b.shape[0], scale_a.shape, scale_b.shape)
    return None if scaling == "block" and a.dtype is torch.int8 else scaling


def _check_int8(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *bias: Tensor) -> None:
    _check(a, b, *bias, scale_a, scale_b)


def _check(a: Tensor, b: Tensor, *rest: Tensor) -> None:
    *biases, scale_a, scale_b = rest
    checks.tensors(a=a, b=b, scale_a=scale_a, scale_b=scale_b, **dict(zip(["bias"], biases, strict=False)))
    if a.dim() != 2 or b.dim() != 2:
        raise InputError(f"scaled_mm takes two matrices, not {checks.shape_of(a)} and {checks.shape_of(b)}")
    checks.product_shape(a, b)
    are_narrow_floats = all(x.is_floating_point() and x.element_size() == 1 for x in (a, b))
    if not are_narrow_floats and not a.dtype == b.dtype == torch.int8:
        raise InputError(
            f"scaled_mm takes float8_e4m3fn and float8_e5m2, or int8, not {a.dtype} and {b.dtype}"
        )
    if (a.stride(1) != 1 or b.stride(0) != 1) and a.shape[1] > 1 and a.numel() and b.numel():
        raise InputError("scaled_mm takes a row-major a and a column-major b, such as weight.t()")
    gpu = torch.cuda.get_device_properties(a.device) if a.is_cuda and are_narrow_floats else None
    if gpu is not None and (gpu.major, gpu.minor) < (8, 9):
        raise InputError(f"{gpu.name} has no fp8; it takes fp16, bf16, fp32 and int8")
    n = b.shape[1]
    for bias in biases:
        if bias.shape not in ((n,), (1, n)) or bias.dtype not in checks.FLOATS:
            raise InputError(f"bias must hold {n} floats, not {checks.shape_of(bias)} of {bias.dtype}")


def _accepted(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> str:
    blocks = "{} and {} for 1×128 by 128×128 blocks of fp8".format(*block_shapes(len(a), b.shape[1], len(b)))
    given = " and ".join(f"{tuple(scale.shape)} {scale.dtype}" for scale in (scale_a, scale_b))
    rows = f"({len(a)}, 1) and (1, {b.shape[1]})"
    return f"the scales are {given}; they must be float32, and one number each, {rows}, or {blocks}"
