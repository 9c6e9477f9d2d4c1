"""Which calls are ours to launch, autocast's rule for them, and how a mode or a subclass gets the others."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function

from autogemm import families
from autogemm.runtime import host, invariance

PLAIN = (Tensor, torch.nn.Parameter)

_thread = threading.local()


def is_ours(tensors: Sequence[Tensor]) -> bool:
    """Whether these are plain tensors on a device with a family, and no tracer or transform is at work."""
    if is_compiling() or host.is_intercepted():
        return False
    for tensor in tensors:
        if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
            return False
    first = tensors[0]
    return first.is_cuda or (first.is_cpu and _serves_cpu())


def _serves_cpu() -> bool:
    return any(family.device_kind == "cpu" for family in families.registry().values())


def autocast(tensors: Sequence[Any]) -> Sequence[Any]:
    """Casts the arguments of a GEMM, as torch does under autocast."""
    kind = tensors[0].device.type if isinstance(tensors[0], Tensor) else "meta"
    if kind not in ("cuda", "cpu") or not torch.is_autocast_enabled(kind):
        return tensors
    dtype, eligible = torch.get_autocast_dtype(kind), (torch.float32, torch.float16, torch.bfloat16)
    return [t.to(dtype) if isinstance(t, Tensor) and t.dtype in eligible else t for t in tensors]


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
