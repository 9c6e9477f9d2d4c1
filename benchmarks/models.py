"""Whole models under autogemm, beside eager torch, plain torch.compile and stock max-autotune.

Each contender is compiled cold in a process of its own, and warm in another. Then one process for each
model loads them all from those caches, checks them against fp32, and times them interleaved as CUDA graphs.
It needs transformers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from autogemm import device

# BERT-base and GPT-2 are whole. Llama has four of its 32 layers.
LAYERS = {"llama-decode-1": 4, "llama-decode-16": 4, "llama-prefill": 4, "bert": 12, "gpt2-train": 12}
OURS = ("autogemm", "autogemm-max-autotune")  # the backend with no mode, and with that one
CONTENDERS = ("eager", "compile", "max-autotune", *OURS)

Figures = dict[str, dict[str, Any]]  # by contender


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=LAYERS, default=list(LAYERS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--layers", type=int, help="of each model (default: 4 of Llama's, and all 12 of the others')")
    add(
        "--jobs",
        type=int,
        default=1,
        help="a model's cold compiles that run together (default: 1). They take turns to time kernels, and "
        "their waits are not counted. The one that tunes our kernels uses every core, and runs alone",
    )
    add("--timeout", type=float, default=1800, help="seconds for each process to compile, or to time")
    add("--seconds", type=float, default=2, help="of timing for each model (default: 2)")
    add("--work", type=Path, help="keep caches and logs here; a compile that is there is not repeated")
    add("--use-store", action="store_true", help="use your autogemm cache, so that our compile is not cold")
    add("--tiny", action="store_true", help="tiny sizes, to check the script; they run on a CPU too")
    add("--profile", action="store_true", help="add the time of each kernel to the JSON")
    add("--json", type=Path, help="also write the figures here, after each model")
    arguments = parser.parse_args()
    if not (arguments.tiny or device.gpus()):
        parser.error("these models need an NVIDIA GPU; --tiny checks the script without one")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if arguments.profile and not device.gpus():
        parser.error("--profile needs an NVIDIA GPU")
    arguments.layers = {model: arguments.layers or LAYERS[model] for model in arguments.models}
    return arguments


class Process:
    """A run of model_worker.py. Its `phase` is "cold" or "warm", for one contender, or "timed"."""

    def __init__(self, arguments: argparse.Namespace, model: str, contenders: Sequence[str], phase: str):
        self.arguments, self.model, self.contenders, self.phase = arguments, model, contenders, phase
        self.layers = arguments.layers[model]
        self.folder = arguments.work.absolute() / f"{model}-{self.layers}{'-tiny' * arguments.tiny}"
        self.result = self.folder / ("timed.json" if phase == "timed" else f"{phase}-{contenders[0]}.json")
        self.ready = Path(f"{self.result}.ready")

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.result.unlink(missing_ok=True)
        self.ready.unlink(missing_ok=True)
        environment = {"AUTOGEMM_LOG_LEVEL": "info", **os.environ}
        if not self.arguments.use_store:
            environment["AUTOGEMM_CACHE_DIR"] = str(self.folder / "store")
        with self.result.with_suffix(".log").open("w") as log:
            command = [sys.executable, str(Path(__file__).with_name("model_worker.py"))]
            self.child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, text=True, bufsize=1
            )
        task = {name: getattr(self.arguments, name) for name in ("tiny", "seconds", "profile")}
        task |= {name: getattr(self, name) for name in ("model", "layers", "contenders", "phase")}
        self.send(json.dumps(task | {"folder": str(self.folder), "result": str(self.result)}))

    def send(self, line: str) -> None:
        if self.child.poll() is None:
            print(line, file=self.child.stdin)
        self.deadline = time.monotonic() + self.arguments.timeout

    def wait(self) -> None:
        while self.child.poll() is None and not self.ready.exists():
            if time.monotonic() > self.deadline:
                self.child.kill()
            time.sleep(0.05)

    def work(self) -> "Process":
        self.ready.unlink(missing_ok=True)
        self.send("go")
        self.wait()
        return self

    def figures(self) -> Figures:
        found = json.loads(self.result.read_text()) if self.result.exists() else {}
        lost = {"failure": f"crashed or timed out; see {self.result.with_suffix('.log').name}"}
        needed = "time_us" if self.phase == "timed" else f"{self.phase}_s"
        return {
            x: found[x] if needed in found.get(x, {}) else lost | found.get(x, {}) for x in self.contenders
        }


def run(processes: Sequence[Process], jobs: int, collect: Callable[[Process], None]) -> None:
    """All set themselves up at once, and then do their work in turns."""
    for process in processes:
        process.start()
    for process in processes:
        process.wait()
    alone = [process for process in processes if OURS[0] in process.contenders]
    longest_first = [process for process in reversed(processes) if process not in alone]
    for group, together in ((alone, 1), (longest_first, jobs)):
        with ThreadPoolExecutor(together) as pool:
            for turn in as_completed([pool.submit(process.work) for process in group]):
                collect(turn.result())
    for process in processes:
        process.child.communicate()


def measure(arguments: argparse.Namespace, publish: Callable[[dict[str, Figures]], None]) -> None:
    start = time.monotonic()
    results: dict[str, Figures] = {model: {x: {} for x in arguments.contenders} for model in arguments.models}

    def working(model: str) -> list[str]:
        return [contender for contender, figures in results[model].items() if "failure" not in figures]

    def collect(process: Process) -> None:
        for contender, figures in process.figures().items():
            results[process.model][contender] |= figures
        publish(results)
        done = f"{process.model}, {process.phase}: {', '.join(process.contenders)}"
        print(f"{time.monotonic() - start:4.0f} s: {done}", file=sys.stderr, flush=True)

    for model in results:  # each is finished before the next starts, so a run that is cut short still tells
        for phase, jobs in (("cold", arguments.jobs), ("warm", 1)):
            compiles = [Process(arguments, model, [x], phase) for x in working(model) if x != "eager"]
            missing = [each for each in compiles if "failure" in each.figures()[each.contenders[0]]]
            for process in compiles:
                if process not in missing:
                    collect(process)
            run(missing, jobs, collect)
        if working(model):
            run([Process(arguments, model, working(model), "timed")], 1, collect)


def speedup(figures: Figures, contender: str) -> float | None:
    """Over the fastest of the peers."""
    peers = [each["time_us"] for name, each in figures.items() if name not in OURS and "time_us" in each]
    return min(peers) / figures[contender]["time_us"] if peers and "time_us" in figures[contender] else None


def table(results: dict[str, Figures]) -> str:
    columns = {
        "time_us": ("Time, µs", "{:.0f}"),
        "noise": ("Noise", "{:.1%}"),
        "speedup": ("Over the best peer", "{:.3f}×"),
        "output_error": ("Output error", "{:.2e}"),
        "gradient_error": ("Gradient error", "{:.2e}"),
        "cold_s": ("Cold, s", "{:.1f}"),
        "warm_s": ("Warm, s", "{:.1f}"),
        "warm_descent_s": ("Of that, descent", "{:.1f}"),
    }
    rows = [["Model", "Contender", *(title for title, _ in columns.values()), "Notes"]]
    rows.append(["---", "---", *["---:"] * len(columns), "---"])
    for model, figures in results.items():
        for contender, each in figures.items():
            cells = [
                "" if each.get(key) is None else form.format(each[key]) for key, (_, form) in columns.items()
            ]
            notes = [
                "no CUDA graph" * (each.get("graph") is False),
                "cold, but with its GEMMs tuned" * (contender == OURS[1] and OURS[0] in figures),
                "the warm compile missed Inductor's cache" * bool(each.get("warm_misses")),
                each.get("failure", "")[:100],
            ]
            rows.append([model, contender, *cells, "; ".join(filter(None, notes))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    arguments, results = parse_arguments(), {}
    machine = device.gpus()[0].name if device.gpus() else "CPU"
    setting = {
        "device": machine,
        "layers": arguments.layers,
        "tiny": arguments.tiny,
        "jobs": arguments.jobs,
    }

    def publish(so_far: dict[str, Figures]) -> None:
        for model, figures in so_far.items():
            results[model] = {x: each | {"speedup": speedup(figures, x)} for x, each in figures.items()}
        if arguments.json:
            arguments.json.write_text(json.dumps(setting | {"models": results}, indent=1))

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        arguments.work = arguments.work or Path(scratch)
        measure(arguments, publish)
    print(", ".join(f"{name}: {value}" for name, value in setting.items()), table(results), sep="\n\n")
    return any("failure" in each for figures in results.values() for each in figures.values())


if __name__ == "__main__":
    sys.exit(int(main()))
