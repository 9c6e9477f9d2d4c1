"""The work of each stage: it runs a version's generator, compiler or kernels, and notes what happened."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from autogemm import cutlass_bridge
from autogemm.cache import scratch
from autogemm.cache.binaries import Binary
from autogemm.cache.results import TORCH, Trial
from autogemm.compiler import nvcc, smoke
from autogemm.compiler.builder import Outcome
from autogemm.device import Device
from autogemm.errors import ClusterError, ToolchainError
from autogemm.families.cutlass import CutlassFamily
from autogemm.families.cutlass.space import cuda_version
from autogemm.kernel import Failure, Kernel
from autogemm.problem import Problem
from autogemm.tuning.machines import Deadline, Machines
from autogemm.tuning.search import Evaluator, race_or_blame
from autogemm.upgrade.cases import Case
from autogemm.upgrade.evidence import Build, Evidence, Run

# One for each of the generator's functions that the tuner calls, by its name in a snapshot.
_PROBES = {
    **{dtype: Problem(4096, 4096, 4096, dtype=dtype) for dtype in ("bf16", "tf32", "int8", "e4m3")},
    "block scales": Problem(4096, 4096, 4096, dtype="e4m3", scaling="block"),
    "mxfp8": Problem(4096, 4096, 4096, dtype="e4m3", scaling="mxfp8"),
    "nvfp4": Problem(4096, 4096, 4096, dtype="e2m1", scaling="nvfp4"),
}


@dataclass(eq=False)
class Side:
    """OLD or NEW. A snapshot has no family, and its evidence is complete from the start."""

    evidence: Evidence
    family: CutlassFamily | None = None
    binaries: dict[Kernel, str] = field(default_factory=dict)  # their keys in the cache


def enumerate_kernels(side: Side, device: Device) -> None:
    """Both ways: as CUTLASS's own build does, and as the tuner does. Raises GeneratorError."""
    if side.family is None:
        return
    side.evidence.operations = cutlass_bridge.survey(side.family.installation, device.facts, cuda_version())
    for name, problem in _PROBES.items():
        side.evidence.tunable[name] = len({each.kernel for each in side.family.offers(problem, device)})


def build(sides: Sequence[Side], labels: Mapping[Kernel, str], device: Device, where: Machines) -> None:
    """For all sides at once, so that they share the cores."""
    jobs = [(side, kernel, side.family.source(kernel)) for side in sides if side.family for kernel in labels]
    version = nvcc.find().version
    with where.builder(device) as builder:
        outcomes = _outcomes(builder.submit(source for _, _, source in jobs), device)
    for (side, kernel, _), outcome in zip(jobs, outcomes, strict=True):
        side.evidence.nvcc = version
        if isinstance(outcome, Failure):
            side.evidence.builds[kernel.symbol] = Build(labels[kernel], _lasting(outcome, kernel.name).detail)
            continue
        used = outcome.resources
        shared_bytes = used.static_shared_bytes + _dynamic_shared_bytes(outcome)
        side.evidence.builds[kernel.symbol] = Build(
            labels[kernel], "", used.registers, used.spill_bytes, shared_bytes, used.warnings
        )
        side.binaries[kernel] = outcome.key


def _outcomes(builds: Sequence[Future[Outcome]], device: Device) -> list[Outcome]:
    """Headers that do not build by themselves are their version's fault, if the machine is in order."""
    errors = [build.exception() for build in builds]
    if any(errors):
        with scratch.folder() as folder:
            smoke.build("nvcc", device, folder)
    return [
        Failure("compile", str(error).partition(": ")[2])
        if isinstance(error, ToolchainError)
        else build.result()
        for build, error in zip(builds, errors, strict=True)
    ]


def _dynamic_shared_bytes(binary: Binary) -> int:
    """ptxas does not know it, so each kernel exports it. Loading a library needs no GPU."""
    return int(ctypes.CDLL(str(binary.path))[f"{binary.symbol}_shared_bytes"]())


def run_all(
    sides: Sequence[Side], cases: Sequence[Case], where: Machines, cards: Sequence[Device], seconds: float
) -> list[Device]:
    """Each case runs whole on one card, and again on another if that is lost. Gives those that are left."""
    tasks = [functools.partial(run, sides, case, seconds) for case in cases]
    left = where.share(tasks, cards, len(cards), Deadline())
    if not left:
        raise ClusterError(f"the cluster has lost every {cards[0].name}; run the check again")
    return left


def run(sides: Sequence[Side], case: Case, seconds: float, evaluator: Evaluator) -> None:
    """Verifies each side's binary, then races those that are right against each other and torch."""
    trials = {
        side: evaluator.trial(case.problem, Trial(case.candidate, binary))
        for side in sides
        if (binary := side.binaries.get(case.candidate.kernel))
    }
    torch = Trial(TORCH)
    if entrants := {side: trial for side, trial in trials.items() if not trial.failure}:
        raced = race_or_blame(evaluator, case.problem, [*entrants.values(), torch], seconds)
        if isinstance(raced, Failure):
            raise ToolchainError(f"{case} could not be timed: {raced.detail}; run the check again")
        *ours, torch = raced
        trials.update(zip(entrants, ours, strict=True))
    for side, own in trials.items():
        side.evidence.runs[case.key] = (
            Run(str(case), f"{own.failure.cause}: {_lasting(own.failure, str(case)).detail}")
            if own.failure
            else Run(str(case), "", own.time_us or 0, own.noise, torch.time_us or 0, torch.noise)
        )


def _lasting(failure: Failure, subject: str) -> Failure:
    """Lack of memory says nothing of either version, and must not pass for a verdict."""
    if failure.is_transient:
        raise ToolchainError(f"the check could not finish {subject}: {failure.detail}")
    return failure
