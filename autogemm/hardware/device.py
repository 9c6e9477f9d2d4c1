"""The devices to tune for. They are found through the CUDA driver, which is far quicker than torch."""

import ctypes
import functools
import platform
import re
from dataclasses import dataclass, replace

from autogemm.errors import InputError, LaunchError
from autogemm.hardware import driver
from autogemm.log import warn_once


@dataclass(frozen=True)
class Device:
    name: str
    arch: str  # "sm_90a", or "cpu"
    sm_count: int
    shared_memory: int  # the most bytes that one block can have
    l2_bytes: int
    bandwidth_gbs: float  # by the data sheet
    clock_ghz: float
    index: int | None = None  # CUDA's ordinal; None for a device that is not in this machine
    uuid: str = ""

    @property
    def capability(self) -> int:
        """90 for sm_90a; 0 for the CPU."""
        return int(re.sub(r"\D", "", self.arch) or 0)

    @property
    def kind(self) -> str:
        return "cpu" if self.arch == "cpu" else "cuda"

    @property
    def model(self) -> str:
        """What results are keyed by. The SM count tells a MIG slice from the whole card."""
        return re.sub(r"[^a-z0-9]+", "-", f"{self.name} {self.sm_count}sm".lower()).strip("-")


# Typical cards, which stand in for an architecture when kernels are ranked and built without a GPU.
REFERENCE = {
    device.arch: device
    for device in (
        Device("NVIDIA A100", "sm_80", 108, 163 << 10, 40 << 20, 2039, 1.41),
        Device("NVIDIA A10", "sm_86", 72, 99 << 10, 6 << 20, 600, 1.70),
        Device("NVIDIA L40S", "sm_89", 142, 99 << 10, 96 << 20, 864, 2.52),
        Device("NVIDIA H100", "sm_90a", 132, 227 << 10, 50 << 20, 3352, 1.98),
        Device("NVIDIA B200", "sm_100a", 148, 227 << 10, 126 << 20, 7672, 1.97),
    )
}
DEFAULT_ARCH = "sm_90a"

# Architectures with no typical card here borrow one that has as much shared memory.
_RELATIVES = {
    "sm_87": "sm_80",
    "sm_103a": "sm_100a",
    "sm_110a": "sm_100a",
    "sm_120a": "sm_89",
    "sm_121a": "sm_89",
}

# Served only by families of other packages that ask for it.
CPU = Device(f"CPU {platform.machine()}", "cpu", 1, 0, 1 << 20, 20, 3.0, index=0, uuid="cpu")


def parse_arch(text: str) -> str:
    """Gives "sm_90a" for "sm_90a", "sm90" or "9.0". That of a GPU here is taken even if we do not know it."""
    found = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", text.strip().lower())
    arch = _arch(int(found[1]), int(found[2])) if found else None
    known = [*REFERENCE, *_RELATIVES]
    if arch is None or not (
        arch in known or any(gpu.arch == arch and gpu.capability >= 80 for gpu in gpus())
    ):
        raise InputError(f"arch must be one of {', '.join(known)}, not {text!r}")
    return arch


def target(arch: str | None = None) -> Device:
    """The first GPU here, or the first of `arch`; failing that, a typical card that is not here."""
    arch = parse_arch(arch) if arch else None
    if gpu := next((gpu for gpu in gpus() if arch in (None, gpu.arch)), None):
        return gpu
    if arch in _RELATIVES:
        return replace(REFERENCE[_RELATIVES[arch]], name=f"NVIDIA {arch}", arch=arch)
    return REFERENCE[arch or DEFAULT_ARCH]


@functools.cache
def gpus() -> tuple[Device, ...]:
    """The visible GPUs, in CUDA's order; none, with a warning, under a broken driver. Creates no context."""
    try:
        return find_gpus()
    except LaunchError as error:
        warn_once(f"no GPU can be used: {error}")
        return ()


def find_gpus() -> tuple[Device, ...]:
    """Asks the driver afresh. Raises LaunchError where it is out of order."""
    count = ctypes.c_int()
    if driver.start():
        driver.call("cuDeviceGetCount", ctypes.byref(count))
    return tuple(replace(_query(index), index=index) for index in range(count.value))


def _query(index: int) -> Device:
    handle, name, uuid = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.call("cuDeviceGet", ctypes.byref(handle), index)
    driver.call("cuDeviceGetName", name, len(name), handle)
    driver.call("cuDeviceGetUuid_v2", uuid, handle)

    def get(attribute: driver.Attribute) -> int:
        value = ctypes.c_int()
        driver.call("cuDeviceGetAttribute", ctypes.byref(value), attribute.value, handle)
        return value.value

    at = driver.Attribute
    return Device(
        name=name.value.decode(),
        arch=_arch(get(at.CAPABILITY_MAJOR), get(at.CAPABILITY_MINOR)),
        sm_count=get(at.SM_COUNT),
        shared_memory=get(at.SHARED_MEMORY_OPT_IN),
        l2_bytes=get(at.L2_BYTES),
        bandwidth_gbs=2 * get(at.MEMORY_CLOCK_KHZ) * get(at.MEMORY_BUS_BITS) / 8e6,
        clock_ghz=get(at.CLOCK_KHZ) / 1e6,
        uuid=uuid.raw.hex(),
    )


def _arch(major: int, minor: int) -> str:
    return f"sm_{major}{minor}" + ("a" if major >= 9 else "")
