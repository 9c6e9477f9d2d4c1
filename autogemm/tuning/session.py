"""Tunes a list of spans: plans ahead, builds in the background, and keeps every GPU timing."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from autogemm.cache import locks, store
from autogemm.cache.results import Result
from autogemm.compiler.builder import Builder, Outcome
from autogemm.device import Device
from autogemm.errors import CardLostError
from autogemm.families import BaseFamily
from autogemm.problem import Problem
from autogemm.problem.span import Span
from autogemm.tuning import toolchain
from autogemm.tuning.planner import Plan, Planner, pending
from autogemm.tuning.search import Evaluator
from autogemm.tuning.shortlist import PRESETS, Effort
from autogemm.tuning.sweep import Goal, Sweep

_PLANNED_TOGETHER = 32
_RACE_RESERVE_SECONDS = 1.0


@dataclass(frozen=True)
class Progress:
    searches: int = 0  # a problem has two where a quick one goes before the wider
    searched: int = 0
    kernels: int = 0
    built: int = 0
    timed: int = 0
    problem: Problem | None = None


_Tasks = queue.Queue[tuple[Span, Plan, Goal] | None]  # None ends a GPU's thread


class _OutOfTime(Exception):
    pass


class Session:
    """One tune. `devices` are GPUs of one model. `observer` may be called from any thread.

    `builder` and `evaluator` open what builds for a device and what times on it. An evaluator is given a
    function to call while it waits, which raises when the session is over.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        families: Mapping[str, BaseFamily],
        effort: str,
        budget: float | None,
        observer: Callable[[Progress], None],
        *,
        builder: Callable[[Device], AbstractContextManager[Builder]],
        evaluator: Callable[[Device, Callable[[], None]], AbstractContextManager[Evaluator]],
    ) -> None:
        self._open_builder, self._open_evaluator = builder, evaluator
        self._devices, self._device, self._families = devices, devices[0], families
        self._deadline = time.monotonic() + (math.inf if budget is None else budget)
        self._has_fast_family = not all(family.builds_slowly for family in families.values())
        # Where every family builds slowly, "what is already built" would be nothing at all.
        effort = "default" if effort == "quick" and not self._has_fast_family else effort
        self.goal = Goal(self._device, families, effort, toolchain.current(self._device))
        self._stopped = threading.Event()
        self._observer, self._progress, self._counting = observer, Progress(), threading.Lock()
        self._watched: set[Future[Outcome]] = set()
        self._lost: set[Device] = set()
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        """From another thread. `tune` or `build` then raises CancelledError."""
        self._cancelled.set()

    def build(self, spans: Sequence[Span]) -> list[Result]:
        """Ranks and compiles, and stores nothing. Gives the ranking of each exact size.

        With a GPU here, it builds all that a search would.
        """
        preset = PRESETS[self.goal.effort]
        effort = preset.without_gpu() if self._device.index is None else preset
        results = []
        with self._open_builder(self._device) as builder:
            planner = Planner(self._device, self._families, builder)
            self._count(searches=len(spans))
            plans = []
            for chunk in _chunks(spans):  # all before any wait, so that many cores have work
                plans += self._plan(planner, chunk, self.goal, effort)
            for span, plan in zip(spans, plans, strict=True):
                while wait(pending(plan.kernels), timeout=0.1).not_done and self._has_time():
                    pass
                if span.exact:
                    ready = (each for each in plan.at(span.problem) if each.is_ready) if plan.builds else ()
                    results.append(
                        replace(self.goal.blank(span.problem), trials=tuple(x.trial() for x in ready))
                    )
                self._count(searched=1)
        return results

    def tune(self, spans: Sequence[Span]) -> list[Result]:
        """Searches what the store lacks. Gives the result of each exact size, and the ranges of other spans.

        So that a budget goes far, exact sizes get quick searches first, and wider ones after all ranges.
        """
        distinct, quick = dict.fromkeys(spans), replace(self.goal, effort="quick")
        exact = [span for span in distinct if span.exact]
        rounds = [
            (quick, exact if self._has_fast_family else []),
            (self.goal, [span for span in distinct if not span.exact]),
            (self.goal, exact if self.goal != quick else []),
        ]
        rounds = [(goal, list(filter(goal.undone, asked))) for goal, asked in rounds]
        if count := sum(len(wanted) for _, wanted in rounds):
            self._count(searches=count - (self._progress.searches - self._progress.searched))
            self._stopped.clear()
            devices = [device for device in self._devices if device not in self._lost]
            self._search_all(rounds, devices[: len(distinct)])
            if 0 < len(self._lost.intersection(devices)) < len(devices):  # the others take up its search
                return self.tune(spans)
        return [result for span in spans for result in self._best_known(span)]

    def _best_known(self, span: Span) -> list[Result]:
        if not span.exact:
            return store.ranges(self._device.model, span)
        result = self.goal.start(span.problem)
        if not result.measured:  # a search that was cut short has only screenings, which rank nothing
            result = replace(result, trials=tuple(trial for trial in result.trials if trial.failure))
        return [result.among(self._families)]

    def _search_all(self, rounds: Sequence[tuple[Goal, Sequence[Span]]], devices: Sequence[Device]) -> None:
        tasks = _Tasks()
        with (
            self._open_builder(self._device) as builder,
            ThreadPoolExecutor(len(devices), "autogemm-gpu") as pool,
        ):
            try:
                servers = [pool.submit(self._serve_until_lost, device, tasks) for device in devices]
                planner = Planner(self._device, self._families, builder)
                for goal, spans in rounds:
                    # Fast builds gain little from sharing files, and the GPU should not wait for plans.
                    is_slow = goal.effort != "quick" and all(span.exact for span in spans)
                    for chunk in _chunks(spans, _PLANNED_TOGETHER if is_slow else 1):
                        while tasks.qsize() > _PLANNED_TOGETHER and self._is_running(servers):
                            time.sleep(0.1)
                        if self._is_running(servers):
                            plans = self._plan(planner, chunk, goal, PRESETS[goal.effort])
                            for span, plan in zip(chunk, plans, strict=True):
                                tasks.put((span, plan, goal))
                for _ in servers:
                    tasks.put(None)
                while self._is_running(servers):
                    wait(servers, timeout=0.1)
                for server in servers:
                    server.result()
            finally:
                self._stopped.set()
                for _ in devices:
                    tasks.put(None)

    def _is_running(self, servers: Sequence[Future[None]]) -> bool:
        """Raises what a GPU's thread has raised."""
        finished = [server.result() for server in servers if server.done()]
        return len(finished) < len(servers) and self._has_time()

    def _plan(self, planner: Planner, spans: Sequence[Span], goal: Goal, effort: Effort) -> list[Plan]:
        """Starts the builds, and counts them. Raises where every family lacks its tools."""
        cells = [span.cells() if span.exact else goal.undone(span) for span in spans]
        plans = planner.plan(cells if self._has_time() else [[] for _ in spans], effort)
        if len(planner.missing) == len(self._families) > 0 and not any(plan.builds for plan in plans):
            raise next(iter(planner.missing.values()))
        builds = pending(planned for plan in plans for planned in plan.kernels) - self._watched
        self._watched |= builds
        self._count(kernels=len(builds))
        for build in builds:
            build.add_done_callback(lambda build: None if build.exception() else self._count(built=1))
        return plans

    def _serve_until_lost(self, device: Device, tasks: _Tasks) -> None:
        try:
            self._serve(device, tasks)
        except CardLostError:
            self._lost.add(device)

    def _serve(self, device: Device, tasks: _Tasks) -> None:
        with (
            contextlib.suppress(_OutOfTime),
            self._open_evaluator(device, self._interrupt) as evaluator,
            contextlib.suppress(_OutOfTime),  # the evaluator is sound, and may stay
        ):
            while (task := tasks.get()) and self._has_time():
                self._sweep(*task, evaluator)

    def _sweep(self, span: Span, plan: Plan, goal: Goal, evaluator: Evaluator) -> None:
        self._count(problem=span.problem)
        # Of several ranks that want one span, one tunes it, and the others find it done.
        with locks.entry(store.lock_key(self._device.model, span), self._interrupt):
            Sweep(
                span, plan, goal, evaluator, has_time=self._has_time, on_trial=lambda _: self._count(timed=1)
            ).run()
        self._count(searched=1)

    def _has_time(self) -> bool:
        """Whether to start more work. What is left is for the last race."""
        if self._stopped.is_set() or self._cancelled.is_set():
            raise CancelledError
        return time.monotonic() < self._deadline - _RACE_RESERVE_SECONDS

    def _interrupt(self) -> None:
        if not self._has_time() and time.monotonic() > self._deadline:
            raise _OutOfTime

    def _count(self, problem: Problem | None = None, **more: int) -> None:
        with self._counting:
            totals = {name: getattr(self._progress, name) + count for name, count in more.items()}
            self._progress = replace(self._progress, problem=problem or self._progress.problem, **totals)
            self._observer(self._progress)


def _chunks(spans: Sequence[Span], size: int = _PLANNED_TOGETHER) -> Iterator[Sequence[Span]]:
    return (spans[start : start + size] for start in range(0, len(spans), size))
