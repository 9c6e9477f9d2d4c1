"""Writes the epilogue for projections that rope.py has found to be rotated."""

import itertools
from collections.abc import Sequence
from typing import Any

from autogemm.epilogue import Expr, Input, Width, call
from autogemm.inductor.graph.chains import Chain, laid_out
from autogemm.inductor.graph.rope import Rotation
from autogemm.inductor.graph.sites import Placement, Site
from autogemm.inductor.values import Lazy, Table, Value, aten


def chain(
    site: Site, parts: Sequence[Site], rotations: Sequence[Rotation], shape: Sequence[Any] | None = None
) -> Chain:
    """For `parts` that lie side by side in `site`. The first have `rotations`, and the others stay.

    `shape` is that of a rotation's start, where it is not the product's own.
    """
    rule, inputs = rotations[0].rule, list(site.having("input"))
    rotated, rest = (
        sum(x.width for x in some) for some in (parts[: len(rotations)], parts[len(rotations) :])
    )

    def read(kind: str, operand: Value) -> Input:
        inputs.append(operand)
        return Input(kind, len(inputs) - 1, None, rule.head * (kind == "head"))

    x = product = site.signature.expression.outputs[0]
    if rule.eps is not None:
        heads = (part.width // rule.head for part in parts)
        weights = tuple(
            Lazy(aten.repeat.default, r.weight, (n,)) for r, n in zip(rotations, heads, strict=False)
        )
        x *= call("rsqrt", call("head_mean", x * x, Width(rule.head)) + rule.eps)
        x *= read("row", _padded(Lazy(aten.cat.default, weights), rest, 0))
    partner = call("swap_pairs", x) if rule.by_pairs else call("swap_halves", x, Width(rule.head))
    x = x * read("head", rule.tables[0]) + partner * read("head", rule.tables[1])
    if rest:
        x = _where(read("row", _marks(rule.tables[0], rotated, rest)), x, product)

    keeps = rotations[0].keeps_its_product
    epilogue, dtype, places = laid_out([(x, rule.dtype), *[(product, site.out_dtype)] * keeps])
    results = {rotations[0].start: Placement(places[1], shape)} if keeps else {}
    edges = itertools.pairwise(itertools.accumulate((part.width for part in parts), initial=0))
    for (part, rotation), columns in zip(itertools.zip_longest(parts, rotations), edges, strict=True):
        node, placement = (rotation.end, rotation.placement) if rotation else (part.node, Placement())
        results[node] = placement._replace(output=places[0], columns=columns if parts[1:] else None)
    nodes = frozenset(results).union(*(rotation.nodes for rotation in rotations))
    return Chain(epilogue, tuple(inputs), dtype, results, nodes, True, 0)


def _where(mark: Expr, if_one: Expr, if_zero: Expr) -> Expr:
    """relu_grad selects, where a product would carry a NaN from one side to the other."""
    return call("relu_grad", if_one, mark) + call("relu_grad", if_zero, 1 - mark)


def _marks(like: Table, ones: int, zeros: int) -> Table:
    """So many ones and then zeros. They grow from an element of `like`, which gives them a device."""
    element = Lazy(aten.slice.Tensor, Lazy(aten.select.int, like, 0, 0), 0, 0, 1)
    grown = _padded(_padded(element, ones, 1), zeros, 0)
    return Table(aten.clone.default, Lazy(aten.slice.Tensor, grown, 0, 1, 1 + ones + zeros))


def _padded(vector: Value, count: int, number: int) -> Value:
    return Lazy(aten.constant_pad_nd.default, vector, (0, count), number) if count else vector
