"""What a GEMM is: a `Signature`, and with its sizes a `Problem`. Immutable values, with no torch."""

from autogemm.problem.problem import Problem, parse_shape

__all__ = ["Problem", "parse_shape"]
