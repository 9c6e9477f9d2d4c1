"""The calls of a GEMM in one run of a graph. A model's layers repeat it, and need no look-up each."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from autogemm.errors import LaunchError
from autogemm.runtime import host, journal
from autogemm.runtime.routes import Bound

# Takes the tensors and the outputs. False where it has done nothing, and the long way must be taken.
Repeat = Callable[[Sequence[Tensor], Sequence[Tensor]], bool]

_address = Tensor.data_ptr


def repeated_launch(bound: Bound, given: Sequence[Tensor], scalars: Sequence[float]) -> Repeat:
    """Launches the kernel of `bound` on tensors and outputs that are just like those `given`."""
    (is_alike, _), launch, saved_us = host.exact_guards(given), bound.launch, bound.saved_us
    assert launch

    def on_kernel(tensors: Sequence[Tensor], outs: Sequence[Tensor]) -> bool:
        given = (*tensors, *outs)
        if not is_alike(*given):
            return False
        pointers = list(map(_address, given))
        if math.gcd(16, *pointers) != 16 or 0 in pointers:
            return False
        try:
            launch(pointers, scalars)
        except LaunchError:  # the long way retires the kernel
            return False
        journal.totals.saved_us += saved_us
        return True

    return on_kernel
