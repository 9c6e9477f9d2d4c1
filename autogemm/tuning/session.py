"""Tunes a list of problems: plans ahead, builds in the background, and keeps every GPU timing."""

import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from autogemm.cache import binaries, locks, store, tables
from autogemm.cache.results import Result
from autogemm.cache.tables import Table
from autogemm.compiler.builder import Outcome
from autogemm.device import Device
from autogemm.errors import CardLostError
from autogemm.families import BaseFamily
from autogemm.problem import Problem
from autogemm.problem.span import Span, cells
from autogemm.settings import EFFORTS
from autogemm.tuning import toolchain
from autogemm.tuning.planner import Builds, PlannedTrial, Planner, Pool, pending
from autogemm.tuning.search import Judge, Search
from autogemm.tuning.shortlist import PRESETS, Effort
from autogemm.tuning.sweep import Sweep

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


@dataclass(frozen=True)
class _Task:
    problem: Problem
    lock_key: str
    run: Callable[[Judge], None]


class _OutOfTime(Exception):
    pass


class Session:
    """`devices` are GPUs of one model. `observer` may be called from any thread.

    `builder` and `judge` open what builds for a device and what times on it. A judge is given a function
    to call while it waits, which raises when the session is over.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        families: Mapping[str, BaseFamily],
        effort: str,
        budget: float | None,
        observer: Callable[[Progress], None],
        *,
        builder: Callable[[Device], AbstractContextManager[Builds]],
        judge: Callable[[Device, Callable[[], None]], AbstractContextManager[Judge]],
    ) -> None:
        self._open_builder, self._open_judge = builder, judge
        self._devices, self._device, self._families = devices, devices[0], families
        self._deadline = time.monotonic() + (math.inf if budget is None else budget)
        self._has_fast_family = not all(family.builds_slowly for family in families.values())
        # Where every family builds slowly, "what is already built" would be nothing at all.
        self._effort = "default" if effort == "quick" and not self._has_fast_family else effort
        self._toolchain = toolchain.current(self._device)
        self._stopped = threading.Event()
        self._observer, self._progress, self._counting = observer, Progress(), threading.Lock()
        self._watched: set[Future[Outcome]] = set()
        self._lost: set[Device] = set()
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        """From another thread. `tune` or `build` then raises CancelledError."""
        self._cancelled.set()

    def stored(self, problem: Problem) -> Result:
        """What the store holds that is still good: a start for a search, if not its end."""
        result = store.load(self._device.model, problem)
        if result is None:
            return Result(problem, self._device.name, self._device.arch, toolchain=self._toolchain)
        if changed := result.changed_tools(self._toolchain):
            result = replace(result.reopened(toolchain.owners(changed)), toolchain=self._toolchain)
        result = result.vetted()
        winner = result.among(self._families).winner
        return result if binaries.is_present(winner.binary) else replace(result, finalists=(), searched={})

    def is_done(self, problem: Problem, effort: str | None = None) -> bool:
        return self.stored(problem).covers(self._families, effort or self._effort)

    def stored_table(self, span: Span) -> Table | None:
        return tables.load(self._device.model, span.problem, span.varies)

    def undone(self, span: Span) -> list[tuple[int, int]]:
        """The cells to sweep. A table that is stale, or from a narrower search, is swept again whole."""
        table = self.stored_table(span)
        if table is None:
            return list(cells(span.first, span.last))
        if self._is_current(table):
            return table.usable().lacks(span)
        return sorted({*cells(span.first, span.last), *cells(table.span.first, table.span.last)})

    def _is_current(self, table: Table) -> bool:
        result = table.result(table.ranges[0])
        return result.covers(self._families, self._effort) and not result.is_stale(self._toolchain)

    def build(self, problems: Sequence[Problem], spans: Sequence[Span] = ()) -> list[Result]:
        """Ranks and compiles, and stores no result. With a GPU here, it builds all that a search would."""
        preset = PRESETS[self._effort]
        effort = preset.without_gpu() if self._device.index is None else preset
        results = []
        with self._open_builder(self._device) as builder:
            planner = Planner(self._device, self._families, builder)
            self._count(searches=len(problems))
            every_plan = []
            for chunk in _chunks(problems):  # all before any wait, so that many cores have work
                requests = [(problem, effort) for problem in chunk]
                plans = planner.plan(requests) if self._has_time() else [[] for _ in chunk]
                self._watch(plans)
                self._require_a_family(planner, plans)
                every_plan += plans
            pools = [self._pool(planner, span, effort) for span in spans]
            for problem, plan in zip(problems, every_plan, strict=True):
                self._await(plan)
                trials = tuple(planned.trial() for planned in plan if planned.is_ready)
                results.append(Result(problem, self._device.name, self._device.arch, trials=trials))
                self._count(searched=1)
            for pool in pools:
                self._await(pool.kernels)
        return results

    def _await(self, plan: Sequence[PlannedTrial]) -> None:
        while wait(pending(plan), timeout=0.1).not_done and self._has_time():
            pass

    def tune(self, problems: Sequence[Problem], spans: Sequence[Span] = ()) -> list[Result]:
        """In order. So that a budget goes far, quick searches come first, then tables, then wider ones."""
        efforts = dict.fromkeys(("quick", self._effort) if self._has_fast_family else (self._effort,))
        wanted = [
            (problem, effort)
            for effort in efforts
            for problem in problems
            if not self.is_done(problem, effort)
        ]
        sweeps = [span for span in spans if self.undone(span)]
        if wanted or sweeps:
            left_over = self._progress.searches - self._progress.searched
            self._count(searches=len(wanted) + len(sweeps) - left_over)
            self._stopped.clear()
            devices = [device for device in self._devices if device not in self._lost]
            self._search_all(wanted, sweeps, devices[: len(problems) + len(spans)])
            if 0 < len(self._lost.intersection(devices)) < len(devices):  # the others take up its search
                return self.tune(problems, spans)
        return [self._best_known(problem).among(self._families) for problem in problems]

    def _best_known(self, problem: Problem) -> Result:
        """A search that was cut short has only screenings, which rank nothing."""
        result = self.stored(problem)
        if result.measured:
            return result
        return replace(result, trials=tuple(trial for trial in result.trials if trial.failure))

    def _search_all(
        self, wanted: Sequence[tuple[Problem, str]], spans: Sequence[Span], devices: Sequence[Device]
    ) -> None:
        tasks: queue.Queue[_Task | None] = queue.Queue()
        with (
            self._open_builder(self._device) as builder,
            ThreadPoolExecutor(len(devices), "autogemm-gpu") as pool,
        ):
            try:
                servers = [pool.submit(self._serve_until_lost, device, tasks) for device in devices]
                planner = Planner(self._device, self._families, builder)
                for effort in EFFORTS:
                    for chunk in _chunks([problem for problem, asked in wanted if asked == effort]):
                        while tasks.qsize() > _PLANNED_TOGETHER and self._is_running(servers):
                            time.sleep(0.1)
                        if self._is_running(servers):
                            self._enqueue(planner, chunk, effort, tasks)
                    for span in spans if effort == "quick" else ():
                        if self._is_running(servers):
                            tasks.put(self._sweep_task(planner, span))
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

    def _enqueue(
        self, planner: Planner, problems: Sequence[Problem], effort: str, tasks: "queue.Queue[_Task | None]"
    ) -> None:
        # Fast builds gain little from sharing files, and the GPU should not wait for the planning.
        for chunk in _chunks(problems, 1 if effort == "quick" else _PLANNED_TOGETHER):
            if self._has_time():
                plans = planner.plan([(problem, PRESETS[effort]) for problem in chunk])
                self._watch(plans)
                self._require_a_family(planner, plans)
                for problem, plan in zip(chunk, plans, strict=True):
                    search = functools.partial(self._search, problem, effort, plan)
                    tasks.put(_Task(problem, store.lock_key(self._device.model, problem), search))

    def _pool(self, planner: Planner, span: Span, effort: Effort) -> Pool:
        pool = planner.pool([span.at(last) for _, last in self.undone(span)], effort)
        self._watch([pool.kernels])
        self._require_a_family(planner, [pool.kernels])
        return pool

    def _sweep_task(self, planner: Planner, span: Span) -> _Task:
        pool = self._pool(planner, span, PRESETS[self._effort])
        lock_key = tables.lock_key(self._device.model, span.problem, span.varies)
        return _Task(span.problem, lock_key, functools.partial(self._sweep, span, pool))

    def _require_a_family(self, planner: Planner, plans: Sequence[Sequence[PlannedTrial]]) -> None:
        if planner.missing and len(planner.missing) == len(self._families) and not any(plans):
            raise next(iter(planner.missing.values()))

    def _serve_until_lost(self, device: Device, tasks: "queue.Queue[_Task | None]") -> None:
        try:
            self._serve(device, tasks)
        except CardLostError:
            self._lost.add(device)

    def _serve(self, device: Device, tasks: "queue.Queue[_Task | None]") -> None:
        with (
            contextlib.suppress(_OutOfTime),
            self._open_judge(device, self._interrupt) as judge,
            contextlib.suppress(_OutOfTime),  # the judge is sound, and may stay
        ):
            while (task := tasks.get()) and self._has_time():
                self._count(problem=task.problem)
                # Of several ranks that want one problem, one tunes it, and the others find it done.
                with locks.entry(task.lock_key, self._interrupt):
                    task.run(judge)
                self._count(searched=1)

    def _sweep(self, span: Span, pool: Pool, judge: Judge) -> None:
        """The table is saved after each cell. One that is being renewed serves until the new one is whole."""
        old, device = self.stored_table(span), self._device
        searched = dict.fromkeys(self._families, self._effort)
        new = Table(span.problem, span.varies, device.name, device.arch, (), searched, self._toolchain)
        is_renewal = old is not None and not self._is_current(old)
        table = new if old is None or is_renewal else old
        sweep = Sweep(span, pool, judge, has_time=self._has_time, on_trial=lambda _: self._count(timed=1))
        for grown, is_whole in sweep.fill(table, self.undone(span)):
            if grown.ranges and (is_whole or not is_renewal):
                tables.save(device.model, grown)

    def _search(self, problem: Problem, effort: str, plan: Sequence[PlannedTrial], judge: Judge) -> None:
        if self.is_done(problem, effort):
            return

        def save(result: Result) -> None:
            # Until a new search has a winner, a stale result still serves.
            if result.measured or (result.trials and not result.earlier):
                store.save(self._device.model, result)

        start = self.stored(problem)
        usable = tuple(trial for trial in start.trials if trial.failure or binaries.is_present(trial.binary))
        # A tool that is missing now is recorded so, and its return makes the result stale.
        start = replace(start, trials=usable, toolchain=self._toolchain)
        search = Search(
            start,
            PRESETS[effort],
            judge,
            has_time=self._has_time,
            save=save,
            on_trial=lambda _: self._count(timed=1),
        )
        searched = dict(start.searched)
        try:
            search.run(plan)
            if search.is_complete:
                searched |= {
                    name: max(effort, searched.get(name, "quick"), key=EFFORTS.index)
                    for name in self._families
                }
        finally:
            save(replace(search.result, searched=searched))

    def _has_time(self) -> bool:
        """Whether to start more work. What is left is for the last race."""
        if self._stopped.is_set() or self._cancelled.is_set():
            raise CancelledError
        return time.monotonic() < self._deadline - _RACE_RESERVE_SECONDS

    def _interrupt(self) -> None:
        if not self._has_time() and time.monotonic() > self._deadline:
            raise _OutOfTime

    def _watch(self, plans: Sequence[Sequence[PlannedTrial]]) -> None:
        builds = pending(planned for plan in plans for planned in plan) - self._watched
        self._watched |= builds
        self._count(kernels=len(builds))
        for build in builds:
            build.add_done_callback(lambda build: None if build.exception() else self._count(built=1))

    def _count(self, problem: Problem | None = None, **more: int) -> None:
        with self._counting:
            totals = {name: getattr(self._progress, name) + count for name, count in more.items()}
            self._progress = replace(self._progress, problem=problem or self._progress.problem, **totals)
            self._observer(self._progress)


def _chunks(problems: Sequence[Problem], size: int = _PLANNED_TOGETHER) -> Iterator[Sequence[Problem]]:
    return (problems[start : start + size] for start in range(0, len(problems), size))
