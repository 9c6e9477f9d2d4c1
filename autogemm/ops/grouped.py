"""grouped_mm."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from autogemm.errors import InputError
from autogemm.ops import checks
from autogemm.ops.routing import gemm, is_ours, needs_grad
from autogemm.runtime import aten
from autogemm.runtime.recipe import Recipe


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
    """Multiplies rows `offs[g - 1]` to `offs[g]` of a (M, K) by `b[g]` (K, N), as torch._grouped_mm.

    The int32 offsets are read on the device, so a captured call can be replayed with others. Rows past
    the last offset are left unspecified. Other ranks, and calls that need gradients, go to torch.
    """
    if not is_compiling():
        checks.tensors(a=a, b=b)
        if a.dim() == 2 and b.dim() == 3:
            if offs is None:
                raise InputError("rows by a stack of matrices need offs, the row at which each group ends")
            ours = is_ours((a, b, offs)) and not needs_grad((a, b))
            if ours and (outs := _GROUPED.launch((a, b, offs))):
                return outs[0]
            _check(a, b, offs)
            return aten.grouped_mm(a, b, offs)
    return torch._grouped_mm(a, b, offs)


def _check(a: Tensor, b: Tensor, offs: Tensor) -> None:
    checks.tensors(a=a, b=b, offs=offs)
    checks.same_dtype(a=a, b=b)
    checks.product_shape(a, b)
    if a.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise InputError(f"grouped_mm takes bfloat16, float16 and float32, not {a.dtype}")
    if offs.dtype != torch.int32 or offs.shape != (len(b),):
        raise InputError(
            f"offs must hold {len(b)} int32, one for each group, not {checks.shape_of(offs)} of {offs.dtype}"
        )


_GROUPED = gemm(Recipe("grouped_mm"), _check)
