"""Times `show`, `export` and `import` on a cache of many results. It needs no GPU.

The results are made up: each has the trials of a search at the default effort, and torch as its winner.
"""

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autogemm import Problem, device, families
from autogemm.cache import store
from autogemm.cache.results import TORCH, Result, Trial
from autogemm.kernel import digest

TRIALS = 60


def fill(count: int) -> None:
    gpu, rng = device.REFERENCE["sm_90a"], random.Random(0)
    offered = families.registry()["hopper"].offers(Problem(4096, 4096, 4096), gpu)
    for index in range(count):
        trials = tuple(
            Trial(x, digest(x.kernel.symbol), rng.uniform(20, 30)) for x in rng.sample(offered, TRIALS)
        )
        problem = Problem(1 + index % 30, 4096 + 64 * (index // 30), 4096)
        finalists = (Trial(TORCH, time_us=10), *trials[:6])
        store.save(gpu.model, Result(problem, gpu.name, gpu.arch, finalists, trials, {"hopper": "default"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, default=3000)
    parser.add_argument("--against", type=Path, help="a checkout of another version, to time as well")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AUTOGEMM_CACHE_DIR"] = f"{folder}/full"
        fill(options.results)
        for index, checkout in enumerate(filter(None, (Path(__file__).parents[1], options.against))):
            bundle = f"{folder}/{index}.zip"
            for cache, *command in (
                ("full", "show", "1x4096x4096"),
                ("full", "export", bundle),
                (index, "import", bundle),
            ):
                settings = os.environ | {"AUTOGEMM_CACHE_DIR": f"{folder}/{cache}"}
                start, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
                subprocess.run(
                    [sys.executable, "-m", "autogemm", *command],
                    cwd=checkout,
                    env=settings,
                    check=True,
                    capture_output=True,
                )
                used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
                print(
                    f"{checkout}: {command[0]} {time.perf_counter() - start:.1f} s, {used:.1f} of CPU",
                    flush=True,
                )


if __name__ == "__main__":
    main()
