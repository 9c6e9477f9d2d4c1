"""Finds activations and their gradients in decomposed arithmetic. The named ones make faster kernels.

torch, its autograd and each model spell them differently, so they are known by their values and not by
their form. That is sound for smooth expressions, and no other is tried.
"""

import functools
import math

import torch
from torch.utils._python_dispatch import _disable_current_modes

from autogemm.epilogue import ACC, UP, Apply, Const, Epilogue, Expr, Scalar, call
from autogemm.runtime.evaluate import evaluate

_CURVES = ("exp", "erf", "tanh", "sigmoid")
_NAMED = ("gelu", "gelu_tanh", "silu")
_SMOOTH = {"add", "sub", "mul", "div", "neg", "normal_cdf", *_CURVES, *_NAMED, *(f"{x}_grad" for x in _NAMED)}

_X, _G = Scalar(-1), Scalar(-2)
_UNARY = [call(name, _X) for name in (*_NAMED, "sigmoid")]
_BINARY = [*(call(f"{name}_grad", _G, _X) for name in _NAMED), *(each * _G for each in _UNARY)]
_NEAR = (1.1, -0.6, 0.03, 2.3, -1.9, 3.7, -3.1, 6.5, -7, 20, -20)
_POINTS = [(x, 1.7 - 0.37 * step) for step, x in enumerate((*_NEAR, 300, -300))]
_TOLERANCE = 2e-7  # models round constants such as sqrt(2 / pi); the two GELUs differ by 5e-4
_TAIL_TOLERANCE = 1e-60  # far out they vanish, so that an added epsilon shows, however small
_MOST_DISTANCE = 12  # in operations, from an activation to the nearest use of its argument


@functools.lru_cache(maxsize=1024)
def recognise(expression: Expr) -> Expr:
    """An equal expression, with activations named, and the product first in each sum and product."""
    expression = _as_named(expression) or expression
    if not isinstance(expression, Apply):
        return expression
    args = [recognise(arg) for arg in expression.args]
    return Apply(expression.op, tuple(sorted(args, key=_rank) if expression.op in ("add", "mul") else args))


def _rank(expression: Expr) -> int:
    nodes = expression.nodes
    is_scalar = isinstance(expression, Scalar)  # as in addmm's `s0 * acc`
    return -1 if is_scalar else 0 if ACC in nodes else 1 if UP in nodes else 2


def _as_named(expression: Expr) -> Expr | None:
    if not any(isinstance(node, Apply) and node.op in _CURVES for node in expression.nodes):
        return None
    for x in _candidates(expression):
        factors = _parts_without(x, expression)
        if factors is not None and len(factors) <= 1 and (named := _named_form(expression, (x, *factors))):
            return named
    return None


def _candidates(expression: Expr) -> list[Expr]:
    """What the expression may be an activation of, the outermost first."""
    near: set[Expr] = set()
    level: set[Expr] = {expression}
    for _ in range(_MOST_DISTANCE):
        level = {arg for node in level for arg in node.args} - near
        near |= level
    return [node for node in expression.nodes if node in near and _varies(node)][::-1]


def _varies(expression: Expr) -> bool:
    return any(not isinstance(node, Apply | Const) for node in expression.nodes)


def _parts_without(x: Expr, expression: Expr) -> set[Expr] | None:
    """The largest parts of the expression that vary, but not through x. None if it is not smooth in x."""
    parts, seen, pending = set(), {x}, [expression]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if isinstance(node, Apply) and x in node.nodes:
                if node.op not in _SMOOTH:
                    return None
                pending += node.args
            elif _varies(node):
                parts.add(node)
    return parts


def _named_form(expression: Expr, variables: tuple[Expr, ...]) -> Expr | None:
    """The form that has the same values, as a function of x or of x and a factor."""
    found, forms = _values(expression, variables), _UNARY if len(variables) == 1 else _BINARY
    form = next((form for form in forms if all(map(_is_close, _POINTS, found, _values(form)))), None)
    meanings: dict[Expr, Expr] = dict(zip((_X, _G), variables, strict=False))
    return form and form.rewrite(lambda node: meanings.get(node, node))


def _is_close(point: tuple[float, float], first: float, second: float) -> bool:
    least = _TOLERANCE if point[0] in _NEAR else _TAIL_TOLERANCE
    return math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=least)


@functools.lru_cache(maxsize=1024)
def _values(expression: Expr, variables: tuple[Expr, ...] = (_X, _G)) -> list[float]:
    """At each of the points."""
    with _disable_current_modes():  # a compiler's tensors are fake
        known = zip(variables, torch.tensor(_POINTS, dtype=torch.float64, device="cpu").T, strict=False)
        return evaluate(Epilogue((expression,)), dict(known), (), ())[0].tolist()
