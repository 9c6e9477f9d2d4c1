"""Tuning that a first call or a compile sets off. Where it cannot be done, the program goes on with torch."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from autogemm import families, settings
from autogemm.cache import binaries, store, untuned
from autogemm.cache.results import Result
from autogemm.device import Device
from autogemm.log import logger, or_torch
from autogemm.problem import Problem
from autogemm.problem.span import Span, varying_sizes
from autogemm.runtime.ranges import stored_result
from autogemm.tuning.cost import least_us

if TYPE_CHECKING:
    from autogemm.tuning.session import Progress

# Neither is tried again in this process: a model would pay for it in every layer and at every step.
_troubled: set[object] = set()  # the scopes in which the tuner itself has failed
_unfinished: set[object] = set()

_met: dict[object, Span] = {}  # for each GEMM and each size that may vary: what first calls have asked for


def first_call(problem: Problem, device: Device) -> None:
    """Tunes for a call. The first untuned size gets its own search, and a second shows which size varies."""
    with or_torch("tune"):
        span = exact = Span.exactly(problem)
        for varies in varying_sizes(problem):
            key = _scope(device), varies, store.series(problem, varies)
            before = _met.setdefault(key, exact)
            if not before.exact and getattr(problem, varies) <= before.last:
                span = before
            elif before != exact:
                span = _met[key] = Span.open_ended(problem, varies, settings.max_m())
        tune_missing([span], device, settings.budget())


def tune_missing(jobs: Iterable[Span], device: Device, budget: float | None) -> bool:
    """Tunes or records those that nothing serves, as the mode says, and tells whether all are now served.

    One that is given often counts more.
    """
    if not settings.tunes_or_records():
        return False
    with or_torch("tune"):
        scope, counts = _scope(device), Counter(jobs)
        missing = [job for job in counts if is_missing(job, device)]
        wanted = [job for job in missing if _identity(scope, job) not in _unfinished]
        if scope in _troubled or not wanted:
            return not missing
        wanted.sort(key=lambda job: -counts[job] * least_us(job.problem, device))
        try:
            if settings.mode() == "record":
                untuned.add(wanted)
            elif budget is None or budget > 0:
                _tune(wanted, device, budget)
        except Exception:
            _troubled.add(scope)
            raise
        left = [_identity(scope, job) for job in missing if is_missing(job, device)]
        _unfinished.update(left)
        return not left
    return False


def is_missing(job: Span, device: Device) -> bool:
    """Whether a size of it lacks a finished search. An exact one needs none if a wider range serves it."""
    if job.exact:
        result = stored_result(job.problem, device)
        return result is None or not result.is_finished
    allowed = families.allowed(device.kind)

    def is_usable(result: Result) -> bool:
        return binaries.can_run(result) and (
            allowed is None or not result.searched.keys().isdisjoint(allowed)
        )

    return bool(store.lacking(job, store.ranges(device.model, job), is_usable))


def _scope(device: Device) -> object:
    return settings.cache_dir(), settings.families(), settings.mode(), device


def _identity(scope: object, job: Span) -> object:
    """The same for spans that differ only in the size at which they were met."""
    return scope, job.at(job.first), job.varies, job.last, job.exact


def _tune(jobs: Sequence[Span], device: Device, budget: float | None) -> None:
    from autogemm.tuning import api  # not at the top: serving never needs the tuner

    if device.kind == "cuda":
        torch.cuda.synchronize(device.index)  # the caller's own work would disturb the timings
    with _announced(jobs) as observer:
        effort = settings.effort() or "quick"
        api.run(jobs, device, effort=effort, budget=budget, every_gpu=False, observer=observer)


@contextlib.contextmanager
def _announced(jobs: Sequence[Span]) -> Iterator[Callable[["Progress"], None]]:
    """Tells the user why the program has stopped to tune: on stderr, or in the log if its level is set."""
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
