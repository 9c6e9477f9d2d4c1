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
MAX_OUTPUTS, MAX_INPUTS, MAX_SCALARS = 4, 6, 4

# How an input varies over the M×N output: along N, along M, along both, or not at all.
KINDS = ("row", "col", "full", "one")

# What may stand around a whole output but the first: it is kept in fp32, or each row or column is summed.
SUMS = ("row_sum", "col_sum")
FORMS = ("fp32", *SUMS)

# These read other columns of a head, which is a run of so many. Those that need its width take it last.
HEADWISE = ("swap_pairs", "swap_halves", "head_mean")
HEAD_WIDTHS = (16, 32, 64, 128, 256)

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
class Width(Expr):
    """The columns of a head."""

    columns: int

    def __str__(self) -> str:
        return str(self.columns)


@dataclass(frozen=True)
class Input(Expr):
    """A tensor that each call passes. With no dtype, it has the output's.

    One of the kind "head" has `width` columns for each row, which every head reads alike.
    """

    kind: str
    index: int
    dtype: str | None = None
    width: int = 0

    @property
    def name(self) -> str:
        return f"{self.kind}{self.index}" + (f"_{self.dtype}" if self.dtype else "")

    def __str__(self) -> str:
        return self.name + (f"[{self.width}]" if self.width else "")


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
    """One expression for each output. Further ones keep what a backward pass or the next GEMM needs."""

    outputs: tuple[Expr, ...] = (ACC,)

    def __str__(self) -> str:
        return ", ".join(map(str, self.outputs))

    @cached_property
    def nodes(self) -> frozenset[Expr]:
        return frozenset(node for output in self.outputs for node in output.nodes)

    @cached_property
    def forms(self) -> tuple[str, ...]:
        """For each output, the one of FORMS that stands around it, or ""."""
        return tuple(x.op if isinstance(x, Apply) and x.op in FORMS else "" for x in self.outputs)

    @cached_property
    def values(self) -> tuple[Expr, ...]:
        """The outputs without their forms: a value for each element of the product."""
        return tuple(x.args[0] if form else x for x, form in zip(self.outputs, self.forms, strict=True))

    @cached_property
    def head(self) -> int:
        """The width of the runs of columns that depend on each other or share an input; 0 if none do."""
        pairs = any(isinstance(node, Apply) and node.op == "swap_pairs" for node in self.nodes)
        return max(self._widths, default=2 * pairs)

    @property
    def _widths(self) -> set[int]:
        of_inputs = (x.width for x in self.inputs if x.kind == "head")
        return {*of_inputs, *(node.columns for node in self.nodes if isinstance(node, Width))}

    @property
    def has_sums(self) -> bool:
        return any(form in SUMS for form in self.forms)

    @property
    def is_extended(self) -> bool:
        """Whether it is more than one or two like matrices, of which each element needs only its own sum."""
        return len(self.outputs) > 2 or self.needs_one_matrix

    @property
    def needs_one_matrix(self) -> bool:
        """Whether it has forms or heads, which take one row-major output with no batch and no groups."""
        return any(self.forms) or self.head > 0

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
            raise InputError(
                f"an epilogue has 1 to {MAX_OUTPUTS} outputs, but '{self}' has {len(self.outputs)}"
            )
        inner = Epilogue(self.values).nodes
        if self.forms[0] or any(isinstance(node, Apply) and node.op in FORMS for node in inner):
            raise InputError(
                f"{', '.join(FORMS)} stand only around a whole output, and not the first: '{self}'"
            )
        if len(self._widths) > 1 or not self._widths <= {*HEAD_WIDTHS}:
            raise InputError(
                f"an epilogue's heads have one width, from {HEAD_WIDTHS}, unlike those of '{self}'"
            )
        if ACC not in self.nodes:
            raise InputError(f"the epilogue '{self}' never uses the product; call it acc")
        for what, indices, limit in (("inputs", inputs, MAX_INPUTS), ("scalars", scalars, MAX_SCALARS)):
            if len(indices) > limit:
                raise InputError(f"an epilogue takes at most {limit} {what}, but '{self}' has {len(indices)}")
            if indices != list(range(len(indices))):
                raise InputError(f"number the {what} of the epilogue '{self}' from 0, each number once")
