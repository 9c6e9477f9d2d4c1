"""Finds, in Dynamo's graph, each linear layer whose logits reach a cross-entropy and nothing else.

That is before autograd, since the fusion takes over the backward pass too. Such a graph may still mutate
tensors and switch modes, so only what is known to do neither may lie between the two.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import Graph, GraphModule, Node, Proxy, map_arg
from torch.fx.operator_schemas import normalize_function
from torch.fx.proxy import GraphAppendingTracer
from torch.nn.functional import cross_entropy

from autogemm.inductor.values import aten, hint, same
from autogemm.ops import checks
from autogemm.ops.head.deferred import DeferredLogits, LogitsNeededError
from autogemm.ops.head.loss import Loss
from autogemm.runtime import stock

_RESHAPES = ("view", "reshape", "flatten")
_CAPPING = (operator.truediv, operator.mul, torch.tanh, "tanh")
_ON_LOGITS = (*_RESHAPES, *_CAPPING, "contiguous", "float", "to", operator.getitem)
_HARMLESS = (*_ON_LOGITS, "long", "size", operator.add, operator.sub, torch._C._nn.pad)


@dataclass(frozen=True)
class Head:
    chain: Sequence[Node]  # from the linear layer to the cross-entropy
    target: Node
    loss: Loss
    reduction: str

    @property
    def operands(self) -> list[Node]:
        """x, the weight and any bias."""
        return [cast(Node, each) for each in self.chain[0].args if each is not None]

    def rows(self, x: Any) -> Any:
        """Does to x what the chain does to the rows of the logits."""
        for node in self.chain:
            x = x[node.args[1]] if node.target is operator.getitem else x
            x = torch.flatten(x, 0, -2) if node.target in _RESHAPES else x
        return x

    def unfused(self) -> GraphModule:
        """The chain by itself, at the hinted sizes: a function of the operands and the target."""
        graph = Graph()
        known = {node: graph.placeholder(f"input{i}") for i, node in enumerate((*self.operands, self.target))}
        for node in self.chain:
            known[node] = graph.node_copy(node, lambda x: known.get(x) or hint(example(x)))
            known[node].meta = {}
        graph.output((known[self.chain[-1]],))
        return GraphModule({}, graph)

    def fuse(self) -> None:
        """With no calls of methods: on new nodes, they would keep the graph out of AOTAutograd's cache."""
        last = self.chain[-1]
        with last.graph.inserting_before(last):
            tracer = GraphAppendingTracer(last.graph)
            target, x, weight, *bias = (Proxy(node, tracer) for node in (self.target, *self.operands))
            value = tracer.create_proxy(
                "call_function",
                torch.ops.autogemm.linear_cross_entropy.default,
                (self.rows(x), weight, target, *bias),
                {"reduction": self.reduction, **self.loss._asdict()},
            )
            last.replace_all_uses_with(aten.to.dtype(value, example(last).dtype).node)
        for node in reversed(self.chain):
            last.graph.erase_node(node)


def example(node: Node) -> Any:
    """The fake tensor or symbol that Dynamo has for a node, if any."""
    return node.meta.get("example_value")


def meta_of(node: Node) -> Tensor:
    fake = example(node)
    return torch.empty([hint(size) for size in fake.shape], dtype=fake.dtype, device="meta")


def find(graph: Graph) -> Iterator[Head]:
    for last in graph.find_nodes(op="call_function", target=cross_entropy):
        if (chain := _chain(last)) and (head := _read(chain)):
            yield head


def _chain(last: Node) -> list[Node] | None:
    chain = [node := last]
    while node.target is not stock.linear:
        source = node.args[0] if node.args and (node is last or node.target in _ON_LOGITS) else None
        if not isinstance(source, Node) or len(source.users) > 1:
            return None
        chain.insert(0, node := source)
    while (node := node.next) is not last:
        if node.target not in _HARMLESS or "out" in node.kwargs:
            return None
    return chain


def _read(chain: Sequence[Node]) -> Head | None:
    first, last = chain[0], chain[-1]
    call: Any = normalize_function(cross_entropy, last.args, last.kwargs, normalize_to_only_use_kwargs=True)
    given, target = call.kwargs, call.kwargs["target"]
    if (
        first.kwargs
        or len(last.all_input_nodes) > 2
        or not all(map(_is_plain, (*first.all_input_nodes, target)))
    ):
        return None
    is_usual = given["size_average"] is given["reduce"] is None and example(target).dtype is torch.int64
    # A loss for each row would take a fourth GEMM, and could not win.
    if not is_usual or given["reduction"] == "none" or not 0 <= given["label_smoothing"] <= 1:
        return None
    logits = _deferred(chain[:-1])
    if logits is None or logits.ndim != 2 or logits.factor != 1:
        return None
    loss = Loss(given["ignore_index"], given["label_smoothing"], logits.cap)
    return Head(chain, target, loss, given["reduction"])


def _deferred(chain: Sequence[Node]) -> DeferredLogits | None:
    """What the chain makes of logits that are never computed; None if it needs their values."""
    x, weight, *bias = (meta_of(cast(Node, each)) for each in chain[0].args if each is not None)
    whole = example(chain[0])
    if whole.dtype not in checks.FLOATS or weight.dim() != 2 or (bias and bias[0].shape != weight.shape[:1]):
        return None
    logits = DeferredLogits(x.to(whole.dtype), weight, None, whole.dtype)
    for node in chain[1:]:
        fake, variables = example(node), list[Node]()
        map_arg((node.args[1:], node.kwargs), variables.append)
        if not all(
            node.target in _RESHAPES and isinstance(example(x), int | torch.SymInt) for x in variables
        ):
            return None
        if not (fake.dim() and same(fake.shape[-1], whole.shape[-1]) and fake.device == whole.device):
            return None
        step = getattr(DeferredLogits, node.target) if isinstance(node.target, str) else node.target
        args = (fake.dtype,) if node.target == "to" else node.args[1:]
        try:
            logits = step(logits, *map_arg(args, lambda x: hint(example(x))))
        except (LogitsNeededError, TypeError, IndexError):  # the latter for a spelling that it lacks
            return None
    return logits


def _is_plain(node: Node) -> bool:
    fake = example(node)
    return type(fake) is FakeTensor and fake.layout is torch.strided and None not in map(hint, fake.shape)
