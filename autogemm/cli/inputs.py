"""Turns the arguments of `tune` and `report`, shapes and workload files, into problems."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autogemm import workloads
from autogemm.cli import output
from autogemm.errors import InputError
from autogemm.gemm.problem import MAX_SIZE, Problem, parse_shape
from autogemm.report import wording


@dataclass
class Inputs:
    """Each distinct problem, with how often it runs."""

    shapes: Counter[Problem] = field(default_factory=Counter)
    from_files: Counter[Problem] = field(default_factory=Counter)
    exact: set[Problem] = field(default_factory=set)  # never folded into a nearby M
    skipped: Counter[str] = field(default_factory=Counter)

    @property
    def counts(self) -> Counter[Problem]:
        return self.shapes + self.from_files


def read(arguments: Sequence[str], tokens: str | None, tp: int | None, flags: Mapping[str, Any]) -> Inputs:
    """`flags` are keywords of Problem, for what a shape or a file leaves unsaid; None where not given."""
    defaults = {name: value for name, value in flags.items() if value is not None}
    sizes = _token_counts(tokens) if tokens is not None else ()
    if tp is not None and tp < 1:
        raise InputError(f"--tp must be a positive whole number, not {tp}")
    inputs, files = Inputs(), []
    for argument in arguments:
        try:
            shape = parse_shape(argument)
        except InputError:
            if not os.path.exists(argument):
                raise InputError(f"{argument!r} is neither a file nor a shape, as in 16x4096x4096") from None
            files.append(Path(argument))
        else:
            inputs.shapes[workloads.problem_for(*shape, **defaults)] += 1
    if not files and (sizes or tp):
        raise InputError("--tokens and --tp apply to a model's config.json; name one, or leave them out")
    for file in files:
        _add_file(inputs, file, sizes, tp or 1, defaults)
    return inputs


def _add_file(
    inputs: Inputs, file: Path, tokens: Sequence[int], tp: int, defaults: Mapping[str, Any]
) -> None:
    workload = workloads.read(file, tokens=tokens, tp=tp, defaults=defaults)
    for entry in workload.entries:
        inputs.from_files[entry.problem] += entry.count
    inputs.exact.update(entry.problem for entry in workload.entries if entry.exact)
    inputs.skipped.update(workload.skipped)
    output.note(f"{file}: {wording.count(len(workload.entries), 'distinct problem')}")
    for message in workload.notes:
        output.note(f"  {message}")
    for reason, count in workload.skipped.items():
        output.note(f"  skipped {count:,}: {reason}")


def _token_counts(text: str) -> tuple[int, ...]:
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,10}", word) and 1 <= int(word) <= MAX_SIZE for word in words):
        raise InputError(f"--tokens takes positive whole numbers, as in 1,16,512, not {text!r}")
    return tuple(dict.fromkeys(map(int, words)))
