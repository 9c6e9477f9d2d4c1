"""How a call's matrices lie in memory, and the Problem that they pose. It needs only sizes and strides."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from autogemm import dtypes, settings
from autogemm.epilogue import ACC, Expr, Input, Scalar, call
from autogemm.errors import InputError
from autogemm.problem.formats import SLAB_ROWS
from autogemm.problem.problem import Problem
from autogemm.problem.signature import ALIGNED, SCALE_BLOCK, STRIDED, Operand, Role, Signature

# By the values of torch's ScalingType for A and for B.
SCALING_TYPES: dict[tuple[int, ...], str] = {(0, 0): "tensor", (1, 1): "row", (4, 5): "block"}
_ONE_NUMBER = ((), (1,), (1, 1))


class Layout(NamedTuple):
    order: str  # "r" or "c"
    alignment: int
    strides: tuple[int, int, int]  # torch leaves those of 1-long dimensions arbitrary; here they are dense


@dataclass(frozen=True)
class Matrix:
    """A stack of matrices: (batch, rows, columns), with strides in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str = ""
    address: int = 0

    @classmethod
    def laid_out(cls, order: str, batch: int, rows: int, cols: int, leading: int | None = None) -> "Matrix":
        """Dense, unless it has a `leading` dimension."""
        lines, length = (rows, cols) if order == "r" else (cols, rows)
        pitch = length if leading is None else leading
        return cls((batch, rows, cols), (lines * pitch, *((pitch, 1) if order == "r" else (1, pitch))))

    @classmethod
    def aligned(cls, shape: tuple[int, int, int], operand: Operand) -> "Matrix":
        """With its lines as close as the operand's alignment lets them be."""
        length = shape[2 if operand.order == "r" else 1]
        step = operand.alignment // dtypes.size(operand.dtype)
        return replace(cls.laid_out(operand.order, *shape, length + -length % step), dtype=operand.dtype)

    def layout(self, preferred: str) -> Layout:
        """A lone row is in both orders; a matrix with no unit stride, in neither."""
        (count, rows, cols), (batch, row, col), size = self.shape, self.strides, dtypes.size(self.dtype)
        batch = batch if count > 1 else 0
        for order in (preferred, "c" if preferred == "r" else "r"):
            lines, length, pitch, step = (rows, cols, row, col) if order == "r" else (cols, rows, col, row)
            pitch = pitch if lines > 1 else length
            if (step == 1 or length == 1) and pitch >= length:
                alignment = math.gcd(ALIGNED, self.address, pitch * size, batch * size)
                return Layout(order, alignment, (batch, pitch, 1) if order == "r" else (batch, 1, pitch))
        return Layout(preferred, STRIDED, (batch, row, col))


def pose(signature: Signature, matrices: Mapping[str, Matrix]) -> Problem:
    """What the tensor functions, Inductor and the file readers all look up for a call.

    `matrices` are by slot, and settle how the operands are stored. Only A, the B and the outputs are needed.
    Raises InputError for a call that only torch takes.
    """
    if any(0 in matrix.shape for matrix in matrices.values()):
        raise InputError("a matrix is empty")
    for slot in signature.epilogue_slots:
        if (x := matrices.get(slot.name)) and any(
            size > 1 and stride and not varies
            for size, stride, varies in zip(x.shape[1:], x.strides[1:], slot.varies, strict=True)
        ):
            raise InputError(f"{slot.name} is not a {slot.kind} vector, which a kernel reads only once")

    def stored(role: Role, operand: Operand, preferred: str) -> Operand:
        slots = signature.having(role)
        group = [matrices[slot.name] for slot in slots if not slot.is_sum]
        if any(matrices[slot.name].dtype != ("fp32" if slot.form else group[0].dtype) for slot in slots):
            raise InputError("the weights or the outputs differ in dtype")
        layouts = [matrix.layout(preferred) for matrix in group]
        order = layouts[0].order
        alignment = min(layout.alignment if layout.order == order else STRIDED for layout in layouts)
        return replace(operand, dtype=group[0].dtype, order=order, alignment=alignment)

    a, out = stored("a", signature.a, "r"), stored("out", signature.out, "r")
    b = stored("b", signature.b, "r" if signature.b.packing else "c")
    if signature.b.packing:
        if (b.dtype, b.order, b.alignment) != ("int32", "r", ALIGNED):
            raise InputError("the packed weights are not as they were packed")
        b = replace(signature.b, dtype=a.dtype)
    if any(matrices[slot.name].dtype != a.dtype for slot in signature.having("norm")):
        raise InputError("the norm's weights differ from A in dtype")
    if a.dtype != b.dtype and not {a.dtype, b.dtype} <= set(dtypes.FP8):
        raise InputError(f"{a.dtype} times {b.dtype} is not supported")
    if out.dtype in dtypes.FP8:
        raise InputError("only torch gives a call's output in fp8")
    if out.alignment == STRIDED:
        raise InputError("the output has no unit stride")
    inputs = (matrices.get(slot.name) for slot in signature.having("input"))
    settled = _settled(signature, a, b, out, tuple(x and x.dtype for x in inputs))
    (outputs, m, n), k = matrices["out0"].shape, matrices["a"].shape[2]
    batch = outputs if signature.along_k else matrices["b0"].shape[0]
    shapes = [matrices[slot.name].shape for slot in signature.having("b") if "parts" in signature.features]
    parts = [SLAB_ROWS * rows if b.packing else cols for _, rows, cols in shapes]
    problem = Problem.of(settled, m, n, k * dtypes.values_in(a.dtype), batch, parts)
    for slot in signature.having("scale"):
        x = matrices.get(slot.name) if slot.is_swizzled else None
        if x and (x.dtype, x.shape) != (slot.operand.dtype, problem.shape(slot)):
            raise InputError(f"{slot.name} is not the swizzled scales of {signature.scaling}")
    for slot in signature.having("factor"):
        if (x := matrices.get(slot.name)) and (x.dtype, x.shape) != (a.dtype, problem.shape(slot)):
            raise InputError(f"{slot.name} differs from A in dtype, or is not of rank {signature.low_rank}")
    return problem


@functools.lru_cache(1024)
def _settled(
    signature: Signature, a: Operand, b: Operand, out: Operand, input_dtypes: tuple[str | None, ...]
) -> Signature:
    def typed(node: Expr) -> Expr:
        if isinstance(node, Input) and input_dtypes[node.index]:
            return replace(node, dtype=input_dtypes[node.index])
        return node

    return replace(signature, a=a, b=b, out=out, epilogue=str(signature.expression.rewrite(typed)))


def epilogue_of(c: str | None, is_scaled: bool, activation: str | None = None, residual: bool = False) -> str:
    """The epilogue `activation(alpha * acc + beta * c) + residual`. `c` is a kind of input."""
    value: Expr = Scalar(0) * ACC if is_scaled else ACC
    if c:
        value += Scalar(1) * Input(c, 0) if is_scaled else Input(c, 0)
    value = call(activation, value) if activation else value
    if residual:
        value += Input("full", 1 if c else 0)
    return "" if value == ACC else str(value)


def addend_kind(shape: Sequence[int], strides: Sequence[int]) -> str:
    """The kind of epilogue input that holds a tensor which is broadcast to the output.

    One row of a matrix looks like a vector, so batch-invariant mode takes every matrix as a full one.
    """
    if len(shape) < 2:
        return "row"
    varies = [size > 1 and stride > 0 for size, stride in zip(shape, strides, strict=True)]
    along_m, along_n = any(varies[:-1]), varies[-1]
    return "full" if settings.batch_invariant() or (along_m and along_n) else "col" if along_m else "row"


def block_shapes(m: int, n: int, k: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of the block scales of A and of B."""
    depth = -(-k // SCALE_BLOCK)
    return (m, depth), (depth, -(-n // SCALE_BLOCK))


def scaling_by_shapes(m: int, n: int, k: int, of_a: Sequence[int], of_b: Sequence[int]) -> str | None:
    """The scaling that torch._scaled_mm reads from the shapes of fp32 scales; None for one that we lack."""
    if of_a in _ONE_NUMBER and of_b in _ONE_NUMBER:
        return "tensor"
    if (of_a, of_b) == ((m, 1), (1, n)):
        return "row"
    return "block" if (of_a, of_b) == block_shapes(m, n, k) else None
