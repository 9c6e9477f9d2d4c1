"""Which calls are ours to launch at all, and autocast's rule for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from autogemm import families
from autogemm.runtime import host

PLAIN = (Tensor, torch.nn.Parameter)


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
