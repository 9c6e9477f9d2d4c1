"""Locks between processes. The system drops one when its holder dies, so none is ever stale."""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from autogemm.errors import CacheError
from autogemm.log import warn_once

PATIENCE_SECONDS = 20
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EBADF)


@contextlib.contextmanager
def held(
    path: Path,
    what: str,
    setting: str,
    while_waiting: Callable[[], None],
    *,
    shared: bool = False,
    mode: int = 0o644,
) -> Iterator[None]:
    """Holds `path` for the use of `what`. `setting` moves it. `while_waiting` may raise to give up.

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
