"""Built kernels in the cache.

binaries/<key>.json names the file that holds the kernel, or the error that its build gave. Files are
named by their checksum and never change, so a library that is in use is never overwritten.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from autogemm import cache
from autogemm.cache import migrations
from autogemm.cache.results import Result
from autogemm.cache.schema import KEY
from autogemm.kernel import ABI_VERSION, Failure, digest

FILE = rf"{KEY}\.(?:so|cubin)"  # a shared library from nvcc, or a cubin from Triton
_SOURCE_SUFFIX = {".so": ".cu", ".cubin": ".py"}


@dataclass(frozen=True)
class Resources:
    """The most that any function of one kernel uses."""

    registers: int = 0
    spill_bytes: int = 0
    static_shared_bytes: int = 0
    warnings: tuple[str, ...] = ()  # ptxas's "Potential Performance Loss", such as serialised wgmma
    stack_bytes: int = 0  # spills, and any array whose index the compiler could not work out


@dataclass(frozen=True)
class Binary:
    key: str
    file: Annotated[str, msgspec.Meta(pattern=rf"\A{FILE}\Z")]
    symbol: str
    resources: Resources = field(default_factory=Resources)
    launch: dict[str, Any] = field(default_factory=dict)  # for a cubin: its block, grid and parameters
    abi: int = ABI_VERSION  # its version of the C interface

    @property
    def path(self) -> Path:
        return folder() / self.file

    @property
    def source_path(self) -> Path:
        return self.path.with_suffix(_SOURCE_SUFFIX[self.path.suffix])


def folder() -> Path:
    return cache.root() / "binaries"


def entry_path(key: str) -> Path:
    return folder() / f"{key}.json"


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def add_file(content: bytes, suffix: str, source: str) -> str:
    """Stores a library or a cubin, with its source beside it, and gives its name."""
    path = folder() / (checksum(content) + suffix)
    cache.write_bytes(path.with_suffix(_SOURCE_SUFFIX[suffix]), source.encode())
    cache.write_bytes(path, content)
    return path.name


def save(key: str, outcome: Binary | Failure) -> None:
    """Save a failure only once a control source has built, which shows the kernel to be its cause."""
    cache.write_entry(entry_path(key), encode(outcome))


def encode(outcome: Binary | Failure) -> dict[str, Any]:
    if isinstance(outcome, Failure):
        return {"failure": asdict(outcome)}
    return {**asdict(outcome), "checksum": _entry_checksum(outcome)}


def _entry_checksum(binary: Binary) -> str:
    """Covers what a launch relies on."""
    return digest(binary.file, binary.symbol, binary.launch)


def decode(key: str, fields: dict[str, Any]) -> Binary:
    """Raises ValueError for a damaged entry. Does not look at the file."""
    return msgspec.convert(fields | {"key": key}, Binary)


def load(key: str) -> Binary | Failure | None:
    """None where the kernel was never built, or its file is lost or damaged."""

    def outcome(entry: cache.Entry) -> Binary | Failure | None:
        if (fields := migrations.binary(entry)) is None:
            return None
        if "failure" in fields:
            return msgspec.convert(fields["failure"], Failure)
        binary = decode(key, fields)
        if fields.get("checksum") != _entry_checksum(binary) or not is_whole(binary.path):
            raise ValueError("a checksum differs")
        return binary

    return cache.read(entry_path(key), outcome)


def found(keys: Iterable[str | None]) -> list[Binary]:
    """The binaries that the cache has for these keys."""
    return [binary for key in keys if key and isinstance(binary := load(key), Binary)]


def is_present(key: str | None) -> bool:
    """A trial with no key needs no file."""
    return key is None or isinstance(load(key), Binary)


def can_run(result: Result) -> bool:
    """Whether the cache has what its winner needs."""
    return is_present(result.winner.binary)


_checked: set[tuple[Path, object]] = set()


def is_whole(path: Path) -> bool:
    """A truncated library would crash the loader, so each is checked before its first use."""
    try:
        identity = path, cache.version(path)
        if identity not in _checked and checksum(path.read_bytes()) == path.stem:
            _checked.add(identity)
    except OSError:
        return False
    return identity in _checked
