"""Admits build jobs while there are cores and memory for them."""

import contextlib
import threading
from collections.abc import Iterator


class Admission:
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
