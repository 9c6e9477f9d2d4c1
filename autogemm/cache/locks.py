"""Locks between processes. The system drops one when its holder dies, so none is ever stale.

filelock is imported on first use, since a process that only serves takes no lock.
"""

import contextlib
import errno
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from autogemm.cache import root, writing
from autogemm.device import Device
from autogemm.errors import CacheError
from autogemm.log import warn_once

PATIENCE_SECONDS = 20
TICKET_SECONDS = 2  # a waiter that is silent for longer is dead or suspended, and is passed over
_POLL_SECONDS = 0.02
_LONGEST_HELD_SECONDS = 24 * 3600
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EBADF)
_HOLDER = re.compile(rb"process [0-9]+ on [\w.-]+")

Waiting = Callable[[], None]  # called now and then while another holds the lock; it may raise to give up


def entry(key: str, while_waiting: Waiting = lambda: None) -> AbstractContextManager[None]:
    """Excludes other threads and processes from making the cache's entry `key`."""
    with writing(path := root() / "locks" / f"{key}.lock"):
        return file(path, while_waiting)


def file(path: Path, while_waiting: Waiting = lambda: None) -> AbstractContextManager[None]:
    """Holds a lock that is somewhere in the cache."""
    return _held(path, str(root()), "AUTOGEMM_CACHE_DIR", while_waiting)


def holder_has_died(path: Path) -> bool:
    """Whether that lock is free and still signed. A holder signs it only while it has it.

    Some file systems hide one host's locks from another, so another's must also be old.
    """
    import filelock

    with contextlib.suppress(OSError), open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "rb") as lock:
        if holder := _HOLDER.match(lock.read()):
            is_old = time.time() - path.stat().st_mtime > _LONGEST_HELD_SECONDS
            is_seen = holder[0].endswith(f" on {os.uname().nodename}".encode())
            return (is_seen or is_old) and filelock.lock_descriptor(lock.fileno(), blocking=False)
    return False


def gpu(device: Device, while_waiting: Waiting = lambda: None) -> AbstractContextManager[None]:
    """Excludes all others from timing on this GPU. Waiters get it in the order in which they came.

    All users share a card, so the lock is not in the cache.
    """
    path = Path(tempfile.gettempdir()) / f"autogemm-{device.uuid}.lock"
    return _held(path, device.name, "TMPDIR", while_waiting, 0o666, path.with_suffix(".queue"))


@contextlib.contextmanager
def adding() -> Iterator[None]:
    """Keeps a prune away. A kernel that was just built is in no result yet, but is needed."""
    with contextlib.ExitStack() as stack:
        # A read-only cache can still be read.
        with contextlib.suppress(CacheError), entry("deleting"):
            stack.enter_context(_occupancy(is_exclusive=False))
        yield


@contextlib.contextmanager
def deleting() -> Iterator[None]:
    """Makes all who add wait. It refuses at once if one is at work, since a tune may run for hours."""
    with entry("deleting"), _occupancy(is_exclusive=True):
        yield


@contextlib.contextmanager
def _occupancy(is_exclusive: bool) -> Iterator[None]:
    """Takes the lock that all who add share, with no wait.

    Callers wait at `entry` instead, since SQLite reports a disk with no locks as a lock that is busy.
    """
    import sqlite3

    import filelock

    path = root() / "locks" / "occupancy"
    with contextlib.ExitStack() as stack:
        try:
            lock = filelock.ReadWriteLock(path, blocking=False, is_singleton=False)
            stack.callback(lock.close)  # unlike release, from any thread
            (lock.acquire_write if is_exclusive else lock.acquire_read)(blocking=False)
        except filelock.Timeout:
            raise CacheError(f"a running tune is using {root()}; try again when it has ended") from None
        except (OSError, RuntimeError, ValueError, sqlite3.Error) as error:
            raise CacheError(f"cannot lock {path}: {error}; delete it, or set AUTOGEMM_CACHE_DIR") from error
        yield


@contextlib.contextmanager
def _held(
    path: Path, what: str, setting: str, while_waiting: Waiting, mode: int = 0o644, queue: Path | None = None
) -> Iterator[None]:
    """Holds `path` for the use of `what`. The variable `setting` moves it.

    It locks a descriptor, since a FileLock refuses a file that another user has made.
    """
    import filelock

    with contextlib.ExitStack() as stack:
        try:
            descriptor = _open(path, mode)
            stack.callback(os.close, descriptor)
            notice_at = time.monotonic() + PATIENCE_SECONDS
            with _queued(queue) if queue else contextlib.nullcontext(lambda: True) as is_first:
                while not (is_first() and filelock.lock_descriptor(descriptor, blocking=False)):
                    while_waiting()
                    if time.monotonic() > notice_at:
                        notice_at = float("inf")
                        warn_once(
                            f"waiting for {_holder(descriptor)}, which uses {what}; "
                            "if it is suspended, resume or end it"
                        )
                    time.sleep(_POLL_SECONDS)
                stack.callback(filelock.unlock_descriptor, descriptor)  # else a forked child would keep it
        except OSError as error:
            cause = "its file system has no locks" if error.errno in _NO_LOCKS_HERE else error.strerror
            raise CacheError(f"cannot lock {path}: {cause}; set {setting} to a local folder") from error
        _sign(descriptor, f"process {os.getpid()} on {os.uname().nodename}\n")
        stack.callback(_sign, descriptor, "\n")
        yield


@contextlib.contextmanager
def _queued(folder: Path) -> Iterator[Callable[[], bool]]:
    """Joins a queue, and gives a test of whether all who came earlier have left it.

    Each waiter has a ticket there, named by when it came, which the test keeps fresh. Tickets only
    set the order: the lock excludes, whatever becomes of them.
    """
    ticket = folder / f"{time.time_ns():020}-{os.getpid()}"

    def is_first() -> bool:
        try:
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                folder.chmod(0o1777)
            ticket.touch()
            earlier = [other for other in folder.iterdir() if other.name < ticket.name]
            since = ticket.stat().st_mtime - TICKET_SECONDS
        except OSError:
            return True
        for other in earlier:
            with contextlib.suppress(OSError):  # it has just left, or is another user's to delete
                if other.lstat().st_mtime > since:
                    return False
                other.unlink()
        return True

    try:
        yield is_first
    finally:
        with contextlib.suppress(OSError):
            ticket.unlink()


def _open(path: Path, mode: int) -> int:
    """Opens a lock's file, for writing where that is allowed: NFS gives an exclusive lock to no reader."""
    with contextlib.suppress(FileExistsError), path.open("x") as made:
        os.fchmod(made.fileno(), mode)
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    return os.open(path, flags | (os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY))


def _sign(descriptor: int, holder: str) -> None:
    """Writes who holds a lock into its file, if that can be written and is no link to some other file."""
    with contextlib.suppress(OSError):
        if os.fstat(descriptor).st_nlink == 1:
            os.pwrite(descriptor, holder.encode(), 0)


def _holder(descriptor: int) -> str:
    found = _HOLDER.match(os.pread(descriptor, 200, 0))
    return found[0].decode() if found else "another tune"
