"""Tells the user why the program waits, and for how long: on stderr, or in the log if its level is set."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from autogemm import settings
from autogemm.log import logger
from autogemm.problem.span import Span

_LINE_EVERY_SECONDS = 5  # in a pipe or a file, where a line cannot be rewritten


@contextlib.contextmanager
def announced(jobs: Sequence[Span], why: str) -> Iterator[Callable[[Any], None]]:
    """Gives a function that shows a session's `Progress`."""
    logger().info("tuning %s", "; ".join(map(str, jobs)))
    stream = sys.stderr if settings.log_level() is None else None
    start = shown_at = time.monotonic()
    clear, end = ("\r\x1b[K", "") if stream and stream.isatty() else ("", "\n")

    def show(now: Any) -> None:
        nonlocal shown_at
        if not clear and time.monotonic() < shown_at + _LINE_EVERY_SECONDS:
            return
        shown_at = time.monotonic()
        text = f"{now.searched}/{now.searches} tuned, {now.built}/{now.kernels} kernels built"
        if now.searched:
            text += f", about {(shown_at - start) * (now.searches / now.searched - 1):.0f} s left"
        print(f"{clear}autogemm: {text}", end=end, file=stream, flush=True) if stream else logger().info(text)

    if stream:
        more = f" and {len(jobs) - 1} more" if jobs[1:] else ""
        print(f"autogemm: tuning {jobs[0]}{more}, {why}", file=stream, flush=True)
    try:
        yield show
    finally:
        if clear:
            print(clear, end="", file=stream, flush=True)
    logger().info("waited %.1f s for %d problems", time.monotonic() - start, len(jobs))
