"""Turns the arguments of `tune` and `report`, shapes and workload files, into problems."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from autogemm import workloads
from autogemm.cli import output
from autogemm.errors import InputError
from autogemm.problem.problem import KEYWORDS, MAX_SIZE, parse_shape
from autogemm.problem.span import Span
from autogemm.report import wording
from autogemm.workloads.calls import problem_for
from autogemm.workloads.folders import is_hub_id
from autogemm.workloads.reading import Tokens, Workload


def read(arguments: Sequence[str], tokens: str | None, tp: int | None, flags: Mapping[str, Any]) -> Workload:
    """Reads shapes and files. Of a verb's `flags`, Problem's keywords fill in what those leave unsaid."""
    defaults = {name: flags[name] for name in (*KEYWORDS, "activations") if flags.get(name) is not None}
    asked = [] if tokens is None else _token_counts(tokens)
    if tp is not None and tp < 1:
        raise InputError(f"--tp must be a positive whole number, not {tp}")
    whole, files = Workload(), []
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
            whole.shapes.append(problem := problem_for(*shape, **defaults))
            whole.spans += [Span(problem, "m", ends[0], ends[1]) for ends in asked if ends[1:]]
    if not files and (tp or any(len(ends) == 1 for ends in asked)):
        raise InputError("--tokens and --tp apply to a model's config.json; name one, or leave them out")
    whole.counts.update(whole.shapes)
    whole.exact.update(whole.shapes)
    for file in files:
        _add(whole, file, workloads.read(file, tokens=asked, tp=tp or 1, defaults=defaults))
    return whole


def _add(whole: Workload, file: str, part: Workload) -> None:
    whole.counts += part.counts
    whole.exact |= part.exact
    whole.spans += part.spans
    output.note(f"{file}: {wording.count(len(part.counts) + len(part.spans), 'distinct problem')}")
    for message in part.notes:
        output.note(f"  {message}")
    for reason, count in part.skipped.items():
        whole.skipped[reason] = whole.skipped.get(reason, 0) + count
        output.note(f"  skipped {count:,}: {reason}")


def _token_counts(text: str) -> list[Tokens]:
    items = []
    for word in text.split(","):
        is_sound = re.fullmatch(r"\s*[0-9]{1,10}\s*(-\s*[0-9]{1,10}\s*)?", word)
        ends = tuple(map(int, word.split("-"))) if is_sound else (0,)
        if not 1 <= ends[0] <= ends[-1] <= MAX_SIZE:
            raise InputError(f"--tokens takes positive whole numbers, as in 1,16,512 or 1-4096, not {text!r}")
        items.append(ends)
    return list(dict.fromkeys(items))
