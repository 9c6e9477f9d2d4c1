"""Finds gated MLPs by what their forward does, since names can hide a clamp, a scale or a dropout."""

import copy
import operator
from typing import Any

from torch import fx, nn

from autogemm.integrations import activations
from autogemm.integrations.accelerated import layers
from autogemm.integrations.accelerated.layers import Plan


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def find(module: nn.Module) -> Plan | None:
    """Of a module that is exactly `down(activation(gate(x)) * up(x))`, in training and in evaluation."""
    if isinstance(module, layers.Gated):
        plan: Plan = vars(module)[layers.PLAN]
        return plan
    count = sum(isinstance(child, layers.Linear) for child in module.children())
    if not 1 <= count <= 3 or not 2 <= len(module._modules) <= 4 or layers.has_replaced_forward(module):
        return None
    first = _traced(module, False)
    return first if first and first == _traced(module, True) else None


def _traced(module: nn.Module, is_training: bool) -> Plan | None:
    twin = object.__new__(type(module))  # a forward may set attributes
    vars(twin).update({name: copy.copy(x) if isinstance(x, dict) else x for name, x in vars(module).items()})
    twin.training = is_training
    try:
        graph = _Tracer(autowrap_modules=()).trace(twin)  # type: ignore[arg-type]
    except Exception:  # whatever the model's own code makes of a proxy
        return None
    return _match(module, list(graph.nodes))


def _match(module: nn.Module, nodes: list[fx.Node]) -> Plan | None:
    x, down = nodes[0], nodes[-1].args[0]
    product = _argument(down)
    if not (_calls_child(down) and _calls(product, operator.mul)):
        return None
    for active, up in (product.args, product.args[::-1]):
        gate = _argument(active)
        if gate is None:
            continue
        activator = str(active.target) if _calls_child(active) else None
        activation = activations.name_of(module._modules[activator] if activator else active.target)
        used = {x, gate, up, active, product, down, nodes[-1]}
        if _are_halves(gate, up):
            used.add(gate.args[0])
            gate = up = gate.args[0].args[0]
            used.add(gate)
        elif gate.target == getattr(up, "target", None):
            continue
        if activation and all(_is_bare_linear(module, each, x) for each in (gate, up)) and used == set(nodes):
            return Plan(gate.target, up.target, str(down.target), activation, activator)  # type: ignore[union-attr]
    return None


def _argument(node: Any) -> Any:
    """The only one, if it is a node."""
    if not isinstance(node, fx.Node) or len(node.args) != 1 or node.kwargs.keys() - {"inplace"}:
        return None
    return node.args[0] if isinstance(node.args[0], fx.Node) else None


def _calls(node: Any, target: object) -> bool:
    return isinstance(node, fx.Node) and node.op in ("call_function", "call_method") and node.target == target


def _calls_child(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_module" and "." not in str(node.target)


def _are_halves(first: Any, second: Any) -> bool:
    if not (_calls(first, operator.getitem) and _calls(second, operator.getitem)):
        return False
    split = first.args[0]
    is_split = _calls(split, "chunk") and (*split.args[1:], *split.kwargs.values()) == (2, -1)
    return is_split and (first.args, second.args) == ((split, 0), (split, 1))


def _is_bare_linear(module: nn.Module, node: Any, x: fx.Node) -> bool:
    layer = module._modules[node.target] if _calls_child(node) and _argument(node) is x else None
    return isinstance(layer, layers.Linear) and layer.bias is None
