"""Reads the GEMMs in a user's file, and plans which of them to tune. Only building a model imports torch."""

from autogemm.workloads.formats import read

__all__ = ["read"]
