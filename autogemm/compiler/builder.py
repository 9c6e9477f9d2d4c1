"""Builds sources into the cache: in batches, in parallel, within memory, and once across processes."""

from __future__ import annotations

import contextlib
import math
import os
import subprocess
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from autogemm import cache, occupancy, settings
from autogemm.compiler import binaries, diagnostics
from autogemm.compiler.backends import Backend, NvccBackend, TritonBackend
from autogemm.compiler.binaries import Binary
from autogemm.compiler.slots import Slots, available_gigabytes
from autogemm.device import Device
from autogemm.kernel import Failure, Source
from autogemm.log import logger
from autogemm.processes import Child

Outcome = Binary | Failure

_ATTEMPTS = 3
_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class _Job:
    key: str
    source: Source
    future: Future[Outcome] = field(default_factory=Future)


class Builder:
    """A context manager. Leaving it kills the builds that still run; finished ones stay in the cache."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._slots = Slots(settings.max_jobs(), 0.9 * available_gigabytes())
        self._pool = ThreadPoolExecutor(self._slots.jobs, thread_name_prefix="autogemm-build")
        self._backends: dict[str, Backend] = {}
        self._futures: dict[str, Future[Outcome]] = {}
        self._children: set[Child] = set()
        self._closed = threading.Event()
        self._occupancy = contextlib.ExitStack()

    def __enter__(self) -> Builder:
        self._occupancy.enter_context(occupancy.shared())
        return self

    def __exit__(self, *_: object) -> None:
        with self._occupancy:
            self._closed.set()
            for child in list(self._children):
                child.kill()
            self._pool.shutdown()

    def key(self, source: Source) -> str:
        """Raises ToolchainError where the source's compiler is missing."""
        return self._backend(source).key(source)

    def submit(self, sources: Iterable[Source]) -> list[Future[Outcome]]:
        """Starts on all that the cache lacks, those that build fastest first."""
        futures, groups = [], defaultdict(list)
        for source in sources:
            key = self.key(source)
            if key not in self._futures:
                job = _Job(key, source)
                self._futures[key] = job.future
                if not _answer_from_cache(job):
                    groups[source.compiler, source.preamble, source.flags, source.include_dirs].append(job)
            futures.append(self._futures[key])
        for jobs in sorted(groups.values(), key=lambda jobs: jobs[0].source.cost.seconds):
            for batch in self._batches(jobs):
                self._pool.submit(self._build, batch)
        return futures

    def build(self, sources: Iterable[Source]) -> list[Outcome]:
        return [future.result() for future in self.submit(sources)]

    def _backend(self, source: Source) -> Backend:
        if source.compiler not in self._backends:
            self._backends[source.compiler] = (
                NvccBackend(self._device.arch)
                if source.compiler == "nvcc"
                else TritonBackend(self._device.capability)
            )
        return self._backends[source.compiler]

    def _batches(self, jobs: list[_Job]) -> list[list[_Job]]:
        """As many files as can build at once, but never so many that each is mostly its headers."""
        cost, largest = jobs[0].source.cost, self._backend(jobs[0].source).largest_batch
        smallest = 3 if cost.seconds > 4 * cost.seconds_each else 1
        at_once = self._slots.capacity(cost.gigabytes + smallest * cost.gigabytes_each)
        size = min(max(math.ceil(len(jobs) / at_once), smallest), largest)
        return [jobs[start : start + size] for start in range(0, len(jobs), size)]

    def _build(self, jobs: list[_Job]) -> None:
        try:
            with contextlib.ExitStack() as locks:
                for key in sorted(job.key for job in jobs):  # one order, so processes cannot deadlock
                    locks.enter_context(cache.lock(key, self._stop_if_closed))
                self._compile([job for job in jobs if not _answer_from_cache(job)])
        except BaseException as error:
            for job in jobs:
                if not job.future.done():
                    job.future.set_exception(error)

    def _compile(self, jobs: list[_Job], attempt: int = 1) -> None:
        if not jobs:
            return
        sources = [job.source for job in jobs]
        backend, cost = self._backend(sources[0]), sources[0].cost
        gigabytes = cost.gigabytes + (len(jobs) - 1) * cost.gigabytes_each
        with self._slots.take(gigabytes), cache.scratch() as folder, cache.writing(folder / "build.log"):
            status, log = self._run(backend.prepare(sources, folder), folder)
            if status == 0:
                for job, binary in zip(jobs, backend.collect(sources, folder, log), strict=True):
                    _finish(job, binary)
                return
            if starved := diagnostics.was_starved(log, status):
                self._slots.shrink()
        logger().debug("a build failed:\n%s", log[:20_000])
        fault = diagnostics.toolchain_fault(log)
        error = None if starved or fault else backend.error(log)
        if error and len(jobs) > 1:
            blamed = [job for job in jobs if job.source.symbol in log]
            suspects = blamed if 0 < len(blamed) < len(jobs) else jobs[: len(jobs) // 2]
            self._compile([job for job in jobs if job not in suspects])
            self._compile(suspects)
        elif error:
            _finish(jobs[0], Failure("compile", error))
        elif starved and attempt < _ATTEMPTS:
            self._compile(jobs[::2], attempt + 1)
            self._compile(jobs[1::2], attempt + 1)
        else:
            cause = fault or f"status {status}: {diagnostics.last_line(log)}"
            for job in jobs:
                _finish(job, Failure("resources", f"the build failed: {cause}"))

    def _run(self, command: Sequence[str], folder: Path) -> tuple[int, str]:
        """Builds run at a low priority, so that the worker's launches are not held up."""
        self._stop_if_closed()
        with (folder / "build.log").open("w+", errors="replace") as log:
            environment = {**os.environ, "TMPDIR": str(folder), "LC_ALL": "C"}
            child = Child(command, cwd=folder, env=environment, stdout=log, stderr=log)
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PGRP, child.process.pid, 10)
            self._children.add(child)
            try:
                self._stop_if_closed()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.process.wait(_TIMEOUT_SECONDS)
            finally:
                self._children.discard(child)
                child.kill()
            self._stop_if_closed()
            log.seek(0)
            return child.process.returncode, log.read()

    def _stop_if_closed(self) -> None:
        if self._closed.is_set():
            raise CancelledError


def _answer_from_cache(job: _Job) -> bool:
    if outcome := binaries.load(job.key):
        job.future.set_result(outcome)
    return outcome is not None


def _finish(job: _Job, outcome: Outcome) -> None:
    if not (isinstance(outcome, Failure) and outcome.is_transient):
        binaries.save(job.key, outcome)
    job.future.set_result(outcome)
