"""The few calls that autogemm makes to the CUDA driver, through ctypes."""

import contextlib
import ctypes
import enum
import functools
from collections.abc import Iterator

from autogemm.errors import LaunchError

OLDEST_CUDA = (12, 3)  # that builds our kernels
MAX_DYNAMIC_SHARED_BYTES = 8  # of CUfunction_attribute
_INVALID_CONTEXT = 201
_NO_DEVICE = 100
_RELAXED_CAPTURE = 2
_RELEASES = {12: 525, 13: 580}  # the first driver that runs what any toolkit of a major version builds
_REMEDIES = {
    34: "a toolkit's stub hides the driver; take its stubs folder out of LD_LIBRARY_PATH",
    802: "start nvidia-fabricmanager",
    803: "libcuda and the kernel module differ in version; reboot, or reinstall the driver",
    804: "take CUDA's compat folder out of LD_LIBRARY_PATH, or upgrade the driver",
}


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
    if not (entry := getattr(_library(), function, None)):
        raise LaunchError(f"the NVIDIA driver lacks {function}; upgrade it")
    if status := entry(*args):
        raise LaunchError(f"{function} failed: {error_name(status)}")


def number(function: str, *args: object) -> int:
    """What a function writes to its first argument, an int."""
    value = ctypes.c_int()
    call(function, ctypes.byref(value), *args)
    return value.value


def start() -> bool:
    """False where there is no driver or no GPU. Raises LaunchError for a driver that is out of order."""
    try:
        status = _library().cuInit(0)
    except LaunchError:
        return False
    if status not in (0, _NO_DEVICE):
        remedy = _REMEDIES.get(status, "check nvidia-smi")
        raise LaunchError(f"the NVIDIA driver does not start ({error_name(status)}): {remedy}")
    return not status


def cuda_version() -> tuple[int, int] | None:
    """The CUDA that the driver came with, as nvidia-smi shows it. It runs all of that major version."""
    try:
        version = number("cuDriverGetVersion")
    except LaunchError:
        return None
    return (version // 1000, version % 1000 // 10) if version else None


def needed_for(major: int) -> str:
    """Words for the driver that runs code from this major version of CUDA."""
    release = f" ({_RELEASES[major]} or later)" if major in _RELEASES else ""
    return f"an NVIDIA driver for CUDA {major}{release}"


def current_device() -> int:
    return number("cuCtxGetDevice")


def use_device(index: int) -> None:
    """A thread has no context until it first calls the CUDA runtime. Gives it the one that torch uses."""
    context = ctypes.c_void_p()
    call("cuCtxGetCurrent", ctypes.byref(context))
    if not context:
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), number("cuDeviceGet", index))
        call("cuCtxSetCurrent", context)


@contextlib.contextmanager
def sparing_captures() -> Iterator[None]:
    """Lets this thread query the GPU. Otherwise that would break a capture that another thread has begun."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def load(image: bytes, name: str) -> ctypes.c_void_p:
    """A cubin's function, in the current context."""
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    call("cuModuleLoadData", ctypes.byref(module), image)
    call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
    return function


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
