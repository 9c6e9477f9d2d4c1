"""How a server tunes: whole tables while it starts, and nothing after that, since no request may wait.

A start runs each GEMM at its largest size first, to see what memory that takes. A table goes up to there.
"""

from dataclasses import dataclass, replace

from autogemm import settings
from autogemm.problem import Problem
from autogemm.problem.span import Span


@dataclass
class Server:
    captured: int  # the most tokens of a step that runs as a CUDA graph
    is_invariant: bool = False  # it promises the same bits in any batch, and at each start
    is_starting: bool = True
    is_measuring: bool = False  # its peak of memory, by which it will size its KV cache
    is_tuned: bool = True  # no call of its start has gone without its table

    def table(self, met: Span) -> Span:
        """What to tune of a span, whose problem has the size that was met."""
        last = min(met.last, getattr(met.problem, met.varies))
        if met.varies == "m" and settings.mode() == "tune" and self.passes_over(met.at(last)):
            last = self.captured
        return met if met.exact else replace(met, first=min(met.first, last), last=last)

    def passes_over(self, problem: Problem) -> bool:
        """A step that is too large to capture is bound by compute, where a plain GEMM ties with torch's."""
        is_plain = problem.op == "matmul" and problem.epilogue in ("", "acc + row0")
        may_tie = not (problem.weights or problem.parts or problem.batch_invariant)
        return is_plain and may_tie and problem.m > self.captured


server: Server | None = None  # that this process is


def must_be_tuned(problem: Problem) -> bool:
    """Strict mode asks for no more than a start would have tuned."""
    return settings.mode() == "strict" and not (server and server.passes_over(problem))
