"""The operations of an epilogue, and their lowering to the primitives that code generators spell.

An operation with a `definition` needs nothing else: CUDA, CUTLASS, Triton and the reference all
expand it. One without is a primitive, spelled in templates/include/autogemm/math.cuh, in
templates/triton/math.py.j2 and in runtime/evaluate.py. CUDA has those of HEADWISE in common/head.cuh.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from autogemm.epilogue.expression import HEADWISE, Accumulator, Apply, Epilogue, Expr, call


@dataclass(frozen=True)
class Operation:
    arity: int
    definition: Callable[..., Expr] | None = None


def _gelu_tanh_gate(x: Expr) -> Expr:
    """(1 + tanh(u)) / 2 as sigmoid(2u), which keeps its precision in the negative tail."""
    scale = 2 * math.sqrt(2 / math.pi)
    return call("sigmoid", x * (scale + scale * 0.044715 * (x * x)))


def _gelu_tanh_slope(x: Expr) -> Expr:
    gate, scale = _gelu_tanh_gate(x), 2 * math.sqrt(2 / math.pi)
    return gate + x * gate * (1 - gate) * (scale + 3 * scale * 0.044715 * (x * x))


def _gelu_slope(x: Expr) -> Expr:
    return call("normal_cdf", x) + x * call("exp", -0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))


def _silu_slope(x: Expr) -> Expr:
    return call("sigmoid", x) * (1 + x * (1 - call("sigmoid", x)))


OPERATIONS = {
    "add": Operation(2),
    "sub": Operation(2),
    "mul": Operation(2),
    "div": Operation(2),
    "maximum": Operation(2),  # maximum and minimum propagate NaN, as torch's do
    "minimum": Operation(2),
    "neg": Operation(1),
    "abs": Operation(1),
    "exp": Operation(1),
    "rsqrt": Operation(1),
    "erf": Operation(1),
    "tanh": Operation(1),
    "sigmoid": Operation(1),
    "normal_cdf": Operation(1),
    "relu_grad": Operation(2),  # relu_grad(g, x) is 0 where x <= 0, and g elsewhere
    "bf16": Operation(1),  # casts round to that type and come back to fp32
    "fp16": Operation(1),
    "swap_pairs": Operation(
        1
    ),  # the value of the neighbour: columns 0 and 1 trade places, 2 and 3, and so on
    "swap_halves": Operation(2),  # the value half a head away
    "head_mean": Operation(2),
    "relu": Operation(1, lambda x: call("maximum", x, 0)),
    "gelu": Operation(1, lambda x: x * call("normal_cdf", x)),
    "gelu_tanh": Operation(1, lambda x: x * _gelu_tanh_gate(x)),
    "silu": Operation(1, lambda x: x * call("sigmoid", x)),
    "clamp": Operation(3, lambda x, low, high: call("minimum", call("maximum", x, low), high)),
    "gelu_grad": Operation(2, lambda g, x: g * _gelu_slope(x)),
    "gelu_tanh_grad": Operation(2, lambda g, x: g * _gelu_tanh_slope(x)),
    "silu_grad": Operation(2, lambda g, x: g * _silu_slope(x)),
}

# Each has a `<name>_grad(g, x)`.
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")


def vanishes(value: Expr) -> bool:
    """Whether it is sure to be 0 where the products are, for finite inputs."""

    def visit(node: Expr, args: tuple[bool, ...]) -> bool:
        if not isinstance(node, Apply):
            return isinstance(node, Accumulator)
        if node.op in ("add", "sub", "mul"):
            return any(args) if node.op == "mul" else all(args)
        keeps_zero = node.op in ("neg", "abs", "erf", "tanh", "bf16", "fp16", *ACTIVATIONS)
        return args[0] and (keeps_zero or node.op.endswith("_grad"))

    return value.fold(visit)


@dataclass(frozen=True)
class Statement:
    name: str
    op: str
    args: tuple[str, ...]

    @property
    def is_headwise(self) -> bool:
        return self.op in HEADWISE


@dataclass(frozen=True)
class Program:
    """Straight-line code. An argument is an earlier statement's name or a leaf of the expression."""

    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]


def lower(epilogue: Epilogue, spell: Callable[[Expr], str] = str) -> Program:
    """Expands definitions and computes each distinct value once. `spell` names the leaves.

    The outputs' forms and the width of a head are left to the caller, who has them in the epilogue.
    """
    names: dict[tuple[str, tuple[str, ...]], str] = {}

    def visit(node: Expr, args: tuple[str, ...]) -> str:
        if isinstance(node, _Named):
            return node.name
        if not isinstance(node, Apply):
            return spell(node)
        if definition := OPERATIONS[node.op].definition:
            return definition(*map(_Named, args)).fold(visit)
        return names.setdefault((node.op, args[:1] if node.op in HEADWISE else args), f"v{len(names)}")

    outputs = tuple(output.fold(visit) for output in epilogue.values)
    return Program(tuple(Statement(name, op, args) for (op, args), name in names.items()), outputs)


@dataclass(frozen=True)
class _Named(Expr):
    """An argument that is already lowered, so that nested definitions expand in linear time."""

    name: str
