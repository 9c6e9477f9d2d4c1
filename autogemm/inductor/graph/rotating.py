"""Writes the epilogue for projections that rope.py has found to be rotated."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from autogemm.epilogue import Expr, Input, Width, call
from autogemm.inductor.graph import rope
from autogemm.inductor.graph.chains import Chain, laid_out
from autogemm.inductor.graph.columns import width_of
from autogemm.inductor.graph.rope import Rotation, Rule
from autogemm.inductor.graph.sites import Placement, Site
from autogemm.inductor.values import Lazy, Table, Value, aten, value


class Part(NamedTuple):
    """A node that holds some of a GEMM's columns, or all of them."""

    node: Node
    shape: Sequence[Any] | None  # to which they are reshaped
    rotation: Rotation | None

    @classmethod
    def of(cls, node: Node, shape: Sequence[Any] | None = None) -> "Part":
        return cls(node, shape, rope.after(node))

    @property
    def end(self) -> Node:
        return self.rotation.end if self.rotation else self.node


def chain(site: Site, parts: Sequence[Part], bound_to_strides: Collection[Node]) -> Chain | None:
    """For `parts` that lie side by side in `site`. None unless one epilogue can serve them all."""
    rotations = [part.rotation for part in parts if part.rotation]
    if not (rotations and _can_serve(parts, rotations[0], bound_to_strides)):
        return None
    rule, inputs = rotations[0].rule, list(site.having("input"))

    def read(kind: str, operand: Value) -> Input:
        inputs.append(operand)
        return Input(kind, len(inputs) - 1, None, rule.rotated * (kind == "head"))

    x = product = site.signature.expression.outputs[0]
    if rule.eps is not None:
        x *= call("rsqrt", call("head_mean", x * x, Width(rule.head)) + rule.eps)
        weights = ((part.rotation or rotations[0]).weight for part in parts)  # unused where a part stays
        x *= read("row", Lazy(aten.cat.default, _repeated(weights, parts, rule)))
    partner = call("swap_pairs", x) if rule.by_pairs else call("swap_halves", x, Width(rule.rotated))
    x = x * read("head", rule.tables[0]) + partner * read("head", rule.tables[1])
    if len(rotations) < len(parts) or rule.rotated < rule.head:
        x = _where(read("row", _marks(parts, rule)), x, product)

    keeps = rotations[0].keeps_its_product
    epilogue, dtype, places = laid_out([(x, rule.dtype), *[(product, site.out_dtype)] * keeps])
    results = {parts[0].node: Placement(places[1], parts[0].shape)} if keeps else {}
    edges = itertools.accumulate((width_of(part.node) for part in parts), initial=0)
    for part, columns in zip(parts, itertools.pairwise(edges), strict=True):
        placement = part.rotation.placement if part.rotation else Placement(shape=part.shape)
        results[part.end] = placement._replace(output=places[0], columns=columns if parts[1:] else None)
    nodes = frozenset(results).union(*(rotation.nodes for rotation in rotations))
    return Chain(epilogue, tuple(inputs), dtype, results, nodes, True, 0)


def _can_serve(parts: Sequence[Part], first: Rotation, bound_to_strides: Collection[Node]) -> bool:
    if len(parts) == 1:
        return first.keeps_its_strides or first.end not in bound_to_strides
    rule, rotations = first.rule, (part.rotation for part in parts if part.rotation)
    return all(x.rule == rule and not x.keeps_its_product for x in rotations) and all(
        value(x.end).dtype == rule.dtype
        and width_of(x.node) % rule.head == 0
        and x.end not in bound_to_strides
        for x in parts
    )


def _where(mark: Expr, if_one: Expr, if_zero: Expr) -> Expr:
    """relu_grad selects, where a product would carry a NaN from one side to the other."""
    return call("relu_grad", if_one, mark) + call("relu_grad", if_zero, 1 - mark)


def _marks(parts: Sequence[Part], rule: Rule) -> Table:
    """1 for each rotated column, and 0 for the others. They grow from a table, which gives them a device."""
    ones = Lazy(aten.pow.Tensor_Scalar, Lazy(aten.select.int, rule.tables[0], 0, 0), 0)
    head = Lazy(aten.constant_pad_nd.default, ones, (0, rule.head - rule.rotated), 0)
    heads = (head if part.rotation else Lazy(aten.mul.Tensor, head, 0) for part in parts)
    return Table(aten.cat.default, _repeated(heads, parts, rule))


def _repeated(heads: Iterable[Value | None], parts: Sequence[Part], rule: Rule) -> tuple[Value, ...]:
    """A vector for each part's head, as one for all its columns."""
    counts = (width_of(part.node) // rule.head for part in parts)
    return tuple(Lazy(aten.repeat.default, x, (count,)) for x, count in zip(heads, counts, strict=True))
