"""Chooses the kernels for each span, and starts their builds."""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from autogemm.cache import binaries
from autogemm.cache.results import Trial
from autogemm.compiler.builder import Builder, Outcome
from autogemm.device import Device
from autogemm.errors import InputError, ToolchainError
from autogemm.families import BaseFamily, Family
from autogemm.kernel import Candidate, Failure, Kernel, Source
from autogemm.log import warn_once
from autogemm.problem import Problem
from autogemm.problem.span import Span
from autogemm.tuning.cost import estimate_us
from autogemm.tuning.shortlist import Effort, pool, shortlist

Builds = Mapping[Kernel, Future[Outcome] | None]  # a library's kernel needs none

_PLAUSIBLE = 1.4  # times the best estimate in a cell
_LONG_US = 200  # beyond, trials are dear, and the best few differ by less than a screening can tell


def pending(builds: Iterable[Future[Outcome] | None]) -> set[Future[Outcome]]:
    return {build for build in builds if build and not build.done()}


def untimed(candidate: Candidate, builds: Builds) -> Trial:
    """A candidate's trial, with its binary or the failure of its build. Waits for that build."""
    built = build.result() if (build := builds[candidate.kernel]) else None
    if isinstance(built, Failure):
        return Trial(candidate, failure=built)
    return Trial(candidate, built.key if built else None)


@dataclass(frozen=True)
class Plan:
    """The kernels that are built for a span."""

    device: Device
    families: Mapping[str, BaseFamily]
    builds: Builds
    effort: Effort
    chosen: Mapping[Problem, Sequence[Candidate]]  # at the last size of each cell, best first

    def at(self, problem: Problem) -> Sequence[Candidate]:
        """The candidates to try at one size."""
        if problem in self.chosen or not self.builds:
            return self.chosen.get(problem, ())
        offered = (c for family in self.families.values() for c in family.offers(problem, self.device))
        estimates = {c: estimate_us(problem, self.device, c) for c in offered if c.kernel in self.builds}
        return _entrants(estimates, self.effort)


def _entrants(estimates: Mapping[Candidate, float], effort: Effort) -> list[Candidate]:
    """The model errs most between families, so a wider search has the best of each."""
    ranked = sorted(estimates, key=estimates.__getitem__)
    unknown, known = ([c for c in ranked if bool(c.tiling) is has_tiling] for has_tiling in (False, True))
    count = effort.entrants // (2 if known and estimates[known[0]] > _LONG_US else 1)
    near = [c for c in known[:count] if estimates[c] <= _PLAUSIBLE * estimates[known[0]]]
    leaders = {c.kernel.family: c for c in reversed(known)}.values() if effort.least > 1 else ()
    return list(dict.fromkeys([*unknown, *near, *leaders]))


class Planner:
    def __init__(self, device: Device, families: Mapping[str, BaseFamily], builder: Builder) -> None:
        self._device, self._families, self._builder = device, families, builder
        self._promised: set[Kernel] = set()  # on an earlier shortlist, and so as good as built
        self._source = functools.cache(self._render)
        self._is_stored = functools.cache(lambda kernel: binaries.is_present(self._key(kernel)))
        self._estimates = functools.lru_cache(64)(self._estimate)
        self.missing: dict[str, ToolchainError] = {}

    def plan(self, requests: Sequence[Sequence[Span]], effort: Effort) -> list[Plan]:
        """A plan for each list of a span's cells. The kernels of plans that are made together share files."""
        choices = [self._choose(cells, effort) for cells in requests]
        kernels = [[c.kernel for chosen in choice.values() for c in chosen] for choice in choices]
        sources = {kernel: source for each in kernels for kernel in each if (source := self._source(kernel))}
        builds = dict(zip(sources, self._builder.submit(sources.values()), strict=True))
        families = {name: family for name, family in self._families.items() if name not in self.missing}
        return [
            Plan(self._device, families, {kernel: builds.get(kernel) for kernel in own}, effort, choice)
            for own, choice in zip(kernels, choices, strict=True)
        ]

    def _choose(self, cells: Sequence[Span], effort: Effort) -> dict[Problem, list[Candidate]]:
        """One cell has a shortlist of its own. Several share a pool, so that a table needs few builds."""
        problems = [cell.at(cell.last) for cell in cells]
        chosen = [self._shortlist(problems[0], effort)] if len(cells) == 1 else self._pool(problems, effort)
        self._promised.update(candidate.kernel for each in chosen for candidate in each)
        return dict(zip(problems, chosen, strict=True))

    def _pool(self, problems: Sequence[Problem], effort: Effort) -> list[list[Candidate]]:
        cells, kernels = [self._contenders(problem, effort) for problem in problems], set()
        families = {name: self._families[name] for cell in cells for name in cell}
        for name, family in families.items():
            count, is_free = (
                (effort.slow_kernels, self._is_built)
                if family.builds_slowly
                else (effort.pool, self._promised.__contains__)
            )
            kernels |= pool([cell.get(name, {}) for cell in cells], count, is_free)

        def among(chosen: Container[Kernel]) -> list[dict[Candidate, float]]:
            return [
                {c: us for each in cell.values() for c, us in each.items() if c.kernel in chosen}
                for cell in cells
            ]

        wanted = {c.kernel for cell in among(kernels) for c in _entrants(cell, effort)}
        return [_entrants(cell, effort) for cell in among(wanted)]

    def _shortlist(self, problem: Problem, effort: Effort) -> list[Candidate]:
        estimates = self._contenders(problem, effort)
        best_us = min((us for family in estimates.values() for us in family.values() if us), default=0)
        chosen: list[Candidate] = []
        for name, family in estimates.items():
            chosen += shortlist(family, best_us, effort, self._families[name].builds_slowly, self._is_built)
        return sorted(chosen, key=lambda candidate: estimates[candidate.kernel.family][candidate])

    def _contenders(self, problem: Problem, effort: Effort) -> dict[str, dict[Candidate, float]]:
        """The estimates by family, without those that lose to another family that is among them."""
        estimates = self._estimates(problem)
        slow = [] if effort.takes_long_shots else [x for x in estimates if self._families[x].builds_slowly]
        kept = {x: {c: us for c, us in estimates[x].items() if c.loses_to not in estimates} for x in slow}
        return estimates | kept

    def _estimate(self, problem: Problem) -> dict[str, dict[Candidate, float]]:
        """A family whose tools are missing is left out, with a warning."""
        estimates = {}
        for name, family in self._families.items():
            if name in self.missing:
                continue
            try:
                if candidates := family.offers(problem, self._device):
                    if (named := candidates[0].kernel.family) != name:
                        raise InputError(f"a Kernel of the family {name} must name it, and not {named!r}")
                    self._key(candidates[0].kernel)  # raises without its compiler
                    estimates[name] = {c: estimate_us(problem, self._device, c) for c in candidates}
            except ToolchainError as error:
                self.missing[name] = error
                warn_once(f"the {name} family is left out: {error}")
        return estimates

    def _render(self, kernel: Kernel) -> Source | None:
        family = self._families[kernel.family]
        return family.source(kernel) if isinstance(family, Family) else None

    def _key(self, kernel: Kernel) -> str | None:
        source = self._source(kernel)
        return self._builder.key(source) if source else None

    def _is_built(self, kernel: Kernel) -> bool:
        return kernel in self._promised or self._is_stored(kernel)
