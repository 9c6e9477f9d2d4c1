"""How a server tunes: whole tables while it starts, and nothing after that, since no request may wait.

A start runs each GEMM at its largest size first, to see what memory that takes. A table goes up to there.
"""

from dataclasses import dataclass, replace

from autogemm import settings
from autogemm.problem.span import Span


@dataclass
class Server:
    captured: int  # the most tokens of a step that runs as a CUDA graph
    is_starting: bool = True
    is_tuned: bool = True  # no call of its start has gone without its table

    def table(self, met: Span) -> Span:
        """What to tune of a span, whose problem has the size that was met.

        A step that is too large to capture is bound by compute, where a plain GEMM ties with torch's.
        """
        problem, last = met.problem, min(met.last, getattr(met.problem, met.varies))
        is_plain = problem.op == "matmul" and problem.epilogue in ("", "acc + row0")
        if met.varies == "m" and is_plain and not (problem.weights or problem.parts):
            last = min(last, self.captured) if settings.mode() == "tune" else last
        return met if met.exact else replace(met, first=min(met.first, last), last=last)


server: Server | None = None  # that this process is
