"""Finds the biases and scales that GEMMs side by side have to join, so that one launch joins all layers'."""

import itertools
from collections import defaultdict

from torch.fx import Graph, Node

from autogemm.inductor.codegen.lowering import planned_gemm
from autogemm.inductor.graph.fusions import mutates
from autogemm.inductor.values import aten, is_static, unshaped, value

_ALIGNMENT = 16  # bytes, which each vector must keep for the next


def find(graph: Graph) -> list[list[Node]]:
    """Groups of `cat`s that could be one at the graph's start."""
    groups = defaultdict(list)
    for node in itertools.takewhile(lambda node: not mutates(node), graph.nodes):
        if node.target is aten.cat.default and all(user.target is planned_gemm for user in node.users):
            x = value(node)
            is_vector = (
                x.dim() == 1 and is_static(x.numel()) and x.numel() * x.element_size() % _ALIGNMENT == 0
            )
            if is_vector and all(
                _is_given(part) and value(part).dtype == x.dtype for part in node.all_input_nodes
            ):
                groups[x.device, x.dtype].append(node)
    return [group for group in groups.values() if len(group) > 1]


def _is_given(node: Node) -> bool:
    return unshaped(node).op in ("placeholder", "get_attr")
