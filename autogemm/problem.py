"""The path by which families of other packages import these."""

from autogemm.gemm.problem import Problem

__all__ = ["Problem"]
