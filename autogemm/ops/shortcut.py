"""Repeats the backward pass of a plain layer with no look at a layout or a table.

autograd's thread wakes with cold caches, so each line of Python there costs several times what it does
elsewhere. Of a model's many layers with one shape, only the first at each size goes the long way.
"""

from typing import NamedTuple

from torch import Tensor

from autogemm.errors import LaunchError
from autogemm.runtime import host, journal, stock
from autogemm.runtime.dispatch import Gemm
from autogemm.runtime.routes import Bound


def as_rows(x: Tensor) -> Tensor:
    """As a matrix. `is_grads_batched` cannot flatten."""
    return x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


class _Product(NamedTuple):
    bound: Bound
    sums_tokens: bool  # it is the weight's gradient

    def __call__(self, grad: Tensor, other: Tensor) -> Tensor | None:
        """None where something has changed."""
        bound, pointers = self.bound, (grad.data_ptr(), other.data_ptr())
        if (pointers[0] | pointers[1]) & 15 or 0 in pointers or not bound.holds():
            return None
        if bound.launch is None:
            return (
                stock.mm(as_rows(grad).t(), as_rows(other)) if self.sums_tokens else stock.matmul(grad, other)
            )
        out = (host.empty_cuda if grad.is_cuda else host.empty_cpu)(*bound.out)
        try:
            bound.launch((*pointers, out.data_ptr()), ())
        except LaunchError:  # the long way retires the kernel
            return None
        journal.totals.saved_us += bound.saved_us
        return out


class Shortcut:
    """For a gradient, an input and a weight just like these dense ones, for which `matmul` has just run.

    The input is None where the weight needs no gradient, and the other way round.
    """

    def __init__(self, matmul: Gemm, grad: Tensor, x: Tensor | None, weight: Tensor | None) -> None:
        given = [each for each in (grad, x, weight) if each is not None]
        self._is_alike, self._has_settings = host.exact_guards(given)
        self._modes = host.other_settings()
        of_x = weight is not None and matmul.bound_for((grad, weight))
        of_weight = x is not None and matmul.bound_for((as_rows(grad).mT, as_rows(x)))
        self._of_x, self._of_weight = of_x and _Product(of_x, False), of_weight and _Product(of_weight, True)
        self.is_open = None not in (of_x, of_weight) and len(set(map(id, given))) == len(given)

    def __call__(self, grad: Tensor, x: Tensor | None, weight: Tensor | None) -> list[Tensor | None] | None:
        """The gradients of the input and of the weight; or None, where the long way must be taken."""
        given = (grad, weight) if x is None else (grad, x) if weight is None else (grad, x, weight)
        if not (self._is_alike(*given) and self._has_settings() and host.other_settings() == self._modes):
            return None
        found: list[Tensor | None] = [None, None]
        for place, product, other in ((0, self._of_x, weight), (1, self._of_weight, x)):
            if product and other is not None:
                found[place] = product(grad, other)
                if found[place] is None:
                    return None
        return found
