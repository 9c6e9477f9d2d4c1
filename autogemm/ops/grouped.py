"""grouped_mm."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from autogemm.errors import InputError
from autogemm.gemm.signature import Signature
from autogemm.ops import checks
from autogemm.ops.overrides import defer
from autogemm.ops.routing import gemm, is_ours, needs_grad
from autogemm.runtime import groups, stock


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None, *, bias: Tensor | None = None) -> Tensor:
    """Multiplies rows `offs[g - 1]` to `offs[g]` of a (M, K) by `b[g]` (K, N), as torch._grouped_mm.

    `bias[g]` (N,) is added to the same rows. The int32 offsets are read on the device, so a captured call
    can be replayed with others. Rows past the last offset are left unspecified. Other ranks, and calls
    that need gradients, go to torch.
    """
    tensors = (a, b) if bias is None else (a, b, bias)
    if offs is None or not is_ours((*tensors, offs)) or (a.dim(), b.dim()) != (2, 3) or needs_grad(tensors):
        return defer(grouped_mm, _composite, a, b, offs, bias=bias)
    if bias is None:
        return run(a, b, offs)
    outs = _BIASED.launch((a, b, bias, offs))
    return outs[0] if outs else _composite(a, b, offs, bias=bias)


def run(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    outs = _GROUPED.launch((a, b, offs))
    return outs[0] if outs else groups.grouped_mm(a, b, offs)


def _composite(a: Tensor, b: Tensor, offs: Tensor | None, *, bias: Tensor | None = None) -> Tensor:
    checks.tensors(a=a, b=b)
    if (a.dim(), b.dim()) != (2, 3):
        if bias is not None:
            raise InputError("a bias needs a to be (M, K), and b to be (groups, K, N)")
        return stock.grouped_mm(a, b, offs)
    if offs is None:
        raise InputError("rows by a stack of matrices need offs, the row at which each group ends")
    if bias is not None:
        _check_biased(a, b, bias, offs)
        return _composite(a, b, offs) + groups.for_each_row(bias, groups.indices_of(offs, a.shape[0]))
    _check(a, b, offs)
    if not is_compiling():
        return groups.grouped_mm(a, b, offs)
    from autogemm.ops import traced  # not at the top: it imports Dynamo

    result: Tensor = traced.grouped_mm(a, b, offs)
    return result


def _check(a: Tensor, b: Tensor, offs: Tensor) -> None:
    checks.tensors(a=a, b=b, offs=offs)
    checks.same_dtype(a=a, b=b)
    checks.product_shape(a, b)
    if a.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise InputError(f"grouped_mm takes bfloat16, float16 and float32, not {a.dtype}")
    if offs.dtype != torch.int32 or offs.shape != b.shape[:1]:
        raise InputError(
            f"offs must hold {len(b)} int32, one for each group, not {checks.shape_of(offs)} of {offs.dtype}"
        )


def _check_biased(a: Tensor, b: Tensor, bias: Tensor, offs: Tensor) -> None:
    _check(a, b, offs)
    checks.tensors(a=a, bias=bias)
    checks.same_dtype(a=a, bias=bias)
    if bias.shape != (b.shape[0], b.shape[2]):
        raise InputError(
            f"bias is {checks.shape_of(bias)}, and must be {len(b)}×{b.shape[2]}: a row for each group"
        )


_GROUPED = gemm(Signature(grouped=True), _check)
_BIASED = gemm(Signature(epilogue="acc + row0", grouped=True), _check_biased)
