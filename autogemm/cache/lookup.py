"""Finds what serves a call, and how far around its size the same answer holds."""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from autogemm.cache import binaries, store
from autogemm.cache.results import Result, Trial
from autogemm.cache.store import Extent, Table
from autogemm.problem.problem import MAX_SIZE, Problem
from autogemm.problem.span import Ends, Size, Span, cells, varying_sizes

NEARBY = 2  # a search at exact sizes says what runs an M within this factor of its own
_ONE_TILE = 64  # up to here a call streams its weights, and takes the same time throughout a cell
_ANY = 1, MAX_SIZE


@dataclass(frozen=True)
class Range:
    """The values of one size, `first` to `last`, that are all served alike while the other sizes stay."""

    varies: Size
    first: int
    last: int
    result: Result | None  # the race that decides; None in a gap, where nothing is tuned

    @property
    def is_finished(self) -> bool:
        return self.result is not None and self.result.is_finished

    @property
    def kernels(self) -> tuple[Trial, ...]:
        return self.result.kernels if self.result else ()


def lookup(model: str, problem: Problem, along: Size | None = None) -> Range:
    """What serves `problem`: a search at its sizes, a range that holds it, or a search at a nearby M.

    The answer runs `along` that size; by default, along the one that it was found by.
    """
    table, here = store.table(model, problem), Extent.of(Span.exactly(problem))

    def answer(result: Result | None, extent: Extent, preferred: Iterable[tuple[Extent, Extent]]) -> Range:
        varies = along or extent.varies or varying_sizes(problem)[0]
        return Range(varies, *_cut(table, here, varies, extent.along(varies), preferred), result)

    claims = [(extent, extent) for extent in table.extents]
    for rank, extent in enumerate(table.extents):
        if extent.meets(here) and (result := _verdict(table, extent)):
            return answer(result, extent, claims[:rank])
    if nearby := _nearby(table, here):
        return answer(nearby[0], here._replace(m=nearby[1], varies="m"), claims)
    reaches = [(x, x if x.varies else x._replace(m=_reach(x.m[0]))) for x in table.extents]
    return answer(None, Extent(_ANY, _ANY, _ANY), reaches)


def any_size(model: str, problem: Problem) -> Result | None:
    """The nearest result with a kernel, however far. Batch-invariant kernels agree, and torch is barred."""
    table, here = store.table(model, problem), Extent.of(Span.exactly(problem))
    found = (table.get(x) for x in table.extents if x.meets(here, ignoring=x.varies or "m"))
    usable = (x for x in found if x and x.measured and not x.winner.is_torch and binaries.can_run(x))
    return min(usable, key=lambda x: abs(math.log(x.problem.flops / problem.flops)), default=None)


def _verdict(table: Table, extent: Extent) -> Result | None:
    """Its result, unless that search was cut short before it decided anything, or only torch was timed."""
    result = table.get(extent)
    is_raced = result and result.measured and (result.is_finished or result.trials or result.kernels)
    return result if result and (is_raced or result.is_torch_wrong) else None


def _cut(
    table: Table, here: Extent, varies: Size, ends: Ends, claims: Iterable[tuple[Extent, Extent]]
) -> Ends:
    """Narrows `ends` around `here`, to leave out what others serve. A claim is a range and what it serves."""
    (first, last), size = ends, here.along(varies)[0]
    crossing = [(served.along(varies), extent) for extent, served in claims if served.meets(here, varies)]
    for (low, high), extent in sorted(crossing, key=lambda each: max(each[0][0] - size, size - each[0][1])):
        if first <= high < size and _verdict(table, extent):
            first = high + 1
        elif size < low <= last and _verdict(table, extent):
            last = low - 1
    return first, last


def _reach(m: int) -> Ends:
    return -(-m // NEARBY), min(NEARBY * m, MAX_SIZE)


def _nearby(table: Table, here: Extent) -> tuple[Result, Ends] | None:
    """What the search at the nearest M allows, and the values of M that it allows the same."""
    m, searches = here.m[0], [x for x in table.extents if not x.varies and x.meets(here, ignoring="m")]
    below, above = (
        next(filter(None, (_verdict(table, x) for x in side)), None)
        for side in ([x for x in reversed(searches) if x.m[0] < m], [x for x in searches if x.m[0] > m])
    )
    low, high = below.problem.m if below else 0, above.problem.m if above else MAX_SIZE**2
    middle = math.isqrt(low * high - 1) if below else 0  # the last M that is nearer to the lower
    if below and m <= (last := min(middle, _reach(low)[1])):
        return below if _stretches(below, m) else _left_to_torch(below), (low + 1, last)
    if above and m >= (first := max(middle + 1, _reach(high)[0])):
        safe = bisect.bisect_left(range(high), True, lo=first, key=lambda size: _stretches(above, size))
        return (above, (safe, high - 1)) if m >= safe else (_left_to_torch(above), (first, safe - 1))
    return None


def _stretches(result: Result, m: int) -> bool:
    """Whether its winner cannot lose at another M.

    With fewer rows a kernel takes no longer, and torch's time falls at most in proportion. One row more
    may double a kernel's time, and leave torch's as it is.
    """
    tuned, speedup = result.problem.m, result.speedup or 1
    if result.is_torch_wrong or speedup >= (NEARBY if m > tuned else tuned / m):
        return True
    return m < tuned <= _ONE_TILE and len(list(cells(m, tuned))) == 1


def _left_to_torch(result: Result) -> Result:
    """The result with torch as its winner. No search stands behind that, so a process that may tune does."""
    return replace(result, finalists=(result.baseline,), searched={})
