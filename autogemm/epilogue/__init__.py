"""What happens to the accumulator before it is stored: one definition for every code generator."""

from autogemm.epilogue.expression import ACC, UP, Apply, Const, Epilogue, Expr, Input, Scalar, Width, call
from autogemm.epilogue.operations import ACTIVATIONS, OPERATIONS, Program, lower
from autogemm.epilogue.parser import parse

__all__ = [
    "ACC",
    "ACTIVATIONS",
    "OPERATIONS",
    "UP",
    "Apply",
    "Const",
    "Epilogue",
    "Expr",
    "Input",
    "Program",
    "Scalar",
    "Width",
    "call",
    "lower",
    "parse",
]
