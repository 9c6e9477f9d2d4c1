"""Tunes a list of spans: plans ahead, builds in the background, and keeps every GPU timing."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

from autogemm.cache import locks, store
from autogemm.cache.results import Result
from autogemm.compiler.builder import Outcome
from autogemm.device import Device
from autogemm.families import BaseFamily
from autogemm.problem import Problem
from autogemm.problem.span import Span
from autogemm.settings import BRIEF
from autogemm.tuning import toolchain
from autogemm.tuning.calibration import calibrate
from autogemm.tuning.goal import Goal
from autogemm.tuning.machines import Deadline, Machines, Task
from autogemm.tuning.planner import Plan, Planner, pending, untimed
from autogemm.tuning.search import Evaluator
from autogemm.tuning.shortlist import GLANCE, PRESETS, Effort
from autogemm.tuning.sweep import Sweep

_PLANNED_TOGETHER = 32
_QUICK = (GLANCE, BRIEF, "quick")


@dataclass(frozen=True)
class Progress:
    searches: int = 0  # a problem has two where a quick one goes before the wider
    searched: int = 0
    kernels: int = 0
    built: int = 0
    timed: int = 0
    problem: Problem | None = None


class Session:
    """One tune. `devices` are GPUs of one model, among `where`. `observer` may be called from any thread."""

    def __init__(
        self,
        devices: Sequence[Device],
        families: Mapping[str, BaseFamily],
        effort: str,
        budget: float | None,
        observer: Callable[[Progress], None],
        where: Machines,
    ) -> None:
        self._devices, self._device, self._families, self._where = devices, devices[0], families, where
        self.deadline = Deadline(budget)
        self._has_fast_family = not all(family.builds_slowly for family in families.values())
        # Where every family builds slowly, "what is already built" would be nothing at all.
        effort = "default" if effort == "quick" and not self._has_fast_family else effort
        self.goal = Goal(self._device, families, effort, toolchain.current(self._device))
        self._observer, self._progress, self._counting = observer, Progress(), threading.Lock()
        self._watched: set[Future[Outcome]] = set()

    def build(self, spans: Sequence[Span]) -> list[Result]:
        """Ranks and compiles, and stores nothing. Gives the ranking at the last size of each cell.

        With a GPU here, it builds all that a search would.
        """
        preset = PRESETS[self.goal.effort]
        effort = preset.without_gpu() if self._device.index is None else preset
        results = []
        with self._where.builder(self._device) as builder:
            planner = Planner(self._device, self._families, builder)
            self._count(searches=len(spans))
            plans = []
            for chunk in _chunks(spans):  # all before any wait, so that many cores have work
                plans += self._plan(planner, chunk, self.goal, effort)
            for span, plan in zip(spans, plans, strict=True):
                while wait(pending(plan.builds.values()), timeout=0.1).not_done and self.deadline.has_time():
                    pass
                building = pending(plan.builds.values())
                for problem in [span.problem] if span.exact else plan.chosen:
                    ready = (x for x in plan.at(problem) if plan.builds[x.kernel] not in building)
                    trials = tuple(untimed(x, plan.builds) for x in ready)
                    results.append(replace(self.goal.blank(problem), trials=trials))
                self._count(searched=1)
        return results

    def tune(self, spans: Sequence[Span]) -> list[Result]:
        """Searches what the store lacks. Gives the result of each exact size, and the ranges of other spans.

        So that a budget goes far, exact sizes get quick searches first, and wider ones after all ranges.
        """
        distinct = dict.fromkeys(spans)
        quick = self.goal if self.goal.effort in _QUICK else replace(self.goal, effort="quick")
        exact = [span for span in distinct if span.exact]
        rounds = [
            (quick, exact if self._has_fast_family else []),
            (self.goal, [span for span in distinct if not span.exact]),
            (self.goal, exact if self.goal != quick else []),
        ]
        rounds = [(goal, list(filter(goal.undone, asked))) for goal, asked in rounds]
        if count := sum(len(wanted) for _, wanted in rounds):
            self._count(searches=count)
            calibrate(self._devices, self._where, self.deadline)
            with self._where.builder(self._device) as builder:
                sweeps = self._sweeps(rounds, Planner(self._device, self._families, builder))
                self._where.share(sweeps, self._devices, len(distinct), self.deadline)
        return [result for span in spans for result in self._best_known(span)]

    def _best_known(self, span: Span) -> list[Result]:
        if not span.exact:
            return store.ranges(self._device.model, span)
        result = self.goal.start(span.problem)
        if not result.measured:  # a search that was cut short has only screenings, which rank nothing
            result = replace(result, trials=tuple(trial for trial in result.trials if trial.failure))
        return [result.among(self._families)]

    def _sweeps(self, rounds: Sequence[tuple[Goal, Sequence[Span]]], planner: Planner) -> Iterator[Task]:
        """Plans the spans as their sweeps are asked for."""
        yield lambda _: None  # opens an evaluator, whose worker then imports torch during the first plan
        for goal, spans in rounds:
            # Fast builds gain little from sharing files, and the GPU should not wait for plans.
            is_slow = goal.effort not in _QUICK and all(span.exact for span in spans)
            for chunk in _chunks(spans, _PLANNED_TOGETHER if is_slow else 1):
                if not self.deadline.has_time():
                    return
                plans = self._plan(planner, chunk, goal, PRESETS[goal.effort])
                for span, plan in zip(chunk, plans, strict=True):
                    yield functools.partial(self._sweep, span, plan, goal)

    def _plan(self, planner: Planner, spans: Sequence[Span], goal: Goal, effort: Effort) -> list[Plan]:
        """Starts the builds, and counts them. Raises where every family lacks its tools."""
        cells = [span.cells() if span.exact else goal.undone(span) for span in spans]
        plans = planner.plan(cells if self.deadline.has_time() else [[] for _ in spans], effort)
        if len(planner.missing) == len(self._families) > 0 and not any(plan.builds for plan in plans):
            raise next(iter(planner.missing.values()))
        builds = pending(build for plan in plans for build in plan.builds.values()) - self._watched
        self._watched |= builds
        self._count(kernels=len(builds))
        for build in builds:
            build.add_done_callback(lambda build: None if build.exception() else self._count(built=1))
        return plans

    def _sweep(self, span: Span, plan: Plan, goal: Goal, evaluator: Evaluator) -> None:
        self._count(problem=span.problem)
        # Of several ranks that want one span, one tunes it, and the others find it done.
        with locks.entry(store.lock_key(self._device.model, span), self.deadline.interrupt):
            Sweep(span, plan, goal, evaluator, self.deadline.has_time, lambda _: self._count(timed=1)).run()
        self._count(searched=1)

    def _count(self, problem: Problem | None = None, **more: int) -> None:
        with self._counting:
            totals = {name: getattr(self._progress, name) + count for name, count in more.items()}
            self._progress = replace(self._progress, problem=problem or self._progress.problem, **totals)
            self._observer(self._progress)


def _chunks(spans: Sequence[Span], size: int = _PLANNED_TOGETHER) -> Iterator[Sequence[Span]]:
    return (spans[start : start + size] for start in range(0, len(spans), size))
