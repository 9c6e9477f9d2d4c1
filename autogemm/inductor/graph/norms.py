"""Finds an RMSNorm or a LayerNorm whose only use is as the A of one GEMM."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from autogemm.inductor.codegen.lowering import planned_gemm
from autogemm.inductor.graph import sites
from autogemm.inductor.graph.chains import Placement, is_view
from autogemm.inductor.graph.fusions import Fusion, mutates
from autogemm.inductor.graph.sites import Site
from autogemm.inductor.values import CAST, RESHAPES, Lazy, aten, is_static, same, value
from autogemm.problem.signature import NORMS, numbered

_MOST_ROWS = 16  # every block measures and rewrites every row
_CASTS = ({torch.bfloat16, torch.float32}, {torch.float16, torch.float32})


class _Mismatch(Exception):
    pass


def find(site: Site) -> Fusion | None:
    """`site` is a GEMM of the graph, or a call that a fusion has made."""
    a = value(site.a)
    if a.dim() != 2 or not all(map(is_static, a.shape)) or a.shape[0] > _MOST_ROWS or a.shape[1] % 8:
        return None
    try:
        x, factors, eps = _match(site.a)
    except _Mismatch:
        return None
    inner = set(_between(site.a, {x, *factors}))
    is_shared = any(not node.users.keys() <= {*inner, site.node} for node in inner)
    is_shared |= site.a in (operand for name, operand in site.values.items() if name != "a")
    if is_shared or not _is_in_memory(x) or _is_written_between(site.node, inner):
        return None
    signature = replace(site.signature, norm=NORMS[len(factors) - 1], norm_eps=eps)
    values = {**site.values, "a": Lazy(aten.reshape.default, x, tuple(a.shape)), **numbered("norm", factors)}
    fused = replace(site, signature=signature, values=values)
    if (call := fused.call()) is None:
        return None
    is_call = site.node.target is planned_gemm
    results = {x: Placement(x.args[1]) for x in site.node.users} if is_call else {site.node: Placement()}  # type: ignore[arg-type]
    return Fusion(fused, call, (site,), results, frozenset({*inner, site.node}))


def _match(node: Node) -> tuple[Node, list[Node], float]:
    """The x, the weight with any bias, and the eps of a norm.

    It is `(x - mean) * rsqrt(variance + eps) * weight + bias`, or `x * rsqrt(mean(x ** 2) + eps) * weight`.
    """
    like, factors = value(node), []

    def without_factor(node: Node, op: Any) -> Node:
        first, second = map(_bare, _arguments(node, op))
        factor, rest = (first, second) if value(first).dim() == 1 else (second, first)
        if value(factor).dtype != like.dtype or not same(value(factor).shape, like.shape[-1:]):
            raise _Mismatch
        factors.append(factor)
        return rest

    node = _bare(node)
    has_bias = node.target is aten.add.Tensor
    node = without_factor(without_factor(node, aten.add.Tensor) if has_bias else node, aten.mul.Tensor)
    centred, inverse = sorted(
        map(_bare, _arguments(node, aten.mul.Tensor)), key=lambda x: x.target is aten.rsqrt.default
    )
    spread, eps = _arguments(_arguments(inverse, aten.rsqrt.default)[0], aten.add.Tensor, aten.add.Scalar)
    if has_bias:
        x, mean = map(_bare, _arguments(centred, aten.sub.Tensor))
        (moments, first), (others, second) = (_arguments(each, operator.getitem) for each in (spread, mean))
        measured, dims = _arguments(moments, aten.var_mean.correction, correction=0, keepdim=True)
        is_same = moments is others and (first, second) == (0, 1)
    else:
        x, (squares, dims, *keepdim) = centred, _arguments(spread, aten.mean.dim)
        measured, power = _arguments(squares, aten.pow.Tensor_Scalar)
        is_same = keepdim == [True] and power == 2
    is_by_row = list(dims) in ([-1], [value(measured).dim() - 1]) and value(measured).dtype == torch.float32
    has_its_rows = same((value(x).shape[-1], value(x).numel()), (like.shape[-1], like.numel()))
    is_alike = has_its_rows and value(x).dtype == like.dtype
    if not (is_same and is_by_row and is_alike and _bare(measured) is x and isinstance(eps, float)):
        raise _Mismatch
    return x, factors[::-1], eps


def _arguments(node: Any, *targets: Any, **keywords: object) -> tuple[Any, ...]:
    if not isinstance(node, Node) or node.target not in targets or node.kwargs != keywords:
        raise _Mismatch
    return node.args


def _bare(node: Any) -> Node:
    """Before the casts to and from fp32, and the reshapes that keep its rows."""
    if not isinstance(node, Node) or not isinstance(value(node), torch.Tensor):
        raise _Mismatch
    while node.target in (CAST, *RESHAPES):
        before, after = value(node.all_input_nodes[0]), value(node)
        is_widened = node.target is not CAST or {before.dtype, after.dtype} in _CASTS
        if not (is_widened and same(before.shape[-1:], after.shape[-1:])):
            break
        node = node.all_input_nodes[0]
    return node  # type: ignore[no-any-return]


def _between(node: Node, sources: set[Node]) -> Iterator[Node]:
    """Views of a source are not the norm's own: the residual stream reads them too."""
    if node not in sources and not (is_view(node) and _bare(node) in sources):
        yield node
        for each in node.all_input_nodes:
            yield from _between(each, sources)


def _is_in_memory(node: Node) -> bool:
    """Otherwise the norm's kernel computes it too, and would have to stay."""
    while is_view(node) or node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node.op != "call_function" or node.target is planned_gemm or node.target in sites.READERS


def _is_written_between(gemm: Node, inner: set[Node]) -> bool:
    """The norm's reads move to the GEMM."""
    node, left = gemm, set(inner)
    while left and not mutates(node):
        node = node.prev
        left.discard(node)
    return bool(left)
