"""Knows an RMSNorm or a LayerNorm by its decomposed steps."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from autogemm.inductor.graph import pointwise
from autogemm.inductor.graph.chains import is_view
from autogemm.inductor.values import CAST, RESHAPES, aten, same, value

_CASTS = ({torch.bfloat16, torch.float32}, {torch.float16, torch.float32})


class Mismatch(Exception):
    pass


class Norm(NamedTuple):
    x: Node
    factors: list[Node]  # the weight, and a LayerNorm's bias
    eps: float
    spread: Node  # each row's variance, or the mean of its squares
    nodes: frozenset[Node]


def match(node: Node) -> Norm | None:
    try:
        return _match(node)
    except Mismatch:
        return None


def _match(end: Node) -> Norm:
    """`(x - mean) * rsqrt(variance + eps) * weight + bias`, or `x * rsqrt(mean(x**2) + eps) * weight`."""
    like, factors = value(end), []

    def without_factor(node: Node, op: Any) -> Node:
        first, second = map(bare, _arguments(node, op))
        factor, rest = (first, second) if value(first).dim() == 1 else (second, first)
        if not pointwise.is_float(factor) or not same(value(factor).shape, like.shape[-1:]):
            raise Mismatch
        factors.append(factor)
        return rest

    node = bare(end)
    has_bias = node.target is aten.add.Tensor
    node = without_factor(without_factor(node, aten.add.Tensor) if has_bias else node, aten.mul.Tensor)
    centred, inverse = sorted(
        map(bare, _arguments(node, aten.mul.Tensor)), key=lambda x: x.target is aten.rsqrt.default
    )
    spread, eps = _arguments(_arguments(inverse, aten.rsqrt.default)[0], aten.add.Tensor, aten.add.Scalar)
    if has_bias:
        x, mean = map(bare, _arguments(centred, aten.sub.Tensor))
        (moments, first), (others, second) = (_arguments(each, operator.getitem) for each in (spread, mean))
        measured, dims = _arguments(moments, aten.var_mean.correction, correction=0, keepdim=True)
        is_same = moments is others and (first, second) == (0, 1)
    else:
        x, (squares, dims, *keepdim) = centred, _arguments(spread, aten.mean.dim)
        measured, power = _arguments(squares, aten.pow.Tensor_Scalar)
        is_same = keepdim == [True] and power == 2
    is_by_row = list(dims or ()) in ([-1], [value(measured).dim() - 1])
    has_its_rows = same((value(x).shape[-1], value(x).numel()), (like.shape[-1], like.numel()))
    is_alike = has_its_rows and pointwise.is_float(x) and value(measured).dtype == torch.float32
    if not (is_same and is_by_row and is_alike and bare(measured) is x and isinstance(eps, float)):
        raise Mismatch
    return Norm(x, factors[::-1], eps, spread, frozenset(_between(end, {x, *factors})))


def _arguments(node: Any, *targets: Any, **keywords: object) -> tuple[Any, ...]:
    if not isinstance(node, Node) or node.target not in targets or node.kwargs != keywords:
        raise Mismatch
    return node.args


def bare(node: Any) -> Node:
    """Before the casts to and from fp32, and the reshapes that keep its rows."""
    if not isinstance(node, Node) or not isinstance(value(node), torch.Tensor):
        raise Mismatch
    while node.target in (CAST, *RESHAPES):
        before, after = value(node.all_input_nodes[0]), value(node)
        is_widened = node.target is not CAST or {before.dtype, after.dtype} in _CASTS
        if not (is_widened and same(before.shape[-1:], after.shape[-1:])):
            break
        node = node.all_input_nodes[0]
    return node  # type: ignore[no-any-return]


def _between(node: Node, sources: set[Node]) -> Iterator[Node]:
    """Views of a source are not the norm's own: the residual stream reads them too."""
    if node not in sources and not (is_view(node) and bare(node) in sources):
        yield node
        for each in node.all_input_nodes:
            yield from _between(each, sources)
