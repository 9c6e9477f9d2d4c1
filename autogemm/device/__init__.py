"""The devices to tune for. They are found through the CUDA driver, which is far quicker than torch."""

import ctypes
import functools
import platform
import re
from dataclasses import dataclass

from autogemm.device import driver
from autogemm.device.arch import ARCHS, DEFAULT_ARCH, OLDEST, Arch, name_of, named
from autogemm.errors import InputError, LaunchError
from autogemm.log import warn_once


@dataclass(frozen=True)
class Device:
    """A GPU that is here, or one that is only compiled for; or the CPU."""

    name: str
    arch: str  # "sm_90a", or "cpu"
    sm_count: int
    shared_memory: int  # the most bytes that one block can have
    l2_bytes: int
    bandwidth_gbs: float  # by the data sheet
    clock_ghz: float
    index: int | None = None  # CUDA's ordinal; None for a device that is not in this machine
    uuid: str = ""

    @functools.cached_property
    def facts(self) -> Arch:
        return named(self.arch)

    @property
    def capability(self) -> int:
        return self.facts.capability

    @property
    def kind(self) -> str:
        return "cpu" if self.arch == "cpu" else "cuda"

    @property
    def model(self) -> str:
        """What results are keyed by. The SM count tells a MIG slice from the whole card."""
        return re.sub(r"[^a-z0-9]+", "-", f"{self.name} {self.sm_count}sm".lower()).strip("-")


def _typical(arch: Arch) -> Device:
    card = arch.card or ARCHS[arch.relative].card
    assert card
    name = card.name if arch.card else f"NVIDIA {arch.name}"
    shared, l2 = arch.shared_kilobytes << 10, card.l2_megabytes << 20
    return Device(name, arch.name, card.sm_count, shared, l2, card.bandwidth_gbs, card.clock_ghz)


REFERENCE = {name: _typical(arch) for name, arch in ARCHS.items()}

# Served only by families of other packages that ask for it.
CPU = Device(f"CPU {platform.machine()}", "cpu", 1, 0, 1 << 20, 20, 3.0, index=0, uuid="cpu")


def parse_arch(text: str) -> str:
    """Gives "sm_90a" for "sm_90a", "sm90" or "9.0". That of a GPU here is taken even if we do not know it."""
    found = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", text.strip().lower())
    arch = name_of(int(found[1]), int(found[2])) if found else None
    if arch is None or not (
        arch in ARCHS or any(gpu.arch == arch and gpu.capability >= OLDEST for gpu in gpus())
    ):
        raise InputError(f"arch must be one of {', '.join(ARCHS)}, not {text!r}")
    return arch


def target(arch: str | None = None) -> Device:
    """The first GPU here, or the first of `arch`; failing that, a typical card that is not here."""
    arch = parse_arch(arch) if arch else None
    return next((gpu for gpu in gpus() if arch in (None, gpu.arch)), None) or REFERENCE[arch or DEFAULT_ARCH]


@functools.cache
def gpus() -> tuple[Device, ...]:
    """The visible GPUs, in CUDA's order; none, with a warning, under a broken driver. Creates no context."""
    try:
        found = find_gpus()
    except LaunchError as error:
        warn_once(f"no GPU can be used: {error}")
        return ()
    for gpu in found:
        if gpu.arch not in ARCHS and gpu.capability >= OLDEST:
            warn_once(
                f"this release of autogemm does not know {gpu.name} ({gpu.arch}). It gets cuBLASLt's kernels "
                f"and portable ones with the instructions of {gpu.facts.portable.name}; upgrade for its own"
            )
    return found


def find_gpus() -> tuple[Device, ...]:
    """Asks the driver afresh. Raises LaunchError where it is out of order."""
    return tuple(map(_query, range(driver.number("cuDeviceGetCount")))) if driver.start() else ()


def _query(index: int) -> Device:
    handle = driver.number("cuDeviceGet", index)
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.call("cuDeviceGetName", name, len(name), handle)
    driver.call("cuDeviceGetUuid_v2", uuid, handle)

    def get(attribute: driver.Attribute) -> int:
        return driver.number("cuDeviceGetAttribute", attribute.value, handle)

    at = driver.Attribute
    return Device(
        name=name.value.decode(),
        arch=name_of(get(at.CAPABILITY_MAJOR), get(at.CAPABILITY_MINOR)),
        sm_count=get(at.SM_COUNT),
        shared_memory=get(at.SHARED_MEMORY_OPT_IN),
        l2_bytes=get(at.L2_BYTES),
        bandwidth_gbs=2 * get(at.MEMORY_CLOCK_KHZ) * get(at.MEMORY_BUS_BITS) / 8e6,
        clock_ghz=get(at.CLOCK_KHZ) / 1e6,
        index=index,
        uuid=uuid.raw.hex(),
    )
