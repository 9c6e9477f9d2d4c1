"""The changes that we make to a graph. Each adds its nodes first, so a failure leaves the graph whole."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg

from autogemm.inductor.graph import angles, checkpoints
from autogemm.inductor.graph.fusions import Fusion
from autogemm.inductor.values import CAST, Lazy, aten, resolve, stream_and_pool, value

_PROVENANCE = (
    "stack_trace",
    "nn_module_stack",
    "fwd_nn_module_stack",
    "from_node",
    "original_aten",
    "custom",
    *checkpoints.TAGS,
)
_FOUR_MATRICES = ("mat1", "mat2", "mat3", "mat4")


def is_sum_of_products(node: Node) -> bool:
    """Inductor's patterns hide the two GEMMs of `a @ b + c @ d` in one node."""
    return getattr(node.target, "__name__", "") == "mm_plus_mm" and set(node.kwargs) == set(_FOUR_MATRICES)


class Rewriter(AbstractContextManager["Rewriter"]):
    """A context manager, which leaves the graph in order and without the nodes that were replaced.

    Their users change only at the end, so that one with many arguments, such as a `cat`, changes once.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._replaced: dict[Node, Node] = {}
        self._added: defaultdict[object, dict[Any, Any]] = defaultdict(dict)  # on each stream
        self._is_changed = False

    def __exit__(self, *_: object) -> None:
        if self._is_changed:
            for user in dict.fromkeys(user for node in self._replaced for user in node.users):
                user.args = map_arg(user.args, self._current)
                user.kwargs = map_arg(user.kwargs, self._current)
            stable_topological_sort(self._graph)
            self._graph.eliminate_dead_code()

    def fuse(self, fusion: Fusion) -> None:
        """Takes any of those that one Finder found: together they make no cycle."""
        new = {node: self._add(each, fusion.site.node) for node, each in fusion.replacements().items()}
        self._replaced |= new

    def join(self, cats: Sequence[Node]) -> None:
        """Vectors that `vectors.find` has grouped. Inductor's own code would copy each part by itself."""
        parts = [part for cat in cats for part in cast(Sequence[Node], cat.args[0])]
        for part in (part for part in parts if part.op != "placeholder"):
            cats[0].prepend(part)  # or the first layer would wait for the last's
        whole = self._add(Lazy(aten.cat.default, parts), cats[0])
        whole.meta["should_fallback"] = True
        ends = itertools.accumulate((int(value(cat).numel()) for cat in cats), initial=0)
        for cat, (start, stop) in zip(cats, itertools.pairwise(ends), strict=True):
            self._replaced[cat] = self._add(Lazy(aten.slice.Tensor, whole, 0, start, stop), cat)

    def store(self, node: Node) -> None:
        """One that `angles.find` has given."""
        self._replaced[node] = self._add(Lazy(angles.stored, Lazy(node.target, *node.args)), node)  # type: ignore[arg-type]

    def to_reduction(self, node: Node) -> None:
        """An mm or a bmm, as Inductor itself would have decomposed it."""
        dtype = value(node).dtype
        is_narrow = dtype.is_floating_point and dtype.itemsize < 4
        a, b = (Lazy(CAST, x, torch.float32) if is_narrow else x for x in node.args)
        terms = Lazy(
            aten.mul.Tensor, Lazy(aten.unsqueeze.default, a, -1), Lazy(aten.unsqueeze.default, b, -3)
        )
        total = Lazy(aten.sum.dim_IntList, terms, (value(node).dim() - 1,))
        if is_narrow or not (dtype.is_floating_point or dtype.is_complex):  # integers are summed in int64
            total = Lazy(CAST, total, dtype)
        self._replaced[node] = self._add(total, node)

    def split_sum_of_products(self, node: Node) -> None:
        """Into the two calls that Inductor's own ATen choice for it makes."""
        a, b, c, d = (node.kwargs[name] for name in _FOUR_MATRICES)
        first = Lazy(aten.mm.default, a, b)
        self._replaced[node] = self._add(Lazy(aten.addmm.default, first, c, d), node)

    def _current(self, node: Node) -> Node:
        return self._replaced.get(node, node)

    def _add(self, operand: Any, origin: Node) -> Node:
        def apply(op: Callable[..., Any], *args: Any) -> Node:
            with V.fake_mode, enable_python_dispatcher():
                fake = op(*map_arg(args, value))
            node, self._is_changed = self._graph.call_function(op, args), True
            node.meta = {key: origin.meta[key] for key in _PROVENANCE if key in origin.meta} | {"val": fake}
            return node

        with self._graph.inserting_before(origin):
            added: Node = resolve(operand, self._current, apply, self._added[stream_and_pool(origin)])
        return added
