"""Builds sources into the cache: in batches, in parallel, within memory, and once across processes."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from autogemm import cache, settings
from autogemm.cache import binaries, locks, scratch
from autogemm.cache.binaries import Binary
from autogemm.compiler import backends, diagnostics
from autogemm.compiler.admission import Admission
from autogemm.device import Device
from autogemm.device.memory import available_gigabytes
from autogemm.errors import ToolchainError
from autogemm.kernel import Failure, Source, digest
from autogemm.log import logger

Outcome = Binary | Failure

_ATTEMPTS = 3


@dataclass(frozen=True)
class Job:
    key: str
    source: Source
    future: Future[Outcome] = field(default_factory=Future)

    def finish(self, outcome: Outcome) -> None:
        if not (isinstance(outcome, Failure) and outcome.is_transient):
            binaries.save(self.key, outcome)
        self.future.set_result(outcome)


class Builder:
    """A context manager. Leaving it kills the builds that still run; finished ones stay in the cache.

    The machine's trouble is never stored. Where it lacks memory or disk for a build, the outcome is a
    transient Failure. Where it can build nothing of the kind, a future raises ToolchainError or CacheError.
    """

    _STEP = "build"  # what a job's lock is for

    def __init__(self, device: Device, admission: Admission | None = None) -> None:
        self._device = device
        self._admission = admission or Admission(settings.max_jobs(), 0.9 * available_gigabytes())
        self._pool = ThreadPoolExecutor(self._admission.jobs, thread_name_prefix="autogemm-build")
        self._backend = functools.cache(lambda compiler: backends.for_compiler(compiler, device))
        self._futures: dict[str, Future[Outcome]] = {}
        self._closed = threading.Event()
        self._adding = contextlib.ExitStack()

    def __enter__(self) -> Builder:
        self._adding.enter_context(locks.adding())
        return self

    def __exit__(self, *_: object) -> None:
        with self._adding:
            self._closed.set()
            self._pool.shutdown()

    def key(self, source: Source) -> str:
        """Raises ToolchainError where the source's compiler is missing, or its headers cannot be read."""
        try:
            return self._backend(source.compiler).key(source)
        except OSError as error:
            raise ToolchainError(f"cannot read the toolchain: {error}; mend or reinstall that") from error

    def submit(self, sources: Iterable[Source]) -> list[Future[Outcome]]:
        """Starts on all that the cache lacks, those that build fastest first."""
        futures, groups = [], defaultdict(list)
        for source in sources:
            key = self.key(source)
            if key not in self._futures:
                job = Job(key, source)
                self._futures[key] = job.future
                if not _answer_from_cache(job):
                    groups[source.compiler, source.preamble, source.flags, source.include_dirs].append(job)
            futures.append(self._futures[key])
        for jobs in sorted(groups.values(), key=lambda jobs: jobs[0].source.cost.seconds):
            for batch in self._batches(jobs):
                self._pool.submit(self._build, batch)
        return futures

    def _batches(self, jobs: list[Job]) -> list[list[Job]]:
        """As many files as can build at once, but never so many that each is mostly its headers.

        The jobs that are ahead of these count too: behind a queue, fewer files end sooner.
        """
        cost, largest = jobs[0].source.cost, self._backend(jobs[0].source.compiler).largest_batch
        smallest = 3 if cost.seconds > 4 * cost.seconds_each else 1
        at_once = self._admission.capacity(cost.gigabytes + smallest * cost.gigabytes_each)
        queued = len(jobs) if smallest > 1 else sum(not future.done() for future in self._futures.values())
        size = min(max(math.ceil(queued / at_once), smallest), largest)
        return [jobs[start : start + size] for start in range(0, len(jobs), size)]

    def _build(self, jobs: list[Job]) -> None:
        try:
            with contextlib.ExitStack() as held:
                for key in sorted(job.key for job in jobs):  # one order, so processes cannot deadlock
                    held.enter_context(locks.entry(digest(self._STEP, key), self._stop_if_closed))
                if unbuilt := [job for job in jobs if not _answer_from_cache(job)]:
                    self._make(unbuilt)
        except BaseException as error:
            for job in jobs:
                if not job.future.done():
                    job.future.set_exception(error)

    def _make(self, jobs: list[Job]) -> None:
        """Finishes each of one batch, or raises."""
        if rejected := self._compile(jobs):
            self._require_control([job.source for job, _ in rejected])
        for job, detail in rejected:
            job.finish(Failure("compile", detail))

    def _compile(self, jobs: list[Job], attempt: int = 1) -> list[tuple[Job, str]]:
        """Finishes the jobs, except those that the compiler rejects: it gives them, each with its error."""
        if not jobs:
            return []
        sources = [job.source for job in jobs]
        backend = self._backend(sources[0].compiler)
        with self._workplace(sources) as folder:
            status, log = backends.build(backend, sources, folder, self._stop_if_closed)
            if status == 0:
                for job, binary in zip(jobs, backend.collect(sources, folder, log), strict=True):
                    job.finish(binary)
                return []
            if starved := diagnostics.was_starved(log, status):
                self._admission.shrink()
        logger().debug("a build failed:\n%s", log[:20_000])
        if starved and attempt < _ATTEMPTS:
            return self._compile(jobs[::2], attempt + 1) + self._compile(jobs[1::2], attempt + 1)
        if not starved and diagnostics.toolchain_fault(log):
            raise diagnostics.broken_machine(sources[0].compiler, log, status)
        error = None if starved else diagnostics.first_error(log)
        if error and len(jobs) == 1:
            return [(jobs[0], error)]
        blamed = [job for job in jobs if job.source.symbol in log]
        if not (starved or (error and blamed)):
            self._require_control(sources)  # before a search for a culprit that may not exist
        if error:
            suspects = blamed if 0 < len(blamed) < len(jobs) else jobs[: len(jobs) // 2]
            return self._compile([job for job in jobs if job not in suspects]) + self._compile(suspects)
        for job in jobs:
            cause = f"status {status}: {diagnostics.last_line(log)}"
            job.finish(Failure("resources", f"the build failed: {cause}"))
        return []

    def _require_control(self, sources: Sequence[Source]) -> None:
        """Raises ToolchainError unless the headers and flags of `sources` build with no kernel in them."""
        backend = self._backend(sources[0].compiler)
        control = backend.control(sources)
        with self._workplace([control]) as folder:
            status, log = backends.build(backend, [control], folder, self._stop_if_closed)
        if status:
            raise diagnostics.broken_machine(control.compiler, log, status)

    @contextlib.contextmanager
    def _workplace(self, sources: Sequence[Source]) -> Iterator[Path]:
        """A share of the cores and memory, and a folder. An OSError within becomes a CacheError."""
        gigabytes = gigabytes_for(sources)
        with self._admission.take(gigabytes), scratch.folder() as folder, cache.writing(folder / "build.log"):
            self._stop_if_closed()
            yield folder

    def _stop_if_closed(self) -> None:
        if self._closed.is_set():
            raise CancelledError


def _answer_from_cache(job: Job) -> bool:
    if outcome := binaries.load(job.key):
        job.future.set_result(outcome)
    return outcome is not None


def gigabytes_for(sources: Sequence[Source]) -> float:
    """To build them in one file."""
    return sources[0].cost.gigabytes + (len(sources) - 1) * sources[0].cost.gigabytes_each
