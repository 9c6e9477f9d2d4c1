"""autogemm show"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from typing import Annotated, Any

from autogemm import cache
from autogemm.cache import store
from autogemm.cache.results import Result, Trial
from autogemm.cache.tables import Table
from autogemm.cache.tables import everything as every_table
from autogemm.cli import options, output, tables
from autogemm.cli.options import argument, option
from autogemm.cli.output import Cell, Styled
from autogemm.errors import AutogemmError, InputError
from autogemm.problem.problem import OPTIONAL, Problem, parse_shape
from autogemm.report import wording

_KEY_COLUMNS = ("gpu", *(field.name for field in fields(Problem) if field.name not in OPTIONAL))
_RESULT_COLUMNS = (
    *("measured", "stale", "family", "kernel"),
    *("time_us", "baseline_us", "speedup", "noise", "tflops", "gbps"),
)
_TRIAL_COLUMNS = ("stage", "family", "kernel", "time_us", "noise", "failure", "detail")

IsStale = Callable[[Result], bool]


def show(
    shapes: Annotated[list[str] | None, argument("MxNxK", "Only results of these sizes.")] = None,
    trials: Annotated[bool, option("--trials", "List every candidate, with its time or failure.")] = False,
    as_json: options.Json = False,
    as_csv: Annotated[bool, option("--csv", "Print CSV.")] = False,
) -> None:
    """Print stored results."""
    from autogemm.tuning import toolchain

    if as_json and as_csv:
        raise InputError("give --json or --csv, not both")
    results, found = _select(shapes or ())
    tools = toolchain.current() if results else {}

    def is_stale(result: Result) -> bool:
        return result.is_stale(tools)

    if as_json:
        output.as_json(
            {
                "results": [_record(result, is_stale(result), trials) for result in results],
                **tables.as_json(found),
            }
        )
    elif as_csv:
        _print_csv(results, is_stale, trials)
    elif results or found:
        _print_tables(results, is_stale, trials)
        tables.ranges(found)
    else:
        output.note(f"No results in {cache.root()} yet; autogemm tune makes them.")


def _select(shapes: Sequence[str]) -> tuple[list[Result], list[Table]]:
    """The results of these sizes, and the tables that hold them; or all."""
    results, found, all_tables = [], [], [table for _, table in every_table()]
    for sizes, shape in {parse_shape(shape): shape for shape in shapes}.items():
        own = [result for _, result in store.everything(sizes[0]) if _sizes(result.problem) == sizes]
        holding = [table for table in all_tables if _holds(table, sizes)]
        if not own and not holding:
            raise AutogemmError(f"no result is stored for {shape}; autogemm tune makes one")
        results += own
        found += [table for table in holding if table not in found]
    if not shapes:
        results, found = [result for _, result in store.everything()], all_tables
    return sorted(
        results, key=lambda r: (r.gpu, r.problem.n, r.problem.k, r.problem.m, str(r.problem))
    ), found


def _sizes(problem: Problem) -> tuple[int, int, int]:
    return problem.m, problem.n, problem.k


def _holds(table: Table, sizes: tuple[int, int, int]) -> bool:
    size = {"m": sizes[0], "k": sizes[2], "batch": table.span.last}[table.varies]
    return _sizes(table.span.at(size)) == sizes and table.range_of(size) is not None


def _trials(result: Result) -> Iterator[dict[str, Any]]:
    """The last race, and then every screening, fastest first."""

    def describe(stage: str, trial: Trial) -> dict[str, Any]:
        return {
            "stage": stage,
            "family": trial.family,
            "kernel": str(trial.candidate),
            "time_us": trial.time_us,
            "noise": trial.noise if stage == "final" else None,
            "failure": trial.failure and trial.failure.cause,
            "detail": trial.failure and trial.failure.detail,
        }

    yield from (describe("final", trial) for trial in result.finalists)
    yield from (describe("screen", t) for t in sorted(result.trials, key=lambda t: t.time_us or math.inf))


def _record(result: Result, is_stale: bool, with_trials: bool = False) -> dict[str, Any]:
    # The screenings of an interrupted search rank nothing.
    ranked = result if result.measured else replace(result, trials=())
    record = {**ranked.to_json(), "candidates": len(result.trials), "failures": result.failures}
    return record | {"stale": is_stale} | ({"trials": list(_trials(result))} if with_trials else {})


def _print_csv(results: Sequence[Result], is_stale: IsStale, with_trials: bool) -> None:
    rows = []
    for result in results:
        problem = {
            name: "/".join(map(str, value)) if isinstance(value, list) else value
            for name, value in result.problem.to_json().items()
        }
        details = _trials(result) if with_trials else [_record(result, is_stale(result))]
        rows += [{"gpu": result.gpu, **problem, **detail} for detail in details]
    used = [name for name in OPTIONAL if any(name in row for row in rows)]
    output.as_csv((*_KEY_COLUMNS, *(_TRIAL_COLUMNS if with_trials else _RESULT_COLUMNS), *used), rows)


def _print_tables(results: Sequence[Result], is_stale: IsStale, with_trials: bool) -> None:
    for index, ((gpu, arch), group) in enumerate(itertools.groupby(results, lambda r: (r.gpu, r.arch))):
        if index:
            output.line()
        output.line(f"{gpu} ({arch})")
        tables.measured(list(group), is_stale)
    for result in results if with_trials else ():
        output.line()
        output.line(f"{result.problem} on {result.gpu}")
        rows = map(_trial_row, _trials(result))
        output.table(("stage", "µs", "noise", "candidate"), rows, right=("µs", "noise"))
    if any(map(is_stale, results)):
        output.note("A stale result was tuned with other tools. It still serves; autogemm tune renews it.")


def _trial_row(trial: dict[str, Any]) -> Sequence[Cell]:
    name = f"{trial['family']} {trial['kernel']}"
    if trial["failure"]:
        return trial["stage"], Styled(trial["failure"], "red"), "", f"{name}: {trial['detail']}"
    noise = "" if trial["noise"] is None else f"±{trial['noise']:.1%}"
    return trial["stage"], wording.number(trial["time_us"]), noise, name
