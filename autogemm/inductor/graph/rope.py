"""Finds RoPE after a projection, with any norm over each head before it.

Models spell it in several ways, and pair a column with its neighbour or with the one half a head away. In
each, a column's result is its own value times one table plus its partner's times another. So the steps are
read as sums of such terms, and their factors become the two tables.
"""

import contextlib
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node

from autogemm.epilogue.expression import HEAD_WIDTHS
from autogemm.inductor.graph import norms, pointwise
from autogemm.inductor.graph.chains import is_view, leading_to
from autogemm.inductor.graph.columns import joins_columns, pieces_of, width_of
from autogemm.inductor.graph.norms import Mismatch
from autogemm.inductor.graph.sites import Placement
from autogemm.inductor.values import (
    CAST,
    RESHAPES,
    Lazy,
    Table,
    Value,
    aten,
    has_hints,
    is_static,
    meta_of,
    resolve,
    same,
    unshaped,
    value,
)

_MOST_NODES = 56  # from a product to the end of its rotation
_MOST_DEPTH = 5  # of the steps by which each layer makes its own factors from the model's
_COPIES = (CAST, aten.clone.default)
_VIEWS = (  # whose values do not depend on how their source lies in memory
    *(*RESHAPES, aten.unsqueeze.default, aten.squeeze.dim, aten.expand.default, aten.permute.default),
    *(aten.slice.Tensor, aten.select.int, aten.split.Tensor),
)
_OTHER_STEPS = (aten.cat.default, aten.clone.default, aten.mean.dim, aten.rsqrt.default)


class Rule(NamedTuple):
    """What projections must share to be rotated by one epilogue."""

    head: int
    rotated: int  # the first so many columns of each head
    by_pairs: bool
    tables: tuple[Table, Table]  # with a row for each token: for a column's own value, and for its partner's
    eps: float | None  # of a norm
    dtype: torch.dtype


@dataclass(frozen=True)
class Rotation:
    rule: Rule
    weight: Node | None  # of the norm
    end: Node
    placement: Placement  # of the end, in its projection's output
    nodes: frozenset[Node]

    @property
    def keeps_its_product(self) -> bool:
        """Whether a backward pass, say, reads a step on the way."""
        return any(not node.users.keys() <= self.nodes for node in self.nodes - {self.end})

    @property
    def keeps_its_strides(self) -> bool:
        """Whether the end lies as before, if the projection has an output of its own."""
        old = meta_of(self.end)
        new = resolve(self.placement.of(old.new_empty(old.numel())), meta_of)
        return _lie_alike(old.shape, old.stride(), new.stride())


class _Term(NamedTuple):
    sign: int
    factor: Value | None
    source: Node
    half: int  # of the source: 0 for its first half or its even columns, and 1 for the others


def after(product: Node) -> Rotation | None:
    derived = _followers(product)
    for end in derived:
        for by_pairs in (False, True) if end.target in (aten.add.Tensor, aten.cat.default, *RESHAPES) else ():
            with contextlib.suppress(Mismatch):
                return _ending_at(end, by_pairs, product, set(derived))
    return None


def _ending_at(end: Node, by_pairs: bool, product: Node, derived: set[Node]) -> Rotation:
    shape = value(end).shape
    if len(shape) < 3 or not is_static(shape[-1]) or (rotated := int(shape[-1])) not in HEAD_WIDTHS:
        raise Mismatch
    reader = _Reader((*shape[:-1], rotated), by_pairs, derived)
    first, second = (sorted(reader.terms(end, half), key=lambda term: term.half) for half in (0, 1))
    terms = *first, *second
    if [[x.half for x in side] for side in (first, second)] != [[0, 1]] * 2:
        raise Mismatch
    if any(term.source is not first[0].source for term in terms):
        raise Mismatch
    heads, end = _whole_heads(first[0].source, _after_casts(end))
    placement, norm = _heads_of(heads, product)
    if (head := width_of(heads)) % rotated or (norm and head > rotated):
        raise Mismatch  # an epilogue's heads have one width
    own, other = (_table(x, by_pairs, shape, placement) for x in zip(first, second[::-1], strict=True))
    if len({value(end).dtype, value(product).dtype} - {torch.float32}) > 1:
        raise Mismatch
    rule = Rule(head, rotated, by_pairs, (own, other), norm.eps if norm else None, value(end).dtype)
    return Rotation(rule, norm.factors[0] if norm else None, end, placement, leading_to(end, derived))


class _Reader:
    """Reads a node of `shape`, or a half of one, as a sum of terms. `derived` follow from the product."""

    def __init__(self, shape: Sequence[Any], by_pairs: bool, derived: Collection[Node]) -> None:
        self._shape, self._by_pairs, self._derived = shape, by_pairs, derived
        self._half = *shape[:-1], shape[-1] // 2

    def terms(self, node: Any, half: int | None, has_factor: bool = False) -> list[_Term]:
        """Of one half of a whole node; or with None, of a node that is itself a half."""
        shape = self._half if half is None else self._shape
        if node not in self._derived or not (has_hints(node) and same(value(node).shape, shape)):
            raise Mismatch
        op, args = node.target, node.args
        if op in _COPIES and pointwise.is_float(node):
            return self.terms(args[0], half, has_factor)
        if op is aten.neg.default:
            return _negated(self.terms(args[0], half, has_factor))
        if op in (aten.add.Tensor, aten.sub.Tensor) and not (has_factor or node.kwargs):
            first, second = (self.terms(arg, half) for arg in args)
            return first + (second if op is aten.add.Tensor else _negated(second))
        if op is aten.mul.Tensor and not has_factor:
            factor, rest = args if args[1] in self._derived else args[::-1]
            return [x._replace(factor=self._factor(factor, half)) for x in self.terms(rest, half, True)]
        if half is None:
            return [self._piece(node)]
        halves = self._joined(node)
        return self.terms(halves[half], None, has_factor) if halves else [_Term(1, None, node, half)]

    def _factor(self, node: Any, half: int | None) -> Value:
        is_table = isinstance(node, Node) and has_hints(node) and pointwise.is_float(node)
        shape, width = self._half if half is None else self._shape, self._half[-1]
        if not is_table or node in self._derived or not same(value(node).shape[-1:], shape[-1:]):
            raise Mismatch
        steps: Value = _as_steps(node)
        if half is None:
            return steps
        cut = (half, 2 * width, 2) if self._by_pairs else (half * width, (half + 1) * width, 1)
        return Lazy(aten.slice.Tensor, steps, -1, *cut)

    def _joined(self, node: Any) -> Sequence[Node]:
        """The two halves of a `cat`, or of a `stack` that is then flattened; else none."""
        cat = node.args[0] if self._by_pairs and node.target in RESHAPES else node
        last = len(self._shape) - 1 + self._by_pairs
        if (
            cat.target is not aten.cat.default
            or len(cat.args[0]) != 2
            or cat.args[1:] not in ((-1,), (last,))
        ):
            return ()
        parts: Sequence[Any] = cat.args[0]
        if not self._by_pairs:
            return parts
        are_columns = all(x.target is aten.unsqueeze.default and x.args[1] in (-1, last) for x in parts)
        return [x.args[0] for x in parts] if are_columns else ()

    def _piece(self, node: Node) -> _Term:
        """A half is known by how it lies in the whole that it is a view of."""
        whole = node
        while not (has_hints(whole) and same(value(whole).shape, self._shape)):
            if not is_view(whole):
                raise Mismatch
            whole = whole.all_input_nodes[0]
        piece, outer = value(node), value(whole)
        step, apart = (2, 1) if self._by_pairs else (1, self._half[-1])
        halves = [x for x in (0, 1) if same(piece.storage_offset(), outer.storage_offset() + x * apart)]
        is_in_place = _lie_alike(self._half, piece.stride(), (*outer.stride()[:-1], step))
        if not (halves and is_in_place and same(outer.stride(-1), 1) and piece.dtype == outer.dtype):
            raise Mismatch
        return _Term(1, None, _uncopied(whole), halves[0])


def _whole_heads(source: Node, end: Node) -> tuple[Node, Node]:
    """Where only the first columns of each head are rotated: the heads, and the `cat` that completes them."""
    if source.target not in (aten.slice.Tensor, operator.getitem):
        return source, end
    heads = (source if source.target is aten.slice.Tensor else source.all_input_nodes[0]).all_input_nodes[0]
    cat, *others = end.users
    if others or not joins_columns(cat):
        raise Mismatch
    first, *rest = cast(Sequence[Node], cat.args[0])
    if first is not end or pieces_of(heads) != [source, *map(_uncopied, rest)]:
        raise Mismatch
    return heads, _after_casts(cat)


def _heads_of(source: Node, product: Node) -> tuple[Placement, norms.Norm | None]:
    """How the product is cut into heads and permuted to give `source`, and any norm on the way."""
    rank, head = value(source).dim(), value(source).shape[-1]
    node, order, norm = source, tuple(range(rank)), None
    while (node := _uncopied(node)).target not in RESHAPES:
        dims: Any = node.args[1] if node.target is aten.permute.default else ()
        if dims and dims[-1] % rank == rank - 1:
            node, order = node.all_input_nodes[0], tuple(dims[dim] % rank for dim in order)
        elif not norm and (norm := norms.match(node)) and same(value(norm.x).shape, value(node).shape):
            node = norm.x
        else:
            raise Mismatch
    shape, given = value(node).shape, cast(Sequence[Any], node.args[1])
    is_cut = len(shape) == rank and same((shape[-2] * head, shape[-1]), (value(product).shape[-1], head))
    if not (is_cut and unshaped(node) is unshaped(product)) or (norm and norm.factors[1:]):
        raise Mismatch
    sizes = [int(size) if is_static(size) else arg for size, arg in zip(shape, given, strict=True)]
    return Placement(0, sizes, order=order), norm


def _table(halves: Sequence[_Term], by_pairs: bool, shape: Sequence[Any], placement: Placement) -> Table:
    """From the factor of each half of a node of `shape`. It must be the same for every head."""
    order, head, parts = placement.order, int(shape[-1]), []
    sizes = *(placement.shape or ())[:-2], 1, head // 2
    for sign, factor, _, _ in halves:
        own = tuple(resolve(factor, value).shape) if factor else ()
        padded = (1,) * (len(order) - len(own)) + own
        # A dynamic size that was given as -1 has no node, so the factor must have it already.
        unnamed = [dim for dim, source in enumerate(order) if sizes[source] == -1]
        has_those = all(dim >= len(order) - len(own) and same(padded[dim], shape[dim]) for dim in unnamed)
        if not (own and has_those and same(padded[order.index(len(order) - 2)], 1)):
            raise Mismatch
        part = Lazy(aten.expand.default, factor, tuple(sizes[dim] for dim in order))
        part = Lazy(aten.permute.default, part, tuple(map(order.index, range(len(order)))))
        part = part if sign > 0 else Lazy(aten.neg.default, part)
        parts.append(Lazy(aten.unsqueeze.default, part, -1) if by_pairs else part)
    return Table(aten.reshape.default, Lazy(aten.cat.default, tuple(parts), -1), (-1, head))


def _as_steps(node: Any, depth: int = _MOST_DEPTH) -> Any:
    """Equal for layers that each take the same steps from one table."""
    if not (isinstance(node, Node) and depth):
        return node
    is_step = node.target in (CAST, *_VIEWS) or pointwise.is_pointwise(node)
    is_step |= node.target is operator.getitem and is_view(node)
    if not is_step or (node.kwargs and node.target is not aten.clone.default):
        return node
    return Lazy(node.target, *(_as_steps(x, depth - (not is_view(node))) for x in node.args))  # type: ignore[arg-type]


def _negated(terms: Sequence[_Term]) -> list[_Term]:
    return [term._replace(sign=-term.sign) for term in terms]


def _lie_alike(shape: Sequence[Any], strides: Sequence[Any], others: Sequence[Any]) -> bool:
    return all(same(size, 1) or same(a, b) for size, a, b in zip(shape, strides, others, strict=True))


def _after_casts(node: Node) -> Node:
    while (
        len(node.users) == 1 and (user := next(iter(node.users))).target is CAST and pointwise.is_float(user)
    ):
        node = user
    return node


def _uncopied(node: Node) -> Node:
    while node.target in _COPIES and pointwise.is_float(node):
        node = node.all_input_nodes[0]
    return node


def _followers(product: Node) -> list[Node]:
    """The product, and the nearest nodes that follow from it by the steps that RoPE and a norm have."""
    found = [product]
    for node in found:
        for user in node.users if len(node.users) < _MOST_NODES else ():
            is_step = pointwise.operands_of(user) is not None or user.target in _OTHER_STEPS
            if (is_view(user) or (is_step and has_hints(user))) and user not in found:
                found += [user] if len(found) < _MOST_NODES else []
    return found
