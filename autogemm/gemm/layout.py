"""How a matrix lies in memory, from its sizes and strides alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autogemm.gemm.problem import ALIGNED, STRIDED


@dataclass(frozen=True)
class Form:
    order: str  # "r" or "c"
    alignment: int
    strides: tuple[int, int, int]  # torch leaves those of 1-long dimensions arbitrary; here they are dense


def form(
    shape: Sequence[int], strides: Sequence[int], element_size: int, preferred: str, address: int = 0
) -> Form:
    """Of (batch, rows, columns). A lone row is in both orders; a matrix with no unit stride, in neither."""
    (count, rows, cols), (batch, row, col) = shape, strides
    batch = batch if count > 1 else 0
    for order in (preferred, "c" if preferred == "r" else "r"):
        lines, length, pitch, step = (rows, cols, row, col) if order == "r" else (cols, rows, col, row)
        pitch = pitch if lines > 1 else length
        if (step == 1 or length == 1) and pitch >= length:
            alignment = math.gcd(ALIGNED, address, pitch * element_size, batch * element_size)
            return Form(order, alignment, (batch, pitch, 1) if order == "r" else (batch, 1, pitch))
    return Form(preferred, STRIDED, (batch, row, col))


def addend_kind(shape: Sequence[int], strides: Sequence[int]) -> str:
    """Of the epilogue input that holds a tensor which is broadcast to the output."""
    varies = [size > 1 and stride > 0 for size, stride in zip(shape, strides, strict=True)]
    along_m, along_n = any(varies[:-1]), any(varies[-1:])
    return "full" if along_m and along_n else "col" if along_m else "row"
