"""Finds activations and their gradients in decomposed arithmetic. The named ones make faster kernels.

torch, its autograd and each model spell them differently, so they are known by their values and not by
their form. That is sound for smooth expressions, and no other is tried.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping

from autogemm.epilogue import ACC, OPERATIONS, UP, Apply, Const, Expr, Scalar, call


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x)) if x > -700 else 0.0


_SMOOTH: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "exp": math.exp,
    "erf": math.erf,
    "tanh": math.tanh,
    "sigmoid": _sigmoid,
    "normal_cdf": lambda x: math.erfc(-x / math.sqrt(2)) / 2,
}
_CURVES = ("exp", "erf", "tanh", "sigmoid")
_NAMED = ("gelu", "gelu_tanh", "silu")

_X, _G = Scalar(-1), Scalar(-2)
_UNARY = [call(name, _X) for name in (*_NAMED, "sigmoid")]
_BINARY = [*(call(f"{name}_grad", _G, _X) for name in _NAMED), *(each * _G for each in _UNARY)]
_NEAR = (1.1, -0.6, 0.03, 2.3, -1.9, 3.7, -3.1, 6.5, -7, 20, -20)
_POINTS = [(x, 1.7 - 0.37 * step) for step, x in enumerate((*_NEAR, 300, -300))]
_TOLERANCE = 2e-7  # models round constants such as sqrt(2 / pi); the two GELUs differ by 5e-4
_TAIL_TOLERANCE = 1e-60  # far out they vanish, so that an added epsilon shows, however small


@functools.lru_cache(maxsize=256)
def recognise(expression: Expr) -> Expr:
    """An equal expression, with activations named, and the product first in each sum and product."""
    if not isinstance(expression, Apply):
        return expression
    expression = _as_named(expression) or expression
    args = [recognise(arg) for arg in expression.args]
    return Apply(expression.op, tuple(sorted(args, key=_rank) if expression.op in ("add", "mul") else args))


def _rank(expression: Expr) -> int:
    nodes = set(expression.walk())
    is_scalar = isinstance(expression, Scalar)  # as in addmm's `s0 * acc`
    return -1 if is_scalar else 0 if ACC in nodes else 1 if UP in nodes else 2


def _as_named(expression: Apply) -> Apply | None:
    uses = Counter(expression.walk())
    if not any(isinstance(node, Apply) and node.op in _CURVES for node in uses):
        return None
    for x in reversed([node for node in uses if node != expression and _varies(node)]):
        factors = list(dict.fromkeys(_parts_without(x, expression)))
        if len(factors) > 1:
            continue
        meanings = dict(zip((_X, _G), (x, *factors), strict=False))
        for form in _BINARY if factors else _UNARY:
            if _agree(expression, form, meanings):
                named = form.rewrite(lambda node, meanings=meanings: meanings.get(node, node))  # type: ignore[misc]
                return named if isinstance(named, Apply) else None
    return None


def _varies(expression: Expr) -> bool:
    return any(not isinstance(node, Apply | Const) for node in expression.walk())


def _parts_without(x: Expr, expression: Expr) -> list[Expr]:
    """The largest parts of the expression that vary, but not through x."""
    if x not in expression.walk():
        return [expression] if _varies(expression) else []
    if expression == x or not isinstance(expression, Apply):
        return []
    return [part for arg in expression.args for part in _parts_without(x, arg)]


def _agree(expression: Expr, form: Expr, meanings: Mapping[Scalar, Expr]) -> bool:
    try:
        for point in _POINTS:
            found = _value(expression, dict(zip(meanings.values(), point, strict=False)))
            wanted = _value(form, dict(zip(meanings, point, strict=False)))
            least = _TOLERANCE if point[0] in _NEAR else _TAIL_TOLERANCE
            if not math.isclose(found, wanted, rel_tol=_TOLERANCE, abs_tol=least):
                return False
    except (KeyError, ArithmeticError):
        return False
    return True


def _value(expression: Expr, known: Mapping[Expr, float]) -> float:
    """Raises KeyError at an operation that is not smooth."""
    if isinstance(expression, Const):
        return expression.value
    if not isinstance(expression, Apply) or expression in known:
        return known[expression]
    if definition := OPERATIONS[expression.op].definition:
        return _value(definition(*expression.args), known)
    return _SMOOTH[expression.op](*(_value(arg, known) for arg in expression.args))
