"""The search for one problem: screen candidates as they are built, refine the best, and race them."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from typing import Protocol

from autogemm.cache.results import TORCH, Result, Trial
from autogemm.errors import ToolchainError
from autogemm.kernel import Candidate, Failure
from autogemm.log import logger, warn_once
from autogemm.problem import Problem
from autogemm.tuning.planner import Builds, pending, untimed
from autogemm.tuning.shortlist import Effort

_SAVE_EVERY_SECONDS = 2
_WHILE_RUNNING = ("launch", "crash", "hang")


class Evaluator(Protocol):
    """What verifies and times: a worker, here or on another machine, or a replay of recorded timings."""

    def trial(self, problem: Problem, trial: Trial) -> Trial: ...

    def trials(self, problem: Problem, trials: Sequence[Trial]) -> Iterator[Trial]:
        """In order, as they are asked for. An evaluator that is far away may run a little ahead."""
        return (self.trial(problem, trial) for trial in trials)

    def race(
        self, problem: Problem, trials: Sequence[Trial], seconds: float = ...
    ) -> list[Trial] | Failure: ...


def race_or_blame(
    evaluator: Evaluator, problem: Problem, trials: Sequence[Trial], seconds: float
) -> list[Trial] | Failure:
    """A race that fails is nobody's in particular, so each entrant then runs alone to find whose.

    None is then timed, and the culprits have their failures. A Failure is given where there is no culprit.
    """
    timed = evaluator.race(problem, trials, seconds)
    if not isinstance(timed, Failure) or timed.is_transient:
        return timed
    alone = (None if trial.is_torch else evaluator.race(problem, [trial]) for trial in trials)
    faults = [outcome if isinstance(outcome, Failure) else None for outcome in alone]
    blamed = [replace(x, time_us=None, noise=0, failure=f) for x, f in zip(trials, faults, strict=True)]
    return blamed if any(faults) else timed


class Search:
    """Extends `result`, and never runs again what that has tried. `save` is called now and then."""

    def __init__(
        self,
        result: Result,
        effort: Effort,
        evaluator: Evaluator,
        *,
        has_time: Callable[[], bool],
        save: Callable[[Result], None],
        on_trial: Callable[[Trial], None],
    ) -> None:
        self._start, self._effort, self._evaluator = result, effort, evaluator
        self._has_time, self._save, self._on_trial = has_time, save, on_trial
        self._trials = {trial.candidate: trial for trial in result.trials}
        self._finalists = result.finalists
        self._saved_at = time.monotonic()
        self._canonical_bits: str | None = None
        self.is_complete = True

    @property
    def result(self) -> Result:
        doubted = self._doubted()
        lasting = (t for t in self._trials.values() if t not in doubted)
        return replace(self._start, finalists=self._finalists, trials=tuple(lasting))

    def run(self, plan: Sequence[Candidate], builds: Builds) -> None:
        if not self._verify_torch():
            return
        if self._start.problem.batch_invariant and not self._learn_canonical_bits(plan, builds):
            return
        for built in self._as_built(plan, builds):
            self._screen(built)
        variants = {candidate: candidate.variants for candidate in plan}
        refinable = [trial for trial in self._fastest() if variants.get(trial.candidate)]
        self._screen(
            Trial(Candidate(best.candidate.kernel, knobs, best.candidate.tiling), best.binary)
            for best in refinable[: self._effort.refined]
            for knobs in variants[best.candidate]
        )
        if self._fastest() or (self.is_complete and not self._doubted()):
            self._race()
        for trial in self._doubted():
            assert trial.failure
            self.is_complete = False
            warn_once(
                f"some of {trial.family}'s candidates are left for the next run: {trial.failure.detail}"
            )

    def _verify_torch(self) -> bool:
        """It is the control too: where it cannot even run, no kernel's failure would mean anything."""
        failure = self._evaluator.trial(self._start.problem, Trial(TORCH)).failure
        self._trials.pop(TORCH, None)
        if failure and failure.cause != "wrong":
            warn_once(f"{self._start.problem} is left for the next run: {failure.detail}")
            self.is_complete = False
            return False
        if failure:
            warn_once(f"torch's own call is wrong for {self._start.problem}: {failure.detail}")
            self._trials[TORCH] = Trial(TORCH, failure=failure)
        return True

    def _learn_canonical_bits(self, plan: Sequence[Candidate], builds: Builds) -> bool:
        """Without them no kernel can be trusted to agree with those of other sizes, and none is tried."""
        for [trial] in self._as_built([each for each in plan if each.is_canonical][:1], builds):
            judged = trial if trial.failure else self._evaluator.trial(self._start.problem, trial)
            self._canonical_bits = judged.bits
            self._note(judged)
        self.is_complete &= self._canonical_bits is not None
        return self._canonical_bits is not None

    def _doubted(self) -> list[Trial]:
        """The failures that may be the machine's.

        An old driver stops every kernel of a family. So a launch, a crash or a hang counts against a kernel
        only once another of its family has run. The builder has a control of its own.
        """
        trials = self._trials.values()
        have_run = {t.family for t in trials if not t.failure or t.failure.cause == "wrong"}
        return [
            trial
            for trial in trials
            if (failure := trial.failure)
            and (failure.is_transient or (failure.cause in _WHILE_RUNNING and trial.family not in have_run))
        ]

    def _as_built(self, plan: Sequence[Candidate], builds: Builds) -> Iterator[list[Trial]]:
        """Each time, all that have become ready."""
        waiting = list(plan)
        while waiting and self._in_time():
            building = pending(builds[each.kernel] for each in waiting)
            if ready := [_trial_of(each, builds) for each in waiting if builds[each.kernel] not in building]:
                waiting = [each for each in waiting if builds[each.kernel] in building]
                yield ready
            else:
                wait(building, timeout=0.1, return_when=FIRST_COMPLETED)

    def _screen(self, trials: Iterable[Trial]) -> None:
        new = {trial.candidate: trial for trial in trials if not self._knows(trial)}.values()
        judged = self._evaluator.trials(self._start.problem, [trial for trial in new if not trial.failure])
        for trial in new:
            if not self._in_time():
                return
            self._note(trial if trial.failure else next(judged))
            if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
                self._save(self.result)
                self._saved_at = time.monotonic()

    def _knows(self, trial: Trial) -> bool:
        known = self._trials.get(trial.candidate)
        return known is not None and known.binary == trial.binary

    def _note(self, trial: Trial) -> None:
        if trial.bits not in (None, self._canonical_bits):
            differs = Failure("wrong", "its bits differ from those of the canonical kernel")
            trial = replace(trial, time_us=None, failure=differs)
        self._trials[trial.candidate] = trial
        failure = trial.failure
        outcome = f"{failure.cause}: {failure.detail}" if failure else f"{trial.time_us:.2f} us"
        logger().debug("%s: %s %s: %s", self._start.problem, trial.family, trial.candidate, outcome)
        self._on_trial(trial)

    def _in_time(self) -> bool:
        has_time = self._has_time()
        self.is_complete &= has_time
        return has_time

    def _fastest(self) -> list[Trial]:
        timed = [trial for trial in self._trials.values() if not trial.failure and not trial.is_torch]
        return sorted(timed, key=lambda trial: trial.time_us or 0)

    def _entrants(self) -> list[Trial]:
        """The fastest few, the fastest of each family, the last winner, and torch unless it is wrong.

        Screenings from different minutes differ by the card's clock, so a wider search must beat the
        earlier winner in a race before it takes its place.
        """
        fastest = self._fastest()
        best_of_family = {trial.family: trial for trial in reversed(fastest)}
        holder = [trial for trial in fastest if trial.candidate == self._start.winner.candidate]
        chosen = [*fastest[: self._effort.finalists], *best_of_family.values(), *holder]
        torch = [] if TORCH in self._trials else [Trial(TORCH)]
        return [*{trial.candidate: trial for trial in chosen}.values(), *torch]

    def _race(self) -> None:
        """Runs again without those that fail in it."""
        problem, entrants, seconds = self._start.problem, self._entrants(), self._effort.race_seconds
        raced = race_or_blame(self._evaluator, problem, entrants, seconds) if entrants else []
        if isinstance(raced, Failure):
            logger().warning("%s could not be timed: %s", problem, raced.detail)
            self.is_complete = False
        elif culprits := [trial for trial in raced if trial.failure]:
            for culprit in culprits:
                self._note(culprit)
            self._race()
        else:
            raced.sort(key=lambda x: (x.is_torch and problem.batch_invariant, x.time_us or 0))
            self._finalists = tuple(raced)


def _trial_of(candidate: Candidate, builds: Builds) -> Trial:
    try:
        return untimed(candidate, builds)
    except ToolchainError as error:  # another family's compiler may still work
        return Trial(candidate, failure=Failure("resources", str(error)))
