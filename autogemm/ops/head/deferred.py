"""Logits that are never computed. Code that is written for a tensor leads them to their loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from autogemm.errors import InputError
from autogemm.ops.eligibility import autocast
from autogemm.ops.head import linear_cross_entropy


class LogitsNeededError(InputError, AttributeError):
    """The logits meet something that `linear_cross_entropy` cannot do."""


@dataclass(frozen=True, eq=False)
class DeferredLogits:
    """Stands for `scale * F.linear(x, weight, bias)`; with a `cap`, for `cap * tanh()` of that.

    What selects or reshapes its rows is done to those of x.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None

    @staticmethod
    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> "DeferredLogits":
        x, weight, bias = autocast((x, weight, bias))
        return DeferredLogits(x, weight, bias, x.dtype)

    def cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """Takes the arguments of torch's."""
        if self.ndim != 2 or any(each is not None for each in (weight, size_average, reduce)):
            _refuse("a cross-entropy with class weights or more dimensions")
        x, bias = self.x, self.bias
        if self.factor != 1:
            x, bias = x * self.factor, None if bias is None else bias * self.factor
        with torch.autocast(x.device.type, enabled=False):
            return linear_cross_entropy(
                *(x, self.weight, target, bias),
                ignore_index=ignore_index,
                reduction=reduction,
                label_smoothing=label_smoothing,
                softcap=self.cap,
            )

    @property
    def factor(self) -> float:
        """Of the logits, before the cap as `linear_cross_entropy` takes it."""
        factor = self.scale * (self.cap or 1)
        return 1 if abs(factor - 1) < 1e-12 else factor

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.x.shape[:-1], self.weight.shape[0]))

    @property
    def ndim(self) -> int:
        return self.x.dim()

    @property
    def device(self) -> torch.device:
        return self.x.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "DeferredLogits":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "DeferredLogits":
        like = self.x.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        if like.device != self.device or like.dtype not in (self.x.dtype, torch.float32):
            _refuse(f"a move to {like.dtype} on {like.device}")
        return replace(self, dtype=like.dtype)

    def reshape(self, *shape: Any) -> "DeferredLogits":
        sizes = shape[0] if isinstance(shape[0], tuple | list) else shape
        if len(sizes) != 2 or (sizes[1] != self.shape[-1] and sizes[0] != math.prod(self.shape[:-1])):
            _refuse("a new shape that is not (rows, classes)")
        return self.flatten(0, -2)

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "DeferredLogits":
        if start_dim != 0 or end_dim not in (-2, self.ndim - 2):
            _refuse("a new shape that is not (rows, classes)")
        return replace(self, x=self.x.flatten(0, -2))

    def __getitem__(self, index: Any) -> "DeferredLogits":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is ... or isinstance(part, slice) for part in parts):
            _refuse("an index other than slices")
        if (... in parts or len(parts) == self.ndim) and parts[-1] not in (..., slice(None)):
            _refuse("a slice of their classes")
        return replace(self, x=self.x[index])

    def __mul__(self, factor: Any) -> "DeferredLogits":
        if not (isinstance(factor, int | float) and 0 < factor < math.inf):
            _refuse("a factor other than a positive number")
        return replace(self, cap=self.cap * factor) if self.cap else replace(self, scale=self.scale * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "DeferredLogits":
        return self * (divisor and 1 / divisor if isinstance(divisor, int | float) else None)

    def tanh(self) -> "DeferredLogits":
        return _refuse("a second tanh") if self.cap else replace(self, cap=1.0)

    def float(self) -> "DeferredLogits":
        return replace(self, dtype=torch.float32)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.tanh, functional.cross_entropy) and args and isinstance(args[0], cls):
            return getattr(args[0], function.__name__)(*args[1:], **(kwargs or {}))
        return _refuse(function.__name__)

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(name)

    def _arithmetic(self, *_: object) -> NoReturn:
        _refuse("a sum or an assignment")

    __add__ = __radd__ = __sub__ = __setitem__ = _arithmetic


def _refuse(use: str) -> NoReturn:
    raise LogitsNeededError(f"this model needs its logits, for {use}; train it without autogemm.fuse_loss")
