"""Runs the differential tests and the suite on this machine's GPU, and writes one file to send to us."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import shape_classes

from autogemm import device
from autogemm.device import Device

ROOT = Path(__file__).resolve().parent.parent
TABLES = ("portable.csv", "suite.csv")
_KEPT_CHARACTERS = 20_000  # of each step's output


def steps(gpu: Device, effort: str) -> Iterator[tuple[str, list[str]]]:
    """Each class of shapes has a process of its own: torch lacks some of them on some GPUs."""
    yield "env", ["-m", "autogemm", "env"]
    yield "differential tests", ["-m", "pytest", "-q", "--show-capture=no", "tests/gpu/test_differential.py"]
    yield "decoding chains", ["-m", "pytest", "-q", "tests/gpu/test_ampere_gpu.py"]
    for table in (f"benchmarks/{name}" for name in TABLES):
        rows = shape_classes.read(ROOT / table)
        for label in dict.fromkeys(x for x, problem in rows if gpu.facts.has_fp8 or not problem.scaling):
            yield f"{table} {label}", ["benchmarks/suite.py", table, "--classes", label, "--effort", effort]


def run(words: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "figures.json")
        more = ["--json", str(figures)] if words[0].endswith("suite.py") else []
        ran = subprocess.run(
            [sys.executable, *words, *more],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        outcome = {"passed": not ran.returncode, "output": ran.stdout[-_KEPT_CHARACTERS:]}
        with contextlib.suppress(FileNotFoundError):
            outcome["figures"] = json.loads(figures.read_text())
        return outcome


def check(gpu: Device, effort: str, output: Path) -> bool:
    """The file is rewritten after each step, so a run that is cut short still tells something."""
    outcomes: dict[str, dict[str, Any]] = {}
    for name, words in steps(gpu, effort):
        print(f"{name}: ", end="", flush=True)
        outcomes[name] = run(words)
        print("passed" if outcomes[name]["passed"] else "FAILED")
        output.write_text(json.dumps({"gpu": gpu.name, "arch": gpu.arch, "steps": outcomes}, indent=1))
    return all(outcome["passed"] for outcome in outcomes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--effort", default="quick", choices=("quick", "default"), help="default adds CUTLASS"
    )
    parser.add_argument("--output", type=Path, help="default: autogemm-<GPU>.json")
    options = parser.parse_args()
    if not device.gpus():
        parser.error("there is no NVIDIA GPU to check; `autogemm env` tells why")
    gpu = device.target()
    output = options.output or Path(f"autogemm-{gpu.model}.json")
    if not output.absolute().parent.is_dir():
        parser.error(f"{output.parent} is not a folder")
    passed = check(gpu, options.effort, output)
    print(f"Wrote {output}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
