"""Two recipes of the manual on models at full depth, beside the same code with Inductor as the backend.

generate  Llama 3.1 8B in bf16, by transformers' `generate` with a static cache: the time of one token
finetune  Llama 3.2 1B in bf16, on 8x1024 tokens: both passes, the whole head, and a step of fused AdamW

The weights are random. Each contender has a process of its own, with empty caches. They compile side by
side, and then take turns on a quiet card, by the wall clock.
"""

import argparse
import contextlib
import functools
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from generate import seconds
from model_cases import Clock, llama, tokens
from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig

import autogemm
from autogemm import device

BACKENDS = ("inductor", "autogemm")
PROMPT, NEW_TOKENS, STEPS = 128, 128, 4

Round = Callable[[], float]  # gives the seconds of one token, or of one step


def generating(backend: str, tiny: bool) -> Round:
    model = llama(1 if tiny else 32, tiny)
    prompt, config = tokens(model.config.vocab_size, 1, PROMPT), CompileConfig(backend=backend)
    model.generation_config.update(eos_token_id=None, pad_token_id=0, cache_implementation="static")

    def generate() -> float:
        """The median gap leaves out the prefill, and any capture of a graph."""
        model.generate(prompt, max_new_tokens=NEW_TOKENS, compile_config=config, streamer=(clock := Clock()))
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(clock))

    return generate


def fine_tuning(backend: str, tiny: bool) -> Round:
    hidden, inner, layers, vocabulary = (64, 24, 1, 40) if tiny else (2048, 8192, 16, 128256)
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
    ids = tokens(vocabulary, 8, 4 if tiny else 1024)
    loss = torch.compile(lambda: model(ids, labels=ids).loss, backend=backend)

    def steps() -> None:
        for _ in range(STEPS):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()

    return lambda: seconds(steps) / STEPS


JOBS = {"generate": generating, "finetune": fine_tuning}


@functools.cache
def round_of(job: str, backend: str, tiny: bool) -> Round:
    torch.manual_seed(0)
    with torch.device("cuda" if device.gpus() else "cpu"):
        return JOBS[job](backend, tiny)


def warm_up(folder: str, *contender: object) -> tuple[float, float]:
    """The seconds of the first round, and then those for which `wait()` goes on tuning."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor", AUTOGEMM_CACHE_DIR=f"{folder}/autogemm")
    first = seconds(round_of(*contender))
    tuning = seconds(autogemm.wait)
    round_of(*contender)()
    return first, tuning


def play(*contender: object) -> float:
    return round_of(*contender)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="check the script; this runs on a CPU too")
    options = parser.parse_args()
    if not (options.tiny or device.gpus()):
        parser.error("these models need an NVIDIA GPU; --tiny checks the script without one")
    contenders = [(job, backend, options.tiny) for job in options.jobs for backend in BACKENDS]
    with contextlib.ExitStack() as stack:
        folders = {x: stack.enter_context(tempfile.TemporaryDirectory()) for x in contenders}
        pools = {x: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for x in contenders}
        warming = {x: pools[x].submit(warm_up, folders[x], *x) for x in contenders}
        starts = {x: future.result() for x, future in warming.items()}
        print("| Job | ms | Stock's | Speed-up | Worst round | First round, s | Stock's | wait(), s |")
        print("|---" * 8 + "|")
        for stock, ours in zip(contenders[::2], contenders[1::2], strict=True):
            rounds = [
                [1e3 * pools[x].submit(play, *x).result() for x in (ours, stock)]
                for _ in range(options.rounds)
            ]
            gains = [theirs / own for own, theirs in rounds]
            cells = [
                *(f"{statistics.median(times):.2f}" for times in zip(*rounds, strict=True)),
                *(f"{gain:.3f}×" for gain in (statistics.median(gains), min(gains))),
                *(f"{took:.0f}" for took in (starts[ours][0], starts[stock][0], starts[ours][1])),
            ]
            print(f"| {' | '.join([ours[0], *cells])} |", flush=True)


if __name__ == "__main__":
    main()
