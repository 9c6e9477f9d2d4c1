"""The path by which families of other packages import these."""

from autogemm.gemm.epilogue import (
    ACC,
    ACTIVATIONS,
    OPERATIONS,
    UP,
    Apply,
    Const,
    Epilogue,
    Expr,
    Input,
    Program,
    Scalar,
    call,
    lower,
    parse,
)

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
    "call",
    "lower",
    "parse",
]
