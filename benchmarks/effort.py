"""How much `--effort quick` gives away against `--effort full`, each from an empty cache.

The two winners are raced against each other afresh, since times from different runs do not compare.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autogemm import Problem, device
from autogemm.cache import store
from autogemm.cache.results import Trial
from autogemm.tuning import client

PROBLEMS = (
    Problem(16, 4096, 4096),
    Problem(64, 4096, 14336),
    Problem(256, 6144, 4096),
    Problem(4096, 4096, 4096),
    Problem(768, 768, 16384, layout="crr"),
    Problem(4096, 50257, 768),
)


def tune(problems: tuple[Problem, ...], effort: str, cache: Path) -> tuple[list[Trial], float]:
    """The winners, and the seconds that the whole command took."""
    os.environ["AUTOGEMM_CACHE_DIR"] = str(cache)
    table = "m,n,k,layout\n" + "".join(f"{p.m},{p.n},{p.k},{p.layout}\n" for p in problems)
    (file := cache.with_suffix(".csv")).write_text(table)
    start = time.monotonic()
    command = [sys.executable, "-m", "autogemm", "tune", str(file), "--effort", effort, "--require-gpu"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    seconds = time.monotonic() - start
    print(f"{effort}: {seconds:.1f} s for {', '.join(map(str, problems))}", file=sys.stderr)
    results = [store.load(device.target().model, problem) for problem in problems]
    return [result.winner for result in results if result], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--full-cache", type=Path, help="search at full effort in this cache, to reuse its builds"
    )
    full_cache = parser.parse_args().full_cache
    with tempfile.TemporaryDirectory() as folder:
        caches = [Path(folder) / f"quick-{index}" for index in range(len(PROBLEMS))]
        quick = [tune((problem,), "quick", cache) for problem, cache in zip(PROBLEMS, caches, strict=True)]
        full_cache = full_cache or Path(folder) / "full"
        full, _ = tune(PROBLEMS, "full", full_cache)
        for cache in caches:
            shutil.copytree(cache / "binaries", full_cache / "binaries", dirs_exist_ok=True)
        print("| Problem | quick, s | quick | full | quick's time / full's |\n" + "|---" * 5 + "|")
        with client.borrow(device.target()) as worker:
            for problem, ((ours,), took), best in zip(PROBLEMS, quick, full, strict=True):
                timed = worker.race(problem, [ours, best], seconds=0.5)
                if not isinstance(timed, list):
                    raise SystemExit(f"{problem}: {timed.detail}")
                first, second = (trial.time_us or 0 for trial in timed)
                print(
                    f"| {problem} | {took:.1f} | {ours.candidate} | {best.candidate} | {first / second:.3f} |"
                )


if __name__ == "__main__":
    main()
