"""What a call asks of torch before each launch.

The public spellings of these take several microseconds together, as much as the launch itself.
"""

from collections.abc import Callable

import torch
from torch.autograd import forward_ad

from autogemm import dtypes, settings
from autogemm.device import CPU, Device, gpus

# CPU builds of torch lack these two, and never call them.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled


def is_intercepted() -> bool:
    """Whether something records or transforms torch's operations, and would miss a launch of ours."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and not settings.forbids_tf32()


def is_capturing(device: Device) -> bool:
    return device.kind == "cuda" and torch.cuda.is_current_stream_capturing()


def device_of(where: torch.device) -> Device | None:
    if where.type == "cuda" and (where.index or 0) < len(gpus()):
        return gpus()[where.index or 0]
    return CPU if where.type == "cpu" else None


def torch_device(device: Device) -> torch.device:
    return torch.device("cpu") if device.kind == "cpu" else torch.device("cuda", device.index or 0)


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, dtypes.DTYPES[name].torch_name)
    return dtype
