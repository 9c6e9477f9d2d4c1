"""Whole models under autogemm, beside eager torch, plain torch.compile, stock max-autotune and Liger.

Each contender is compiled cold in a process of its own, and warm in another. Then one process for each
model loads them all from those caches, checks them against fp32, and times them interleaved as CUDA graphs.
It needs transformers, peft for LoRA, and liger-kernel for that peer, which takes the decoders' training.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path

from model_tasks import Figures, Task, Workers

from autogemm import device

# BERT-base, ViT-B and GPT-2 are whole. The others have a few of their layers.
LAYERS = {
    "llama-decode-1": 4,
    "llama-decode-16": 4,
    "llama-decode-int4": 4,
    "llama-prefill": 4,
    "bert": 12,
    "gpt2-train": 12,
    "llama-train": 4,
    "llama-lora": 4,
    "qwen2-train": 2,
    "qwen2-lora": 2,
    "qwen3-train": 2,
    "phi3-train": 2,
    "vit-train": 12,
    "bert-train": 12,
}
# The backend as it comes, with AUTOGEMM_EFFORT=quick, and with that mode.
OURS = ("autogemm", "autogemm-quick", "autogemm-max-autotune")
CONTENDERS = ("eager", "compile", "max-autotune", "liger", *OURS)
OF_LIGER = ("llama-train", "llama-lora", "qwen2-train", "qwen2-lora", "qwen3-train", "phi3-train")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=LAYERS, default=list(LAYERS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=[x for x in CONTENDERS if x != "liger"])
    add(
        "--layers", type=int, help="of each model (default: 2 or 4 of the large ones', all 12 of the others')"
    )
    add(
        "--jobs",
        type=int,
        default=1,
        help="processes that work at once (default: 1). They take turns to time on the GPU, and the waits "
        "of Inductor's timer are not counted. Only one at a time tunes our kernels",
    )
    add("--timeout", type=float, default=1800, help="seconds for each process to compile, or to time")
    add("--seconds", type=float, default=2, help="of timing for each model (default: 2)")
    add("--work", type=Path, help="keep caches and logs here; a compile that is there is not repeated")
    add("--use-store", action="store_true", help="use your autogemm cache, so that our compile is not cold")
    add("--tiny", action="store_true", help="tiny sizes, to check the script; they run on a CPU too")
    add("--profile", action="store_true", help="note the µs by kind of kernel; the JSON has each one")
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


class Run:
    """Each model is timed as soon as its compiles are done, so a run that is cut short still tells."""

    def __init__(self, arguments: argparse.Namespace, publish: Callable[[dict[str, Figures]], None]) -> None:
        self._arguments, self._publish, self._start = arguments, publish, time.monotonic()
        self._results: dict[str, Figures] = {
            model: {x: {} for x in arguments.contenders if x != "liger" or model in OF_LIGER}
            for model in arguments.models
        }
        # Ours share their tuning, so they compile in order.
        chains = [[x] for x in arguments.contenders if x not in OURS]
        self._chains = [*chains, [x for x in OURS if x in arguments.contenders]]
        self._chains_left = dict.fromkeys(arguments.models, len(self._chains))
        self._recording, self._tuning = threading.Lock(), threading.Lock()

    def measure(self) -> None:
        jobs = self._arguments.jobs
        with ThreadPoolExecutor(jobs) as pool, closing(Workers(jobs, self._arguments.timeout)) as workers:
            started = [
                pool.submit(self._follow, workers, model, chain)
                for model in self._results
                for chain in self._chains
            ]
            for each in started:
                each.result()

    def _follow(self, workers: Workers, model: str, chain: Sequence[str]) -> None:
        for contender in (x for x in chain if x != "eager"):
            with self._tuning if contender in OURS else nullcontext():
                self._do(workers, model, [contender], "cold")
            self._do(workers, model, [contender], "warm")
        with self._recording:
            self._chains_left[model] -= 1
            is_last = not self._chains_left[model]
        if is_last:
            self._do(workers, model, self._arguments.contenders, "timed")

    def _do(self, workers: Workers, model: str, contenders: Sequence[str], phase: str) -> None:
        arguments, results = self._arguments, self._results[model]
        if not (working := [x for x in contenders if x in results and "failure" not in results[x]]):
            return
        layers = arguments.layers[model]
        folder = arguments.work.absolute() / f"{model}-{layers}{'-tiny' * arguments.tiny}"
        options = {name: getattr(arguments, name) for name in ("tiny", "seconds", "profile", "use_store")}
        task = Task(model, layers, working, phase, str(folder), **options)
        if phase == "timed" or "failure" in task.figures()[working[0]]:
            workers.do(task)
        with self._recording:
            for contender, figures in task.figures().items():
                results[contender] |= figures
            self._publish(self._results)
            seconds = time.monotonic() - self._start
            print(f"{seconds:4.0f} s: {model}, {phase}: {', '.join(working)}", file=sys.stderr, flush=True)


def speedup(figures: Figures, contender: str) -> float | None:
    """Over the fastest of the peers."""
    peers = [each["time_us"] for name, each in figures.items() if name not in OURS and "time_us" in each]
    return min(peers) / figures[contender]["time_us"] if peers and "time_us" in figures[contender] else None


def table(results: dict[str, Figures]) -> str:
    columns = {
        "time_us": ("Time, µs", "{:.0f}"),
        "noise": ("Noise", "{:.1%}"),
        "uncaptured_us": ("With no graph", "{:.0f}"),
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
                "cold, but with its GEMMs tuned" * (contender in OURS[1:] and OURS[0] in figures),
                "the warm compile missed Inductor's cache" * bool(each.get("warm_misses")),
                *(f"{kind} {time:.0f}" for kind, time in each.get("kinds", {}).items() if time),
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
        Run(arguments, publish).measure()
    print(", ".join(f"{name}: {value}" for name, value in setting.items()), table(results), sep="\n\n")
    return any("failure" in each for figures in results.values() for each in figures.values())


if __name__ == "__main__":
    sys.exit(int(main()))
