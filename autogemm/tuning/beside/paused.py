"""Verifies while the program runs, and times while it pauses."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from autogemm.cache.results import Trial
from autogemm.kernel import Failure
from autogemm.problem import Problem
from autogemm.tuning.client import Worker
from autogemm.tuning.cost import floor_us
from autogemm.tuning.search import Evaluator

PAUSE_SECONDS = 0.15  # more only where a few calls of the GEMM itself take longer
_RACE_SECONDS = 0.06
_ATTEMPTS = 3
_MOST_NOISE = 0.06  # far more than a quiet card has
_DISTURBED = Failure("resources", "other work on the GPU disturbed the timing")

# Asks for so many seconds, and gives the `time.monotonic` at which the program will go on.
Pausing = Callable[[float], AbstractContextManager[float]]


class Paused(Evaluator):
    def __init__(self, worker: Worker, pause: Pausing) -> None:
        self.worker, self._pause = worker, pause

    def trial(self, problem: Problem, trial: Trial) -> Trial:
        """torch's trial is only a control, whose time nobody reads."""
        return self.worker.trial(problem, trial) if trial.is_torch else next(self.trials(problem, [trial]))

    def trials(self, problem: Problem, trials: Sequence[Trial]) -> Iterator[Trial]:
        verified = [self.worker.trial(problem, trial) for trial in trials]
        sound = [trial for trial in verified if not trial.failure]
        timed = self.screen(problem, sound) if sound else []
        if isinstance(timed, Failure):  # it is no kernel's in particular
            timed = [replace(x, time_us=None, failure=Failure("resources", timed.detail)) for x in sound]
        screened = iter(timed)
        yield from (trial if trial.failure else next(screened) for trial in verified)

    def screen(self, problem: Problem, trials: Sequence[Trial]) -> list[Trial] | Failure:
        return self._quietly(problem, 3 * len(trials), lambda: self.worker.screen(problem, trials))

    def race(self, problem: Problem, trials: Sequence[Trial], seconds: float = 1) -> list[Trial] | Failure:
        seconds = min(seconds, _RACE_SECONDS)
        return self._quietly(problem, 8 * len(trials), lambda: self.worker.race(problem, trials, seconds))

    def _quietly(
        self, problem: Problem, samples: int, measure: Callable[[], list[Trial] | Failure]
    ) -> list[Trial] | Failure:
        """A timing is thrown away if it outlasts its pause, or if another stream or thread ran through it."""
        device = self.worker.device
        for attempt in range(1, _ATTEMPTS + 1):
            with self._pause(max(PAUSE_SECONDS, 2e-6 * samples * floor_us(problem, device))) as until:
                timed = measure()
                is_in_time = time.monotonic() < until
            if isinstance(timed, Failure):
                return timed
            # Batch invariance has no fallback, so on a card that is never quiet any sound kernel must do.
            is_judged = device.kind == "cuda" and not (problem.batch_invariant and attempt == _ATTEMPTS)
            if is_in_time and (not is_judged or statistics.median(x.noise for x in timed) < _MOST_NOISE):
                return timed
        return _DISTURBED
