"""Finds the ranges of a table, a cell at a time.

A kernel's time is a staircase, which rises at the edge of a tile and at the end of a wave. So a kernel gets
a range only if it beats torch at both of its ends, and just past each step between them.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from autogemm.cache.results import Result, Trial
from autogemm.cache.tables import Probe, Range, Table
from autogemm.gemm.kernel import Candidate, Kernel
from autogemm.gemm.span import Span, cells
from autogemm.log import logger
from autogemm.tuning.cost import waves
from autogemm.tuning.planner import PlannedTrial, Pool
from autogemm.tuning.search import Judge, Search

MARGIN = 0.015  # over torch; or twice the race's noise, if that is more
_RACE_SECONDS = 0.01
_WORTH_A_CUT = 0.01  # a lead beyond the margin
_HOPELESS = 0.005  # short of the margin
_FINEST = 8
_RIVALS = 3  # of the fastest at a cell's end, which then race at its start
_TALL_STEPS = 3  # that are probed in a cell; later ones are lower
_MANY_WAVES = 25  # one more is no step to speak of


class _Unfinished(Exception):
    """The time is up, or the machine is in trouble. What was found so far holds."""


class Sweep:
    def __init__(
        self,
        span: Span,
        pool: Pool,
        judge: Judge,
        *,
        has_time: Callable[[], bool],
        on_trial: Callable[[Trial], None],
    ) -> None:
        self._span, self._pool, self._judge = span, pool, judge
        self._has_time, self._on_trial = has_time, on_trial
        self._holder: PlannedTrial | None = None  # the leader of the cell before, with its refined knobs
        self._barred: set[Kernel] = set()  # wrong at some size, and so trusted at none

    def fill(self, table: Table, wanted: Sequence[tuple[int, int]]) -> Iterator[tuple[Table, bool]]:
        """The table after each cell, and whether that was the last. Ends early if a race cannot be run."""
        waiting, can_go_on = set(wanted), True
        while waiting and can_go_on:
            try:
                splits = 2 + (self._pool.effort.least > 1)
                table = table.with_ranges(list(self._ranges(*min(waiting), splits)))
                waiting.remove(min(waiting))
            except _Unfinished:
                can_go_on = False
            sound = table.less(lambda trial: trial.candidate.kernel in self._barred)
            for lost in set(table.ranges) - set(sound.ranges):
                waiting.update(cells(lost.first, lost.last))
            table = sound
            yield table, not waiting

    def _ranges(self, first: int, last: int, splits: int) -> Iterator[Range]:
        plan = self._plan(last)
        races = {last: self._race(last, plan)}
        rivals = [_as_planned(trial, plan) for trial in races[last].finalists if not trial.is_torch][:_RIVALS]
        if self._span.problem.batch_invariant:
            yield self._invariant_range(first, races[last], rivals, plan)
            return
        # A cell's end is where its tiles are full.
        if all(_lead(races[last], each.candidate) < -_HOPELESS for each in rivals):
            self._holder, rivals = rivals[0] if rivals else None, []
        if first < last:
            races[first] = self._race(first, rivals)
        leader = max(
            rivals, key=lambda x: min(_lead(race, x.candidate) for race in races.values()), default=None
        )
        candidate, self._holder = leader.candidate if leader else None, leader or self._holder

        def leads() -> list[bool]:
            return [candidate is not None and _lead(race, candidate) > 0 for race in races.values()]

        if leader and all(leads()):
            races |= {size: self._race(size, [leader]) for size in self._steps(leader, first, last)}
        if splits and leader and not all(leads()) and (cut := self._cut(leader, races)):
            yield from self._ranges(first, cut - 1, splits - 1)
            yield from self._ranges(cut, last, splits - 1)
            return
        if not all(leads()) and any(race.is_torch_wrong for race in races.values()):
            raise _Unfinished  # nothing may serve this cell
        probes = tuple(_probe(size, races[size], candidate) for size in sorted(races))
        yield Range(leader.trial() if leader and all(leads()) else None, probes)

    def _invariant_range(
        self, first: int, at_last: Result, rivals: Sequence[PlannedTrial], plan: Sequence[PlannedTrial]
    ) -> Range:
        """torch may not run, so the fastest kernel that is right at both ends serves, whatever its lead."""
        last, races = getattr(at_last.problem, self._span.varies), {}
        if first < last:
            races[first] = self._race(
                first, [*rivals, *(each for each in plan if each.candidate.is_canonical)]
            )
        races[last] = at_last
        for rival in rivals:
            if all(_finalist(race, rival.candidate) for race in races.values()):
                self._holder = rival
                return Range(
                    rival.trial(), tuple(_probe(size, race, rival.candidate) for size, race in races.items())
                )
        raise _Unfinished

    def _cut(self, leader: PlannedTrial, races: Mapping[int, Result]) -> int | None:
        """Where to cut a range of which the leader wins only a part, if that part is worth more races."""
        first, last = min(races), max(races)
        leads = {size: _lead(race, leader.candidate) for size, race in races.items()}
        is_erratic = leader.build is None and leader.candidate.tiling is None  # a library wins at lone sizes
        if is_erratic or max(leads.values()) < _WORTH_A_CUT:
            return None
        # The best at the range's start may have a step where the leader has none.
        ranked = (each for each in self._pool.plan(self._span.at(first)) if each.candidate.tiling)
        for planned in (leader, *itertools.islice(ranked, 1)):
            if steps := self._steps(planned, first, last):
                return steps[0]
        # On one step a kernel's time is level and torch's rises, so the kernel wins the upper part.
        share = (
            (leads[last] - _WORTH_A_CUT / 2) / (leads[last] - leads[first])
            if leads[first] < 0 < leads[last]
            else 0
        )
        cut = last + 1 - int(share * (last - first)) // _FINEST * _FINEST
        return cut if first < cut < last else None

    def _plan(self, size: int) -> list[PlannedTrial]:
        """A kernel's tile orders are tried when it first leads, and then kept."""
        plan, holder = self._pool.plan(self._span.at(size)), self._holder
        if holder is None:
            return plan
        own = holder.candidate.kernel
        return [holder, *(_unrefined(each) if each.candidate.kernel == own else each for each in plan)]

    def _race(self, size: int, plan: Sequence[PlannedTrial]) -> Result:
        """Each kernel is verified at this size first."""
        device = self._pool.device
        search = Search(
            Result(self._span.at(size), device.name, device.arch),
            replace(self._pool.effort, refined=1, finalists=_RIVALS, race_seconds=_RACE_SECONDS),
            self._judge,
            has_time=self._has_time,
            save=lambda _: None,
            on_trial=self._on_trial,
        )
        search.run([each for each in plan if each.candidate.kernel not in self._barred])
        result = search.result
        for trial in result.trials:
            if trial.failure and trial.failure.cause != "unsupported" and not trial.is_torch:
                logger().info("%s is left out of %s: %s", trial.candidate, self._span, trial.failure.detail)
                self._barred.add(trial.candidate.kernel)
        if not search.is_complete:
            raise _Unfinished
        return result

    def _steps(self, planned: PlannedTrial, first: int, last: int) -> list[int]:
        """The sizes within a cell at which a kernel starts another wave. Without a tiling, any may."""
        if planned.candidate.tiling is None:
            tile = max(64, 2 ** last.bit_length() // 32)
            return [edge + 1 for edge in range(first + -first % tile, last - 1, tile)]

        def waves_at(size: int) -> int:
            return waves(self._span.at(size), self._pool.device, planned.candidate)

        steps, most = [first], waves_at(last)
        while len(steps) <= _TALL_STEPS and (now := waves_at(steps[-1])) < min(most, _MANY_WAVES):
            steps.append(bisect.bisect_right(range(last + 1), now, lo=steps[-1], key=waves_at))
        return [step for step in steps[1:] if step < last]


def _unrefined(planned: PlannedTrial) -> PlannedTrial:
    return replace(planned, candidate=replace(planned.candidate, variants=()))


def _as_planned(trial: Trial, plan: Sequence[PlannedTrial]) -> PlannedTrial:
    planned = next(each for each in plan if each.candidate.kernel == trial.candidate.kernel)
    return replace(planned, candidate=replace(planned.candidate, knobs=trial.candidate.knobs, variants=()))


def _finalist(race: Result, candidate: Candidate | None) -> Trial | None:
    return next((trial for trial in race.finalists if trial.candidate == candidate), None)


def _lead(race: Result, candidate: Candidate) -> float:
    """Its speed-up over torch, less the margin that it needs. Over a wrong torch, the faster the greater."""
    ours, torch = _finalist(race, candidate), race.baseline
    if ours is None or not ours.time_us:
        return -1
    if torch.time_us is None:
        return 1 / ours.time_us
    return torch.time_us / ours.time_us - 1 - max(MARGIN, 2 * max(ours.noise, torch.noise))


def _probe(size: int, race: Result, candidate: Candidate | None) -> Probe:
    ours = _finalist(race, candidate)
    return Probe(size, ours.time_us if ours else None, race.baseline_us)
