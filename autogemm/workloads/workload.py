"""What reading a file gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from autogemm.problem import Problem
from autogemm.problem.span import Size, Span


@dataclass(frozen=True)
class Row:
    """One GEMM where the file names it. `labels` are a table's other columns, by their lower-case names."""

    problem: Problem
    count: int = 1
    labels: Mapping[str, str] = field(default_factory=dict)
    varies: Size | None = None  # from 1 up to the problem's own


@dataclass(frozen=True)
class CountedProblem:
    """A problem, and how often it runs. An `exact` one is never left to a table."""

    problem: Problem
    count: int = 1
    exact: bool = False


@dataclass(frozen=True)
class Workload:
    """The distinct problems in the file's order; how many rows were left out, by reason; and assumptions."""

    entries: list[CountedProblem]
    skipped: dict[str, int]
    notes: list[str]
    spans: list[Span] = field(default_factory=list)
