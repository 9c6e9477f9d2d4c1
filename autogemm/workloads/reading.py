"""What a reader is given (the user's flags, and a place for notes and skipped rows), and what it gives."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autogemm.errors import InputError
from autogemm.problem import Problem
from autogemm.problem.formats import Packing
from autogemm.problem.span import Size, Span

Tokens = tuple[int, ...]  # one value of M, or the two ends of a range

_LINES_NAMED = 3


class UnservedError(InputError):
    """A sound row, for a GEMM that autogemm does not run. Rows are tallied by the message."""


class LineError(InputError):
    """A fault at a known line of the file."""

    def __init__(self, line: int, cause: object) -> None:
        super().__init__(f"line {line}: {cause}")


@dataclass(frozen=True)
class Row:
    """One GEMM where the file names it."""

    problem: Problem
    count: int = 1
    varies: Size | None = None  # from `first` up to the problem's own
    first: int = 1

    @classmethod
    def between(cls, ends: Sequence[Problem], count: int) -> "Row":
        """The row for a problem at each of its `Tokens`."""
        return cls(ends[-1], count, varies="m", first=ends[0].m) if ends[1:] else cls(ends[0], count)


@dataclass
class Workload:
    """The distinct problems, in the order that they are named, each with how often it runs."""

    counts: Counter[Problem] = field(default_factory=Counter)
    shapes: list[Problem] = field(default_factory=list)  # those that the command line names
    exact: set[Problem] = field(default_factory=set)  # those whose M was asked for, so no table serves them
    spans: list[Span] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)  # how many rows, for each reason
    notes: list[str] = field(default_factory=list)  # what was assumed


@dataclass
class Reading:
    tokens: tuple[Tokens, ...] = ()
    tp: int = 1
    defaults: Mapping[str, Any] = field(default_factory=dict)
    packing: Packing | None = None  # of --weights and --group-size
    has_group_size: bool = False
    file: Path = field(default_factory=Path)
    uses_tokens: bool = False
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set
    _skips: dict[str, list[int | None]] = field(default_factory=dict)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def title(self, number: int, line: str) -> None:
        """Notes that a line above the first row is passed over."""
        self.note(f"line {number} is taken for a title: {shown(line.strip())}")

    def take_tokens(self, why: str) -> tuple[Tokens, ...]:
        """The values of M, for a file that has none."""
        if not self.tokens:
            raise InputError(f"{why}; give the values of M, as in --tokens 1,16,512")
        self.uses_tokens = True
        return self.tokens

    def operand_dtype(self, name: str) -> str:
        """The dtype to tune for a recorded one. Only the flag tells whether fp32 may be TF32."""
        if name != "fp32":
            return name
        if self.defaults.get("dtype") == "tf32":
            return "tf32"
        self.note("fp32 is taken to run with TF32 off, as is torch's default; if it is on, pass --dtype tf32")
        return name

    @contextlib.contextmanager
    def row(self, line: int | None = None) -> Iterator[None]:
        """Around the work on one row: tallies it if it cannot be served, and puts its line on an error."""
        try:
            yield
        except UnservedError as reason:
            self._skips.setdefault(str(reason), []).append(line)
        except InputError as error:
            raise error if line is None else LineError(line, error) from None

    @property
    def skipped(self) -> dict[str, int]:
        return {reason + _where(lines): len(lines) for reason, lines in self._skips.items()}


@contextlib.contextmanager
def unserved(reason: str = "{}") -> Iterator[None]:
    """Skips the row if Problem refuses it, which is not the file's fault. `reason` is given the cause."""
    try:
        yield
    except InputError as error:
        raise UnservedError(reason.format(error)) from None


def _where(lines: list[int | None]) -> str:
    known = sorted({line for line in lines if line is not None})
    named = ", ".join(map(str, known[:_LINES_NAMED])) + (", ..." if len(known) > _LINES_NAMED else "")
    return f" (line{'s' if len(known) > 1 else ''} {named})" if known else ""


def shown(value: object) -> str:
    """A value from the file, fit for a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
