"""scaled_mm."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.ops import checks
from autogemm.ops.eligibility import hand_over, is_claimed, is_ours
from autogemm.ops.gemms import gemm_of
from autogemm.ops.operator import call, opaque_to_dynamo
from autogemm.problem.layout import block_shapes, scaling_by_shapes
from autogemm.problem.microscaling import MICROSCALINGS, Microscaling
from autogemm.problem.signature import SCALE_BLOCK
from autogemm.runtime import eight_bit, invariance, stock
from autogemm.runtime.dispatch import Gemm
from autogemm.runtime.host import torch_dtype

_TORCHS_OUT_DTYPES = (*checks.FP8, None)
_SCALE_NAMES = ("global_scale_a", "global_scale_b", "scale_a", "scale_b")
# By the dtypes of A, B and their swizzled scales, and the number of levels.
_MICROSCALINGS = {
    (torch_dtype(a), torch_dtype(b), torch_dtype(micro.scale), len(micro.recipe)): name
    for name, micro in MICROSCALINGS.items()
    for a in micro.values
    for b in micro.values
}


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | Sequence[Tensor],
    scale_b: Tensor | Sequence[Tensor],
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    use_fast_accum: bool = False,
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias` for fp8, fp4 or int8, laid out as for torch._scaled_mm.

    a is row-major (M, K), and b column-major (K, N). The scales are fp32: one number each; (M, 1) and
    (1, N); or, for fp8, (M, K/128) and (K/128, N/128).

    On Blackwell they may instead be swizzled as torch's are: e8m0 for MXFP8 and MXFP4, and e4m3 for NVFP4.
    NVFP4 with a global scale takes a pair for each operand: its swizzled scales, and one fp32 number.

    torch's other recipes, and calls that need gradients, go to torch.
    """
    if is_claimed(a, b, scale_a, scale_b, bias):
        options = {"bias": bias, "out_dtype": out_dtype, "use_fast_accum": use_fast_accum}
        return hand_over(scaled_mm, a, b, scale_a, scale_b, **options)
    scales: Sequence[Any] = scale_a, scale_b
    if isinstance(scale_a, list | tuple) and isinstance(scale_b, list | tuple):
        scales = _two_levels(scale_a, scale_b)
    tensors = (a, b, *scales) if bias is None else (a, b, bias, *scales)
    if not is_ours(tensors) or a.dim() != 2 or b.dim() != 2:  # else a Gemm checks each new layout
        _check(*tensors)
    scaling = scaling_of(a, b, *scales)
    if scaling is None or out_dtype not in checks.FLOATS:
        return _torchs_recipe(tensors, out_dtype, bool(use_fast_accum))
    return _scaled(tensors, scaling, out_dtype, bool(use_fast_accum))


def _two_levels(of_a: Sequence[Tensor], of_b: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """In the order of their slots."""
    if not len(of_a) == len(of_b) == 2:
        raise InputError("scale_a and scale_b are each a tensor, or for NVFP4 a pair: (swizzled, global)")
    return of_a[1], of_b[1], of_a[0], of_b[0]


def _parts(rest: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Of the tensors after A and B: any bias, and then the scales, which come in pairs."""
    return rest[: len(rest) % 2], rest[len(rest) % 2 :]


@opaque_to_dynamo
def _scaled(tensors: Sequence[Tensor], scaling: str, out_dtype: torch.dtype, fast_accum: bool) -> Tensor:
    a, b, (biases, scales) = tensors[0], tensors[1], _parts(tensors[2:])
    gemm = scaled_gemm(is_int8 := a.dtype is torch.int8, scaling, len(biases) > 0, out_dtype, fast_accum)
    return call(gemm, (a, b, *scales, *biases) if is_int8 else tensors)


@functools.cache
def scaled_gemm(
    is_int8: bool, scaling: str, has_bias: bool, out_dtype: torch.dtype, fast_accum: bool
) -> Gemm:
    """The scales of int8 are inputs of its epilogue."""
    output = dtypes.parse(out_dtype)
    if is_int8:
        scaled = "acc * one0 * one1" if scaling == "tensor" else "acc * col0 * row1"
        return gemm_of(_check_int8, epilogue=scaled + " + row2" * has_bias, out_dtype=output)
    epilogue = "acc + row0" * has_bias
    return gemm_of(_check, epilogue=epilogue, out_dtype=output, scaling=scaling, fast_accum=fast_accum)


def _torchs_recipe(tensors: Sequence[Tensor], out_dtype: torch.dtype, fast_accum: bool) -> Tensor:
    """For scales or an output that no kernel of ours takes: other blocks, or fp8."""
    _check(*tensors)
    a, b, (biases, scales) = tensors[0], tensors[1], _parts(tensors[2:])
    *whole, scale_a, scale_b = scales
    is_ours_alone = a.dtype == torch.int8 or len(whole) > 0
    if out_dtype not in checks.FLOATS and (is_ours_alone or out_dtype not in _TORCHS_OUT_DTYPES):
        raise InputError(f"out_dtype must be one of {', '.join(map(str, checks.FLOATS))}, not {out_dtype!r}")
    (m, k_blocks), _ = block_shapes(a.shape[0], b.shape[1], b.shape[0])
    has_b_by_column = scale_b.shape == (k_blocks, b.shape[1])
    has_a_by_block = scale_a.shape == (-(-m // SCALE_BLOCK), k_blocks)
    if has_b_by_column and has_a_by_block and k_blocks % eight_bit.SCALE_PADDING:
        scale_a = scale_a.mT.repeat_interleave(SCALE_BLOCK, 1)[:, :m].contiguous().mT  # these need no padding
    are_fp32 = scale_a.dtype == scale_b.dtype == torch.float32
    are_usual = scale_a.numel() == scale_b.numel() == 1 or scaling_of(a, b, scale_a, scale_b) == "row"
    are_blocks = has_b_by_column and (has_a_by_block or scale_a.shape == (m, k_blocks))
    if is_ours_alone or not (scale_a.element_size() == 1 or (are_fp32 and (are_usual or are_blocks))):
        raise InputError(_accepted(a, b, scales))
    if not torch.compiler.is_compiling():
        invariance.forbid_torch(a, "only torch takes these scales", "use row or block scales")
    bias = biases[0] if biases else None
    try:
        return stock.scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype, fast_accum)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise InputError(_accepted(a, b, scales)) from error


def scaling_of(a: Tensor, b: Tensor, *scales: Tensor) -> str | None:
    """Of scales in the order of their slots. None for a recipe that no kernel takes."""
    *whole, scale_a, scale_b = scales
    if whole or not scale_a.dtype == scale_b.dtype == torch.float32:
        return _microscaling_of(a, b, scales)
    if a.dtype not in (*checks.FP8, torch.int8):
        return None
    scaling = scaling_by_shapes(a.shape[0], b.shape[1], b.shape[0], scale_a.shape, scale_b.shape)
    return None if scaling == "block" and a.dtype is torch.int8 else scaling


def _microscaling_of(a: Tensor, b: Tensor, scales: Sequence[Tensor]) -> str | None:
    """As torch does, it takes swizzled scales of any shape, but only as they lie in memory."""
    *whole, scale_a, scale_b = scales
    name = _MICROSCALINGS.get((a.dtype, b.dtype, scale_a.dtype, len(scales) // 2))
    if name is None or scale_b.dtype != scale_a.dtype:
        return None
    are_dense = scale_a.is_contiguous() and scale_b.is_contiguous()
    are_numbers = all(x.dtype == torch.float32 and x.numel() == 1 for x in whole)
    count_a, count_b = _counts(a, b, MICROSCALINGS[name])
    return (
        name
        if are_dense and are_numbers and scale_a.numel() == count_a and scale_b.numel() == count_b
        else None
    )


def _counts(a: Tensor, b: Tensor, micro: Microscaling) -> tuple[int, int]:
    """Of the swizzled scales of each."""
    k = a.shape[1] * micro.values_per_byte
    return micro.scale_count(a.shape[0], k), micro.scale_count(b.shape[1], k)


def _check_int8(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *bias: Tensor) -> None:
    _check(a, b, *bias, scale_a, scale_b)


def _check(a: Tensor, b: Tensor, *rest: Tensor) -> None:
    biases, scales = _parts(rest)
    names = (*["bias"][: len(biases)], *_SCALE_NAMES[-len(scales) :])
    checks.tensors(a=a, b=b, **dict(zip(names, rest, strict=True)))
    if a.dim() != 2 or b.dim() != 2:
        raise InputError(f"scaled_mm takes two matrices, not {checks.shape_of(a)} and {checks.shape_of(b)}")
    checks.product_shape(a, b)
    are_narrow_floats = all(x.is_floating_point() and x.element_size() == 1 for x in (a, b))
    if not are_narrow_floats and not a.dtype == b.dtype == torch.int8:
        raise InputError(
            f"scaled_mm takes float8_e4m3fn and float8_e5m2, fp4 or int8, not {a.dtype} and {b.dtype}"
        )
    if (a.stride(1) != 1 or b.stride(0) != 1) and a.shape[1] > 1 and a.numel() and b.numel():
        raise InputError("scaled_mm takes a row-major a and a column-major b, such as weight.t()")
    gpu = torch.cuda.get_device_properties(a.device) if a.is_cuda and are_narrow_floats else None
    if gpu is not None and (gpu.major, gpu.minor) < (8, 9):
        raise InputError(f"{gpu.name} has no fp8; it takes fp16, bf16, fp32 and int8")
    if gpu is not None and gpu.major < 10 and (scaling := _microscaling_of(a, b, scales)):
        raise InputError(f"{gpu.name} has no {scaling}, which needs sm_100a or later")
    n = b.shape[1]
    for bias in biases:
        if bias.shape not in ((n,), (1, n)) or bias.dtype not in checks.FLOATS:
            raise InputError(f"bias must hold {n} floats, not {checks.shape_of(bias)} of {bias.dtype}")


def _accepted(a: Tensor, b: Tensor, scales: Sequence[Tensor]) -> str:
    given = " and ".join(f"{tuple(scale.shape)} {scale.dtype}" for scale in scales)
    swizzled = [
        "{} and {} of {} for {}".format(*_counts(a, b, MICROSCALINGS[name]), key[2], name)
        for key, name in _MICROSCALINGS.items()
        if key[:2] == (a.dtype, b.dtype) and key[3] == len(scales) // 2
    ]
    if swizzled and (a.dtype not in checks.FP8 or scales[-1].element_size() == 1):
        whole = ", each with one float32" * (len(scales) > 2)
        return (
            f"the scales are {given}; they must be swizzled and contiguous: {', or '.join(swizzled)}{whole}"
        )
    blocks = "{} and {} for 1×128 by 128×128 blocks of fp8".format(*block_shapes(len(a), b.shape[1], len(b)))
    rows = f"({len(a)}, 1) and (1, {b.shape[1]})"
    return f"the scales are {given}; they must be float32, and one number each, {rows}, or {blocks}"
