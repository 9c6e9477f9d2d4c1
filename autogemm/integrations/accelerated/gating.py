"""Finds gated MLPs by what their forward does, since names can hide a clamp, a scale or a dropout."""

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx, nn

from autogemm.integrations import activations

_OF_TORCH = {"chunk", "nn", "functional", "silu", "gelu", "relu"}


class Plan(NamedTuple):
    """The names of a gated MLP's children. Where gate and up are one layer, they are its halves."""

    gate: str
    up: str
    down: str
    activation: str
    activator: str | None  # the child that applies the activation, if one does


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def find(module: nn.Module, kind: Any, linear: type) -> Plan | None:
    """The plan of a module whose class, `kind`, computes exactly `down(activation(gate(x)) * up(x))`.

    The gate and the up are of the class `linear`.
    """
    count = sum(isinstance(child, linear) for child in module.children())
    if not 1 <= count <= 3 or not 2 <= len(module._modules) <= 4:
        return None
    twin = object.__new__(kind)  # a forward may set attributes
    vars(twin).update({name: copy.copy(x) if isinstance(x, dict) else x for name, x in vars(module).items()})
    try:
        graph = _Tracer(autowrap_modules=()).trace(twin)  # type: ignore[arg-type]
    except Exception:  # whatever the model's own code makes of a proxy
        return None
    plan = _match(module, list(graph.nodes))
    if plan is None or not _reads_only(kind.forward, {plan.gate, plan.up, plan.down, plan.activator}):
        return None
    layers: list[Any] = [module._modules[name] for name in (plan.gate, plan.up)]
    return plan if all(isinstance(layer, linear) and layer.bias is None for layer in layers) else None  # type: ignore[attr-defined]


def _reads_only(forward: Callable[..., Any], children: set[str | None]) -> bool:
    """Whether it names nothing but these children and torch's functions.

    A trace shows one way through a forward. One that reads anything else may take another at the next call.
    """
    code, known = forward.__code__, forward.__globals__

    def is_torchs(name: str) -> bool:
        if name not in known:
            return name in _OF_TORCH
        home = getattr(known[name], "__module__", None) or getattr(known[name], "__name__", "")
        return str(home).partition(".")[0] == "torch"

    has_inner_functions = any(isinstance(constant, type(code)) for constant in code.co_consts)
    names = set(code.co_names) - children
    return not (code.co_freevars or has_inner_functions) and all(map(is_torchs, names))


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
        if (
            activation
            and all(_calls_child(each) and _argument(each) is x for each in (gate, up))
            and used == set(nodes)
        ):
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
