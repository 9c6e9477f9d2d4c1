"""Puts our kernels under torchao's weight-only linear layers, in a graph from Dynamo.

Such a weight's placeholder becomes two, for its packed words and row scales. Dynamo reuses a graph for any
layer that passes its guards, so each call looks up the packed form of the weights that it is given.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from autogemm.errors import InputError
from autogemm.inductor import tuning
from autogemm.log import logger, warn_once
from autogemm.ops import QuantizedWeight
from autogemm.ops.products import How
from autogemm.ops.quantized.layers import packed_linear
from autogemm.runtime import stock

Compiled = Callable[..., Any]

# By a weight's inner tensor: `Module.to` refuses to move one that has a weak reference of its own.
_packed = WeakIdKeyDictionary()


def compile_with(
    compiler: Callable[[GraphModule, Sequence[Any]], Compiled], graph: GraphModule, inputs: Sequence[Any]
) -> Compiled:
    placeholders = graph.graph.find_nodes(op="placeholder")
    taken = {
        place: weight
        for place, (node, value) in enumerate(zip(placeholders, inputs, strict=False))
        if _is_candidate(node, value) and (weight := _pack(value))
    }
    if not taken:
        return compiler(graph, inputs)
    changed = _copy(graph)
    placeholders = changed.graph.find_nodes(op="placeholder")
    fake_mode, examples = detect_fake_mode(inputs), list(inputs)
    assert fake_mode
    for place, weight in reversed(taken.items()):
        fakes = [fake_mode.from_tensor(x, static_shapes=True) for x in (weight.words, weight.row_scales)]
        _substitute(placeholders[place], fakes, weight)
        examples[place : place + 1] = fakes
    changed.recompile()
    compiled = compiler(changed, examples)
    expected = [(place, weight.how) for place, weight in reversed(taken.items())]

    def call(*args: Any) -> Any:
        substituted = list(args)
        for place, how in expected:
            weight = _pack(args[place])
            if weight is None or weight.how != how:
                warn_once(
                    "a graph runs uncompiled, for a weight of torchao's unlike the one it was built for"
                )
                return graph(*args)
            substituted[place : place + 1] = weight._buffers["words"], weight._buffers["row_scales"]
        return compiled(*substituted)

    return call


def _copy(graph: GraphModule) -> GraphModule:
    """Dynamo reads its own graph again afterwards. AOTAutograd needs its attributes."""
    twin = GraphModule(graph, copy.deepcopy(graph.graph))
    twin.meta.update(graph.meta)
    for name, value in vars(graph).items():
        vars(twin).setdefault(name, value)
    for old, new in zip(*(each.graph.find_nodes(op="placeholder") for each in (graph, twin)), strict=True):
        new._dynamo_source = getattr(old, "_dynamo_source", None)
    return twin


def _is_candidate(node: Node, value: object) -> bool:
    """A frozen parameter of torchao's, which is only ever the weight of a linear layer."""
    if not (type(value).__module__.startswith("torchao.") and isinstance(value, torch.nn.Parameter)):
        return False
    if value.dim() != 2 or value.requires_grad or not hasattr(value, "qdata") or not node.users:
        return False
    return bool(tuning.served_device(value.device)) and all(
        user.target is stock.linear and user.args[1:2] == (node,) and _example(user).dtype == value.dtype
        for user in node.users
    )


def _example(node: Node) -> Tensor:
    value: Tensor = node.meta["example_value"]
    return value


def _pack(weight: Any) -> QuantizedWeight | None:
    """Once for each weight, and again when it has been written to."""
    data = weight.qdata
    stamp = id(weight), _version(weight), _version(data)
    known: tuple[object, QuantizedWeight | None] | None = _packed.get(data)
    if known is None or known[0] != stamp:
        try:
            with torch.inference_mode(False), torch.autocast(data.device.type, enabled=False):
                known = stamp, QuantizedWeight.from_torchao(weight)
        except InputError as error:
            logger().info("a weight stays torchao's: %s", error)
            known = stamp, None
        _packed[data] = known
    return known[1]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _substitute(old: Node, fakes: Sequence[Tensor], weight: QuantizedWeight) -> None:
    graph = old.graph
    with graph.inserting_before(old):
        new = [graph.placeholder(f"{old.name}_{part}") for part in ("words", "row_scales")]
    for node, fake in zip(new, fakes, strict=True):
        # Static, so that CUDA graphs read it in place.
        node.meta.update(example_value=fake, tensor_dict={"_dynamo_static_input_type": "unguarded"})
        node._dynamo_source = None
    for user in list(old.users):
        x, _, bias = (*user.args, user.kwargs.get("bias"))[:3]
        user.target, user.args, user.kwargs = _linear, (x, *new, bias, weight.how, weight.dtype), {}
    graph.erase_node(old)


def _linear(
    x: Tensor, words: Tensor, row_scales: Tensor, bias: Tensor | None, how: How, dtype: torch.dtype
) -> Tensor:
    """The casts are autocast's."""
    bias = None if bias is None else bias.to(dtype)
    return packed_linear(x.to(dtype), words, row_scales, how, bias, None, None)
