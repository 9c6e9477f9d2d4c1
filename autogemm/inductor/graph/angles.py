"""Finds the cosines and sines that Inductor would compute anew for each head that they rotate.

It inlines whatever reads little, however often that is broadcast. RoPE's kernels then spend their time on
trigonometry, and a race, whose tables are ready, cannot tell what a fusion saves.
"""

from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.lowering import lowerings
from torch.fx import Graph, Node

from autogemm.inductor.graph import checkpoints, pointwise
from autogemm.inductor.graph.chains import is_view
from autogemm.inductor.values import CAST, aten, has_hints, meta_of, value

_STEPS = (CAST, aten.cat.default, aten.clone.default)  # that it inlines, besides views and pointwise ones
_LEAST_REUSE = 8
_LEAST_READS = 1 << 20  # fewer would not repay the table's launch
_MOST_ELEMENTS = 1 << 22  # of a table, which should stay in L2
_MOST_NODES = 64


def find(graph: Graph, where: torch.device) -> list[Node]:
    """Only those in fp32, which storing does not round.

    Inductor may then round other values elsewhere, which the two passes of a checkpoint must do alike.
    """
    found = [
        node
        for op in (aten.cos.default, aten.sin.default)
        for node in graph.find_nodes(op="call_function", target=op)
        if has_hints(node) and value(node).device == where and value(node).dtype == torch.float32
        if meta_of(node).numel() <= _MOST_ELEMENTS and _is_spread(node)
    ]
    return [] if not found or checkpoints.recomputed(graph) else found


def _is_spread(table: Node) -> bool:
    least, reached = max(_LEAST_REUSE * meta_of(table).numel(), _LEAST_READS), [table]
    for node in reached:
        for user in filter(_is_inlined, node.users):
            if meta_of(user).numel() >= least and not is_view(user):
                return True
            if user not in reached and len(reached) < _MOST_NODES:
                reached.append(user)
    return False


def _is_inlined(node: Node) -> bool:
    return has_hints(node) and (pointwise.is_pointwise(node) or is_view(node) or node.target in _STEPS)


def stored(x: Tensor) -> Tensor:
    """The same tensor, which Inductor must write to memory."""
    return x


def _lower(x: Any) -> Any:
    """Left to itself, it would lie as the angles do, which transformers has transposed."""
    x.realize()
    return ir.ExternKernel.require_contiguous(x)


lowerings[stored] = _lower
