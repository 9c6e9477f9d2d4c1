"""Tuning that a program waits for. Where it cannot be done, the program goes on with torch."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

from autogemm import families, settings
from autogemm.cache import binaries, locks, store, untuned
from autogemm.cache.results import Result
from autogemm.device import Device
from autogemm.log import or_torch
from autogemm.problem import Problem
from autogemm.problem.span import Size, Span
from autogemm.runtime import serving
from autogemm.runtime.ranges import stored_result
from autogemm.tuning.beside import link
from autogemm.tuning.beside.messages import Request
from autogemm.tuning.cost import least_us

# Neither is tried again in this process: a model would pay for it in every layer and at every step.
_troubled: set[object] = set()  # the scopes in which the tuner itself has failed
_unfinished: set[object] = set()
_has_the_gpu = ContextVar("has_the_gpu", default=False)


@contextlib.contextmanager
def holding_the_gpu(device: Device) -> Iterator[None]:
    """`locks.gpu`, for timing calls of ours. Those that lack a search go without: it would need the lock."""
    token = _has_the_gpu.set(True)
    try:
        with locks.gpu(device):
            yield
    finally:
        _has_the_gpu.reset(token)


def tune_missing(
    jobs: Iterable[Span],
    device: Device,
    budget: float | None,
    meanwhile: Callable[[], None] | None = None,
    hurries: bool = False,
) -> bool:
    """Tunes or records those that nothing serves, as the mode says, and tells whether all are now served.

    One that is given often counts more. `meanwhile` runs as the first kernels build, if any do. A caller
    that `hurries` is content with any kernel that has beaten torch, and its cell later finishes the search.
    """
    if not settings.tunes_or_records():
        return False
    with or_torch("tune"):
        scope, (missing, wanted) = _scope(device), _missing(jobs, device, hurries)
        if scope in _troubled or not wanted or _has_the_gpu.get():
            return not missing
        with noting_trouble(device):
            if settings.mode() == "record":
                untuned.add(wanted)
            elif budget is None or budget > 0:
                _tune(wanted, device, budget, meanwhile, True, hurries)
        left = [_identity(scope, job) for job in missing if is_missing(job, device, hurries)]
        _unfinished.update(left)
        return not left
    return False


def start(
    jobs: Iterable[Span], device: Device, budget: float | None, meanwhile: Callable[[], None], hurries: bool
) -> bool:
    """As `tune_missing`, but returns after `meanwhile`, and tells whether the tuner has begun.

    If so, the caller must keep off the GPU until it has called `finish`.
    """
    with or_torch("tune"):
        if may_tune(device) and budget != 0 and (wanted := _missing(jobs, device, hurries)[1]):
            with noting_trouble(device):
                _tune(wanted, device, budget, meanwhile, False, hurries)
            return True
    return False


def start_if_idle(jobs: Iterable[Span], device: Device, budget: float | None) -> None:
    """As `start`, for jobs that a later call waits for. That call asks for them, if the tuner is busy now."""
    with or_torch("tune"), noting_trouble(device), (tuner := link.to(device)).lock:
        if tuner.is_idle():
            start(jobs, device, budget, lambda: None, hurries=False)


def build_ahead(jobs: Iterable[Span], device: Device, hurries: bool) -> None:
    """Starts the builds of those that are missing, and returns at once. A budget would not bound them."""
    with or_torch("tune"):
        if may_tune(device) and settings.budget() is None and (wanted := _missing(jobs, device, hurries)[1]):
            with noting_trouble(device), (tuner := link.to(device)).lock:
                tuner.build_ahead(wanted, hurries)


def finish(device: Device) -> None:
    with or_torch("tune"), noting_trouble(device), (tuner := link.to(device)).lock:
        tuner.finish()


def _missing(jobs: Iterable[Span], device: Device, hurries: bool) -> tuple[list[Span], list[Span]]:
    """Those that nothing serves, and those of them that are worth a try, the costliest first."""
    scope, counts = _scope(device), Counter(jobs)
    missing = [job for job in counts if is_missing(job, device, hurries)]
    wanted = (job for job in missing if _identity(scope, job) not in _unfinished)
    return missing, sorted(wanted, key=lambda job: -counts[job] * least_us(job.problem, device))


def is_missing(job: Span, device: Device, hurries: bool = False) -> bool:
    """Whether a size of it lacks a finished search. An exact one needs none if a wider range serves it."""
    if job.exact:
        result = stored_result(job.problem, device)
        is_done = result and (result.is_decided if hurries else result.is_finished)
        return not (result and is_done and serving.is_thorough_enough(result))
    allowed = families.allowed(device.kind)

    def is_usable(result: Result) -> bool:
        is_searched = any(allowed is None or x in allowed for x in result.searched)
        return is_searched and serving.is_thorough_enough(result) and binaries.can_run(result)

    return bool(store.lacking(job, store.ranges(device.model, job), is_usable))


def is_new(problem: Problem, varies: Size, device: Device) -> bool:
    """Whether no search of this GEMM has come to a verdict, at any value of the size that varies."""
    table, here = store.table(device.model, problem), store.Extent.of(Span.exactly(problem))
    results = (table.get(extent) for extent in table.extents if extent.meets(here, ignoring=varies))
    return not any(result and result.is_decided and binaries.can_run(result) for result in results)


def may_tune(device: Device) -> bool:
    return settings.mode() == "tune" and settings.budget() != 0 and _scope(device) not in _troubled


@contextlib.contextmanager
def noting_trouble(device: Device) -> Iterator[None]:
    try:
        yield
    except Exception:
        _troubled.add(_scope(device))
        raise


def _scope(device: Device) -> object:
    return settings.cache_dir(), settings.families(), settings.mode(), device


def _identity(scope: object, job: Span) -> object:
    """The same for spans that differ only in the size at which they were met."""
    return scope, job.at(job.first), job.varies, job.last, job.exact


def _tune(
    jobs: Sequence[Span],
    device: Device,
    budget: float | None,
    meanwhile: Callable[[], None] | None,
    waits: bool,
    hurries: bool,
) -> None:
    """Ranks that want the same jobs start at different ones, and then find the others' done."""
    deadline, (rank, ranks) = time.monotonic() + (budget or math.inf), link.place()
    first = rank % len(jobs) if ranks >= len(jobs) else rank * len(jobs) // ranks
    jobs = [*jobs[first:], *jobs[:first]]
    with (tuner := link.to(device)).lock:
        tuner.finish(deadline)  # what it was doing beside the program
        if (left := deadline - time.monotonic()) > 0:
            is_brief = bool(serving.server and serving.server.is_brief)
            tuner.send(Request("search", jobs, True, left, hurries, is_brief=is_brief))
            if meanwhile:
                meanwhile()
            tuner.finish() if waits else tuner.pause_ahead()
