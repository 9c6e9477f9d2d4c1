"""Keeps `cache prune` and `cache clear` apart from whatever is adding to the cache.

A kernel that was just built belongs to no result yet, so no look at the files can tell that it is needed.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from autogemm import cache, locks
from autogemm.errors import CacheError


def lock_path() -> Path:
    return cache.root() / "locks" / "occupancy"


@contextlib.contextmanager
def shared() -> Iterator[None]:
    """Held by any number of writers. It waits for a deletion that is under way."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(CacheError):  # a read-only cache can still be read
            stack.enter_context(_held(lambda: None, shared=True))
        yield


def exclusive() -> contextlib.AbstractContextManager[None]:
    """Held while deleting. It refuses at once, since a tune may run for hours."""

    def refuse() -> None:
        raise CacheError(f"a running tune is using {cache.root()}; try again when it has ended")

    return _held(refuse, shared=False)


def _held(while_waiting: Callable[[], None], shared: bool) -> contextlib.AbstractContextManager[None]:
    with cache.writing(path := lock_path()):
        return locks.held(path, str(cache.root()), "AUTOGEMM_CACHE_DIR", while_waiting, shared=shared)
