"""How `tune` and `show` print results, and the ranges of a table."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from autogemm.cache.results import Result
from autogemm.cache.series import Series
from autogemm.cli import output
from autogemm.cli.output import Cell, Styled
from autogemm.report import wording

_NUMBERS = ("µs", "TFLOP/s", "GB/s")


def measured(results: Sequence[Result], is_stale: Callable[[Result], bool] = lambda _: False) -> None:
    rows = [_row(result, is_stale(result)) for result in results]
    output.table(("problem", *_NUMBERS, "vs torch", "winner"), rows, right=_NUMBERS)


def _row(result: Result, is_stale: bool) -> list[Cell]:
    return [
        Styled(f"{result.problem} (stale)", "yellow") if is_stale else str(result.problem),
        *map(wording.number, (result.time_us, result.tflops, result.gbps)),
        Styled(wording.ratio(result), "green" if wording.is_faster(result) else ""),
        wording.winner(result) if result.measured else Styled("not measured", "yellow"),
    ]


def ranges(tables: Sequence[Series]) -> None:
    """Prints the ranges of each. Neighbours with one winner share a row."""
    for table in tables:
        runs = [list(run) for _, run in itertools.groupby(table.ranges, _winner)]
        rows = [(f"{run[0].span.first}-{run[-1].span.last}", _gains(run), _winner(run[0])) for run in runs]
        output.line()
        output.line(f"{table.span}, on {table.gpu}")
        size = table.span.varies.upper()
        output.table((size, "vs torch", "winner"), rows, right=(size,))


def as_json(tables: Sequence[Series]) -> dict[str, Any]:
    return {"tables": [table.to_json() for table in tables]} if tables else {}


def _winner(of: Result) -> str:
    return "torch" if of.winner.is_torch else f"{of.family} {of.kernel}"


def _gains(run: Sequence[Result]) -> str:
    probes = [probe for each in run if not each.winner.is_torch for probe in each.probes]
    gains = [probe.torch_us / probe.kernel_us for probe in probes if probe.torch_us and probe.kernel_us]
    return f"{min(gains):.2f}× to {max(gains):.2f}×" if gains else ""


def built(results: Sequence[Result]) -> None:
    rows = [
        (
            str(result.problem),
            str(len({trial.binary for trial in result.ranking})),
            Styled("not measured", "yellow"),
            wording.winner(result) if result.ranking else Styled("nothing was built", "red"),
        )
        for result in results
    ]
    output.table(("problem", "built", "time", "ranked first"), rows, right=("built",))


def failures(results: Sequence[Result]) -> None:
    """Counts by cause, each with an example."""
    failed = [(trial, trial.failure) for result in results for trial in result.trials if trial.failure]
    if not failed:
        return
    examples = {
        failure.cause: f"{trial.family} {trial.candidate}: {failure.detail}"
        for trial, failure in reversed(failed)
    }
    counts = Counter(failure.cause for _, failure in failed)
    output.line()
    rows = [(cause, str(count), examples[cause]) for cause, count in counts.most_common()]
    output.table(("failure", "candidates", "for example"), rows, right=("candidates",))
