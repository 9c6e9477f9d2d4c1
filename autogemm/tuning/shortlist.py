"""Chooses the few candidates that are worth building and timing."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from autogemm.kernel import Candidate, Kernel
from autogemm.settings import BRIEF


@dataclass(frozen=True)
class Effort:
    """How widely to search. Counts are for each family, and the defaults are those of the effort `quick`."""

    fast_kernels: int = 8
    slow_kernels: int = 0  # to build; those that are built are tried as well, unless they are long shots
    least: int = 1  # tried however badly they rank against other families
    slack: float = 1.07  # others must be estimated within this factor of the best of all families
    slack_us: float = 2.5  # and this much more, since the model knows least about latencies
    splits_per_kernel: int = 3
    refined: int = 4  # how many of the fastest have their run-time variants tried
    finalists: int = 6
    spares_builds: bool = True  # of a slow family, where built kernels rank nearly as well
    takes_long_shots: bool = False
    race_seconds: float = 0.25
    pool: int = 24  # kernels of a fast family, for a whole table
    entrants: int = 10  # of those, in each cell: a trial takes milliseconds
    cuts: int = 2  # how often a cell may be cut in two, where a kernel wins only a part

    def limit(self, best_us: float) -> float:
        return best_us * self.slack + self.slack_us

    def without_gpu(self) -> "Effort":
        """There is nothing to choose by, so a few kernels show that the toolchain works."""
        return Effort(3, min(3, self.slow_kernels), least=3, slack=1, slack_us=0, splits_per_kernel=1, pool=3)


GLANCE = "glance"  # no user's effort: the start of a quick search, which it leaves unfinished

PRESETS = {
    GLANCE: Effort(3, least=0, refined=1, finalists=3, cuts=0),
    BRIEF: Effort(4, least=0, refined=1, finalists=3, race_seconds=0.06, pool=12, entrants=6, cuts=1),
    "quick": Effort(),
    "default": Effort(48, 12, least=3, slack=1.2, slack_us=3, refined=5, pool=40, entrants=16, cuts=3),
    "full": Effort(
        128,
        24,
        least=8,
        slack=1.5,
        slack_us=5,
        splits_per_kernel=5,
        refined=8,
        finalists=10,
        spares_builds=False,
        takes_long_shots=True,
        pool=80,
        entrants=24,
        cuts=3,
    ),
}

_LOOKED_AT = 200  # each costs a rendering and a look in the cache
_REUSED = 16
_NEAR_ENOUGH = 1.12  # built kernels that rank this close to a slow family's best spare it a build
_OUTSIDERS_SHARE = 8  # a family whose best is not the best of all gets this many times fewer
_SAME_SORT_PENALTY = 0.01
_POOLED_FROM = 40  # candidates of each cell
_MERIT_SHARPNESS = 8  # a kernel that is estimated 9% behind the best has half its merit
_WORTH_A_BUILD = 0.15


def shortlist(
    estimates: Mapping[Candidate, float],
    best_us: float,
    effort: Effort,
    builds_slowly: bool,
    is_built: Callable[[Kernel], bool],
) -> list[Candidate]:
    """From one family's candidates, best first. `best_us` is the lowest estimate of any family."""
    options: dict[Kernel, list[Candidate]] = {}
    for candidate in sorted(estimates, key=estimates.__getitem__):
        options.setdefault(candidate.kernel, []).append(candidate)
    leaders = _diversified([candidates[0] for candidates in options.values()], estimates)
    limit, own_best_us = effort.limit(best_us), min(estimates.values(), default=0)
    wanted = [c for rank, c in enumerate(leaders) if rank < effort.least or estimates[c] <= limit]
    if builds_slowly:
        plausible = [c for c in leaders[:_LOOKED_AT] if estimates[c] <= effort.limit(own_best_us)]
        built = [c for c in plausible if is_built(c.kernel)]
        near = sum(estimates[c] <= own_best_us * _NEAR_ENOUGH for c in built)
        new = [] if effort.spares_builds and near >= effort.least else wanted[: effort.slow_kernels]
        leaders = list(dict.fromkeys([*new, *built[:_REUSED]]))
    else:
        count = effort.fast_kernels // (1 if own_best_us <= best_us else _OUTSIDERS_SHARE)
        leaders = [c for rank, c in enumerate(wanted) if rank < max(count, effort.least) or c.tiling is None]
    return [
        candidate
        for leader in leaders
        for candidate in options[leader.kernel][: effort.splits_per_kernel]
        if estimates[candidate] <= max(limit, estimates[leader])
    ]


def _diversified(ranked: Sequence[Candidate], estimates: Mapping[Candidate, float]) -> list[Candidate]:
    """The model errs alike on kernels of one sort, so each further one of a sort ranks a little lower."""
    seen: Counter[object] = Counter()
    scores = {}
    for candidate in ranked:
        t = candidate.tiling
        sort = t and (t.swapped, t.hides_epilogue, t.cluster, candidate.knobs.splits != 1)
        scores[candidate] = estimates[candidate] * (1 + _SAME_SORT_PENALTY * seen[sort])
        seen[sort] += 1
    return sorted(ranked, key=scores.__getitem__)


def pool(
    cells: Sequence[Mapping[Candidate, float]], count: int, is_built: Callable[[Kernel], bool]
) -> set[Kernel]:
    """Of one family: the kernels that are built or unranked, and `count` more that cover all cells best.

    Each cell wants a few that rank well, since the model's first choice is often not the fastest.
    """
    merits: dict[Kernel, dict[int, float]] = {}
    for index, estimates in enumerate(cells):
        ranked = sorted(estimates, key=estimates.__getitem__)[:_POOLED_FROM]
        best_us = min(filter(None, estimates.values()), default=0)
        for candidate in ranked:
            share = best_us / estimates[candidate] if estimates[candidate] else 1
            merits.setdefault(candidate.kernel, {}).setdefault(index, share**_MERIT_SHARPNESS)
    unranked = {
        candidate.kernel for estimates in cells for candidate in estimates if candidate.tiling is None
    }
    held: list[list[float]] = [[] for _ in cells]

    def worth(merits: Iterable[float]) -> float:
        return sum(merit / 2**rank for rank, merit in enumerate(sorted(merits, reverse=True)[:3]))

    def gain(kernel: Kernel) -> float:
        return sum(worth([*held[cell], merit]) - worth(held[cell]) for cell, merit in merits[kernel].items())

    def take(kernel: Kernel) -> Kernel:
        for cell, merit in merits.pop(kernel).items():
            held[cell].append(merit)
        return kernel

    chosen = {take(kernel) for kernel in list(merits) if kernel in unranked or is_built(kernel)}
    for _ in range(count):
        if merits and gain(best := max(merits, key=gain)) > _WORTH_A_BUILD:
            chosen.add(take(best))
    return chosen
