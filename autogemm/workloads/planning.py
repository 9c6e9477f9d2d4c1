"""Which problems to tune, and in what order, so that any budget is spent on what costs the most."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from autogemm.cache.store import by_nearness
from autogemm.gemm.problem import Problem
from autogemm.hardware.device import Device
from autogemm.tuning.cost import tensor_rate
from autogemm.workloads.values import CountedProblem

FEW = 100  # so many problems tune in minutes, and none is folded
HOT_SHARE = 0.1  # an M with this share of its series' calls is tuned itself, even beside a hotter one
_LEAST_US = 2.0  # what the smallest kernel takes


def plan(entries: Iterable[CountedProblem], device: Device) -> list[CountedProblem]:
    """What to tune, costliest first, so that store.nearest serves every entry.

    An entry of the plan has the counts of all that it serves.
    """
    merged = _merge(entries)
    series: dict[Hashable, list[CountedProblem]] = defaultdict(list)
    for entry in merged:
        series[entry.problem if len(merged) <= FEW else _series(entry.problem)].append(entry)
    ranges = [found for members in series.values() for found in _fold(members)]
    ranges.sort(key=lambda found: -sum(e.count * _least_time_us(e.problem, device) for e in found[1]))
    return [replace(tuned, count=sum(entry.count for entry in served)) for tuned, served in ranges]


def _merge(entries: Iterable[CountedProblem]) -> list[CountedProblem]:
    counts: Counter[Problem] = Counter()
    exact = set()
    for entry in entries:
        counts[entry.problem] += entry.count
        if entry.exact:
            exact.add(entry.problem)
    return [CountedProblem(problem, count, problem in exact) for problem, count in counts.items()]


def _series(problem: Problem) -> Hashable:
    """Problems that differ only in M share a folder of the store."""
    return str(problem.to_json() | {"m": 0})


def _fold(members: list[CountedProblem]) -> Iterator[tuple[CountedProblem, list[CountedProblem]]]:
    """Each entry to tune, with those that it will serve. The hottest M claims its range first."""
    hot = max(2, HOT_SHARE * sum(entry.count for entry in members))
    tuned: list[int] = []
    for entry in sorted(members, key=lambda e: (e.exact, e.count, e.problem.m), reverse=True):
        if entry.exact or entry.count >= hot or _nearest(tuned, entry.problem.m) is None:
            bisect.insort(tuned, entry.problem.m)
    served = defaultdict(list)
    for entry in members:
        served[_nearest(tuned, entry.problem.m)].append(entry)
    return ((entry, served[entry.problem.m]) for entry in members if entry.problem.m in served)


def _nearest(tuned: list[int], m: int) -> int | None:
    """In a sorted list, only the two neighbours can be nearest."""
    at = bisect.bisect(tuned, m)
    return next(iter(by_nearness(tuned[max(0, at - 1) : at + 1], m)), None)


def _least_time_us(problem: Problem, device: Device) -> float:
    """By the roofline."""
    if problem.op == "grouped_mm" and problem.m < problem.batch:  # an expert with no rows is not read
        problem = replace(problem, batch=problem.m)
    compute = problem.flops / (tensor_rate(problem, device) * device.sm_count * device.clock_ghz * 1e3)
    return _LEAST_US + max(compute, problem.bytes_moved / (device.bandwidth_gbs * 1e3))
