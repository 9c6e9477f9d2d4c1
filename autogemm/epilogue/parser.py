"""Reads an epilogue from steps, "bias,gelu", or from an expression, "gelu(acc + row0)"."""

import ast
import functools
import re

from autogemm import dtypes
from autogemm.epilogue.expression import (
    ACC,
    FORMS,
    KINDS,
    UP,
    Const,
    Epilogue,
    Expr,
    Input,
    Scalar,
    Width,
    call,
)
from autogemm.epilogue.operations import ACTIVATIONS, OPERATIONS
from autogemm.errors import InputError

_MAX_LENGTH = 2000
_MAX_DEPTH = 64  # reading, printing and evaluating an expression recurse
_FP32_MAX = 3.4028234663852886e38
_UNARY_STEPS = (*ACTIVATIONS, "sigmoid", "tanh")
_ADDED_STEPS = {"bias": "row", "residual": "full"}
_SIGNS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_CALLED = [name for name in (*OPERATIONS, *FORMS) if name not in _SIGNS.values()]
_TAKE_A_WIDTH = ("swap_halves", "head_mean")
_INPUT, _HEAD_INPUT = (
    re.compile(rf"({'|'.join(kinds)})([0-9])(?:_({'|'.join(dtypes.FLOATS)}))?") for kinds in (KINDS, ["head"])
)


@functools.lru_cache(maxsize=1024)
def parse(text: str, gated: bool = False) -> Epilogue:
    """In a gated GEMM, steps up to the activation apply to the gate, and later ones to the product."""
    text = text.strip().lower()
    if len(text) > _MAX_LENGTH:
        raise InputError(f"an epilogue has at most {_MAX_LENGTH} characters, not {len(text)}")
    epilogue = _expression(text) if re.search(r"\bacc\b|\(", text) else _steps(text, gated)
    epilogue.check()
    return epilogue


def _steps(text: str, gated: bool) -> Epilogue:
    steps = [step for step in re.split(r"[\s,+]+", text) if step not in ("", "none")]
    if len(steps) > 16:
        raise InputError(f"an epilogue has at most 16 steps, not {len(steps)}")
    if gated and not set(steps) & set(_UNARY_STEPS):
        steps.insert(steps.count("bias"), "silu")
    value: Expr = ACC
    inputs = 0
    for step in steps:
        if step in _ADDED_STEPS:
            value += Input(_ADDED_STEPS[step], inputs)
            inputs += 1
        elif step in _UNARY_STEPS:
            value = call(step, value)
            if gated:
                value, gated = value * UP, False
        else:
            known = ", ".join((*_ADDED_STEPS, *_UNARY_STEPS))
            raise InputError(f"unknown epilogue step {step!r}; the steps are {known}")
    return Epilogue((value,))


def _expression(text: str) -> Epilogue:
    try:
        tree = ast.parse(text, mode="eval").body
        if _depth(tree) > _MAX_DEPTH:
            raise InputError(f"an epilogue nests at most {_MAX_DEPTH} operations, one inside another")
        return Epilogue(tuple(map(_node, tree.elts if isinstance(tree, ast.Tuple) else [tree])))
    except InputError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(f"cannot read the epilogue {text!r}; write one such as 'gelu(acc + row0)'") from None


def _depth(node: ast.AST) -> int:
    return 1 + max(map(_depth, ast.iter_child_nodes(node)), default=0)


def _node(node: ast.expr) -> Expr:
    match node:
        case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
            return call(_SIGNS[type(sign)], _node(left), _node(right))
        case ast.UnaryOp(ast.USub(), operand):
            value = _node(operand)
            return Const(-value.value) if isinstance(value, Const) else call("neg", value)
        case ast.Constant(int() | float() as number) if abs(number) <= _FP32_MAX:
            return Const(float(number))
        case ast.Call(ast.Name(op), [value], []) if op in FORMS:
            return call(op, _node(value))
        case ast.Call(ast.Name(op), [value, ast.Constant(int() as width)], []) if op in _TAKE_A_WIDTH:
            return call(op, _node(value), Width(width))
        case ast.Call(ast.Name(op)) if op in _TAKE_A_WIDTH:
            raise InputError(f"{op} takes a value and the width of a head, as in {op}(acc, 128)")
        case ast.Call(ast.Name(op), args, []) if op in OPERATIONS:
            if len(args) != OPERATIONS[op].arity:
                raise InputError(f"{op} takes {OPERATIONS[op].arity} argument(s), not {len(args)}")
            return call(op, *map(_node, args))
        case ast.Name("acc"):
            return ACC
        case ast.Name("up"):
            return UP
        case ast.Name(name) if re.fullmatch(r"s[0-9]", name):
            return Scalar(int(name[1]))
        case ast.Name(name) if found := _INPUT.fullmatch(name):
            return Input(found[1], int(found[2]), found[3])
        case ast.Subscript(ast.Name(name), ast.Constant(int() as width)) if found := _HEAD_INPUT.fullmatch(
            name
        ):
            return Input(found[1], int(found[2]), found[3], width)
    raise InputError(
        f"an epilogue cannot hold {ast.unparse(node)!r}; it has acc, up, numbers, s0, row0, col0, full0, "
        f"one0, head0[128], + - * / and {', '.join(_CALLED)}"
    )
