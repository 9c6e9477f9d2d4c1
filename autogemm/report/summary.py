"""The report's numbers."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autogemm.cache import store
from autogemm.cache.results import Result
from autogemm.gemm.kernel import ATEN
from autogemm.gemm.problem import Problem
from autogemm.report import wording
from autogemm.tuning import toolchain


@dataclass(frozen=True)
class Row:
    result: Result
    calls: int  # of the workload, that this result serves
    is_stale: bool

    @property
    def gain(self) -> float:
        """The speed-up; one within the noise counts as none."""
        return (self.result.speedup or 1) if wording.is_faster(self.result) else 1

    @property
    def torch_us(self) -> float:
        return self.calls * (self.result.baseline_us or 0)

    @property
    def tuned_us(self) -> float:
        return self.torch_us / self.gain

    @property
    def spread(self) -> dict[str, list[float]]:
        """For each family, the speed of each candidate as a share of the winner's.

        Screenings and the last race ran at different clocks, so each is compared only with its own
        kind, and our fastest kernel, which is in both, joins the two.
        """
        result = self.result
        winner_us = min(trial.time_us or math.inf for trial in result.finalists)
        screened = [(t.family, t.time_us) for t in result.trials if t.time_us and t.family != ATEN]
        shares = defaultdict(list)
        if screened and (best := result.best_generated):
            scale = min(us for _, us in screened) * winner_us / best["time_us"]
            for family, us in screened:
                shares[family].append(scale / us)
        return {**shares, ATEN: [winner_us / (result.baseline_us or math.inf)]}


@dataclass(frozen=True)
class Summary:
    """Of one model of GPU."""

    model: str
    rows: Sequence[Row]
    nearby: int = 0  # problems of the workload that are served by the result for another M
    untuned: int = 0

    @property
    def mean_gain(self) -> float:
        return statistics.geometric_mean(row.gain for row in self.rows)

    @property
    def torch_us(self) -> float:
        return sum(row.torch_us for row in self.rows)

    @property
    def tuned_us(self) -> float:
        return sum(row.tuned_us for row in self.rows)

    @property
    def failures(self) -> Counter[str]:
        return sum((Counter(row.result.failures) for row in self.rows), Counter())


def summarise(workload: Mapping[Problem, int] | None = None) -> list[Summary]:
    """Of the results that serve `workload`, its problems with their counts; or else of all, once each."""
    by_model: dict[str, dict[Problem, Result]] = defaultdict(dict)
    for model, result in store.everything():
        if result.speedup:
            by_model[model][result.problem] = result
    summaries = (
        _summary(model, results, dict.fromkeys(results, 1) if workload is None else workload)
        for model, results in by_model.items()
    )
    return [summary for summary in summaries if summary.rows]


def _summary(model: str, results: Mapping[Problem, Result], workload: Mapping[Problem, int]) -> Summary:
    """Matches as store.nearest does, but in memory: a trace has thousands of problems for each result."""
    series: dict[Path, dict[int, Problem]] = defaultdict(dict)
    for problem in results:
        series[store.path(model, problem).parent][problem.m] = problem
    calls: Counter[Problem] = Counter()
    nearby = untuned = 0
    for problem, count in workload.items():
        tuned = series[store.path(model, problem).parent]
        if near := store.by_nearness(tuned, problem.m):
            calls[tuned[near[0]]] += count
            nearby += near[0] != problem.m
        else:
            untuned += 1
    tools = toolchain.current()
    ordered = sorted(calls, key=lambda p: (p.op, p.dtype, p.n, p.k, p.epilogue, p.layout, p.m))
    return Summary(
        model, [Row(results[p], calls[p], results[p].is_stale(tools)) for p in ordered], nearby, untuned
    )
