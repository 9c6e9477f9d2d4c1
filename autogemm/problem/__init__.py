"""What a GEMM is: a `Signature`, and with its sizes a `Problem`. Immutable values, with no torch."""

from autogemm.problem.problem import Problem, parse_shape
from autogemm.problem.signature import Signature

__all__ = ["Problem", "Signature", "parse_shape"]
