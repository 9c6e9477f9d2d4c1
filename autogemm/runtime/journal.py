"""Each GEMM that this process has met, who runs it, and what that has bought."""

from collections import defaultdict
from dataclasses import dataclass, field

from autogemm.cache.results import Result, Trial
from autogemm.log import logger
from autogemm.problem import Problem


@dataclass(frozen=True)
class Entry:
    problem: Problem
    runs: str  # a family and its kernel, "torch", or "inductor"
    speedup: float | None = None  # over what would have run without autogemm, in a race
    reason: str = ""  # why no kernel of ours runs it


@dataclass
class Totals:
    saved_us: float = 0  # of the GPU's time, by each call's gain in its race
    tuning_seconds: float = 0  # for which the program has stood still
    pending: set[object] = field(default_factory=set)  # the cells that run untuned, and could gain


class Summary(tuple[Entry, ...]):
    """Prints as the totals, and a table in which values of M that share a fate share a row."""

    saved_seconds: float
    tuning_seconds: float
    pending: int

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
        whole = (
            f"{self.saved_seconds:.3f} s of GPU time saved, {self.tuning_seconds:.1f} s spent tuning, "
            f"{self.pending} ranges pending"
        )
        return "\n".join([whole, *(f"{name:{first}}  {runs:{second}}  {gain}" for name, runs, gain in rows)])


_TOO_DEAR = "in training, its kernel gains less than it costs the host"
_MOST_ENTRIES = 1 << 12
_entries: dict[Problem, Entry] = {}
totals = Totals()


def summary() -> Summary:
    """For each GEMM so far: its `problem`, what `runs` it, and the `speedup` or the `reason`.

    Its `saved_seconds`, `tuning_seconds` and `pending` are those of the whole process.
    """
    made = Summary(list(_entries.values()))
    made.saved_seconds, made.tuning_seconds = totals.saved_us / 1e6, totals.tuning_seconds
    made.pending = len(totals.pending)
    return made


def note(entry: Entry) -> Entry:
    """A GEMM has an entry for each range of sizes that it has met. Past the limit, the oldest goes."""
    _entries[entry.problem] = entry
    if len(_entries) > _MOST_ENTRIES:
        _entries.pop(next(iter(_entries)), None)
    return entry


def strike(entry: Entry | None) -> None:
    """Takes back an entry whose range something else now serves."""
    if entry and _entries.get(entry.problem) is entry:
        _entries.pop(entry.problem, None)


def note_choice(
    problem: Problem, result: Result | None, kernel: Trial | None, gain: float, was_tried: bool
) -> Entry:
    """`gain` is a fusion's over the compiler's own code, which is far faster than the tuner's rival."""
    if kernel is None:
        logger().info("%s runs on torch" if result else "%s is not tuned: torch runs it", problem)
        is_dear = result and result.is_finished and not (result.winner.is_torch or was_tried)
        return note(Entry(problem, "torch", reason=_TOO_DEAR if is_dear else why_torch(result)))
    runs = f"{kernel.family} {kernel.candidate}"
    if not (result and kernel.time_us):
        logger().info("%s runs on %s, until it is tuned", problem, runs)
        return note(Entry(problem, runs, reason="not yet timed"))
    logger().info("%s runs on %s, tuned at M=%d", problem, runs, result.problem.m)
    speedup = result.baseline_us / kernel.time_us if result.baseline_us else None
    return note(Entry(problem, runs, min(speedup, gain) if speedup and gain else speedup))


def saved_us(entry: Entry, result: Result | None, size: int) -> float:
    """By one call, as the race that was nearest to its size has it."""
    if not (entry.speedup and result and result.time_us):
        return 0
    nearest = min(result.probes, key=lambda probe: abs(probe.size - size), default=None)
    return (entry.speedup - 1) * ((nearest and nearest.kernel_us) or result.time_us)


def why_torch(result: Result | None) -> str:
    if result is None:
        return "not tuned"
    if not result.winner.is_torch:
        return "the tuned kernel declined, or could not be loaded"
    return "no kernel beat it" if result.searched else f"tuned only at M={result.problem.m}"
