"""Which problems to tune, and in what order, so that any budget is spent on what costs the most."""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping

from autogemm.cache import store
from autogemm.device import Device
from autogemm.problem import Problem
from autogemm.problem.span import Span
from autogemm.tuning.cost import least_us

FEW = 100  # so many problems tune in minutes, and each gets a search
HOT_SHARE = 0.1  # an M with this share of its series' calls gets a search of its own
_WORTH_A_TABLE = 4  # fewer values of M are searched sooner
_LEAST_US = 2.0  # what the smallest kernel takes


def plan(counts: Mapping[Problem, int], exact: Container[Problem], device: Device) -> list[Span]:
    """The searches, and then the tables, that serve every problem, each costliest first."""
    series: dict[Hashable, list[Problem]] = defaultdict(list)
    for problem in counts:
        series[problem if len(counts) <= FEW else store.series(problem)].append(problem)
    served: dict[Span, list[Problem]] = {}
    for members in series.values():
        hot = max(2, HOT_SHARE * sum(counts[problem] for problem in members))
        rest = [problem for problem in members if problem not in exact and counts[problem] < hot]
        if len(rest) > _WORTH_A_TABLE:
            served[Span(rest[0], "m", min(x.m for x in rest), max(x.m for x in rest))] = rest
            members = [problem for problem in members if problem in exact or counts[problem] >= hot]
        served |= {Span.exactly(problem): [problem] for problem in members}

    def cost(span: Span) -> float:
        return sum(counts[problem] * (_LEAST_US + least_us(problem, device)) for problem in served[span])

    return sorted(served, key=lambda span: (not span.exact, -cost(span)))
