"""The few calls that autogemm makes to the CUDA driver, through ctypes."""

import ctypes
import enum
import functools

from autogemm.errors import LaunchError

MAX_DYNAMIC_SHARED_BYTES = 8  # of CUfunction_attribute
_INVALID_CONTEXT = 201


class Attribute(enum.Enum):
    """Members of CUdevice_attribute."""

    CLOCK_KHZ = 13
    SM_COUNT = 16
    MEMORY_CLOCK_KHZ = 36
    MEMORY_BUS_BITS = 37
    L2_BYTES = 38
    CAPABILITY_MAJOR = 75
    CAPABILITY_MINOR = 76
    SHARED_MEMORY_OPT_IN = 97


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise LaunchError(f"no NVIDIA driver: {error}") from None


def call(function: str, *args: object) -> None:
    status = getattr(_library(), function)(*args)
    if status:
        raise LaunchError(f"{function} failed: {error_name(status)}")


def use_device(index: int) -> None:
    """A thread has no context until it first calls the CUDA runtime. Gives it the one that torch uses."""
    context, device = ctypes.c_void_p(), ctypes.c_int()
    call("cuCtxGetCurrent", ctypes.byref(context))
    if not context:
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)


def launch(index: int, *args: object) -> None:
    """cuLaunchKernel on the current device, which is `index`."""
    if status := _library().cuLaunchKernel(*args):
        if status != _INVALID_CONTEXT:
            raise LaunchError(f"the kernel failed to launch: {error_name(status)}")
        use_device(index)
        call("cuLaunchKernel", *args)


def error_name(status: int) -> str:
    """The driver and the runtime share their error numbers."""
    name = ctypes.c_char_p()
    _library().cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"CUDA error {status}"
