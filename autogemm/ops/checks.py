"""One clear line for tensors that do not fit together. torch.compile traces these too."""

import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from autogemm.epilogue import ACTIVATIONS
from autogemm.errors import InputError
from autogemm.runtime.host import needs_grad

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
MULTIPLIED = (*FLOATS, torch.int8)  # what matmul has kernels for
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def shape_of(tensor: Any) -> str:
    return "×".join(map(str, tensor.shape)) or "a scalar"


def tensors(**named: object) -> None:
    """All are tensors, on one device."""
    first = None
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor):
            raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}")
        first = first or (name, tensor.device)
        if tensor.device != first[1]:
            raise InputError(f"{first[0]} is on {first[1]}, but {name} is on {tensor.device}")


def alike(**named: Tensor) -> None:
    """All are tensors, on one device and of one dtype."""
    tensors(**named)
    (first, like), *others = named.items()
    for name, tensor in others:
        if tensor.dtype != like.dtype:
            raise InputError(f"{first} is {like.dtype}, but {name} is {tensor.dtype}; cast one to the other")


def broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """None where torch.broadcast_shapes would raise, which traced code could not catch."""
    longer, shorter = (first, second) if len(first) >= len(second) else (second, first)
    lead, sizes = len(longer) - len(shorter), list(longer)
    for index, size in enumerate(shorter, lead):
        if not _stretches(size, sizes[index]):
            if sizes[index] != 1:
                return None
            sizes[index] = size
    return tuple(sizes)


def _stretches(size: int, wanted: int) -> bool:
    """One expression, so that a size that depends on data needs no guard."""
    return (size == 1) | (size == wanted)


def addend(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    fits = all(map(_stretches, reversed(tensor.shape), reversed(shape)))
    if tensor.dim() > len(shape) or not fits:
        raise InputError(
            f"{name} is {shape_of(tensor)}, which does not broadcast to the output's {tuple(shape)}"
        )


def product_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    """Of torch.matmul(a, b)."""
    if not a.dim() or not b.dim():
        raise InputError(f"cannot multiply {shape_of(a)} by {shape_of(b)}: both need at least one dimension")
    inner = b.shape[-2 if b.dim() > 1 else 0]
    if a.shape[-1] != inner:
        raise InputError(
            f"cannot multiply {shape_of(a)} by {shape_of(b)}: their K are {a.shape[-1]} and {inner}"
        )
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise InputError(f"cannot multiply {shape_of(a)} by {shape_of(b)}: their batches do not broadcast")
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))


def _operand_dtype(function: str, operand: Tensor) -> None:
    """torch multiplies whole numbers on a CPU only."""
    if operand.is_floating_point() and operand.element_size() == 1:
        raise InputError(f"{operand.dtype} needs scales; use autogemm.scaled_mm")
    if operand.is_cuda and not (operand.is_floating_point() or operand.is_complex()):
        raise InputError(f"{function} does not take {operand.dtype} on a GPU; autogemm.matmul takes int8")


def matmul(a: Tensor, b: Tensor) -> None:
    alike(a=a, b=b)
    if a.dtype != torch.int8:
        _operand_dtype("matmul", a)
    if not (a.is_nested or b.is_nested):  # those have no plain shape
        product_shape(a, b)


def addmm(a: Tensor, b: Tensor, c: Tensor) -> None:
    alike(a=a, b=b, c=c)
    if a.dim() != b.dim() or a.dim() not in (2, 3) or a.shape[:-2] != b.shape[:-2]:
        raise InputError(f"addmm takes two matrices or batches, not {shape_of(a)} and {shape_of(b)}")
    _operand_dtype("addmm", a)
    addend("c", c, product_shape(a, b))


def scalars(**named: object) -> None:
    for name, value in named.items():
        if not isinstance(value, (numbers.Number, Tensor, torch.SymInt, torch.SymFloat)):
            raise InputError(f"{name} must be a number, not {type(value).__name__}")


def out(out: Tensor, dtype: torch.dtype, a: Tensor, b: Tensor, *addends: Tensor) -> None:
    """An empty one may have any shape, as in torch."""
    tensors(a=a, out=out)
    shape = product_shape(a, b)
    if out.dtype != dtype:
        raise InputError(f"out is {out.dtype}, but the product is {dtype}")
    if needs_grad((out, a, b, *addends)):
        raise InputError("out= does not work with autograd; leave it out, or use torch.no_grad()")
    if out.numel() == 0:
        return
    if out.shape != shape:
        raise InputError(f"out is {shape_of(out)}, but the product is {'×'.join(map(str, shape))}")
    if any(step == 0 and size > 1 for size, step in zip(shape, out.stride(), strict=True)):
        raise InputError("out is a broadcast view, whose elements share memory; pass a tensor of its own")


def activation(name: object) -> None:
    if name not in ACTIVATIONS:
        raise InputError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {name!r}")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    alike(x=x, weight=weight, **({} if bias is None else {"bias": bias}))
    if x.is_nested:
        return
    if not x.dim() or weight.dim() not in (1, 2) or x.shape[-1] != weight.shape[-1]:
        raise InputError(
            f"x is {shape_of(x)} and weight is {shape_of(weight)}; they must be (..., K) and (N, K)"
        )
    _operand_dtype("linear", x)
    if bias is not None:
        addend("bias", bias, (*x.shape[:-1], *weight.shape[:-1]))


def gated_linear(x: Tensor, gate: Tensor, up: Tensor) -> None:
    alike(x=x, gate=gate, up=up)
    if gate.shape != up.shape or gate.dim() != 2:
        raise InputError(f"gate is {shape_of(gate)} and up is {shape_of(up)}; both must be (N, K)")
    linear(x, gate)


def both_quantized() -> NoReturn:
    raise InputError("gate and up must both be quantized or neither")


def bias_of_groups(x: Tensor, name: str, bias: Tensor | None, groups: int, n: int) -> None:
    if bias is not None:
        alike(x=x, **{name: bias})
        if bias.shape != (groups, n):
            raise InputError(f"{name} is {shape_of(bias)}, and must be {groups}×{n}: a row for each group")
