"""Knows the steps of a compiled forward pass that its backward pass takes again.

The two are separate graphs, which keep other values and so would get other fusions. A fusion rounds less
often than its steps do, and a recompute that is one bit off can route a token to another expert than the
one whose product was saved. So no fusion may give such a step's value.

A reentrant checkpoint around a compiled function also runs two graphs, one without gradients and one with
them. The other sort runs one, but its recompute looks the same, so both its passes are treated alike.
"""

from torch._dynamo import compiled_autograd
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import GlobalStateSource
from torch._functorch import config
from torch._functorch.partitioners import must_recompute
from torch._guards import Guard, TracingContext
from torch.fx import Graph, Node

from autogemm.runtime import host

_PASS = "partitioner_tag"
TAGS = ("recompute", _PASS)


def recomputed(graph: Graph) -> set[Node]:
    if compiled_autograd.in_compiled_autograd_region:  # which traces a backward pass anew, without its tags
        return set(graph.nodes)
    is_backward = any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))
    if not is_backward and is_within_one():
        return set(graph.nodes)
    if not any(_PASS in node.meta for node in graph.nodes):  # there is no backward pass
        return set()
    if config.activation_memory_budget < 1:  # the partitioner has picked some, and does not say which
        return {node for node in graph.nodes if node.meta.get(_PASS) != "is_backward"}
    return set(filter(must_recompute, graph.nodes))


def is_within_one() -> bool:
    """Whether the call being compiled may be within a checkpoint. It has Dynamo guard on that."""
    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(_guard_on_being_within_one))
    return host.may_be_recomputed()


def _guard_on_being_within_one(builder: GuardBuilder, _guard: Guard) -> None:
    code = [f"may_be_recomputed() == {host.may_be_recomputed()}"]
    builder.add_python_lambda_leaf_guard_to_root(code, code, {"may_be_recomputed": host.may_be_recomputed})
