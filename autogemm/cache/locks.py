"""Locks between processes. The system drops one when its holder dies, so none is ever stale."""

import contextlib
import errno
import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from autogemm.cache.files import root, writing
from autogemm.device import Device
from autogemm.errors import CacheError
from autogemm.log import warn_once

PATIENCE_SECONDS = 20
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EBADF)

Waiting = Callable[[], None]  # called now and then while another holds the lock; it may raise to give up


def entry(key: str, while_waiting: Waiting = lambda: None) -> AbstractContextManager[None]:
    """Excludes other threads and processes from making the cache's entry `key`."""
    return _in_cache(f"{key}.lock", while_waiting)


def gpu(device: Device, while_waiting: Waiting = lambda: None) -> AbstractContextManager[None]:
    """Held by whoever times on this GPU. All users share a card, so the lock is not in the cache."""
    path = Path(tempfile.gettempdir()) / f"autogemm-{device.uuid}.lock"
    return _held(path, device.name, "TMPDIR", while_waiting, mode=0o666)


@contextlib.contextmanager
def adding() -> Iterator[None]:
    """Held by all who add to the cache: a kernel that was just built is in no result yet, but is needed."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(CacheError):  # a read-only cache can still be read
            stack.enter_context(_in_cache("occupancy", lambda: None, shared=True))
        yield


def deleting() -> AbstractContextManager[None]:
    """Excludes all who add. It refuses at once, since a tune may run for hours."""

    def refuse() -> None:
        raise CacheError(f"a running tune is using {root()}; try again when it has ended")

    return _in_cache("occupancy", refuse)


def _in_cache(name: str, while_waiting: Waiting, shared: bool = False) -> AbstractContextManager[None]:
    with writing(path := root() / "locks" / name):
        return _held(path, str(root()), "AUTOGEMM_CACHE_DIR", while_waiting, shared=shared)


@contextlib.contextmanager
def _held(
    path: Path, what: str, setting: str, while_waiting: Waiting, *, shared: bool = False, mode: int = 0o644
) -> Iterator[None]:
    """Holds `path` for the use of `what`. `setting` moves it.

    Not a filelock, which has no shared mode and refuses a file that another user has made.
    """
    with contextlib.ExitStack() as stack:
        try:
            descriptor = _open(path, mode)
            stack.callback(os.close, descriptor)
            started = time.monotonic()
            while not _take(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
                while_waiting()
                if time.monotonic() - started > PATIENCE_SECONDS:
                    warn_once(
                        f"waiting for another tune that uses {what}; if it is suspended, resume or end it"
                    )
                time.sleep(0.02)
        except OSError as error:
            cause = "its file system has no locks" if error.errno in _NO_LOCKS_HERE else error.strerror
            raise CacheError(f"cannot lock {path}: {cause}; set {setting} to a local folder") from error
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child would keep it otherwise
        yield


def _open(path: Path, mode: int) -> int:
    """For writing where that is allowed, since NFS gives an exclusive lock to no reader."""
    with contextlib.suppress(FileExistsError), path.open("x") as made:
        os.fchmod(made.fileno(), mode)
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    return os.open(path, flags | (os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY))


def _take(descriptor: int, how: int) -> bool:
    try:
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
