"""Adds the ranges of a span to its table, a cell at a time. An exact size is a cell and a range of one.

A kernel's time is a staircase, which rises at the edge of a tile and at the end of a wave. So a kernel gets
a range only if it holds its own at both ends, just past each step between them and at the quartiles of a wide
one, and leads on average.
"""

import bisect
import contextlib
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from autogemm.cache import binaries, store
from autogemm.cache.results import WRONG_TORCH, Probe, Result, Trial
from autogemm.kernel import Candidate, Kernel
from autogemm.log import logger
from autogemm.problem.span import Ends, Span
from autogemm.settings import BRIEF
from autogemm.tuning.cost import waves
from autogemm.tuning.goal import Goal
from autogemm.tuning.planner import Plan
from autogemm.tuning.search import Evaluator, Search
from autogemm.tuning.shortlist import GLANCE

MARGIN = 0.015  # over torch; or twice the race's noise, if that is more
_RACE_SECONDS = 0.01
_TIE = 0.005
_WORTH_A_CUT = 0.035  # a gain at one size
_FAR = 1.2  # torch's time with the fewest rows over a kernel's with the most: no step can close this
_FINEST = 8
_LEAST_WITH_DIPS = 48  # sizes of a range
_RIVALS = 3  # of the fastest at a cell's end, which then race at its start
_TALL_STEPS = 3  # that are probed in a cell; later ones are lower
_MANY_WAVES = 25  # one more is no step to speak of


class _Unfinished(Exception):
    """The time is up, or the machine is in trouble. What was found so far holds."""


class Sweep:
    """Searches what `goal` lacks of `span`. Its caller holds the span's lock."""

    def __init__(
        self,
        span: Span,
        plan: Plan,
        goal: Goal,
        evaluator: Evaluator,
        has_time: Callable[[], bool],
        on_trial: Callable[[Trial], None],
    ) -> None:
        self._span, self._plan, self._goal, self._model = span, plan, goal, goal.device.model
        self._search = functools.partial(Search, evaluator=evaluator, has_time=has_time, on_trial=on_trial)
        self._is_a_glance = goal.effort == GLANCE  # one unrefined kernel, at a cell's two ends
        self._holder: Candidate | None = None  # the leader of the cell before, with its refined knobs
        self._barred: set[Kernel] = set()  # wrong at some size, and so trusted at none

    def run(self) -> None:
        """Stores each cell as it is found. Ends early if a race cannot be run."""
        waiting = {(cell.first, cell.last) for cell in self._goal.undone(self._span)}
        with contextlib.suppress(_Unfinished):
            while waiting and self._plan.chosen:  # with no cell planned, torch would race alone
                waiting -= {*(cells := self._next(waiting))}
                try:
                    if self._span.exact:
                        self._resume()
                    else:
                        found = (self._ranges(*cell, self._plan.effort.cuts) for cell in cells)
                        store.save(self._model, *itertools.chain(*found))
                finally:
                    waiting.update(self._drop_barred())

    def _next(self, waiting: Collection[Ends]) -> list[Ends]:
        """The first cell, with all others of a brief range that it replaces. That serves meanwhile."""
        first, last = min(waiting)
        cell, stored = replace(self._span, first=first, last=last), store.ranges(self._model, self._span)
        end = max([last, *(result.span.last for result in store.within(cell, stored))])
        return sorted(each for each in waiting if each[0] <= end)

    def _drop_barred(self) -> Iterator[tuple[int, int]]:
        """Removes the ranges of the barred kernels, and gives their cells."""
        for result in store.ranges(self._model, self._span) if self._barred else ():
            if result.winner.candidate.kernel in self._barred:
                store.remove(self._model, result)
                yield from ((cell.first, cell.last) for cell in result.span.cells())

    def _resume(self) -> None:
        """Goes on with the stored search at an exact size, whose every trial is kept."""

        def save(result: Result) -> None:
            # Until a new search has a winner, a stale result still serves.
            if result.measured or (result.trials and not result.earlier):
                store.save(self._model, result)

        goal, start = self._goal, self._goal.start(self._span.problem)
        usable = tuple(trial for trial in start.trials if trial.failure or binaries.is_present(trial.binary))
        # A tool that is missing now is recorded so, and its return makes the result stale.
        search = self._search(
            replace(start, trials=usable, toolchain=goal.tools), self._plan.effort, save=save
        )
        searched = start.searched
        try:
            search.run(self._plan.at(start.problem), self._plan.builds)
            searched = goal.searched(searched) if search.is_complete else searched
        finally:
            save(replace(search.result, searched=searched))

    def _ranges(self, first: int, last: int, cuts: int, screened: Result | None = None) -> Iterator[Result]:
        """`screened` is the race of the pool's best at `last`."""
        screened = screened or self._race(last, self._entrants(last))
        races = {last: screened}
        rivals = [replace(x.candidate, variants=()) for x in screened.finalists if not x.is_torch]
        if self._span.problem.batch_invariant:
            yield self._invariant_range(first, races, rivals)
            return
        # A cell's end is where its tiles are full.
        hopeful = [each for each in rivals if _gain(screened, each) > -_TIE]
        hopeful = hopeful[:1] if self._is_a_glance else hopeful
        if first < last:
            races[first] = self._race(first, hopeful)
        leader = max(hopeful, key=lambda each: _lead(races, each), default=None)
        self._holder = leader or next(iter(rivals), None)
        if leader and _lead(races, leader) > 0:
            if not self._is_a_glance:
                races |= {size: self._race(size, [leader]) for size in self._probes(leader, races)}
            if _lead(races, leader) > 0:
                yield self._range(races, leader, serves=True)
                return
        cells = replace(self._span, first=first, last=last).cells()
        if cells[1:] and any(_best_gain(races, each) > _WORTH_A_CUT for each in hopeful):
            for cell in cells:  # of an octave, in which tiles may make too tall a step for one kernel
                yield from self._ranges(cell.first, cell.last, cuts, races.get(cell.last))
            return
        # A library's kernel leads at lone sizes, which no cut would find.
        regular = [each for each in hopeful if self._plan.builds[each.kernel] or each.tiling]
        best = max(regular, key=lambda each: _best_gain(races, each), default=None)
        if cuts and best and _best_gain(races, best) > _WORTH_A_CUT:
            if step := self._first_step(best, first, last):
                yield from self._ranges(first, step - 1, cuts - 1)
                yield from self._ranges(step, last, cuts - 1, screened)
                return
            if parts := self._upper_part(best, races):
                yield from parts
                return
        yield self._range(races, leader, serves=False)

    def _probes(self, leader: Candidate, races: Mapping[int, Result]) -> list[int]:
        """The sizes between two raced ends at which their leader might lose."""
        first, last = min(races), max(races)
        # torch changes its kernel within a cell too, and may dip below one that leads at both ends.
        is_wide = last - first >= _LEAST_WITH_DIPS and self._goal.effort != BRIEF
        quartiles = [first + (last - first) * share // 4 for share in (1, 2, 3) if is_wide]
        # A torch that is slower with fewer rows has a spike there, which may end at any edge.
        has_spike = (races[first].baseline_us or 0) > (1 + MARGIN) * (races[last].baseline_us or math.inf)
        if has_spike:
            return sorted({*self._steps(leader, first, last), *_edges(first, last), *quartiles})
        slowest, torch_us = _finalist(races[last], leader), races[first].baseline_us
        is_out_of_reach = slowest and slowest.time_us and torch_us and _FAR * slowest.time_us < torch_us
        return [] if is_out_of_reach else sorted({*self._steps(leader, first, last), *quartiles})

    def _invariant_range(self, first: int, races: dict[int, Result], rivals: Sequence[Candidate]) -> Result:
        """torch may not run, so the fastest kernel that is right at both ends serves, whatever its lead."""
        if first not in races:
            canonical = (each for each in self._entrants(max(races)) if each.is_canonical)
            races[first] = self._race(first, [*rivals, *canonical])
        for rival in rivals:
            if all(_finalist(race, rival) for race in races.values()):
                self._holder = rival
                return self._range(races, rival, serves=True)
        raise _Unfinished

    def _first_step(self, best: Candidate, first: int, last: int) -> int | None:
        """The kernel that ranks best at the range's start may have a step where `best` has none."""
        ranked = (each for each in self._plan.at(self._span.at(first)) if each.tiling)
        steps = (self._steps(each, first, last) for each in (best, *itertools.islice(ranked, 1)))
        return next(itertools.chain.from_iterable(steps), None)

    def _upper_part(self, best: Candidate, races: Mapping[int, Result]) -> list[Result]:
        """On one step a kernel's time is level and torch's rises, so the kernel wins from some size on."""
        first, last = min(races), max(races)
        low, high = (_gain(races[size], best) for size in (first, last))
        share = (high - _TIE) / (high - low) if -1 < low < _TIE < high else 0
        cut = last + 1 - int(share * (last - first)) // _FINEST * _FINEST
        if not first < cut < last:
            return []
        upper = {cut: self._race(cut, [best]), last: races[last]}
        if _lead(upper, best) <= 0:
            return []
        lower = {first: races[first], cut - 1: self._race(cut - 1, [best])}
        return [self._range(lower, best, serves=False), self._range(upper, best, serves=True)]

    def _entrants(self, size: int) -> Sequence[Candidate]:
        """The candidates at one size. A kernel's tile orders are tried when it first leads, and then kept."""
        plan, holder = self._plan.at(self._span.at(size)), self._holder
        if holder is None:
            return plan
        return [holder, *(replace(x, variants=()) if x.kernel == holder.kernel else x for x in plan)]

    def _race(self, size: int, plan: Sequence[Candidate]) -> Result:
        """Verifies the kernels at this size, and races the fastest against torch."""
        refined = 0 if self._is_a_glance else 1
        effort = replace(self._plan.effort, refined=refined, finalists=_RIVALS, race_seconds=_RACE_SECONDS)
        search = self._search(self._goal.blank(self._span.at(size)), effort, save=lambda _: None)
        search.run([each for each in plan if each.kernel not in self._barred], self._plan.builds)
        result = search.result
        for trial in result.trials:
            if trial.failure and trial.failure.cause != "unsupported" and not trial.is_torch:
                logger().info("%s is left out of %s: %s", trial.candidate, self._span, trial.failure.detail)
                self._barred.add(trial.candidate.kernel)
        if not search.is_complete:
            raise _Unfinished
        return result

    def _range(self, races: Mapping[int, Result], kernel: Candidate | None, *, serves: bool) -> Result:
        """The range that the races span. A kernel that does not serve is the one that came nearest."""
        is_torch_wrong, last = any(race.is_torch_wrong for race in races.values()), races[max(races)]
        if is_torch_wrong and not serves:
            raise _Unfinished  # nothing may serve these sizes
        ours = {size: kernel and _finalist(races[size], kernel) for size in sorted(races)}
        finalists = ours[max(races)] if serves else None, last.baseline
        return replace(
            last,
            finalists=tuple(trial for trial in finalists if trial and trial.time_us),
            trials=(WRONG_TORCH,) if is_torch_wrong else (),
            searched=self._goal.searched({}),
            varies=self._span.varies,
            probes=tuple(
                Probe(size, x.time_us if x else None, races[size].baseline_us) for size, x in ours.items()
            ),
        )

    def _steps(self, candidate: Candidate, first: int, last: int) -> list[int]:
        """The sizes within a cell at which a kernel starts another wave. Without a tiling, any may."""
        if candidate.tiling is None:
            return _edges(first, last)

        def waves_at(size: int) -> int:
            return waves(self._span.at(size), self._plan.device, candidate)

        steps, most = [first], waves_at(last)
        while len(steps) <= _TALL_STEPS and (now := waves_at(steps[-1])) < min(most, _MANY_WAVES):
            steps.append(bisect.bisect_right(range(last + 1), now, lo=steps[-1], key=waves_at))
        return [step for step in steps[1:] if step < last]


def _edges(first: int, last: int) -> list[int]:
    """One past each size at which a library's tiles may end."""
    tile = max(64, 2 ** last.bit_length() // 32)
    return [edge + 1 for edge in range(first + -first % tile, last - 1, tile)]


def _finalist(race: Result, candidate: Candidate) -> Trial | None:
    return next((trial for trial in race.finalists if trial.candidate == candidate), None)


def _gain(race: Result, candidate: Candidate) -> float:
    """Its speed-up over torch, less 1. Over a wrong torch, the faster the greater."""
    ours, torch = _finalist(race, candidate), race.baseline
    if ours is None or not ours.time_us:
        return -1
    return 1 + 1 / ours.time_us if torch.time_us is None else torch.time_us / ours.time_us - 1


def _best_gain(races: Mapping[int, Result], candidate: Candidate) -> float:
    return max(_gain(race, candidate) for race in races.values())


def _lead(races: Mapping[int, Result], candidate: Candidate) -> float:
    """Above 0 if it loses no race, and its mean gain is more than the margin."""
    gains = [_gain(race, candidate) for race in races.values()]
    if min(gains) <= -_TIE:
        return min(gains) - 1
    trials = (x for race in races.values() for x in race.finalists if x.is_torch or x.candidate == candidate)
    return statistics.fmean(gains) - max(MARGIN, 2 * statistics.median(x.noise for x in trials))
