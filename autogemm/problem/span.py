"""A problem of which one size varies, and the cells that such a size is cut into."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

from autogemm.problem.problem import MAX_SIZE, Problem

Size = Literal["m", "k", "batch"]
SIZES: tuple[Size, ...] = get_args(Size)

_FIRST_EDGES = (1, 8, 16, 32, 48, 64, 96, 128)
_COARSE_FROM = 2048  # here a tile's edge is a small step, and the steps that matter are those of waves
_USUAL_MOST = 16384
_USUAL_BYTES = 2 << 30


@dataclass(frozen=True)
class Span:
    """`problem` at each value of the size `varies`, from `first` to `last`."""

    problem: Problem
    varies: Size
    first: int
    last: int

    @classmethod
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

    def __str__(self) -> str:
        return f"{self.problem} at {self.varies.upper()} from {self.first} to {self.last}"


def cells(first: int, last: int) -> Iterator[tuple[int, int]]:
    """The first and last size of each cell that these sizes touch. Every cell ends at the edge of a tile."""
    for before, edge in itertools.pairwise(itertools.chain([0], _edges())):
        if before >= min(last, MAX_SIZE):
            return
        if edge >= first:
            yield before + 1, min(edge, MAX_SIZE)


def _edges() -> Iterator[int]:
    yield from _FIRST_EDGES
    for octave in (_FIRST_EDGES[-1] << shift for shift in itertools.count()):
        step = octave // (2 if octave >= _COARSE_FROM else 4)
        yield from range(octave + step, 2 * octave + 1, step)
