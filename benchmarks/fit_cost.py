"""Fits the constants of autogemm/tuning/cost.py to the hopper kernels' timings in the cache. Needs scipy.

Fill the cache first, as `suite.py --effort full` does. Every second problem is held out of the fit, so
take the new constants only if they do better on those.
"""

import math
import statistics
from collections.abc import Iterator

from scipy.optimize import least_squares

from autogemm import Problem, device
from autogemm.cache import store
from autogemm.families.hopper import HopperFamily
from autogemm.kernel import Candidate
from autogemm.tuning import cost

GPU = device.target()
FACTS = ("_FMA_FLOP_PER_CYCLE", "_SHARED_BYTES_PER_CYCLE", "_MOST_BOOST", "_TORCH_OF_LIMIT", "_FEW_ROWS")
CONSTANTS = {
    name: value
    for name, value in vars(cost).items()
    if name.isupper() and isinstance(value, int | float) and name not in FACTS
}
RESTRAINT = 0.3  # holds a constant that the timings say little about near its present value
SHORTLIST = 8

Timed = tuple[Problem, dict[Candidate, float]]


def timings() -> Iterator[Timed]:
    for model, result in store.everything():
        times = {str(trial.candidate): trial.time_us for trial in result.trials if model == GPU.model}
        if timed := {c: us for c in HopperFamily().offers(result.problem, GPU) if (us := times.get(str(c)))}:
            yield result.problem, timed


def errors(problems: list[Timed]) -> list[float]:
    return [
        math.log(cost.estimate_us(problem, GPU, candidate) / us)
        for problem, times in problems
        for candidate, us in times.items()
    ]


def loss(problem: Problem, times: dict[Candidate, float]) -> float:
    """How much slower the best of the model's shortlist is than the best of all."""
    ranked = sorted(times, key=lambda candidate: cost.estimate_us(problem, GPU, candidate))
    return min(times[candidate] for candidate in ranked[:SHORTLIST]) / min(times.values()) - 1


def report(label: str, problems: list[Timed]) -> None:
    error = math.sqrt(statistics.fmean(each**2 for each in errors(problems)))
    worst = max(loss(*each) for each in problems)
    print(f"{label}, on {len(problems)} held-out problems: error {error:.1%}, worst shortlist {worst:+.1%}")


def main() -> None:
    problems = list(timings())
    if len(problems) < 2:
        raise SystemExit(f"the cache has timings of hopper kernels on {GPU.name} for fewer than two problems")

    def residuals(steps: list[float]) -> list[float]:
        for (name, value), step in zip(CONSTANTS.items(), steps, strict=True):
            setattr(cost, name, value * math.exp(step))
        return errors(problems[::2]) + [RESTRAINT * step for step in steps]

    report("now", problems[1::2])
    residuals(least_squares(residuals, [0.0] * len(CONSTANTS), diff_step=1e-3, loss="soft_l1").x)
    report("fitted", problems[1::2])
    for name, value in CONSTANTS.items():
        print(f"{name} = {getattr(cost, name):.3g}  # was {value}")


if __name__ == "__main__":
    main()
