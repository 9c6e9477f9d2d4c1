"""How a server tunes: whole tables while it starts, and nothing after that, since no request may wait.

A start runs each GEMM at its largest size first, to see what memory that takes. A table goes up to there.
That first call waits for the table, which the tuner has mostly made by then: it works during the compile.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from autogemm import settings
from autogemm.cache.results import Result, Trial
from autogemm.device import Device
from autogemm.problem import Problem
from autogemm.problem.span import Span


class Wanted(NamedTuple):
    table: Span  # its problem has the size of the call
    device: Device


@dataclass
class Server:
    captured: int  # the most tokens of a step that runs as a CUDA graph
    is_invariant: bool = False  # it promises the same bits in any batch, and at each start
    is_starting: bool = True
    is_measuring: bool = False  # its peak of memory, by which it will size its KV cache
    is_tuned: bool = True  # no call of its start has gone without its table
    is_sampling: bool = False  # its calls are races at a few sizes, which need no whole table
    heard: list[Wanted] | None = None

    @property
    def is_brief(self) -> bool:
        return not (settings.effort() or self.is_invariant)

    @contextlib.contextmanager
    def listening(self) -> Iterator[list[Wanted]]:
        """Within this, a call that would wait for its table notes it, and runs on torch."""
        self.heard = []
        try:
            yield self.heard
        finally:
            self.heard = None

    def table(self, met: Span) -> Span:
        """What to tune of a span, whose problem has the size that was met."""
        last = min(met.last, getattr(met.problem, met.varies))
        if met.varies == "m" and settings.mode() == "tune" and self.passes_over(met.at(last)):
            last = self.captured
        return met if met.exact else replace(met, first=min(met.first, last), last=last)

    def passes_over(self, problem: Problem) -> bool:
        """A step that is too large to capture is bound by compute, where a 16-bit GEMM ties with torch's."""
        is_plain = problem.op == "matmul" and problem.epilogue in ("", "acc + row0")
        may_tie = not (problem.weights or problem.scaling or problem.parts or problem.batch_invariant)
        return is_plain and may_tie and problem.m > self.captured


server: Server | None = None  # that this process is


class Heard:
    """The `ranges.Pending` of a call that was only noted. The first call after the listening looks again."""

    pick: Trial | None = None
    version = 0

    def __init__(self, span: Span, among: list[Wanted]) -> None:
        self.span, self._among = span, among

    def note(self, size: int, version: int, is_final: bool = False, calls: int = 1) -> bool:
        return server is not None and server.heard is self._among


def must_be_tuned(problem: Problem) -> bool:
    """Strict mode asks for no more than a start would have tuned."""
    return settings.mode() == "strict" and not (server and server.passes_over(problem))


def is_thorough_enough(result: Result) -> bool:
    """Whoever sets an effort gets more than a start's brief search."""
    return not (result.is_brief and settings.effort())


def wants_more_than(result: Result) -> bool:
    """Than the search that serves a call. A server will meet all the smaller sizes, and may lack any."""
    if not (server and server.is_starting):
        return False
    return not server.is_sampling or result.span.exact or not is_thorough_enough(result)
