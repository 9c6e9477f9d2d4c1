"""Reads a CSV of shapes, whose column `class` groups them."""

import csv
from pathlib import Path

from autogemm import Problem
from autogemm.errors import InputError
from autogemm.workloads import formats
from autogemm.workloads.reading import Reading


def read(table: str | Path) -> list[tuple[str, Problem]]:
    """The class and the problem of each row, with none merged. A row that cannot be served is an error."""
    reading = Reading()
    problems = [row.problem for row in formats.rows(table, reading)]
    if reading.skipped:
        raise InputError(f"{table}: not every row can be served: {'; '.join(reading.skipped)}")
    with reading.file.open(encoding="utf-8-sig", errors="replace") as file:
        records = csv.DictReader(file)
        records.fieldnames = [name.strip().lower() for name in records.fieldnames or ()]
        classes = [record["class"] for record in records] if "class" in records.fieldnames else None
    return list(zip(classes or ["all"] * len(problems), problems, strict=True))
