"""Folders to build in. A build is killed when its program ends, so the next one clears up after it."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from autogemm.cache import locks, root, writing

_LOCK = "lock"


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    parent = root() / "scratch"
    for lock in parent.glob(f"tmp{'?' * 8}/{_LOCK}"):
        if locks.holder_has_died(lock):
            shutil.rmtree(lock.parent, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        with writing(parent / "build"):
            own = Path(
                stack.enter_context(tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True))
            )
            stack.enter_context(locks.file(own / _LOCK))
            (work := own / "work").mkdir()
        yield work
