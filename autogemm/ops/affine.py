"""The epilogue of matmul, addmm and linear: `activation(alpha * acc + beta * c) + residual`."""

from torch import Tensor

from autogemm import settings
from autogemm.epilogue import ACC, Expr, Input, Scalar, call
from autogemm.problem.layout import addend_kind


def epilogue_of(c: str | None, is_scaled: bool, activation: str | None = None, residual: bool = False) -> str:
    """`c` is a kind of input."""
    value: Expr = Scalar(0) * ACC if is_scaled else ACC
    if c:
        value += Scalar(1) * Input(c, 0) if is_scaled else Input(c, 0)
    value = call(activation, value) if activation else value
    if residual:
        value += Input("full", 1 if c else 0)
    return "" if value == ACC else str(value)


def kind_of(addend: Tensor) -> str:
    """The kind of input that holds a tensor which is broadcast to the output.

    One row of a matrix looks like a vector, so batch-invariant mode takes every matrix as a full one.
    """
    if addend.dim() < 2:
        return "row"
    return "full" if settings.batch_invariant() else addend_kind(addend.shape, addend.stride())
