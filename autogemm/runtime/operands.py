"""The tensors of one GEMM, as a kernel sees them."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from autogemm.problem import ALIGNED, STRIDED


@dataclass(frozen=True)
class Operands:
    """Each is a 3-D view, (batch, rows, columns), and `inputs` is as autogemm.h describes it."""

    a: Tensor
    bs: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outs: tuple[Tensor, ...]
    scalars: tuple[float, ...] = ()

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """In the order of autogemm_call."""
        return (self.a, *self.bs, *self.inputs, *self.outs)

    def with_outputs(self, outs: tuple[Tensor, ...]) -> "Operands":
        return replace(self, outs=outs)


@dataclass(frozen=True)
class Form:
    """How a matrix lies in memory."""

    order: str  # "r" or "c"
    alignment: int
    strides: tuple[int, int, int]  # torch leaves those of 1-long dimensions arbitrary; here they are dense


def form_of(matrix: Tensor, preferred: str) -> Form:
    """A single row or column is in both orders, and a matrix with no unit stride in neither."""
    (count, rows, cols), (batch, row, col) = matrix.shape, matrix.stride()
    batch = batch if count > 1 else 0
    for order in (preferred, "c" if preferred == "r" else "r"):
        lines, length, pitch, step = (rows, cols, row, col) if order == "r" else (cols, rows, col, row)
        pitch = pitch if lines > 1 else length
        if (step == 1 or length == 1) and pitch >= length:
            size = matrix.element_size()
            alignment = math.gcd(ALIGNED, address_of(matrix), pitch * size, batch * size)
            return Form(order, alignment, (batch, pitch, 1) if order == "r" else (batch, 1, pitch))
    return Form(preferred, STRIDED, (batch, row, col))


def address_of(tensor: Tensor) -> int:
    """A meta tensor stands for one whose storage is aligned."""
    return int(tensor.storage_offset()) * tensor.element_size() if tensor.is_meta else tensor.data_ptr()
