"""Cuts out the part of a graph that some fusions touch, so that it can be timed with them and without."""

import heapq
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from autogemm.inductor.graph import pointwise
from autogemm.inductor.graph.chains import is_view
from autogemm.inductor.graph.fusions import Fusion
from autogemm.inductor.values import CAST, Order, Table, aten, has_hints, hint, meta_of, resolve, value

_MOST_NODES = 96  # after the fusions' own, and as many before them
# With those that are pointwise. None takes an index, so any values are safe to time them on.
_INDUCTORS_OWN = (
    *(CAST, operator.getitem, aten.cat.default, aten.clone.default, aten.slice_scatter.default),
    *(aten.sum.dim_IntList, aten.mean.dim, aten.var_mean.correction, aten.amax.default),
)


class Excerpt(NamedTuple):
    graph: Graph  # at the hinted sizes
    given: list[Node | Table]  # what its placeholders stand for

    @property
    def outline(self) -> list[str]:
        """Alike for the layers of a model, and for ranks, whose devices are in keyword arguments."""
        return [f"{node.name}{node.args}" for node in self.graph.nodes]


class Region:
    """The fusions' nodes, with those that Inductor would compute in the same kernels.

    Those follow from the GEMMs with no library's call in between, or are cheap steps that lead there.
    """

    def __init__(self, fusions: Sequence[Fusion], order: Order) -> None:
        self._nodes = {node for fusion in fusions for node in fusion.nodes}
        self._add_followers([site.node for fusion in fusions for site in fusion.products], order)
        # A value that is recomputed has other users, and may not even follow from the GEMMs.
        derived = {site.node for fusion in fusions for site in fusion.products}
        for node in sorted(self._nodes, key=order.__getitem__):
            derived |= {node} if derived.intersection(node.all_input_nodes) else set()
        ends = (node for node in derived if not node.users.keys() <= self._nodes)
        self._ends = sorted(ends, key=order.__getitem__)
        self._add_leaders()

    def _add_followers(self, gemms: Collection[Node], order: Order) -> None:
        pending = [(order[user], user) for node in self._nodes for user in _some(node.users)]
        heapq.heapify(pending)
        most = len(self._nodes) + _MOST_NODES
        while pending and len(self._nodes) < most:
            _, node = heapq.heappop(pending)
            outside = (x for x in node.all_input_nodes if x not in self._nodes)
            if (
                node not in self._nodes
                and _is_inductors(node)
                and not any(order.may_depend(x, gemms) for x in outside)
            ):
                self._nodes.add(node)
                for user in _some(node.users):
                    heapq.heappush(pending, (order[user], user))

    def _add_leaders(self) -> None:
        pending = [x for node in sorted(self._nodes, key=str) for x in node.all_input_nodes]
        most = len(self._nodes) + _MOST_NODES
        for node in pending:
            if node not in self._nodes and len(self._nodes) < most and _costs_no_traffic(node):
                self._nodes.add(node)
                pending += node.all_input_nodes

    def excerpt(self, fusions: Iterable[Fusion]) -> Excerpt:
        """With these fusions, which must include every GEMM of the region."""
        graph, given = Graph(), dict[Node | Table, Node]()
        static = (replace(x, call=replace(x.call, dynamic=None, race="")) for x in fusions)
        replacements = {node: new for fusion in static for node, new in fusion.replacements().items()}
        made: dict[Any, Any] = {}

        def call(op: Callable[..., Any], *args: Any) -> Node:
            return graph.call_function(op, args)

        def placeholder(source: Node | Table) -> Node:
            if source not in given:
                with graph.inserting_before():
                    given[source] = graph.placeholder(f"given{len(given)}")
            return given[source]

        def compute(node: Node) -> Any:
            if node not in made:
                if node in replacements:
                    made[node] = resolve(replacements[node], compute, call, made, placeholder)
                elif node in self._nodes:
                    made[node] = graph.call_function(node.target, *map_arg((node.args, node.kwargs), compute))  # type: ignore[arg-type]
                else:
                    made[node] = placeholder(node) if isinstance(value(node), Tensor) else hint(value(node))
            return made[node]

        graph.output(tuple(map(compute, self._ends)))
        return Excerpt(graph, list(reversed(given)))


def _some(users: Collection[Node]) -> Collection[Node]:
    return users if len(users) <= _MOST_NODES else ()


def _is_inductors(node: Node) -> bool:
    is_pointwise = pointwise.is_pointwise(node) and pointwise.is_float(node)
    has_sizes = has_hints(node) or isinstance(value(node), tuple | list)
    return (
        has_sizes
        and (is_pointwise or is_view(node) or node.target in _INDUCTORS_OWN)
        and _has_known_arguments(node)
    )


def _has_known_arguments(node: Node) -> bool:
    """A size that depends on data has no hint."""
    arguments = ((x, value(x)) for x in node.all_input_nodes)
    return all(
        has_hints(x) or isinstance(fake, tuple | list) or isinstance(hint(fake), int) for x, fake in arguments
    )


def _costs_no_traffic(node: Node) -> bool:
    """A view, a constant, or a step that reads one tensor as large as itself."""
    if not (
        is_view(node) or pointwise.operands_of(node) is not None or pointwise.filled_with(node) is not None
    ):
        return False
    if not _has_known_arguments(node) or not (is_view(node) or has_hints(node)):
        return False
    large = (x for x in node.all_input_nodes if has_hints(x) and meta_of(x).numel() >= meta_of(node).numel())
    return is_view(node) or sum(1 for _ in large) <= 1
