"""One clear line for tensors that do not fit together."""

import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from autogemm.errors import InputError


def shape_of(tensor: Tensor) -> str:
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


def same_dtype(**named: Tensor) -> None:
    (first, like), *others = named.items()
    for name, tensor in others:
        if tensor.dtype != like.dtype:
            raise InputError(f"{first} is {like.dtype}, but {name} is {tensor.dtype}; cast one to the other")


def broadcasts(tensor: Tensor, shape: Sequence[int]) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)


def addend(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if not broadcasts(tensor, shape):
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
    try:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except RuntimeError:
        raise InputError(
            f"cannot multiply {shape_of(a)} by {shape_of(b)}: their batches do not broadcast"
        ) from None
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))


def matmul(a: Tensor, b: Tensor) -> None:
    tensors(a=a, b=b)
    same_dtype(a=a, b=b)
    if a.is_floating_point() and a.element_size() == 1:
        raise InputError(f"{a.dtype} needs scales; use autogemm.scaled_mm")
    if not (a.is_nested or b.is_nested):  # those have no plain shape
        product_shape(a, b)


def addmm(a: Tensor, b: Tensor, c: Tensor) -> None:
    tensors(a=a, b=b, c=c)
    if a.dim() != b.dim() or a.dim() not in (2, 3) or a.shape[:-2] != b.shape[:-2]:
        raise InputError(f"addmm takes two matrices or batches, not {shape_of(a)} and {shape_of(b)}")
    same_dtype(a=a, c=c)
    matmul(a, b)
    addend("c", c, product_shape(a, b))


def scalars(**named: object) -> None:
    for name, value in named.items():
        if not isinstance(value, numbers.Number | Tensor | torch.SymInt | torch.SymFloat):
            raise InputError(f"{name} must be a number, not {type(value).__name__}")


def linear(x: Tensor, weight: Tensor, *addends: Tensor) -> None:
    """`addends` are the bias and the residual, or either."""
    names = ("bias", "residual") if len(addends) == 2 else ("the bias or residual",)
    named = {"x": x, "weight": weight, **dict(zip(names, addends, strict=False))}
    tensors(**named)
    same_dtype(**named)
    if x.is_nested:
        return
    if not x.dim() or weight.dim() not in (1, 2) or x.shape[-1] != weight.shape[-1]:
        raise InputError(
            f"x is {shape_of(x)} and weight is {shape_of(weight)}; they must be (..., K) and (N, K)"
        )
    if x.element_size() == 1 and (x.is_cuda or x.is_floating_point()):
        raise InputError(
            f"linear does not take {x.dtype}; use autogemm.scaled_mm, or autogemm.matmul for int8"
        )
    for tensor in addends:
        addend("bias", tensor, (*x.shape[:-1], *weight.shape[:-1]))


def gated_linear(x: Tensor, gate: Tensor, up: Tensor) -> None:
    tensors(x=x, gate=gate, up=up)
    same_dtype(x=x, gate=gate, up=up)
    if gate.shape != up.shape or gate.dim() != 2:
        raise InputError(f"gate is {shape_of(gate)} and up is {shape_of(up)}; both must be (N, K)")
    linear(x, gate)
