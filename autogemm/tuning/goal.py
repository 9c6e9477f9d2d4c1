"""Which stored results a tune can keep, and what it still has to search."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from autogemm.cache import binaries, store
from autogemm.cache.results import Result
from autogemm.device import Device
from autogemm.problem import Problem
from autogemm.problem.span import Span, octaves
from autogemm.settings import BRIEF, DEPTHS
from autogemm.tuning import toolchain
from autogemm.tuning.shortlist import GLANCE


@dataclass(frozen=True)
class Goal:
    """What a tune is for: to have searched these families at this effort, with the tools now installed."""

    device: Device
    families: Collection[str]
    effort: str
    tools: Mapping[str, str | None]

    def undone(self, span: Span) -> list[Span]:
        """The cells of `span` that are missing, stale, without their binary or from a narrower search.

        A brief search takes an octave at a time. Such a range is replaced whole, even beyond the span.
        """
        stored = store.ranges(self.device.model, span)
        lacking = [
            cell
            for part in store.undivided(span, stored)
            for cell in store.lacking(part, stored, lambda x: self._is_met_by(self._still_good(x)))
        ]
        return octaves(lacking) if self.effort == BRIEF else lacking

    def searched(self, before: Mapping[str, str]) -> dict[str, str]:
        """The effort that each family has had, once a search for this goal is complete."""
        names = () if self.effort == GLANCE else self.families
        return {**before, **{x: max(self.effort, before.get(x, BRIEF), key=DEPTHS.index) for x in names}}

    def blank(self, problem: Problem) -> Result:
        return Result(problem, self.device.name, self.device.arch, toolchain=self.tools)

    def start(self, problem: Problem) -> Result:
        """What still holds of the stored search at these sizes. A new search goes on from it."""
        stored = store.load(self.device.model, problem)
        return self._still_good(stored) if stored else self.blank(problem)

    def _is_met_by(self, result: Result) -> bool:
        return result.is_decided if self.effort == GLANCE else result.covers(self.families, self.effort)

    def _still_good(self, result: Result) -> Result:
        if changed := result.changed_tools(self.tools):
            result = replace(result.reopened(toolchain.owners(changed)), toolchain=self.tools)
        can_run = binaries.can_run(result.among(self.families))
        return result if can_run else replace(result, finalists=(), searched={})
