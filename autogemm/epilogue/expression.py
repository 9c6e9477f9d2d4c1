"""Immutable expressions over the accumulator. `str` gives the text that `parse` reads back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, KeysView
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar
from weakref import WeakValueDictionary

from autogemm.errors import InputError

# The room in autogemm_call, less two inputs for a scaled GEMM's scales.
MAX_OUTPUTS, MAX_INPUTS, MAX_SCALARS = 2, 6, 4

# How an input varies over the M×N output: along N, along M, along both, or not at all.
KINDS = ("row", "col", "full", "one")

_INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}

T = TypeVar("T")


def _infix(op: str) -> tuple[Callable[[Expr, Expr | float], Expr], Callable[[Expr, float], Expr]]:
    """The method of an arithmetic operator, and its reflection."""
    return lambda left, right: call(op, left, right), lambda right, left: call(op, left, right)


class Expr:
    """A value for each output element, computed in fp32.

    Its parts may be shared. Only `walk` and `str` go through a shared part once for each use.
    """

    args: tuple[Expr, ...] = ()  # only an Apply has any

    __add__, __radd__ = _infix("add")
    __sub__, __rsub__ = _infix("sub")
    __mul__, __rmul__ = _infix("mul")
    __truediv__, __rtruediv__ = _infix("div")

    @property
    def nodes(self) -> KeysView[Expr]:
        """The distinct nodes, arguments first."""
        return {self: None}.keys()

    def walk(self) -> Iterator[Expr]:
        """Every use of a node, arguments first."""
        return _arguments_first(self, lambda _: False)

    def fold(self, visit: Callable[[Expr, tuple[T, ...]], T]) -> T:
        """Calls `visit` once for each node, with what it gave for that node's arguments."""
        done: dict[int, T] = {}  # by identity, since 0.0 equals -0.0
        for node in _arguments_first(self, lambda node: id(node) in done):
            done[id(node)] = visit(node, tuple(done[id(arg)] for arg in node.args))
        return done[id(self)]

    def rewrite(self, rule: Callable[[Expr], Expr]) -> Expr:
        """This expression with `rule` applied to every node, arguments first."""
        return self.fold(lambda node, args: rule(Apply(node.op, args) if isinstance(node, Apply) else node))


def _arguments_first(root: Expr, is_done: Callable[[Expr], bool]) -> Iterator[Expr]:
    pending = [(root, False)]
    while pending:
        node, is_open = pending.pop()
        if is_open:
            yield node
        elif not is_done(node):
            pending += [(node, True), *((arg, False) for arg in reversed(node.args))]


@dataclass(frozen=True)
class Accumulator(Expr):
    name: str

    def __str__(self) -> str:
        return self.name


ACC = Accumulator("acc")
UP = Accumulator("up")  # the second product of a gated GEMM; ACC is then the gate


@dataclass(frozen=True)
class Const(Expr):
    """A number that is compiled into the kernel."""

    value: float

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Scalar(Expr):
    """A number that each call passes, such as alpha."""

    index: int

    def __str__(self) -> str:
        return f"s{self.index}"


@dataclass(frozen=True)
class Input(Expr):
    """A tensor that each call passes. With no dtype, it has the output's."""

    kind: str
    index: int
    dtype: str | None = None

    def __str__(self) -> str:
        return f"{self.kind}{self.index}" + (f"_{self.dtype}" if self.dtype else "")


_applications: WeakValueDictionary[tuple[object, ...], Apply] = WeakValueDictionary()
_applications_lock = threading.Lock()


@dataclass(frozen=True, eq=False, init=False)
class Apply(Expr):
    """Equal ones are the same object, so that comparing or hashing one never goes through its arguments."""

    op: str
    args: tuple[Expr, ...]

    def __new__(cls, op: str, args: tuple[Expr, ...]) -> Apply:
        vars(new := super().__new__(cls)).update(op=op, args=args)
        key = op, *(id(arg) if isinstance(arg, Apply) else repr(arg) for arg in args)  # 0.0 is not -0.0
        with _applications_lock:
            return _applications.setdefault(key, new)

    def __reduce__(self) -> tuple[object, ...]:
        return Apply, (self.op, self.args)

    @cached_property
    def nodes(self) -> KeysView[Expr]:
        found: dict[Expr, None] = {}
        for node in _arguments_first(self, found.__contains__):
            found[node] = None
        return found.keys()

    def __str__(self) -> str:
        if self.op not in _INFIX:
            return f"{self.op}({', '.join(map(str, self.args))})"
        sign, precedence = _INFIX[self.op]
        return f"{_grouped(self.args[0], precedence)} {sign} {_grouped(self.args[1], precedence + 1)}"


def _grouped(node: Expr, precedence: int) -> str:
    binds_loosely = isinstance(node, Apply) and node.op in _INFIX and _INFIX[node.op][1] < precedence
    return f"({node})" if binds_loosely else str(node)


def call(op: str, *args: Expr | float) -> Expr:
    return Apply(op, tuple(arg if isinstance(arg, Expr) else Const(float(arg)) for arg in args))


@dataclass(frozen=True)
class Epilogue:
    """One expression for each output. A second output keeps what a backward pass needs."""

    outputs: tuple[Expr, ...] = (ACC,)

    def __str__(self) -> str:
        return ", ".join(map(str, self.outputs))

    @cached_property
    def nodes(self) -> frozenset[Expr]:
        return frozenset(node for output in self.outputs for node in output.nodes)

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(sorted((n for n in self.nodes if isinstance(n, Input)), key=lambda n: n.index))

    @cached_property
    def scalar_count(self) -> int:
        return sum(isinstance(node, Scalar) for node in self.nodes)

    @property
    def is_identity(self) -> bool:
        return self.outputs == (ACC,)

    def rewrite(self, rule: Callable[[Expr], Expr]) -> Epilogue:
        return Epilogue(tuple(output.rewrite(rule) for output in self.outputs))

    def transposed(self) -> Epilogue:
        """The epilogue of the transposed product, in which rows and columns trade places."""
        flip = {"row": "col", "col": "row"}
        return self.rewrite(
            lambda n: replace(n, kind=flip.get(n.kind, n.kind)) if isinstance(n, Input) else n
        )

    def check(self) -> None:
        """Raises InputError unless a kernel's arguments can hold this epilogue."""
        scalars = sorted(node.index for node in self.nodes if isinstance(node, Scalar))
        inputs = [node.index for node in self.inputs]
        if not 1 <= len(self.outputs) <= MAX_OUTPUTS:
            raise InputError(f"an epilogue has one or two outputs, but '{self}' has {len(self.outputs)}")
        if ACC not in self.nodes:
            raise InputError(f"the epilogue '{self}' never uses the product; call it acc")
        for what, indices, limit in (("inputs", inputs, MAX_INPUTS), ("scalars", scalars, MAX_SCALARS)):
            if len(indices) > limit:
                raise InputError(f"an epilogue takes at most {limit} {what}, but '{self}' has {len(indices)}")
            if indices != list(range(len(indices))):
                raise InputError(f"number the {what} of the epilogue '{self}' from 0, each number once")
