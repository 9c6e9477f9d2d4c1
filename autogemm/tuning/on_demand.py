"""Tuning that a first call or a compile sets off. Where it cannot be done, the program goes on with torch."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from autogemm import families, settings
from autogemm.cache import tables, untuned
from autogemm.device import Device
from autogemm.log import or_torch
from autogemm.problem import Problem
from autogemm.problem.span import Size, Span
from autogemm.runtime.dispatch import stored_result
from autogemm.tuning import notice
from autogemm.tuning.cost import least_us

Job = Problem | Span  # a search at one size, or a table

# Neither is tried again in this process: a model would pay for it in every layer and at every step.
_troubled: set[object] = set()  # the scopes in which the tuner itself has failed
_unfinished: set[object] = set()

_met: dict[tuple[object, str], Job] = {}  # by a table's key: what its first calls have asked for


def first_call(problem: Problem, device: Device) -> None:
    """The first size that lacks a result gets a search of its own. A second shows which size varies."""
    with or_torch("tune"):
        job: Job = problem
        keys = {varies: (_scope(device), tables.key(problem, varies)) for varies in _may_vary(problem)}
        for varies, key in keys.items():
            before = _met.setdefault(key, problem)
            if isinstance(before, Span) and getattr(problem, varies) <= before.last:
                job = before
            elif before != problem:
                job = _met[key] = Span.open_ended(problem, varies, settings.max_m())
        tune_missing([job], device, settings.budget())


def _may_vary(problem: Problem) -> list[Size]:
    """A weight's gradient sums over the tokens; there, another M is another layer."""
    tokens: Size = "k" if problem.layout.startswith("cr") else "m"
    return [tokens, "batch"] if problem.batch > 1 and not problem.signature.grouped else [tokens]


def tune_missing(jobs: Iterable[Job], device: Device, budget: float | None) -> None:
    """Tunes or records those that nothing serves, as the mode says. One that is given often counts more."""
    if not settings.tunes_or_records():
        return
    with or_torch("tune"):
        scope, counts = _scope(device), Counter(jobs)
        wanted = [
            job for job in counts if _identity(scope, job) not in _unfinished and is_missing(job, device)
        ]
        if scope in _troubled or not wanted:
            return
        wanted.sort(key=lambda job: -counts[job] * least_us(_problem(job), device))
        try:
            if settings.mode() == "record":
                untuned.add(wanted)
            elif budget is None or budget > 0:
                _tune(wanted, device, budget)
        except Exception:
            _troubled.add(scope)
            raise
        _unfinished.update(_identity(scope, job) for job in wanted if is_missing(job, device))


def is_missing(job: Job, device: Device) -> bool:
    if isinstance(job, Problem):
        result = stored_result(job, device)
        return result is None or not result.is_finished
    table = tables.load(device.model, job.problem, job.varies)
    if table is None:
        return True
    if settings.families() and table.searched.keys().isdisjoint(families.select(device_kind=device.kind)):
        return True
    return bool(table.usable().lacks(job))


def _scope(device: Device) -> object:
    return settings.cache_dir(), settings.families(), settings.mode(), device


def _identity(scope: object, job: Job) -> object:
    """Spans that were met at different sizes are one job."""
    return scope, (job.at(job.first), job.varies, job.last) if isinstance(job, Span) else job


def _problem(job: Job) -> Problem:
    return job.problem if isinstance(job, Span) else job


def _tune(jobs: Sequence[Job], device: Device, budget: float | None) -> None:
    from autogemm.tuning import api  # not at the top: serving never needs the tuner

    if device.kind == "cuda":
        torch.cuda.synchronize(device.index)  # the caller's own work would disturb the timings
    with notice.tuning(jobs) as observer:
        api.run(
            [job for job in jobs if isinstance(job, Problem)],
            device,
            spans=[job for job in jobs if isinstance(job, Span)],
            effort=settings.effort() or "quick",
            budget=budget,
            every_gpu=False,
            observer=observer,
        )
