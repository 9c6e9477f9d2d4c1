"""Which sizes of a problem vary, spans of such a size, and the cells that it is cut into."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

from autogemm.problem.problem import MAX_SIZE, Problem

Size = Literal["m", "k", "batch"]
SIZES: tuple[Size, ...] = get_args(Size)
Ends = tuple[int, int]  # the first and the last

_FIRST_EDGES = (1, 8, 16, 32, 48, 64, 96, 128)
_COARSE_FROM = 2048  # here a tile's edge is a small step, and the steps that matter are those of waves
_USUAL_MOST = 16384
_USUAL_BYTES = 2 << 30


def varying_sizes(problem: Problem) -> tuple[Size, ...]:
    """The sizes that may change from call to call of one layer. The first counts its tokens.

    A weight's gradient sums over the tokens, so there another M is another layer.
    """
    tokens: Size = "k" if problem.signature.has_tokens_along_k else "m"
    return (tokens, "batch") if problem.batch > 1 and not problem.signature.grouped else (tokens,)


@dataclass(frozen=True)
class Span:
    """`problem` at each value of the size `varies`, from `first` to `last`: what a tune is asked for."""

    problem: Problem
    varies: Size
    first: int
    last: int
    exact: bool = False  # it is one size, which gets a search of its own and is not widened to its cell

    @classmethod
    def exactly(cls, problem: Problem) -> Span:
        return cls(problem, "m", problem.m, problem.m, exact=True)

    @classmethod
    @functools.lru_cache(256)
    def open_ended(cls, problem: Problem, varies: Size, most_tokens: int | None) -> Span:
        """As far as programs usually go, short of operands that would crowd a model off its GPU."""
        seen = cls(problem, varies, 1, getattr(problem, varies))
        if most_tokens and varies != "batch":
            return replace(seen, last=most_tokens)
        most = 4 * seen.last if varies == "batch" else max(_USUAL_MOST, 2 * seen.last)
        room = max(_USUAL_BYTES, 2 * problem.bytes_moved)
        fitting = (last for _, last in cells(seen.last, most) if seen.at(last).bytes_moved <= room)
        return replace(seen, last=max(fitting, default=seen.last))

    def at(self, size: int) -> Problem:
        """With the alignment that `problem` has."""
        return self.problem.resized(**{self.varies: size})

    def in_mode(self) -> Span:
        """As a call would pose it under the present settings."""
        return replace(self, problem=self.problem.in_mode())

    def cells(self) -> list[Span]:
        """The parts that are searched one at a time."""
        whole = cells(self.first, self.last)
        return [self] if self.exact else [replace(self, first=first, last=last) for first, last in whole]

    def __str__(self) -> str:
        sizes = "" if self.exact else f" at {self.varies.upper()} from {self.first} to {self.last}"
        return f"{self.problem}{sizes}"


def cells(first: int, last: int) -> Iterator[Ends]:
    """The first and last size of each cell that these sizes touch. Every cell ends at the edge of a tile."""
    for before, edge in itertools.pairwise(itertools.chain([0], _edges())):
        if before >= min(last, MAX_SIZE):
            return
        if edge >= first:
            yield before + 1, min(edge, MAX_SIZE)


def octaves(some: Iterable[Span]) -> list[Span]:
    """Joins neighbouring cells, short of each power of two."""
    joined: list[Span] = []
    for cell in some:
        if joined and (end := joined[-1].last) == cell.first - 1 and end.bit_count() > 1:
            cell = replace(cell, first=joined.pop().first)
        joined.append(cell)
    return joined


def _edges() -> Iterator[int]:
    yield from _FIRST_EDGES
    for octave in (_FIRST_EDGES[-1] << shift for shift in itertools.count()):
        step = octave // (2 if octave >= _COARSE_FROM else 4)
        yield from range(octave + step, 2 * octave + 1, step)
