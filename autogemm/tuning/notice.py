"""Tells the user why a program has stopped to tune."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from autogemm import settings
from autogemm.log import logger

if TYPE_CHECKING:
    from autogemm.tuning.session import Progress


@contextlib.contextmanager
def tuning(jobs: Sequence[object]) -> Iterator[Callable[["Progress"], None]]:
    """A line on stderr, and progress if that is a terminal. Where a log level is set, only the log speaks."""
    logger().info("tuning %s", "; ".join(map(str, jobs)))
    stream = sys.stderr if settings.log_level() is None else None
    is_live, start = bool(stream and stream.isatty()), time.monotonic()

    def show(now: "Progress") -> None:
        if is_live:
            counts = f"{now.searched}/{now.searches} tuned, {now.built}/{now.kernels} kernels built"
            print(f"\r\x1b[Kautogemm: {counts}, {now.timed} timed", end="", file=stream, flush=True)

    if stream:
        more = f" and {len(jobs) - 1} more" if jobs[1:] else ""
        print(f"autogemm: tuning {jobs[0]}{more}, once for this cache", file=stream, flush=True)
    try:
        yield show
    finally:
        if is_live:
            print("\r\x1b[K", end="", file=stream, flush=True)
    logger().info("tuned %d problems in %.1f s", len(jobs), time.monotonic() - start)
