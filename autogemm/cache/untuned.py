"""What AUTOGEMM_MODE=record leaves for `autogemm tune`: a workload table in the cache."""

import csv
import io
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
    with locks.entry(digest(path().name)), cache.writing(path()):
        columns = _completed_columns()
        with path().open("a", newline="") as file:
            csv.DictWriter(file, columns).writerows(map(_row, spans))


def _completed_columns() -> list[str]:
    """Gives the file's columns, having added those that it lacks. An earlier release wrote fewer."""
    rows = csv.reader(io.StringIO(path().read_text("utf-8-sig") if path().exists() else ""))
    header = next(rows, [])
    if missing := [name for name in _COLUMNS if name not in header]:
        widened = [header + missing, *(row + [""] * len(missing) for row in rows)]
        csv.writer(text := io.StringIO()).writerows(widened)
        cache.write_bytes(path(), text.getvalue().encode())
    return header + missing


def _row(span: Span) -> dict[str, object]:
    problem = span.at(span.last).to_json()
    cells = {name: " ".join(map(str, x)) if isinstance(x, list) else x for name, x in problem.items()}
    return cells | {"varies": "" if span.exact else span.varies}
