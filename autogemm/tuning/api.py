"""The way into the tuner."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from autogemm import dtypes, settings
from autogemm import families as registry
from autogemm.cache.results import Result
from autogemm.device import Device
from autogemm.errors import InputError, NotTunedError
from autogemm.log import warn_once
from autogemm.problem import Problem, parse_shape
from autogemm.problem.span import Span
from autogemm.tuning.machines import HERE, Machines
from autogemm.tuning.ray import machines_at
from autogemm.tuning.session import Progress, Session


def tune(
    problems: Problem | str | Iterable[Problem | str],
    *,
    effort: str | None = None,
    budget: float | None = None,
    families: str | Iterable[str] | None = None,
    ray: str | None = None,
) -> list[Result]:
    """Finds and stores the fastest verified kernel for each problem, as `autogemm tune` does.

    problems: `Problem`s, or shapes such as "16x4096x4096". The results come in the same order.
    effort:   "quick", "default" or "full". By default AUTOGEMM_EFFORT, or else "default".
    budget:   in seconds, for all together. What it leaves undone, the next call takes up.
    families: those to search, such as "cutlass,hopper". torch's own call always races.
    ray:      "auto", "local" or "HOST:PORT", to build and time on a Ray cluster. If that has several models
              of GPU, the results of one follow those of another, and `gpu` tells them apart.

    With no GPU, the best-ranked few are compiled, and no result is `measured`.
    """
    listed = [problems] if isinstance(problems, str) or not isinstance(problems, Iterable) else list(problems)
    if wrong := [item for item in listed if not isinstance(item, Problem | str)]:
        raise InputError(f"tune takes Problems, or shapes such as '16x4096x4096', not {wrong[0]!r}")
    parsed = [Problem(*parse_shape(item)) if isinstance(item, str) else item for item in listed]
    if families is not None and not isinstance(families, str) and isinstance(families, Iterable):
        families = list(families)
    _checked_effort(effort, budget)  # before a cluster is started
    registry.select(families)
    if beside := sys.modules.get("autogemm.tuning.beside.cells"):  # its tuner may hold a lock that we need
        beside.forget()
    with machines_at(ray) as where:
        targets = where.targets()
        if ray and targets[0].index is None:
            warn_once("nothing is measured: the Ray cluster has no GPU that can be used")
        work = _shares(parsed, targets)
        try:
            results = run_each(work, where, effort=effort, budget=budget, families=families)
        finally:  # only a tune that was asked for changes what runs a call
            if dispatch := sys.modules.get("autogemm.runtime.dispatch"):  # importing it would import torch
                dispatch.Gemm.forget_routes()
    return [result for each in results.values() for result in each]


def _shares(problems: Sequence[Problem], targets: Sequence[Device]) -> dict[Device, list[Span]]:
    """The work of each model of GPU. One passes over what it cannot run. What none can run is refused."""
    for problem in problems:
        if not any(_can_run(problem, device) for device in targets):
            require_support(problem, targets[0])
    return {device: [Span.exactly(x) for x in problems if _can_run(x, device)] for device in targets}


def run(
    spans: Sequence[Span],
    device: Device,
    observer: Callable[[Progress], None] = lambda _: None,
    **options: Any,
) -> list[Result]:
    """`run_each`, with its options, for one device of this machine."""
    return run_each({device: spans}, HERE, observer=lambda _, now: observer(now), **options)[device]


def run_each(
    work: Mapping[Device, Sequence[Span]],
    where: Machines,
    *,
    effort: str | None = None,
    budget: float | None = None,
    families: str | Iterable[str] | None = None,
    compile_only: bool = False,
    own_effort: str | None = None,
    every_gpu: bool = True,
    observer: Callable[[Device, Progress], None] = lambda *_: None,
) -> dict[Device, list[Result]]:
    """`tune`, for chosen devices, all at once.

    `own_effort` is one that no user can ask for. `every_gpu` shares a device's work among its model's cards.
    """
    effort = own_effort or _checked_effort(effort, budget)
    work = {device: [span.in_mode() for span in spans] for device, spans in work.items()}
    sessions = {
        device: Session(
            where.cards(device) if every_gpu else [device],
            registry.to_search(device, families),
            effort,
            budget,
            functools.partial(observer, device),
            where,
        )
        for device in work
    }
    for device, session in sessions.items():
        _require_allowed(session, work[device], device)

    def finish(device: Device) -> list[Result]:
        session, only_builds = sessions[device], compile_only or device.index is None
        return session.build(work[device]) if only_builds else session.tune(work[device])

    return {device: finish(device) for device in work} if len(work) < 2 else _together(finish, sessions)


def _together(
    finish: Callable[[Device], list[Result]], sessions: Mapping[Device, Session]
) -> dict[Device, list[Result]]:
    """An error in one, or Ctrl-C, ends them all."""
    with ThreadPoolExecutor(len(sessions), "autogemm-model") as pool:
        try:
            futures = {device: pool.submit(finish, device) for device in sessions}
            for future in as_completed(futures.values()):
                future.result()
        finally:
            for session in sessions.values():
                session.deadline.is_cancelled = True
    return {device: future.result() for device, future in futures.items()}


def _checked_effort(effort: str | None, budget: float | None) -> str:
    if budget is not None and not (isinstance(budget, int | float) and 0 < budget <= math.inf):
        raise InputError(f"budget must be a positive number of seconds, not {budget!r}")
    return settings.one_of("effort", effort or settings.effort() or "default", settings.EFFORTS)


def _require_allowed(session: Session, spans: Sequence[Span], device: Device) -> None:
    for span in spans:
        require_support(span.problem, device)
    if (mode := settings.mode()) != "tune" and (untuned := list(filter(session.goal.undone, spans))):
        raise NotTunedError(f"AUTOGEMM_MODE is {mode}, which forbids tuning {untuned[0]}; unset it to tune")


def _can_run(problem: Problem, device: Device) -> bool:
    if device.kind != "cuda" or problem.dtype not in dtypes.SCALED:
        return True
    return device.facts.has_microscaling if problem.signature.microscaling else device.facts.has_fp8


def require_support(problem: Problem, device: Device) -> None:
    if problem.signature.microscaling and not _can_run(problem, device):
        raise InputError(
            f"{device.name} ({device.arch}) has no {problem.scaling}, which needs sm_100a or later"
        )
    if not _can_run(problem, device):
        raise InputError(
            f"{device.name} ({device.arch}) has no fp8; it takes fp16, bf16, fp32, tf32 and int8"
        )
