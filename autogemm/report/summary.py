"""The report's numbers."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from autogemm import device, dtypes
from autogemm.cache import store
from autogemm.cache.lookup import lookup
from autogemm.cache.results import Result
from autogemm.cache.series import Series, split
from autogemm.kernel import ATEN
from autogemm.problem import Problem
from autogemm.problem.span import Span
from autogemm.report import wording
from autogemm.tuning import toolchain
from autogemm.tuning.cost import rates, tensor_rate

_ORDER = attrgetter("op", "dtype", "n", "k", "epilogue", "layout", "m")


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
class Roof:
    gbps: float
    tflops: Mapping[str, float]  # for each kind of arithmetic
    is_rated: bool  # by the GPU's clocks; if not, these are the highest rates among the results


@dataclass(frozen=True)
class Summary:
    """Of one model of GPU."""

    model: str
    rows: Sequence[Row]
    tables: list[Series]
    nearby: int = 0  # problems of the workload that are served by a table, or by the result for another M
    untuned: int = 0

    @property
    def mean_gain(self) -> float:
        return statistics.geometric_mean(row.gain for row in self.rows)

    @cached_property
    def roof(self) -> Roof:
        """A result does not hold its GPU's ratings, so they are known only where such a GPU is present."""
        gpu = next((gpu for gpu in device.gpus() if gpu.model == self.model), None)
        results = [row.result for row in self.rows]
        peaks: dict[str, float] = {}
        for result in results:
            dtype = result.problem.dtype
            kind = "16-bit" if dtype in dtypes.HALF else "8-bit" if dtype in (*dtypes.FP8, "int8") else dtype
            rated = gpu and tensor_rate(result.problem, gpu, rates(gpu)) * gpu.sm_count * gpu.clock_ghz / 1e3
            peaks[kind] = max(peaks.get(kind, 0), rated or result.tflops or 0)
        bandwidth = rates(gpu).bandwidth_gbs if gpu else max(r.gbps or 0 for r in results)
        return Roof(bandwidth, peaks, gpu is not None)

    @property
    def failures(self) -> Counter[str]:
        return sum((Counter(row.result.failures) for row in self.rows), Counter())


def summarise(workload: Mapping[Problem, int] | None = None, spans: Sequence[Span] = ()) -> list[Summary]:
    """Of what serves `workload`, its problems with their counts, and `spans`; or else of all, once each."""
    results: dict[str, list[Result]] = defaultdict(list)
    for model, result in store.everything():
        results[model].append(result)
    summaries = []
    for model in sorted(results):
        exact, shown = split(results[model])
        if workload is None:
            served = [(result, 1) for result in exact if result.speedup]
            summaries.append(Summary(model, _rows(served), shown))
            continue
        timed = {problem: x for problem in workload if (x := lookup(model, problem).result) and x.speedup}
        rows = _rows([(result, workload[problem]) for problem, result in timed.items()])
        nearby = sum(result.problem != problem for problem, result in timed.items())
        shown = [each for each in shown if _concerns(each.span, [*workload, *(x.problem for x in spans)])]
        summaries.append(Summary(model, rows, shown, nearby, len(workload) - len(timed)))
    return [summary for summary in summaries if summary.rows or summary.tables]


def _concerns(span: Span, problems: Sequence[Problem]) -> bool:
    """Whether one of the problems differs from the span's only in the size that varies."""
    key = store.series(span.problem, span.varies)
    return any(x.n == span.problem.n and store.series(x, span.varies) == key for x in problems)


def _rows(served: Sequence[tuple[Result, int]]) -> list[Row]:
    calls: Counter[tuple[Problem, str]] = Counter()
    results, tools = {}, toolchain.current()
    for result, count in served:
        results[result.problem, result.kernel] = result
        calls[result.problem, result.kernel] += count
    rows = [Row(results[key], count, results[key].is_stale(tools)) for key, count in calls.items()]
    return sorted(rows, key=lambda row: _ORDER(row.result.problem))
