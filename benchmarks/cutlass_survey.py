"""Where a CUTLASS kernel beats all other families, and of which sort it is.

The kernels that rank best for each shape are built, and the best with Stream-K. Each is then tried on every
shape that it suits. The fastest of each sort race the winner of a search without CUTLASS.
"""

import argparse
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import shape_classes

import autogemm
from autogemm import Problem, device, families
from autogemm.cache.binaries import Binary
from autogemm.cache.results import Trial
from autogemm.compiler.builder import Builder, Outcome
from autogemm.families.cutlass import CutlassFamily
from autogemm.families.cutlass.spec import SCHEDULES, Spec
from autogemm.kernel import Candidate, Failure, Kernel
from autogemm.tuning import client
from autogemm.tuning.cost import estimate_us

FAMILY = CutlassFamily()
BUILT, BUILT_WITH_STREAM_K, TRIED_OF_A_SORT = 6, 2, 8
LEAD = 1.01


def sort_of(kernel: Kernel) -> str:
    spec = Spec.from_config(kernel.config)
    return "Stream-K" if spec.stream_k else SCHEDULES[spec.schedule].label


def ranked(problem: Problem, gpu: device.Device) -> list[Candidate]:
    return sorted(FAMILY.offers(problem, gpu), key=lambda each: estimate_us(problem, gpu, each))


def to_build(problem: Problem, gpu: device.Device) -> list[Kernel]:
    kernels = list(dict.fromkeys(each.kernel for each in ranked(problem, gpu)))
    return [*kernels[:BUILT], *[x for x in kernels if sort_of(x) == "Stream-K"][:BUILT_WITH_STREAM_K]]


def fastest(worker: client.Worker, problem: Problem, built: Mapping[Kernel, Outcome]) -> dict[str, Trial]:
    """Of each sort, in its best order of tiles."""

    def best(trials: list[Trial]) -> Trial | None:
        sound = (x for x in worker.trials(problem, trials) if not x.failure)
        return min(sound, key=lambda x: x.time_us or 0, default=None)

    sorts = defaultdict(list)
    for candidate in ranked(problem, worker.device):
        if isinstance(binary := built.get(candidate.kernel), Binary):
            sorts[sort_of(candidate.kernel)].append(Trial(candidate, binary.key))
    leaders = {name: x for name, trials in sorts.items() if (x := best(trials[:TRIED_OF_A_SORT]))}
    for name, x in leaders.items():
        orders = [replace(x, candidate=replace(x.candidate, knobs=knobs)) for knobs in x.candidate.variants]
        leaders[name] = best([x, *orders]) or x
    return leaders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", type=Path, default=Path(__file__).with_name("suite.csv"))
    parser.add_argument("--effort", default="quick", choices=("quick", "default"), help="of the others")
    options, gpu = parser.parse_args(), device.target()
    if gpu.index is None:
        parser.error("the survey needs an NVIDIA GPU")
    problems = [problem for _, problem in shape_classes.read(options.table) if FAMILY.offers(problem, gpu)]
    kernels = list(dict.fromkeys(kernel for problem in problems for kernel in to_build(problem, gpu)))
    with Builder(gpu) as builder:
        jobs = builder.submit(map(FAMILY.source, kernels))
        built = {kernel: job.result() for kernel, job in zip(kernels, jobs, strict=True)}
    others = families.to_search(gpu).keys() - {"cutlass"}
    results, gains = autogemm.tune(problems, effort=options.effort, families=others), defaultdict(list)
    print("| Problem | Rival | Speed-up of each sort |\n" + "|---" * 3 + "|")
    with client.borrow(gpu) as worker:
        for problem, result in zip(problems, results, strict=True):
            leaders = fastest(worker, problem, built)
            if isinstance(raced := worker.race(problem, [result.winner, *leaders.values()]), Failure):
                raise SystemExit(f"{problem}: {raced.detail}")
            for name, trial in zip(leaders, raced[1:], strict=True):
                gains[name].append(raced[0].time_us / trial.time_us)
            cells = ", ".join(f"{name} {gains[name][-1]:.3f}×" for name in leaders)
            print(f"| {problem} | {result.family} | {cells} |", flush=True)
    print(f"\n{len(kernels)} kernels, on {len(problems)} shapes")
    for name, each in gains.items():
        print(f"{name}: leads at {sum(x > LEAD for x in each)} of {len(each)}, and at best {max(each):.3f}×")


if __name__ == "__main__":
    main()
