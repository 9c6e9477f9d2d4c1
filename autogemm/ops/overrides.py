"""Calls that something else has a claim on: a tracer, a mode, a tensor subclass."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function

from autogemm.runtime import invariance

_thread = threading.local()


def is_proxy(value: object) -> bool:
    return not isinstance(value, Tensor) and hasattr(value, "__torch_function__")


def is_claimed(*values: object) -> bool:
    """Whether a mode, or a proxy among these, has to be handed the function itself."""
    return not is_compiling() and (torch._C._is_torch_function_mode_enabled() or any(map(is_proxy, values)))


def hand_over(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """To the active mode, or to a proxy among the arguments."""
    proxies = list(filter(is_proxy, (*args, *kwargs.values())))
    handled: Tensor = handle_torch_function(function, proxies, *args, **kwargs)
    return handled


def defer(
    function: Callable[..., Tensor], composite: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    """Makes a call of `function` with no kernel of ours. `composite` is the same in torch's operations.

    A mode, or an object such as a torch.fx Proxy, is handed `function` itself. A tensor subclass sees the
    operations of `composite`, since those are the ones that it knows.
    """
    if is_compiling():
        return composite(*args, **kwargs)
    if is_claimed(*args, *kwargs.values()):
        return hand_over(function, *args, **kwargs)
    invariance.forbid_torch(
        args[0], f"only torch takes this call of {function.__name__}", "pass plain tensors"
    )
    if getattr(_thread, "is_deferring", False):  # a subclass has sent one of those operations back here
        with torch._C.DisableTorchFunctionSubclass():
            return composite(*args, **kwargs)
    _thread.is_deferring = True
    try:
        return composite(*args, **kwargs)
    finally:
        _thread.is_deferring = False
