"""What AUTOGEMM_MODE=record leaves for `autogemm tune`: a workload table in the cache."""

import csv
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from autogemm import cache
from autogemm.cache import locks
from autogemm.kernel import digest
from autogemm.problem import Problem
from autogemm.problem.span import Span

_COLUMNS = (*(field.name for field in fields(Problem)), "varies")


def path() -> Path:
    return cache.root() / "untuned.csv"


def add(jobs: Iterable[Problem | Span]) -> None:
    """Any number of processes may add to it."""
    with locks.entry(digest(path().name)), cache.writing(path()), path().open("a", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS)
        if not file.tell():
            writer.writeheader()
        writer.writerows(map(_row, jobs))


def _row(job: Problem | Span) -> dict[str, object]:
    if isinstance(job, Span):
        return {**_row(job.at(job.last)), "varies": job.varies}
    return {name: " ".join(map(str, x)) if isinstance(x, list) else x for name, x in job.to_json().items()}
