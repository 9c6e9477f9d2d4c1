"""Reads the GEMMs in a user's file, and plans which of them to tune. Only building a model imports torch."""

from autogemm.workloads.calls import problem_for
from autogemm.workloads.formats import read, rows
from autogemm.workloads.planning import merged, plan, span_of
from autogemm.workloads.reading import CountedProblem, Row, Workload

__all__ = ["CountedProblem", "Row", "Workload", "merged", "plan", "problem_for", "read", "rows", "span_of"]
