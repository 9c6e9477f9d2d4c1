"""How the verbs print results, the ranges of a table, and a cluster's nodes."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rich.text import Text

from autogemm.cache.results import Result
from autogemm.cache.series import Series
from autogemm.cli import output
from autogemm.cli.output import Cell
from autogemm.report import wording
from autogemm.tuning.machines import Node

_NUMBERS = ("µs", "TFLOP/s", "GB/s")


def measured(results: Sequence[Result], tools: Mapping[str, str | None] = {}) -> None:
    """Prints a row for each, and marks those that were tuned with other `tools`."""
    rows: list[list[Cell]] = [
        [
            Text(f"{result.problem} (stale)", "yellow") if result.is_stale(tools) else str(result.problem),
            *map(wording.number, (result.time_us, result.tflops, result.gbps)),
            Text(wording.ratio(result), "green" if wording.is_faster(result) else ""),
            wording.winner(result) if result.measured else Text("not measured", "yellow"),
        ]
        for result in results
    ]
    output.table(("problem", *_NUMBERS, "vs torch", "winner"), rows, right=_NUMBERS)


def ranges(tables: Sequence[Series]) -> None:
    """Prints the ranges of each. Neighbours with one winner share a row."""
    for table in tables:
        runs = [list(run) for _, run in itertools.groupby(table.ranges, _winner)]
        rows = [(f"{run[0].span.first}-{run[-1].span.last}", _gains(run), _winner(run[0])) for run in runs]
        output.line()
        output.line(f"{table.span}, on {table.gpu}")
        size = table.span.varies.upper()
        output.table((size, "vs torch", "winner"), rows, right=(size,))


def as_json(tables: Sequence[Series] = (), cluster: Sequence[Node] = ()) -> dict[str, Any]:
    """The fields `tables` and `nodes`, each only where there are any."""
    fields = {"tables": [table.to_json() for table in tables], "nodes": list(map(asdict, cluster))}
    return {name: listed for name, listed in fields.items() if listed}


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
            Text("not measured", "yellow"),
            wording.winner(result) if result.ranking else Text("nothing was built", "red"),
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


def announce(cluster: Sequence[Node]) -> None:
    """Notes what a cluster has to work with. On one machine, it says nothing."""
    if used := [node for node in cluster if node.is_working]:
        cores = wording.count(sum(node.cores for node in used), "core")
        gpus = _counted(name for node in used for name in node.gpus)
        output.note(f"Ray: {wording.count(len(used), 'node')}, with {cores}{gpus and ' and '}{gpus}.")


def nodes(cluster: Sequence[Node]) -> None:
    """Prints what each node did."""
    rows: list[list[Cell]] = [
        [
            node.name,
            *(f"{number:,}" for number in (node.cores, node.built, node.timed)),
            _counted(node.gpus),
            Text(f"left out: {node.left_out}" if node.left_out else "", "yellow"),
        ]
        for node in cluster
    ]
    if rows:
        output.line()
        numbers = ("cores", "built", "timed")
        output.table(("node", *numbers, "GPUs", ""), rows, right=numbers)


def _counted(names: Iterable[str]) -> str:
    return ", ".join(f"{count} × {name}" for name, count in sorted(Counter(names).items()))
