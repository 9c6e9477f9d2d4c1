"""Admits build jobs while there are cores and memory for them."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_gigabytes() -> float:
    """psutil sees the host's memory, which in a container is not all ours."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or its limit is "max"
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        available = min(available, int((group / "memory.max").read_text()) - int(usage.get("anon", 0)))
    return float(available) / 2**30


def require_memory(size: int) -> None:
    """Raises MemoryError beforehand, since a process that passes a container's limit is just killed."""
    if size > available_gigabytes() * 2**30:
        raise MemoryError


class Slots:
    def __init__(self, jobs: int, gigabytes: float) -> None:
        self.jobs, self.gigabytes = jobs, gigabytes
        self._running: list[float] = []
        self._changed = threading.Condition()

    def capacity(self, gigabytes: float) -> int:
        """How many jobs of this size can run at once."""
        return max(1, min(self.jobs, int(self.gigabytes / gigabytes)))

    def shrink(self) -> None:
        """Called by a job that ran out of memory."""
        with self._changed:
            self.jobs = max(1, min(self.jobs, len(self._running) // 2))

    @contextlib.contextmanager
    def take(self, gigabytes: float) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._running or self._fits(gigabytes))
            self._running.append(gigabytes)
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(gigabytes)
                self._changed.notify_all()

    def _fits(self, gigabytes: float) -> bool:
        return len(self._running) < self.jobs and sum(self._running) + gigabytes <= self.gigabytes
