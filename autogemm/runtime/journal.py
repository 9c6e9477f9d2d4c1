"""Each GEMM that this process has met, and who runs it."""

from collections import defaultdict
from dataclasses import dataclass

from autogemm.cache.results import Result
from autogemm.problem import Problem


@dataclass(frozen=True)
class Entry:
    problem: Problem
    runs: str  # a family and its kernel, "torch", or "inductor"
    speedup: float | None = None  # over torch, in the tuner's race
    reason: str = ""  # why no kernel of ours runs it


class Summary(tuple[Entry, ...]):
    """Prints as a table, in which values of M that share a fate share a row."""

    def __repr__(self) -> str:
        shared: dict[tuple[Problem, str, str], list[int]] = defaultdict(list)
        for entry in sorted(self, key=lambda e: (e.problem.n, e.problem.k, e.problem.m)):
            gain = f"{entry.speedup:.2f}×" if entry.speedup else entry.reason
            shared[entry.problem.with_m(1), entry.runs, gain].append(entry.problem.m)
        rows = [("problem", "runs on", "gain, or why not")] + [
            (f"{m[0]}{f'..{m[-1]}' if m[1:] else ''}{str(problem)[1:]}", runs, gain)
            for (problem, runs, gain), m in shared.items()
        ]
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{problem:{first}}  {runs:{second}}  {gain}" for problem, runs, gain in rows)


_MOST_ENTRIES = 1 << 12
_entries: dict[Problem, Entry] = {}


def summary() -> Summary:
    """For each GEMM so far: its `problem`, what `runs` it, and the `speedup` or the `reason`."""
    return Summary(list(_entries.values()))


def note(entry: Entry) -> None:
    """A GEMM has an entry for each range of sizes that it has met. Past the limit, the oldest goes."""
    _entries[entry.problem] = entry
    if len(_entries) > _MOST_ENTRIES:
        _entries.pop(next(iter(_entries)), None)


def why_torch(result: Result | None) -> str:
    if result is None:
        return "not tuned"
    if not result.winner.is_torch:
        return "the tuned kernel declined, or could not be loaded"
    return "no kernel beat it" if result.searched else f"tuned only at M={result.problem.m}"
