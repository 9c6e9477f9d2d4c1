"""The manual's recipes on models at full depth, beside the same code with Inductor as the backend.

generate  Llama 3.1 8B, by transformers' `generate` with a static cache: the time of one token
finetune  Llama 3.2 1B, on 4x1024 tokens: both passes, the whole head, and a step of fused AdamW

The weights are random, in bf16. Each contender has a process of its own, with empty caches. They make their
first calls side by side, and then take turns on a quiet card, by the wall clock. Both jobs need 120 GB.
Last, a profiler adds up the time for which the GPU is busy, with a token's share of the prefill.
"""

import argparse
import contextlib
import functools
import itertools
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch
from clocks import Clock, seconds
from kernel_times import IDLE, KINDS, Recorder
from model_cases import llama, tokens
from torch._inductor.runtime.benchmarking import benchmarker
from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig

import autogemm
from autogemm import device
from autogemm.cache import locks

PROMPT, NEW_TOKENS, STEPS = 128, 64, 4
OVERLAPPED = {"mode": None, "options": {"triton.cudagraphs": True, "triton.enable_pdl": True}}
PEERS: dict[str, dict[str, Any]] = {"torch.compile": {}, "max-autotune": {"mode": "max-autotune"}}
RECIPES = PEERS | {
    "autogemm": {"backend": "autogemm"},
    "autogemm, overlapped": {"backend": "autogemm", **OVERLAPPED},
    "autogemm, overlapped, int4": {"backend": "autogemm", **OVERLAPPED},
}

Round = Callable[[], float]  # gives the seconds of one token, or of one step


def generating(recipe: str, options: argparse.Namespace) -> Round:
    model = llama(1 if options.tiny else 32, options.tiny)
    if recipe.endswith("int4"):
        autogemm.accelerate(model, weights="int4")
        torch.cuda.empty_cache()
    prompt, config = tokens(model.config.vocab_size, options.batch, PROMPT), CompileConfig(**RECIPES[recipe])
    model.generation_config.update(eos_token_id=None, pad_token_id=0, cache_implementation="static")

    def generate() -> float:
        """The median gap leaves out the prefill, and any capture of a graph."""
        model.generate(prompt, max_new_tokens=NEW_TOKENS, compile_config=config, streamer=(clock := Clock()))
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(clock))

    return generate


def fine_tuning(recipe: str, options: argparse.Namespace) -> Round:
    hidden, inner, layers, vocabulary = (64, 24, 1, 40) if options.tiny else (2048, 8192, 16, 128256)
    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_key_value_heads=8,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    ids = tokens(vocabulary, 4, 4 if options.tiny else 1024)
    model.compile(**RECIPES[recipe])

    def steps() -> None:
        for _ in range(STEPS):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return lambda: seconds(steps) / STEPS


JOBS = {"generate": (generating, list(RECIPES)), "finetune": (fine_tuning, ["torch.compile", "autogemm"])}
_round: Round  # of this process's contender


def first_call(folder: str, job: str, recipe: str, options: argparse.Namespace) -> float:
    global _round
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor", AUTOGEMM_CACHE_DIR=f"{folder}/autogemm")
    if recipe == "max-autotune" and device.gpus():  # its timer waits for the card as ours does
        benchmarker.benchmark_gpu = locks.gpu(device.target())(benchmarker.benchmark_gpu)
    torch.manual_seed(0)
    with torch.device("cuda" if device.gpus() else "cpu"):
        _round = JOBS[job][0](recipe, options)
    took = seconds(_round)
    print(f"{job}, {recipe}: the first call took {took:.0f} s", file=sys.stderr, flush=True)
    return took


def settle() -> float:
    """The seconds for which `wait()` goes on tuning."""
    took = seconds(autogemm.wait)
    _round()
    if summary := autogemm.summary():
        print(summary, file=sys.stderr, flush=True)
    return took


def play() -> float:
    """On the same core as the others, since a shared host's cores differ in speed."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    return _round()


def busy_ms(job: str) -> float:
    if not device.gpus():
        return math.nan
    (recorder := Recorder()).record_kernels()
    _round()
    microseconds = sum(time for kind, time in recorder.recorded_kernels()[: len(KINDS)] if kind != IDLE)
    return microseconds / 1e3 / (NEW_TOKENS if job == "generate" else STEPS)


def race(job: str, processes: dict[str, ProcessPoolExecutor], rounds: int, *more: dict[str, float]) -> None:
    """Each speed-up is over the fastest peer, round by round. `more` are further columns."""
    played = [{name: each.submit(play).result() for name, each in processes.items()} for _ in range(rounds)]
    times = {name: statistics.median(each[name] for each in played) for name in processes}
    peer = min(PEERS.keys() & times.keys(), key=times.__getitem__)
    profiled = {name: each.submit(busy_ms, job).result() for name, each in processes.items()}
    for name, time in times.items():
        gains = [each[peer] / each[name] for each in played]
        cells = [job, name, f"{1e3 * time:.2f}", f"{statistics.median(gains):.3f}×", f"{min(gains):.3f}×"]
        cells += [f"{profiled[name]:.2f}", *(f"{column[name]:.0f}" for column in more)]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--batch", type=int, default=1, help="of generate")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tiny", action="store_true", help="check the script; this runs on a CPU too")
    options = parser.parse_args()
    if not (options.tiny or device.gpus()):
        parser.error("these models need an NVIDIA GPU; --tiny checks the script without one")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        start = functools.partial(ProcessPoolExecutor, 1, get_context("spawn"))
        processes = {(job, x): stack.enter_context(start()) for job in options.jobs for x in JOBS[job][1]}
        started = {
            key: process.submit(first_call, f"{folder}/{number}", *key, options)
            for number, (key, process) in enumerate(processes.items())
        }
        first = {key: future.result() for key, future in started.items()}
        waits = {key: process.submit(settle).result() for key, process in processes.items()}
        print("| Job | Recipe | ms | Speed-up | Worst round | GPU's ms | First call, s | wait(), s |")
        print("|---" * 8 + "|")
        for job in options.jobs:
            own, *columns = ({x: each[job, x] for x in JOBS[job][1]} for each in (processes, first, waits))
            race(job, own, options.rounds, *columns)


if __name__ == "__main__":
    main()
