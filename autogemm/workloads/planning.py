"""Which problems to tune, and in what order, so that any budget is spent on what costs the most."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from autogemm.cache import store
from autogemm.device import Device
from autogemm.problem import Problem
from autogemm.problem.span import Span
from autogemm.tuning.cost import least_us
from autogemm.workloads.reading import CountedProblem

FEW = 100  # so many problems tune in minutes, and each gets a search
HOT_SHARE = 0.1  # an M with this share of its series' calls gets a search of its own
_WORTH_A_TABLE = 4  # fewer values of M are searched sooner
_LEAST_US = 2.0  # what the smallest kernel takes


def plan(entries: Iterable[CountedProblem], device: Device) -> tuple[list[Problem], list[Span]]:
    """The searches and the tables that serve every entry, each costliest first."""
    distinct = merged(entries)
    series: dict[Hashable, list[CountedProblem]] = defaultdict(list)
    for entry in distinct:
        series[entry.problem if len(distinct) <= FEW else store.series(entry.problem)].append(entry)

    def cost(entries: Iterable[CountedProblem]) -> float:
        return sum(entry.count * (_LEAST_US + least_us(entry.problem, device)) for entry in entries)

    searched, tabled = [], []
    for members in series.values():
        hot = max(2, HOT_SHARE * sum(entry.count for entry in members))
        rest = [entry for entry in members if not entry.exact and entry.count < hot]
        if len(rest) > _WORTH_A_TABLE:
            tabled.append(rest)
            members = [entry for entry in members if entry.exact or entry.count >= hot]
        searched += members
    searched.sort(key=lambda entry: -cost([entry]))
    tabled.sort(key=lambda members: -cost(members))
    return [entry.problem for entry in searched], [span_of([e.problem for e in each]) for each in tabled]


def span_of(problems: Sequence[Problem]) -> Span:
    """The span that covers problems that differ only in M."""
    rows = [problem.m for problem in problems]
    return Span(problems[0], "m", min(rows), max(rows))


def merged(entries: Iterable[CountedProblem]) -> list[CountedProblem]:
    """One entry for each distinct problem."""
    counts: Counter[Problem] = Counter()
    exact = set()
    for entry in entries:
        counts[entry.problem] += entry.count
        if entry.exact:
            exact.add(entry.problem)
    return [CountedProblem(problem, count, problem in exact) for problem, count in counts.items()]
