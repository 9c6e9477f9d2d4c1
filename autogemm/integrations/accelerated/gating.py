"""Finds gated MLPs by what their forward does, since names can hide a clamp, a scale or a dropout."""

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx, nn

from autogemm.integrations import activations

_OF_TORCH = {"chunk", "nn", "functional", "silu", "gelu", "relu"}
_MOST_STEPS = 7  # the projection, its chunks, two halves, the activation, the product and down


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
    steps = nodes[1:-1]
    if len(steps) > _MOST_STEPS or not all(node.users and node.op != "placeholder" for node in steps):
        return None
    if any(node.op == "call_module" and node.target not in module._modules for node in steps):
        return None  # a grandchild
    match _tree(nodes[-1].args[0]):
        case ("call_module", down, ("call_function", operator.mul, first, second)):
            return _plan(module, first, second, down) or _plan(module, second, first, down)
    return None


def _plan(module: nn.Module, active: Any, up: Any, down: str) -> Plan | None:
    match active:
        case (op, applied, gate) if names := _projections(gate, up):
            activator = applied if op == "call_module" else None
            activation = activations.name_of(module._modules[activator] if activator else applied)
            return Plan(*names, down, activation, activator) if activation else None
    return None


def _projections(gate: Any, up: Any) -> tuple[str, str] | None:
    """The children that make the gate and the up of the input: two, or one whose halves they are."""
    match gate, up:
        case ("call_module", first, "input"), ("call_module", second, "input") if first != second:
            return first, second
        case (_, operator.getitem, ("call_method", "chunk", ("call_module", both, "input"), 2, -1), 0), _:
            return (both, both) if up == (*gate[:-1], 1) else None
    return None


def _tree(node: Any) -> Any:
    """A node as (op, target, *arguments), each a tree too. A node among its keywords matches nothing."""
    if not isinstance(node, fx.Node):
        return node
    if node.op == "placeholder":
        return "input"
    keywords = (x for name, x in node.kwargs.items() if name != "inplace")
    return node.op, node.target, *map(_tree, node.args), *keywords
