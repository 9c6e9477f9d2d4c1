"""autogemm show"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from rich.text import Text

from autogemm import cache
from autogemm.cache import store
from autogemm.cache.results import Result
from autogemm.cache.series import Series, split
from autogemm.cli import options, output, tables
from autogemm.cli.options import argument, option
from autogemm.cli.output import Cell
from autogemm.errors import AutogemmError, InputError
from autogemm.problem.problem import USUAL_KEYWORDS, parse_shape
from autogemm.report import wording
from autogemm.tuning import toolchain

_KEY_COLUMNS = ("gpu", *USUAL_KEYWORDS)  # a problem's other keywords come last, where a row has them
_RESULT_COLUMNS = (
    *("measured", "stale", "family", "kernel"),
    *("time_us", "baseline_us", "speedup", "noise", "tflops", "gbps"),
)
_TRIAL_COLUMNS = ("stage", "family", "kernel", "time_us", "noise", "failure", "detail")

Tools = Mapping[str, str | None]


def show(
    shapes: Annotated[list[str] | None, argument("MxNxK", "Only results of these sizes.")] = None,
    trials: Annotated[bool, option("--trials", "List every candidate, with its time or failure.")] = False,
    as_json: options.Json = False,
    as_csv: Annotated[bool, option("--csv", "Print CSV.")] = False,
) -> None:
    """Print stored results.

    A stale result was tuned with other tools. It still serves, and tune renews it.

    The JSON has the fields of tune's, and `stale`. --trials adds `trials`, each with `stage`, `family`,
    `kernel`, `time_us`, `noise`, `failure` and `detail`. The stage is `screen` for the timing that every
    candidate gets, and `final` for the race against torch; compare times only within a stage.

    The CSV leaves out tables. Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    if as_json and as_csv:
        raise InputError("give --json or --csv, not both")
    results, found = _select(shapes or ())
    tools = toolchain.current() if results else {}
    if as_json:
        output.as_json({"results": [_record(x, tools, trials) for x in results], **tables.as_json(found)})
    elif as_csv:
        _print_csv(results, tools, trials)
    elif results or found:
        _print_tables(results, tools, trials)
        tables.ranges(found)
    else:
        output.note(f"No results in {cache.root()} yet; autogemm tune makes them, on a GPU.")


def _select(shapes: Sequence[str]) -> tuple[list[Result], list[Series]]:
    """The results at these sizes, and the series that hold them; or all."""
    asked = {parse_shape(shape): shape for shape in shapes}
    rows = {m for m, _, _ in asked}
    stored = store.everything(lambda extent: not asked or bool(extent.varies) or extent.m[0] in rows)
    results, found = split(result for _, result in stored)
    for sizes, shape in asked.items():
        if not any(_holds(result, *sizes) for _, result in stored):
            raise AutogemmError(f"no result is stored for {shape}; autogemm tune makes one")
    if asked:
        results = [result for result in results if any(_holds(result, *sizes) for sizes in asked)]
        found = [each for each in found if any(_holds(x, *sizes) for x in each.ranges for sizes in asked)]
    results.sort(key=lambda r: (r.gpu, r.problem.n, r.problem.k, r.problem.m, str(r.problem)))
    return results, found


def _holds(result: Result, m: int, n: int, k: int) -> bool:
    extent = store.Extent.of(result.span)
    return n == result.problem.n and extent.meets(extent._replace(m=(m, m), k=(k, k)))


def _trials(result: Result) -> Iterator[dict[str, Any]]:
    """The last race, and then every screening, fastest first."""
    screenings = sorted(result.trials, key=lambda trial: trial.time_us or math.inf)
    for stage, trials in (("final", result.finalists), ("screen", screenings)):
        for trial in trials:
            yield {
                "stage": stage,
                "family": trial.family,
                "kernel": str(trial.candidate),
                "time_us": trial.time_us,
                "noise": trial.noise if stage == "final" else None,
                "failure": trial.failure and trial.failure.cause,
                "detail": trial.failure and trial.failure.detail,
            }


def _record(result: Result, tools: Tools, with_trials: bool = False) -> dict[str, Any]:
    # The screenings of an interrupted search rank nothing.
    ranked = result if result.measured else replace(result, trials=())
    record = {**ranked.to_json(), "candidates": len(result.trials), "failures": result.failures}
    record["stale"] = result.is_stale(tools)
    return record | ({"trials": list(_trials(result))} if with_trials else {})


def _print_csv(results: Sequence[Result], tools: Tools, with_trials: bool) -> None:
    rows = []
    for result in results:
        problem = {
            name: "/".join(map(str, value)) if isinstance(value, list) else value
            for name, value in result.problem.to_json().items()
        }
        details = _trials(result) if with_trials else [_record(result, tools)]
        rows += [{"gpu": result.gpu, **problem, **detail} for detail in details]
    keywords = dict.fromkeys(name for result in results for name, x in result.problem.to_json().items() if x)
    used = [name for name in keywords if name not in _KEY_COLUMNS]
    output.as_csv((*_KEY_COLUMNS, *(_TRIAL_COLUMNS if with_trials else _RESULT_COLUMNS), *used), rows)


def _print_tables(results: Sequence[Result], tools: Tools, with_trials: bool) -> None:
    for index, ((gpu, arch), group) in enumerate(itertools.groupby(results, lambda r: (r.gpu, r.arch))):
        if index:
            output.line()
        output.line(f"{gpu} ({arch})")
        tables.measured(list(group), tools)
    for result in results if with_trials else ():
        output.line()
        output.line(f"{result.problem} on {result.gpu}")
        rows = map(_trial_row, _trials(result))
        output.table(("stage", "µs", "noise", "candidate"), rows, right=("µs", "noise"))
    if any(result.is_stale(tools) for result in results):
        output.note("A stale result was tuned with other tools. It still serves; autogemm tune renews it.")


def _trial_row(trial: dict[str, Any]) -> Sequence[Cell]:
    name = f"{trial['family']} {trial['kernel']}"
    if trial["failure"]:
        return trial["stage"], Text(trial["failure"], "red"), "", f"{name}: {trial['detail']}"
    noise = "" if trial["noise"] is None else f"±{trial['noise']:.1%}"
    return trial["stage"], wording.number(trial["time_us"]), noise, name
