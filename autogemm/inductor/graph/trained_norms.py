"""Finds, in Dynamo's graph, an RMSNorm before an MLP that is being trained, and puts its scale off.

A row's scale commutes with a product. Written after the MLP's first GEMMs, it leaves no step of either pass
that needs a whole row of the norm: the sum in its gradient moves to the GEMM that gives the gating's. Our
later pass then finds an epilogue for every step. Before attention, that sum would take a kernel of its own.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, GraphModule, Node, Proxy, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.proxy import GraphAppendingTracer

from autogemm.inductor.graph import norms
from autogemm.inductor.graph.dynamo import example, is_plain, meta_of
from autogemm.inductor.values import aten, same
from autogemm.runtime import stock

_MOST_STEPS = 16  # of a norm, of the gating after it, and of the residual before it
# Dynamo's graph may mutate tensors and switch modes. These do neither, and take no index.
_FUNCTIONS = ("chunk", "pow", "square", "mean", "rsqrt", "sigmoid", "tanh")  # which are methods too
_STEPS = (
    *("to", "float", "type_as", "contiguous", *_FUNCTIONS),
    *(getattr(torch, name) for name in _FUNCTIONS),
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.getitem),
    *(F.silu, F.gelu, F.relu, F.dropout, F.rms_norm, torch.rms_norm),
)


@dataclass(frozen=True)
class Block:
    """From the GEMM before a norm, if there is one, to the last of the MLP."""

    x: Node
    weight: Node
    eps: float
    norm: Sequence[Node]
    readers: Sequence[Node]  # the linear layers after the norm
    nodes: Sequence[Node]  # all of it, in order

    @property
    def inputs(self) -> list[Node]:
        return _inputs(self.nodes)

    def alone(self, is_put_off: bool) -> GraphModule:
        """A function of its inputs, which gives what the rest of the graph takes from it."""
        ends = [node for node in self.nodes if not node.users.keys() <= {*self.nodes}]
        graph, twins = _copy(self.nodes, ends)
        if is_put_off:
            norm, readers = ([twins[node] for node in nodes] for nodes in (self.norm, self.readers))
            Block(twins[self.x], twins[self.weight], self.eps, norm, readers, ()).put_off()
        for node in graph.nodes:
            if node.target is stock.linear and example(node) is not None:  # as autocast may have cast them
                with graph.inserting_before(node):
                    node.args = tuple(
                        x and graph.call_function(aten.to.dtype, (x, example(node).dtype)) for x in node.args
                    )
            node.meta = {}
        return GraphModule({}, graph)

    def put_off(self) -> None:
        """With no calls of methods: on new nodes, they would keep the graph out of AOTAutograd's cache."""
        graph, dtype = self.x.graph, example(self.readers[0]).dtype
        tracer = GraphAppendingTracer(graph)
        with graph.inserting_before(self.norm[-1]):
            # A copy even of fp32, since autograd saves it, and the graph may go on to change x.
            wide = aten._to_copy.default(Proxy(self.x, tracer), dtype=torch.float32)
            scale = torch.rsqrt(torch.mean(torch.pow(wide, 2), -1, True) + self.eps)
            weighted = aten.to.dtype(wide * Proxy(self.weight, tracer), dtype)
        for reader in self.readers:
            with graph.inserting_before(reader):
                weight, *bias = (Proxy(cast(Node, x), tracer) for x in reader.args[1:] if x is not None)
                product = stock.linear(weighted, aten.to.dtype(weight, dtype)) * scale
                reader.replace_all_uses_with(aten.to.dtype(sum(bias, product), dtype).node)
        for node in reversed([*self.norm, *self.readers]):
            graph.erase_node(node)


def find(graph: Graph) -> Iterator[Block]:
    """Each may be put off before the next is asked for."""
    for normed in dict.fromkeys(x.args[0] for x in list(graph.nodes) if _is_linear(x)):
        if isinstance(normed, Node) and normed.users and (block := _block(normed)):
            yield block


def _block(normed: Node) -> Block | None:
    readers = sorted(normed.users)
    if not all(_is_linear(x) and normed not in x.args[1:] and example(x).requires_grad for x in readers):
        return None
    if len({example(x).dtype for x in readers}) > 1 or example(readers[0]).dtype not in norms.UNSCALED_DTYPES:
        return None
    if not ((after := _up_to_linears(readers)) and (found := _norm_ending_in(normed))):
        return None
    x, weight, eps, norm = found
    node = norm[0]
    while node is not readers[-1]:
        if not (_is_step(node := node.next) or _is_linear(node) or node.op in ("placeholder", "get_attr")):
            return None
    nodes = sorted({*_back_to_a_linear(x), *norm, *readers, *after})
    return Block(x, weight, eps, norm, readers, nodes) if all(map(_is_float, _inputs(nodes))) else None


def _up_to_linears(starts: Sequence[Node]) -> list[Node] | None:
    """All that follows from these, if it is nothing but steps on the way to linear layers."""
    found = list(dict.fromkeys(user for node in starts for user in node.users))
    for node in found:
        if not _is_linear(node):
            if not _is_step(node) or len(found) > _MOST_STEPS:
                return None
            found += [user for user in node.users if user not in found]
    return found


def _back_to_a_linear(x: Node) -> list[Node]:
    """By way of the latest operand of each step, which for a residual is the branch."""
    path = [x]
    while _is_step(path[-1]) and len(path) < _MOST_STEPS:
        path.append(max(path[-1].all_input_nodes))
    return path if _is_linear(path[-1]) else []


def _norm_ending_in(end: Node) -> tuple[Node, Node, float, list[Node]] | None:
    """Its input, weight, epsilon and steps. Models spell it in many ways, so it is known in ATen's terms."""
    steps = [end]
    while len(steps) <= _MOST_STEPS and all(map(_is_step, steps)) and all(map(_is_float, _inputs(steps))):
        vectors = [node for node in _inputs(steps) if example(node).dim() == 1]
        if not (others := sorted({*_inputs(steps)} - {*vectors})):
            break
        is_closed = all(node.users.keys() <= {*steps} for node in steps[:-1])
        if (
            is_closed
            and len(vectors) == len(others) == 1
            and same(example(others[0]).shape, example(end).shape)
        ):
            traced = make_fx(GraphModule({}, _copy(steps, [end])[0]), select_decomp_table())
            graph = traced(*map(meta_of, _inputs(steps))).graph
            for node in graph.find_nodes(op="call_function", target=aten.add_.Scalar):
                node.target = aten.add.Scalar  # as AOTAutograd will make it
            norm = norms.match(graph.output_node().all_input_nodes[0])
            if norm and len(norm.factors) == 1 and {norm.x.op, norm.factors[0].op} == {"placeholder"}:
                return others[0], vectors[0], norm.eps, steps
        steps = sorted([others[-1], *steps])
    return None


def _copy(nodes: Sequence[Node], ends: Iterable[Node]) -> tuple[Graph, dict[Node, Node]]:
    """Alike for all layers of a model."""
    graph = Graph()
    twins = {node: graph.placeholder(f"input{i}") for i, node in enumerate(_inputs(nodes))}
    for node in nodes:
        args, kwargs = map_arg((node.args, node.kwargs), twins.__getitem__)
        twins[node] = graph.create_node(node.op, node.target, args, kwargs)
    for node, twin in twins.items():
        twin.meta["example_value"] = example(node)
    graph.output(tuple(twins[node] for node in ends))
    return graph, twins


def _inputs(nodes: Sequence[Node]) -> list[Node]:
    return list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in nodes))


def _is_linear(node: Node) -> bool:
    is_usual = node.target is stock.linear and not node.kwargs and all(map(_is_float, node.all_input_nodes))
    return is_usual and example(cast(Node, node.args[1])).dim() == 2


def _is_step(node: Node) -> bool:
    if node.op not in ("call_function", "call_method") or node.target not in _STEPS:
        return False
    others = [*node.args[1:], *node.kwargs.values()]
    if node.target == "to":
        return all(isinstance(each, torch.dtype) for each in others)
    if node.target is F.dropout:
        return others[:1] == [0] and not any(others[2:])
    return "out" not in node.kwargs and not (node.target in (F.silu, F.relu) and any(others))


def _is_float(node: Node) -> bool:
    return is_plain(node) and bool(example(node).is_floating_point())
