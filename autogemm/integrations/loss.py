"""`fuse_loss`: a model of transformers' trains by its own loss code, on logits that are never computed."""

import dataclasses
import functools
import inspect
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.compiler import is_compiling

from autogemm.errors import InputError
from autogemm.integrations.accelerated import layers
from autogemm.log import warn_once
from autogemm.ops.head.deferred import DeferredLogits

M = TypeVar("M", bound=nn.Module)


def fuse_loss(model: M) -> M:
    """Has a language model's training steps use `linear_cross_entropy`, in place. It returns the model.

    In training mode, a call with `labels=` then returns None for its logits. All other calls are as before.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    owner = next(filter(_has_head_and_loss, reversed(modules)), None)  # the innermost, as within PEFT's
    if owner is None:
        raise InputError(f"fuse_loss takes a language model with an output head, not {type(model).__name__}")
    if layers.has_replaced_forward(owner) and not isinstance(owner, FusedLoss):
        raise InputError("the model's forward has been replaced; call fuse_loss before what does that")
    head = owner.get_output_embeddings()  # type: ignore[operator]
    own: Any = type(head).__bases__[1] if isinstance(head, layers.Linear) else type(head)
    if own.forward is not nn.Linear.forward:
        raise InputError(
            f"fuse_loss takes a head that is a plain nn.Linear, not {own.__module__}.{own.__name__}"
        )
    layers.become(head, Head, own)
    layers.become(owner, FusedLoss)
    return model


def _has_head_and_loss(module: Any) -> bool:
    has_head = hasattr(type(module), "get_output_embeddings") and module.get_output_embeddings() is not None
    return has_head and "labels" in inspect.signature(module.forward).parameters


class FusedLoss(layers.Mixin):
    def __init_subclass__(cls) -> None:
        """Trainer reads the signature of `forward`, to know which columns of its data to pass."""
        super().__init_subclass__()
        if "_their_forward" not in vars(cls):  # a further subclass, such as FSDP2's
            return

        @functools.wraps(cls._their_forward)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return _forward(self, cls._their_forward, args, kwargs)

        cls.forward = forward


def _forward(model: Any, theirs: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    head = model.get_output_embeddings()
    if not model.training or kwargs.get("labels") is None or not _can_defer(head):
        return theirs(model, *args, **kwargs)
    head.is_deferred, forward = True, functools.partial(theirs, model, *args, **kwargs)
    try:
        output = forward() if is_compiling() else layers.at_once(forward)
    finally:
        head.is_deferred = False
    if isinstance(output, tuple):
        return tuple(None if isinstance(each, DeferredLogits) else each for each in output)
    return dataclasses.replace(output, logits=None)


def _can_defer(head: nn.Module) -> bool:
    """Whether a call of it is still one GEMM. Adapters, sharding and offloading may come later."""
    is_plain = isinstance(head, Head) and not layers.is_watched(head)
    if not (is_plain or is_compiling()):
        warn_once("fuse_loss does nothing, since the model's head has a hook or has been replaced")
    return is_plain


class Head(layers.Linear):
    is_deferred = False

    def forward(self, input: Tensor) -> Any:
        return DeferredLogits.linear(input, *self.operands()) if self.is_deferred else super().forward(input)
