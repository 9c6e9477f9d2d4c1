"""What torch sustained on each model of GPU: cards/<GPU model>.json."""

import contextlib
from pathlib import Path
from typing import Annotated

import msgspec

from autogemm import cache
from autogemm.device import Device
from autogemm.errors import CacheError

_Rate = Annotated[float, msgspec.Meta(ge=1e-3, le=1e9)]


class Sustained(msgspec.Struct, frozen=True):
    tflops: _Rate  # of a large product in 16 bits
    gbps: _Rate  # of one that only streams its weight


_found: dict[Device, Sustained] = {}  # the cost model asks for each candidate


def load(device: Device) -> Sustained | None:
    """None until it has been measured. A cache that cannot be read is reported by those who need it."""
    if device not in _found:
        with contextlib.suppress(CacheError):
            if stored := cache.read(_path(device), lambda entry: msgspec.convert(entry.fields, Sustained)):
                _found[device] = stored
    return _found.get(device)


def save(device: Device, sustained: Sustained) -> None:
    cache.write_entry(_path(device), msgspec.structs.asdict(sustained))


def _path(device: Device) -> Path:
    return cache.root() / "cards" / f"{device.model}.json"
