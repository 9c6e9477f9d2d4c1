"""All that is kept on disk: binaries, tables and races, and the bundles that carry them elsewhere.

An entry is one file, written aside and renamed into place, under a lock for its key. That holds on NFS
too. No entry holds an absolute path, so a cache can be moved.
"""

import contextlib
import grp
import json
import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from autogemm import settings
from autogemm.errors import CacheError
from autogemm.log import warn_once

FORMAT = 2
ASIDE = r"\.(\w{8}|\w{32})\.tmp"  # the name of a file while it is written

T = TypeVar("T")


def root() -> Path:
    """The cache folder, which need not exist yet."""
    path = settings.cache_dir()
    try:
        if not stat.S_ISDIR((status := path.stat()).st_mode):
            raise CacheError(f"the cache {path} is not a folder; move it, or set AUTOGEMM_CACHE_DIR")
    except FileNotFoundError:
        return path
    except OSError as error:
        raise CacheError(f"cannot open the cache {path}: {error.strerror}; set AUTOGEMM_CACHE_DIR") from None
    require_private(path, status)
    return path


def require_private(path: Path, status: os.stat_result | None = None) -> None:
    """The cache holds code that we run, so whoever can write to it can act as this user."""
    status = status or path.stat()
    if status.st_uid not in (0, os.geteuid()):
        raise CacheError(
            f"{path} belongs to another user, and holds code; set AUTOGEMM_CACHE_DIR to your own"
        )
    if status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)):
        raise CacheError(f"other users can write to {path}, which holds code; run: chmod -R go-w {path}")


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of one, and make new folders writable to it."""
    try:
        return gid == os.getegid() == os.geteuid() and not grp.getgrgid(gid).gr_mem
    except KeyError:
        return False


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes the folder of `path`, and turns a full disk or a read-only cache into a clear error."""
    try:
        for folder in reversed(path.parents):
            if not folder.is_dir():
                folder.mkdir(mode=0o755, exist_ok=True)  # one by one: `parents=True` ignores the mode
        yield
    except OSError as error:
        raise CacheError(
            f"cannot write {path}: {error.strerror or error}; mend that, or set AUTOGEMM_CACHE_DIR"
        ) from error


def write_bytes(path: Path, content: bytes, is_a_copy: bool = False) -> None:
    """Readers see the old file or the new one, whole, even if this process is killed.

    Only a copy may be lost to a power cut, which spares it the wait for the disk.
    """
    with writing(path):
        descriptor, aside = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fchmod(descriptor, 0o644)
                if not is_a_copy:
                    os.fsync(descriptor)
            os.replace(aside, path)
        finally:
            Path(aside).unlink(missing_ok=True)


def entry_of(data: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **data}, separators=(",", ":")).encode()


def write_entry(path: Path, data: Mapping[str, Any]) -> None:
    write_bytes(path, entry_of(data))


class Version(NamedTuple):
    """What changes whenever a file does, or the names in a folder."""

    inode: int
    size: int
    changed_ns: int
    is_file: bool


def version(path: Path | str) -> Version | None:
    """None where there is no such file or folder."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Version(status.st_ino, status.st_size, status.st_ctime_ns, stat.S_ISREG(status.st_mode))


class Entry(NamedTuple):
    """One JSON file of a cache or a bundle."""

    format: int
    fields: dict[str, Any]
    content: bytes

    @classmethod
    def parse(cls, content: bytes, name: str, remedy: str = "upgrade") -> "Entry":
        """Raises ValueError for one that is damaged, and CacheError for one from a later release."""
        try:
            fields = msgspec.json.decode(content, type=dict)
            format = int(fields.pop("format"))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"{name} is not autogemm's") from None
        if format > FORMAT:
            raise CacheError(f"{name} has format {format}, from a later autogemm; {remedy}")
        return cls(format, fields, content)


def read(path: Path, decode: Callable[[Entry], T]) -> T | None:
    """None where the entry is missing or damaged, or `decode` fails for what it holds."""
    try:
        return decode(Entry.parse(path.read_bytes(), str(path), "upgrade, or use another cache"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise CacheError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, LookupError, RecursionError):
        warn_once(f"{path} is damaged, and will be made again when it is needed")
        return None


def read_entry(path: Path) -> dict[str, Any] | None:
    return read(path, lambda entry: entry.fields)


def remembered(tool: str, key: str, ask: Callable[[], str]) -> str:
    """A tool's version or digest, which is slow to ask for. A cache that is read-only asks every time."""
    note = root() / "toolchains" / f"{key}.json"
    if tool not in (entry := read_entry(note) or {}):
        entry = {tool: ask()}
        with contextlib.suppress(CacheError):
            write_entry(note, entry)
    return str(entry[tool])
