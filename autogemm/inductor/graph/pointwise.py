"""Inductor's pointwise operations, as those of an epilogue."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from autogemm import dtypes
from autogemm.epilogue import Apply, Const, Expr, call
from autogemm.inductor.values import CAST, aten, value

_MOST = torch.finfo(torch.float32).max


class NotExpressible(Exception):
    pass


def is_float(node: Node) -> bool:
    return isinstance(value(node), torch.Tensor) and dtypes.lookup(value(node).dtype) in dtypes.FLOATS


def is_pointwise(node: Node) -> bool:
    """By torch's own tag, whether or not an epilogue has the operation."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def constant(number: Any) -> Const:
    if not isinstance(number, int | float) or not (math.isfinite(number) and abs(number) <= _MOST):
        raise NotExpressible
    return Const(float(number))


def _scaled(x: Expr, alpha: Expr | None) -> Expr:
    return x if alpha in (None, Const(1.0)) else x * alpha


def _power(x: Expr, exponent: Expr) -> Expr:
    if exponent not in (Const(2.0), Const(3.0)):
        raise NotExpressible
    return x * x if exponent == Const(2.0) else x * x * x


def _minimum(x: Expr, high: Expr) -> Expr:
    if isinstance(x, Apply) and x.op == "maximum":
        return call("clamp", *x.args, high)
    return call("minimum", x, high)


# Casts between floats are dropped: all is computed in fp32, as in Inductor's own fused kernels.
# An operation that gives an integer or a bool ends a chain, since fp32 neither wraps nor truncates.
RULES: dict[Any, Callable[..., Expr]] = {  # from a node's `operands_of` to its value
    CAST: lambda x: x,
    aten.where.self: partial(call, "relu_grad"),
    aten.add.Tensor: lambda x, y, alpha=None: x + _scaled(y, alpha),
    aten.add.Scalar: lambda x, y, alpha=None: x + _scaled(y, alpha),
    aten.sub.Tensor: lambda x, y, alpha=None: x - _scaled(y, alpha),
    aten.sub.Scalar: lambda x, y, alpha=None: x - _scaled(y, alpha),
    aten.mul.Tensor: partial(call, "mul"),
    aten.mul.Scalar: partial(call, "mul"),
    aten.div.Tensor: partial(call, "div"),
    aten.div.Scalar: partial(call, "div"),
    aten.reciprocal.default: lambda x: call("div", 1, x),
    aten.pow.Tensor_Scalar: _power,
    aten.clamp_min.default: partial(call, "maximum"),
    aten.clamp_max.default: _minimum,
    aten.maximum.default: partial(call, "maximum"),
    aten.minimum.default: partial(call, "minimum"),
    **{
        getattr(aten, op).default: partial(call, op)
        for op in ("neg", "abs", "exp", "erf", "tanh", "sigmoid", "relu")
    },
}


def operands_of(node: Node) -> list[Any] | None:
    """What a node computes its value from, if it is an operation that an epilogue has."""
    if node.op != "call_function" or not is_float(node):
        return None
    if node.target is CAST:
        return [node.args[0]]
    if node.target is aten.where.self:  # ReLU's gradient, where the comparison is in this graph
        mask, zero, gradient = node.args
        is_cut = isinstance(mask, Node) and mask.target is aten.le.Scalar and mask.args[1] == 0
        return [gradient, mask.args[0]] if is_cut and filled_with(zero) == 0 else None  # type: ignore[union-attr]
    return [*node.args, *node.kwargs.values()] if node.target in RULES else None


def promoted(integer: Expr, user: Node) -> Expr:
    """An integer as `user` takes it. Cast or promoted to 16 bits, it rounds, and in fp16 it can overflow."""
    dtype = value(user).dtype
    if isinstance(integer, Const):
        if dtype.itemsize < 4 and _rounded(integer.value, dtype) != integer.value:
            raise NotExpressible  # whether torch rounds it depends on its rank, its device and the operation
        return integer
    return call(str(dtypes.lookup(dtype)), integer) if dtype.itemsize < 4 else integer


def filled_with(node: Any) -> float | None:
    """The number in a constant tensor, as its dtype rounds it."""
    if not isinstance(node, Node) or node.target not in (aten.full.default, aten.scalar_tensor.default):
        return None
    number = node.args[-1]
    return _rounded(number, value(node).dtype) if isinstance(number, int | float) else None


def _rounded(number: float, dtype: torch.dtype) -> float:
    return float(torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype))
