"""Turns the arguments of `tune` and `report`, shapes and workload files, into problems."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from autogemm import workloads
from autogemm.cache import store
from autogemm.cli import output
from autogemm.errors import InputError
from autogemm.problem.problem import KEYWORDS, MAX_SIZE, Problem, parse_shape
from autogemm.problem.span import Span
from autogemm.report import wording
from autogemm.workloads.folders import is_hub_id


@dataclass
class Inputs:
    """Each distinct problem, with how often it runs."""

    shapes: Counter[Problem] = field(default_factory=Counter)
    from_files: list[workloads.CountedProblem] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)

    @property
    def entries(self) -> list[workloads.CountedProblem]:
        shapes = [workloads.CountedProblem(shape, count, exact=True) for shape, count in self.shapes.items()]
        return workloads.merged([*shapes, *self.from_files])

    @property
    def counts(self) -> dict[Problem, int]:
        return {entry.problem: entry.count for entry in self.entries}


def read(arguments: Sequence[str], tokens: str | None, tp: int | None, flags: Mapping[str, Any]) -> Inputs:
    """Reads shapes and files. Of a verb's `flags`, Problem's keywords fill in what those leave unsaid."""
    defaults = {name: flags[name] for name in KEYWORDS if flags.get(name) is not None}
    sizes, ranges = _token_counts(tokens) if tokens is not None else ((), ())
    if tp is not None and tp < 1:
        raise InputError(f"--tp must be a positive whole number, not {tp}")
    inputs, files = Inputs(), []
    for argument in arguments:
        try:
            shape = parse_shape(argument)
        except InputError:
            if not os.path.exists(argument) and not (tokens and is_hub_id(argument)):
                raise InputError(
                    f"{argument!r} is neither a file nor a shape, as in 16x4096x4096; "
                    "a model on the Hub is owner/name, with --tokens"
                ) from None
            files.append(argument)
        else:
            problem = workloads.problem_for(*shape, **defaults)
            inputs.shapes[problem] += 1
            inputs.spans += [Span(problem, "m", first, last) for first, last in ranges]
    if not files and (sizes or tp):
        raise InputError("--tokens and --tp apply to a model's config.json; name one, or leave them out")
    readings = [(sizes, False)] if sizes or not ranges else []
    readings += [(ends, True) for ends in ranges]
    for file in files:
        for values, is_range in readings:
            workload = workloads.read(file, tokens=values, tp=tp or 1, defaults=defaults)
            _add(inputs, file, _as_spans(workload) if is_range else workload)
            if not any(entry.exact for entry in workload.entries):  # the file gives its own sizes
                break
    return inputs


def _as_spans(workload: workloads.Workload) -> workloads.Workload:
    """Joins what was read at the two ends of a range into spans. A file with sizes of its own keeps them."""
    series = defaultdict(list)
    for entry in workload.entries:
        if entry.exact:
            series[store.series(entry.problem)].append(entry.problem)
    spans = [*workload.spans, *map(workloads.span_of, series.values())]
    return replace(workload, entries=[entry for entry in workload.entries if not entry.exact], spans=spans)


def _add(inputs: Inputs, file: str, workload: workloads.Workload) -> None:
    inputs.from_files += workload.entries
    inputs.spans += workload.spans
    inputs.skipped.update(workload.skipped)
    output.note(f"{file}: {wording.count(len(workload.entries) + len(workload.spans), 'distinct problem')}")
    for message in workload.notes:
        output.note(f"  {message}")
    for reason, count in workload.skipped.items():
        output.note(f"  skipped {count:,}: {reason}")


def _token_counts(text: str) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """The single values, and the two ends of each range."""
    items = []
    for word in text.split(","):
        is_sound = re.fullmatch(r"\s*[0-9]{1,10}\s*(-\s*[0-9]{1,10}\s*)?", word)
        ends = tuple(map(int, word.split("-"))) if is_sound else (0,)
        if not 1 <= ends[0] <= ends[-1] <= MAX_SIZE:
            raise InputError(f"--tokens takes positive whole numbers, as in 1,16,512 or 1-4096, not {text!r}")
        items.append(ends)
    distinct = dict.fromkeys(items)
    return tuple(ends[0] for ends in distinct if not ends[1:]), tuple(ends for ends in distinct if ends[1:])
