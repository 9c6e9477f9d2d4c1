"""The later calls of a GEMM in one run of a graph. A model's layers repeat it, and need no look-up each."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from autogemm.errors import LaunchError
from autogemm.runtime import host, journal
from autogemm.runtime.dispatch import Gemm

# Takes the tensors and the outputs. False where it has done nothing, and the long way must be taken.
Repeat = Callable[[Sequence[Tensor], Sequence[Tensor]], object]

_address = Tensor.data_ptr


def repeat(
    gemm: Gemm, tensors: Sequence[Tensor], scalars: Sequence[float], outs: Sequence[Tensor], count: int
) -> Repeat | None:
    """For `count` more calls like this one, which `gemm` has just run. The tuner hears of them all now."""
    given = (*tensors, *outs)
    if (bound := gemm.bound_for(given, count)) is None:
        return None
    if (launch := bound.launch) is None:
        write = gemm.fallback.in_place

        def on_torch(tensors: Sequence[Tensor], outs: Sequence[Tensor]) -> object:
            return (write and write(tensors, outs)) or gemm.run_on_torch(tensors, scalars, outs)

        return on_torch
    is_alike, _ = host.guards(given, [[*x.shape] for x in given], [[*x.stride()] for x in given])
    saved_us = bound.saved_us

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
