"""Which stored results a tune can keep, and what it still has to search."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from autogemm.cache import binaries, store
from autogemm.cache.results import Result
from autogemm.device import Device
from autogemm.families import BaseFamily
from autogemm.problem import Problem
from autogemm.problem.span import Span, octaves
from autogemm.settings import BRIEF, DEPTHS, LIKELY
from autogemm.tuning import toolchain
from autogemm.tuning.shortlist import GLANCE


@dataclass(frozen=True)
class Goal:
    """What a tune is for: to have searched these families at this effort, with the tools now installed."""

    device: Device
    families: Mapping[str, BaseFamily]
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
        depths = () if self.effort == GLANCE else self._depths.items()
        return {**before, **{x: max(depth, before.get(x, BRIEF), key=DEPTHS.index) for x, depth in depths}}

    @property
    def _depths(self) -> dict[str, str]:
        """Told apart, so that a later search of a slow family alone still tries its long shots."""
        slow = {name for name, family in self.families.items() if family.builds_slowly}
        is_selective = self.effort == "default" and len(slow) < len(self.families)
        return {name: LIKELY if is_selective and name in slow else self.effort for name in self.families}

    def blank(self, problem: Problem) -> Result:
        return Result(problem, self.device.name, self.device.arch, toolchain=self.tools)

    def start(self, problem: Problem) -> Result:
        """What still holds of the stored search at these sizes. A new search goes on from it."""
        stored = store.load(self.device.model, problem)
        return self._still_good(stored) if stored else self.blank(problem)

    def _is_met_by(self, result: Result) -> bool:
        return result.is_decided if self.effort == GLANCE else result.covers(self._depths)

    def _still_good(self, result: Result) -> Result:
        if changed := result.changed_tools(self.tools):
            result = replace(result.reopened(toolchain.owners(changed)), toolchain=self.tools)
        can_run = binaries.can_run(result.among(self.families))
        return result if can_run else replace(result, finalists=(), searched={})
