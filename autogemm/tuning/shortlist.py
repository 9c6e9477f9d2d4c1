"""Chooses the few candidates that are worth building and timing."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from autogemm.kernel import Candidate, Kernel


@dataclass(frozen=True)
class Effort:
    """Counts are for each family."""

    fast_kernels: int
    slow_kernels: int  # to build; those that are built cost nothing, and are tried as well
    least: int  # tried however badly they rank against other families
    slack: float  # others must be estimated within this factor of the best of all families
    splits_per_kernel: int
    refined: int  # how many of the fastest have their run-time variants tried
    finalists: int


PRESETS = {
    "quick": Effort(
        fast_kernels=24, slow_kernels=0, least=1, slack=1.35, splits_per_kernel=3, refined=3, finalists=6
    ),
    "default": Effort(
        fast_kernels=32, slow_kernels=15, least=3, slack=1.45, splits_per_kernel=3, refined=4, finalists=6
    ),
    "full": Effort(
        fast_kernels=96, slow_kernels=48, least=8, slack=2.0, splits_per_kernel=5, refined=8, finalists=10
    ),
}
# With no GPU there is nothing to choose by, so a few show that the toolchain works.
BUILD_ONLY = Effort(
    fast_kernels=3, slow_kernels=3, least=3, slack=1, splits_per_kernel=1, refined=0, finalists=0
)

_LOOKED_AT = 400  # each costs a rendering and a look in the cache
_REUSED = 16
_NEAR_ENOUGH = 1.12  # built kernels that rank this close to a slow family's best spare it a build
_SAME_SORT_PENALTY = 0.02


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
    limit = best_us * effort.slack
    leaders = [
        c
        for rank, c in enumerate(leaders[:_LOOKED_AT])
        if rank < effort.least or estimates[c] <= limit or builds_slowly
    ]
    if builds_slowly:
        leaders = _spare_builds(leaders, estimates, limit, effort, is_built)
    else:
        leaders = [c for rank, c in enumerate(leaders) if rank < effort.fast_kernels or c.tiling is None]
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


def _spare_builds(
    leaders: list[Candidate],
    estimates: Mapping[Candidate, float],
    limit: float,
    effort: Effort,
    is_built: Callable[[Kernel], bool],
) -> list[Candidate]:
    family_best = min(estimates.values(), default=0)
    plausible = [c for c in leaders if estimates[c] <= family_best * max(effort.slack, _NEAR_ENOUGH)]
    built = [c for c in plausible if is_built(c.kernel)]
    near = sum(estimates[c] <= family_best * _NEAR_ENOUGH for c in built)
    if effort is not PRESETS["full"] and near >= effort.least:
        return built[:_REUSED]
    wanted = [c for rank, c in enumerate(leaders) if rank < effort.least or estimates[c] <= limit]
    return list(dict.fromkeys([*wanted[: effort.slow_kernels], *built[:_REUSED]]))
