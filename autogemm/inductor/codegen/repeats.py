"""The calls of a GEMM in one run of a graph. A model's layers repeat it, and need no look-up each.

Inductor has laid their tensors out alike, and is trusted in that, as its own kernels trust it.
"""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from autogemm.errors import LaunchError
from autogemm.problem.signature import Signature
from autogemm.runtime import journal, stock
from autogemm.runtime.routes import Bound

# Takes what generated code passes: the tensors, any further outputs after them, and `out`.
Repeat = Callable[..., object]

_address = Tensor.data_ptr


def on_kernel(bound: Bound, arguments: int, scalars: Sequence[float], long_way: Repeat) -> Repeat:
    """Launches the kernel of `bound`, which takes so many arguments before its outputs."""
    launch, saved_us = bound.launch, bound.saved_us
    assert launch

    def repeat(*tensors: Tensor, out: Tensor) -> None:
        pointers = list(map(_address, tensors))
        pointers.insert(arguments, _address(out))
        if math.gcd(16, *pointers) == 16 and 0 not in pointers:
            try:
                launch(pointers, scalars)
            except LaunchError:
                pass  # the long way retires the kernel
            else:
                journal.totals.saved_us += saved_us
                return
        long_way(*tensors, out=out)

    return repeat


def stocks_call(signature: Signature) -> Repeat | None:
    """What stock code would call, for a layer's GEMM whose like `Fallback.in_place` has written."""
    calls: dict[str, Repeat] = {"": stock.mm, "acc + row0": _add_bias}
    return calls.get(signature.epilogue) if signature.b_count == 1 else None


def _add_bias(a: Tensor, b: Tensor, bias: Tensor, out: Tensor) -> None:
    stock.addmm(bias, a, b, out=out)
