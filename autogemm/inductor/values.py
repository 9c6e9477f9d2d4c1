"""Values of an FX graph: their sizes, their order, and tensors that are described now and computed later."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from autogemm import settings
from autogemm.problem import Problem
from autogemm.problem.signature import Signature
from autogemm.runtime import host
from autogemm.runtime.operands import arrange

aten = torch.ops.aten

RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
CAST = torch.ops.prims.convert_element_type.default

OVERLAPS = "autogemm_overlaps_launches"  # in the meta of a graph's output, as hooks/launches.py sets it

_MOST_EDGES = 1000  # that one question about a graph may follow


@dataclass(frozen=True, init=False)
class Lazy:
    """An operation on nodes that is not in the graph. Nothing is added until a fusion has won."""

    op: Callable[..., Any]
    args: tuple[Any, ...]

    def __init__(self, op: Callable[..., Any], *args: Any) -> None:
        vars(self).update(op=op, args=args)


class Table(Lazy):
    """One that every layer of a model reads. It is computed once, so no race counts it."""


Value: TypeAlias = Node | Lazy


def resolve(
    operand: Any,
    leaf: Callable[[Node], Any],
    apply: Callable[..., Any] = lambda op, *args: op(*args),
    done: dict[Any, Any] | None = None,
    table: Callable[[Table], Any] | None = None,
) -> Any:
    """Computes an operand from what `leaf` gives for its nodes, and any `table` for its Tables.

    With `done`, each Lazy object is computed only once, and so are equal Tables.
    """
    if table and isinstance(operand, Table):
        return table(operand)
    if isinstance(operand, Lazy):
        if done is None:
            return apply(operand.op, *resolve(operand.args, leaf, apply, done, table))
        key = operand if isinstance(operand, Table) else id(operand)
        if key not in done:  # the operand is kept, so that no other takes its id
            done[key] = operand, apply(operand.op, *resolve(operand.args, leaf, apply, done, table))
        return done[key][1]
    if isinstance(operand, tuple | list):
        return [resolve(item, leaf, apply, done, table) for item in operand]
    return leaf(operand) if isinstance(operand, Node) else operand


def sources(operands: Sequence[Value]) -> list[Node]:
    found: list[Node] = []
    resolve(operands, found.append, lambda *_: None)
    return list(dict.fromkeys(found))


def value(node: Node) -> Any:
    """The fake tensor or symbol that Inductor has for a node, if any."""
    return node.meta.get("val")


def unshaped(node: Node) -> Node:
    """The node of which this one is a reshape, or itself."""
    while node.target in RESHAPES:
        node = node.all_input_nodes[0]
    return node


def overlaps(graph: Graph) -> bool:
    """Whether its kernels start before the last has ended."""
    return bool(graph.output_node().meta.get(OVERLAPS))


def stream_and_pool(node: Node) -> tuple[int, int | None]:
    """Those that the compiled function has chosen for it, as Dynamo numbers them."""
    marks = node.meta.get("custom", {})
    return marks.get("stream", 0), marks.get("mempool")


def has_one_stream(graph: Graph) -> bool:
    """And one memory pool. AOTAutograd gives the copies into inputs a stream in any graph."""
    return len({stream_and_pool(x) for x in graph.nodes if x.target is not aten.copy_.default}) == 1


def hint(size: Any) -> Any:
    """A size's value in the call that is being compiled; None if it depends on data. Adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def is_static(size: Any) -> bool:
    return not isinstance(size, torch.SymInt) or bool(size.node.expr.is_number)


def same(first: Any, second: Any) -> bool:
    """Of two sizes or shapes: whether they are equal in every call."""
    return statically_known_true(sym_eq(first, second))


def has_hints(node: Node) -> bool:
    fake = value(node)
    return (
        isinstance(fake, Tensor)
        and fake.layout == torch.strided
        and all(hint(size) is not None for size in (*fake.shape, *fake.stride(), fake.storage_offset()))
    )


def meta(sizes: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype) -> Tensor:
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    return torch.empty(offset + span, dtype=dtype, device="meta").as_strided(sizes, strides, offset)


def meta_of(node: Node) -> Tensor:
    """A meta tensor that is laid out as the node's value, at the hinted sizes. A size gives its hint."""
    if isinstance(fake := value(node), int | torch.SymInt):
        return hint(fake)  # type: ignore[no-any-return]
    sizes, strides = ([int(hint(size)) for size in group] for group in (fake.shape, fake.stride()))
    return meta(sizes, strides, int(hint(fake.storage_offset())), fake.dtype)


def problem_of(signature: Signature, metas: Sequence[Tensor]) -> Problem | None:
    """For meta tensors of its arguments, and then of any outputs. None for what only torch takes."""
    layouts = tuple((x.shape, x.stride(), x.storage_offset(), x.dtype) for x in metas)
    return _problem_of(signature, layouts, (host.allows_tf32(), settings.batch_invariant()))


@functools.lru_cache(1024)  # a model's layers repeat it, and each view of a meta tensor runs in Python
def _problem_of(signature: Signature, layouts: tuple[Any, ...], _settings: object) -> Problem | None:
    metas, count = [meta(*layout) for layout in layouts], len(signature.arguments)
    return arrange(signature, metas[:count], metas[count:]).problem()


class Order(dict[Node, int]):
    """The place of each node in a graph that does not change, and what has to come before what."""

    def __init__(self, graph: Graph) -> None:
        super().__init__((node, place) for place, node in enumerate(graph.nodes))
        self._inputs = {node: node.all_input_nodes for node in self}

    def may_depend(self, node: Node, origins: Collection[Node]) -> bool:
        """Whether a node is one of the origins, or computed from one. True also where that is a long search.

        It searches from both ends at once, and only between them. Whichever runs out first settles it.
        """
        first, last = min(self[x] for x in origins), self[node]
        forward = _reached(origins, lambda x: x.users if self[x] < last else ())
        backward = _reached([node], lambda x: self._inputs[x] if self[x] > first else ())
        return any(
            ahead is node or behind in origins or edges > _MOST_EDGES
            for edges, (ahead, behind) in enumerate(zip(forward, backward, strict=False))
        )

    def deadlocked(self, waits: Mapping[Node, Collection[Node]]) -> set[Node]:
        """If some nodes also wait for others: those that must give that up, so that all can run."""
        needs = {node: {*inputs, *waits.get(node, ())} for node, inputs in self._inputs.items()}
        followers = defaultdict(list)
        for node, needed in needs.items():
            for each in needed:
                followers[each].append(node)

        def run(ready: list[Node]) -> None:
            for done in ready:
                for node in followers.pop(done, ()):
                    needs[node].discard(done)
                    if not needs[node]:
                        ready.append(node)

        run([node for node in self if not needs[node]])
        stuck = set()
        for node in self:
            if needs[node]:  # all before it have run, so it is not for want of its own inputs
                stuck.add(node)
                run([node])
        return stuck


def _reached(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """The starts, and then the end of each edge from them, the nearest first."""
    seen, pending = set(), deque([starts])
    while pending:
        for node in pending.popleft():
            yield node
            if node not in seen:
                seen.add(node)
                pending.append(neighbours(node))
