"""grouped_mm."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from autogemm.errors import InputError
from autogemm.gemm.signature import Signature
from autogemm.ops import checks
from autogemm.ops.overrides import defer
from autogemm.ops.routing import gemm, is_ours, needs_grad
from autogemm.runtime import aten, stock


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
    """Multiplies rows `offs[g - 1]` to `offs[g]` of a (M, K) by `b[g]` (K, N), as torch._grouped_mm.

    The int32 offsets are read on the device, so a captured call can be replayed with others. Rows past
    the last offset are left unspecified. Other ranks, and calls that need gradients, go to torch.
    """
    if offs is None or not is_ours((a, b, offs)) or (a.dim(), b.dim()) != (2, 3) or needs_grad((a, b)):
        return defer(grouped_mm, _composite, a, b, offs)
    return run(a, b, offs)


def run(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    outs = _GROUPED.launch((a, b, offs))
    return outs[0] if outs else aten.grouped_mm(a, b, offs)


def _composite(a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
    checks.tensors(a=a, b=b)
    if (a.dim(), b.dim()) != (2, 3):
        return stock.grouped_mm(a, b, offs)
    if offs is None:
        raise InputError("rows by a stack of matrices need offs, the row at which each group ends")
    _check(a, b, offs)
    if not is_compiling():
        return aten.grouped_mm(a, b, offs)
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


_GROUPED = gemm(Signature(grouped=True), _check)
