"""torch's own GEMMs, from where no user can replace them.

A user may set `torch.matmul` or `F.linear` to one of our functions, which must not then call itself.
"""

import contextlib
from collections.abc import Iterator

import torch

_functions = torch._C._VariableFunctions

matmul, mm, bmm = _functions.matmul, _functions.mm, _functions.bmm
addmm, baddbmm, linear = _functions.addmm, _functions.baddbmm, torch._C._nn.linear
int_mm, grouped_mm = _functions._int_mm, _functions._grouped_mm
scaled_mm, scaled_mm_v2 = _functions._scaled_mm, _functions._scaled_mm_v2
scaled_grouped_mm = _functions._scaled_grouped_mm


@contextlib.contextmanager
def unless_refused() -> Iterator[None]:
    """torch's calls for fp8 and groups refuse many sizes, strides and devices. A plain formula follows."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, NotImplementedError, ValueError):
        return
