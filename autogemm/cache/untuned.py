"""What AUTOGEMM_MODE=record leaves for `autogemm tune`: a workload table in the cache."""

import csv
from collections.abc import Iterable
from pathlib import Path

from autogemm import cache
from autogemm.cache import locks
from autogemm.kernel import digest
from autogemm.problem.problem import KEYWORDS
from autogemm.problem.span import Span

_COLUMNS = (*KEYWORDS, "varies")


def path() -> Path:
    return cache.root() / "untuned.csv"


def add(spans: Iterable[Span]) -> None:
    """Any number of processes may add to it."""
    with locks.entry(digest(path().name)), cache.writing(path()), path().open("a", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS)
        if not file.tell():
            writer.writeheader()
        writer.writerows(map(_row, spans))


def _row(span: Span) -> dict[str, object]:
    problem = span.at(span.last).to_json()
    cells = {name: " ".join(map(str, x)) if isinstance(x, list) else x for name, x in problem.items()}
    return cells | {"varies": "" if span.exact else span.varies}
