"""Knows the steps of a compiled forward pass that its backward pass takes again.

The two are separate graphs, which keep other values and so would get other fusions. A fusion rounds less
often than its steps do, and a recompute that is one bit off can route a token to another expert than the
one whose product was saved. So no fusion may give such a step's value.
"""

from torch._dynamo import compiled_autograd
from torch._functorch import config
from torch._functorch.partitioners import must_recompute
from torch.fx import Graph, Node

_PASS = "partitioner_tag"
TAGS = ("recompute", _PASS)


def recomputed(graph: Graph) -> set[Node]:
    if compiled_autograd.in_compiled_autograd_region:  # which traces a backward pass anew, without its tags
        return set(graph.nodes)
    if not any(_PASS in node.meta for node in graph.nodes):  # there is no backward pass
        return set()
    if config.activation_memory_budget < 1:  # the partitioner has picked some, and does not say which
        return {node for node in graph.nodes if node.meta.get(_PASS) != "is_backward"}
    return set(filter(must_recompute, graph.nodes))
