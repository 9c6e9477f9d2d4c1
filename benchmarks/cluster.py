"""What Ray costs, and what it gains. Every run starts from empty caches, and Ray stays on loopback.

local   On a GPU: the same workload with `--ray local` and without. The two winners of each problem are then
        raced against each other, since times from different runs do not compare.
builds  With no GPU: one workload on 1, 2, ... nodes of one core each, all on this machine.
costs   With no GPU: the caller's own time for each problem and each trial, which no node can take over.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from autogemm import Problem, device, families
from autogemm.cache import store
from autogemm.cache.results import TORCH, Trial
from autogemm.compiler import nvcc
from autogemm.compiler.builder import Builder
from autogemm.problem.span import Span
from autogemm.tuning import client
from autogemm.tuning.planner import Planner
from autogemm.tuning.ray import machines_at
from autogemm.tuning.shortlist import PRESETS

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from ray_nodes import Cluster

LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # Llama 3.1 8B's N and K
TOKENS = (16, 256, 2048, 1, 64, 512, 128, 4096, 32, 1024, 8, 768, 48, 192, 384, 1536, 96, 3072, 4, 24)
EPILOGUES = ("", "bias", "relu", "gelu", "silu", "residual", "bias,relu", "bias,gelu", "tanh", "sigmoid")


def tune(cache: Path, *words: str) -> tuple[dict, float]:
    """What the command printed, and the seconds that all of it took."""
    command = [sys.executable, "-m", "autogemm", "tune", "--json", *words]
    start = time.monotonic()
    done = subprocess.run(
        command, stdout=subprocess.PIPE, check=True, env={**os.environ, "AUTOGEMM_CACHE_DIR": str(cache)}
    )
    return json.loads(done.stdout), time.monotonic() - start


def local(options: argparse.Namespace, folder: Path) -> None:
    shapes = [f"{m}x{n}x{k}" for m in TOKENS for n, k in LAYERS][: options.problems]
    words = [
        *(options.shapes or shapes),
        "--dtype",
        options.dtype,
        "--effort",
        options.effort,
        "--require-gpu",
    ]
    subprocess.run(
        [sys.executable, "-c", "import ray, torch"], check=True
    )  # so that neither run reads a cold disk
    gpu, winners, seconds = device.target(), {}, {}
    for name, flags in {"ray": ["--ray", "local"], "plain": []}.items():
        printed, seconds[name] = tune(folder / name, *words, *flags)
        problems = [Problem.from_json(result["problem"]) for result in printed["results"]]
        os.environ["AUTOGEMM_CACHE_DIR"] = str(folder / name)
        winners[name] = [store.load(gpu.model, problem).winner for problem in problems]
    _, fixed = tune(folder / "ray", *words, "--ray", "local")
    shutil.copytree(folder / "ray/binaries", folder / "plain/binaries", dirs_exist_ok=True)

    print("| Problem | plain | Ray | Ray's time / plain's | Noise |\n" + "|---" * 5 + "|")
    ratios, same, within = [], 0, 0
    with client.borrow(gpu) as worker:
        for problem, plain, ray in zip(problems, winners["plain"], winners["ray"], strict=True):
            if plain.candidate == ray.candidate:
                same += 1
                ratios.append(1.0)
                print(f"| {problem} | {plain.candidate} | the same | | |")
                continue
            timed = worker.race(problem, [plain, ray])
            if not isinstance(timed, list):
                raise SystemExit(f"{problem}: {timed.detail}")
            ratios.append(timed[1].time_us / timed[0].time_us)
            noise = timed[0].noise + timed[1].noise
            within += abs(ratios[-1] - 1) <= noise
            print(f"| {problem} | {plain.candidate} | {ray.candidate} | {ratios[-1]:.3f} | {noise:.3f} |")
    print(
        f"\n{gpu.name}, {len(problems)} problems: {same} have the same winner, "
        f"and {within} more differ by less than the noise. "
        f"Ray's winners take {statistics.geometric_mean(ratios):.3f} of the time "
        f"({min(ratios):.3f} to {max(ratios):.3f}).\n"
        f"plain {seconds['plain']:.1f} s, Ray {seconds['ray']:.1f} s: "
        f"{seconds['ray'] / seconds['plain']:.3f}. "
        f"With nothing left to tune, the Ray command takes {fixed:.1f} s."
    )


def sleeping_nvcc(folder: Path, seconds: float) -> Path:
    """Writes a file of a library's size, and uses no core. It shows what a cluster adds, and no more."""
    path = folder / "nvcc"
    path.write_text(
        f'#!/bin/sh\ncase "$1" in --version | --list-gpu-code) exec "{nvcc.find().path}" "$@";; esac\n'
        f"for kernel in $(grep '^#line' kernels.cu | cut -c1); do sleep {seconds}; done\n"
        "head -c 1000000 /dev/urandom > kernels.so\n"
    )
    path.chmod(0o755)
    return path


def builds(options: argparse.Namespace, folder: Path) -> None:
    rows = itertools.product(("bf16", "fp16"), EPILOGUES, (16, 256, 4096))
    lines = [f'{m},4096,4096,{dtype},"{epilogue}"' for dtype, epilogue, m in rows][: options.problems]
    (workload := folder / "problems.csv").write_text("\n".join(["m,n,k,dtype,epilogue", *lines]))
    tools = {"AUTOGEMM_NVCC": sleeping_nvcc(folder, options.sleep)} if options.sleep else {}
    print("| Nodes | Kernels by node | Seconds | Speed-up | Load before |\n" + "|---" * 5 + "|")
    first = None
    for run, count in enumerate(options.nodes):
        with Cluster() as cluster:
            for index in range(count):
                cluster.add(f"node{index}", **tools)
            os.environ.update(cluster.environment)
            load = os.getloadavg()[0]
            printed, seconds = tune(
                folder / str(run), str(workload), "--families=hopper", "--ray", cluster.address
            )
        first = first or seconds
        shares = ", ".join(str(node["built"]) for node in printed["nodes"] if node["cores"])
        print(f"| {count} | {shares} | {seconds:.1f} | {first / seconds:.2f} | {load:.1f} |", flush=True)


class Unbuilt(Builder):
    """Notes what is asked for, and builds nothing."""

    def submit(self, sources):
        return [self._futures.setdefault(self.key(source), Future()) for source in sources]


def costs(options: argparse.Namespace, folder: Path) -> None:
    os.environ["AUTOGEMM_CACHE_DIR"] = str(folder)
    gpu, draw = replace(device.REFERENCE["sm_90a"], index=0), random.Random(0)
    problems = [
        Problem(
            draw.choice(TOKENS),
            *(256 * draw.randint(4, 64) for _ in "nk"),
            epilogue=draw.choice(EPILOGUES[:4]),
        )
        for _ in range(options.problems)
    ]
    planner = Planner(gpu, families.to_search(gpu), Unbuilt(gpu))
    start = time.process_time()
    plans = [planner.plan([[Span.exactly(problem)]], PRESETS["quick"])[0] for problem in problems]
    candidates = sum(len(plan.at(problem)) for plan, problem in zip(plans, problems, strict=True))
    seconds = time.process_time() - start
    print(
        f"Planning {len(problems)} problems: {seconds / len(problems) * 1e3:.0f} ms each, "
        f"{candidates / len(plans):.1f} candidates each, "
        f"{len({build for plan in plans for build in plan.builds.values()} - {None})} kernels in all"
    )
    with Cluster() as cluster:
        cluster.add("node", gpu="stand-in")
        os.environ.update(cluster.environment)
        with (
            machines_at(cluster.address) as where,
            where.evaluator(where.targets()[0], lambda: None) as judge,
        ):
            problem = Problem(8, 8, 8, dtype="fp32")
            judge.trial(problem, Trial(TORCH))
            for count in (1, 30):
                start, calls = time.process_time(), 200
                for _ in range(calls):
                    list(judge.trials(problem, [Trial(TORCH)] * count))
                spent_ms = (time.process_time() - start) / calls * 1e3
                print(f"Trials on a node, {count} at once: {spent_ms:.2f} ms of the caller's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    modes = {}
    for mode, problems in {local: 20, builds: 12, costs: 500}.items():
        modes[mode] = commands.add_parser(mode.__name__)
        modes[mode].add_argument("--problems", type=int, default=problems)
        modes[mode].set_defaults(mode=mode)
    modes[local].add_argument("shapes", nargs="*", help="in place of Llama's, of which there are 80")
    modes[local].add_argument("--dtype", default="bf16")
    modes[local].add_argument("--effort", default="quick")
    modes[builds].add_argument("--nodes", type=int, nargs="+", default=[1, 2])
    modes[builds].add_argument("--sleep", type=float, help="seconds that a stand-in for nvcc takes a kernel")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.mode(options, Path(folder))


if __name__ == "__main__":
    main()
