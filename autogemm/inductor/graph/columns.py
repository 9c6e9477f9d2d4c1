"""Finds the views that cut a tensor's columns apart, as into a merged gate and up, or into q, k and v."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from torch.fx import Node

from autogemm.inductor.graph.chains import followed, is_view
from autogemm.inductor.values import RESHAPES, aten, has_hints, is_static, meta_of, same, value


class Cut(NamedTuple):
    pieces: list[Node]  # from left to right
    path: list[Node]  # the product, its reshapes, and any split
    leading: Sequence[Any] | None  # the sizes that the last reshape gives to its rows

    @property
    def is_only_use(self) -> bool:
        return all(node.users.keys() <= {*self.path, *self.pieces} for node in self.path)

    def shape_of(self, piece: Node) -> Sequence[Any] | None:
        return None if self.leading is None else [*self.leading, width_of(piece)]


def cut_of(product: Node) -> Cut | None:
    path, leading = [product], None
    while not (pieces := pieces_of(path[-1])):
        reshapes = [user for user in followed(path[-1]) if user.target in RESHAPES]
        if len(reshapes) != 1 or not regroups_rows(reshapes[0]):
            return None
        path, leading = path + reshapes, cast(Sequence[Any], reshapes[0].args[1])[:-1]
    return Cut(pieces, list(dict.fromkeys([*path, *(x.all_input_nodes[0] for x in pieces)])), leading)


def pieces_of(whole: Node) -> list[Node]:
    """Two or more views that have each of its columns once, from left to right; or else none."""
    splits = {user for user in followed(whole) if isinstance(value(user), list | tuple) and is_view(user)}
    views = (each for user in followed(whole) for each in (user.users if user in splits else [user]))
    starts = {view: start for view in views if (start := _start_of(view, whole)) is not None}
    pieces = sorted(starts, key=starts.__getitem__)
    edges = list(itertools.accumulate(map(width_of, pieces), initial=0))
    return pieces if pieces[1:] and edges == [*sorted(starts.values()), width_of(whole)] else []


def joins_columns(node: Node) -> bool:
    return node.target is aten.cat.default and node.args[1:] in ((-1,), (value(node).dim() - 1,))


def regroups_rows(node: Node) -> bool:
    """Whether it is a reshape that leaves the columns as they are."""
    return node.target in RESHAPES and same(value(node).shape[-1:], value(node.all_input_nodes[0]).shape[-1:])


def width_of(node: Node) -> int:
    return meta_of(node).shape[-1]


def _start_of(view: Node, whole: Node) -> int | None:
    """The first column of a view that has all the rows of `whole`, and some neighbouring columns."""
    is_cut = view.target in (operator.getitem, aten.slice.Tensor) and has_hints(view)
    if not is_cut or not same(value(view).shape[:-1], value(whole).shape[:-1]):
        return None
    part, outer = value(view), value(whole)
    start = part.storage_offset() - outer.storage_offset()
    is_run = same((part.stride(-1), outer.stride(-1)), (1, 1)) and is_static(part.shape[-1])
    return int(start) if is_run and is_static(start) and 0 < width_of(view) < width_of(whole) else None
