"""Keeps `cache prune` and `cache clear` apart from whatever is adding to the cache.

A kernel that was just built belongs to no result yet, so no look at the files can tell that it is needed.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from autogemm import cache
from autogemm.errors import CacheError


def lock_path() -> Path:
    return cache.root() / "locks" / "occupancy"


@contextlib.contextmanager
def shared() -> Iterator[None]:
    """Held by any number of writers. It waits for a deletion that is under way."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(CacheError):  # a read-only cache can still be read
            stack.enter_context(_locked(fcntl.LOCK_SH))
        yield


def exclusive() -> contextlib.AbstractContextManager[None]:
    """Held while deleting. It refuses at once, since a tune may run for hours."""
    return _locked(fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def _locked(how: int) -> Iterator[None]:
    path = lock_path()
    with contextlib.ExitStack() as stack:
        with cache.writing(path):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, how)
            except BlockingIOError:
                raise CacheError(
                    f"a running tune is using {cache.root()}; try again when it has ended"
                ) from None
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child would keep it otherwise
        yield
