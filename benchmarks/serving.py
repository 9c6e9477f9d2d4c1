"""vLLM's engine with the plugin and without: its start, its KV cache, and its speed under four loads.

The models are Qwen2.5 7B and half the layers of Qwen3 30B-A3B, with random weights. Each engine starts twice
in a process of its own. The first start is from empty caches, and the two engines then share the card and
take turns at each load. The later starts take turns too, since a host drifts by more than they differ. So
they are given a KV cache's size: neither could measure its memory while the other allocates.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import processes

DENSE = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
EXPERTS = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 24,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
INT4["modules_in_block_to_quantize"] = ["self_attn", "mlp"]  # there is no file for vLLM to read them from
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCK_FP8 = FP8 | {"weight_block_size": [128, 128]}
MODELS = {
    "bf16": DENSE,
    "int4": DENSE | {"quantization_config": INT4},
    "fp8": DENSE | {"quantization_config": FP8},
    "block-fp8": DENSE | {"quantization_config": BLOCK_FP8},
    "experts": EXPERTS,
    "int4-experts": EXPERTS | {"quantization_config": INT4},
    "fp8-experts": EXPERTS | {"quantization_config": BLOCK_FP8},
}
# Requests at once, the tokens of each prompt, and those that each generates.
LOADS = {
    "batch 1": (1, 16, 64),
    "batch 16": (16, 16, 64),
    "batch 128": (128, 16, 48),
    "prefill": (8, 1024, 1),
}
VOCABULARY, ROUNDS, MOST_SECONDS = 152064, 7, 20
PROFILED_LINES = 32
CACHES = "AUTOGEMM_CACHE_DIR VLLM_CACHE_ROOT TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR CUDA_CACHE_PATH"
OPTIONS = {
    "max_model_len": 2048,
    "max_num_batched_tokens": 8192,
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.45,
    "load_format": "dummy",
    "skip_tokenizer_init": True,
}


def new_engine(folder: str, is_ours: bool, **options: Any) -> Any:
    os.environ.update({name: f"{folder}/{is_ours}/{name}" for name in CACHES.split()})
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # a start would compile it, and no load uses it
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    from vllm import LLM

    return LLM(folder, additional_config={"autogemm": is_ours}, **OPTIONS, **options)


def keep_to_the_last_cores() -> None:
    """For the main threads of a client and its engine. A shared host's cores differ in speed."""
    pids = [os.getpid(), *(child.pid or 0 for child in multiprocessing.active_children())]
    for pid, core in zip(pids, sorted(os.sched_getaffinity(0))[::-2], strict=False):
        os.sched_setaffinity(pid, {core})


def serve(connection: Connection, folder: str, is_ours: bool) -> None:
    start, draw = time.perf_counter(), random.Random(0)
    llm = new_engine(folder, is_ours, worker_extension_cls="kernel_times.Recorder")
    connection.send((time.perf_counter() - start, llm.llm_engine.vllm_config.cache_config.num_gpu_blocks))
    from vllm import SamplingParams

    keep_to_the_last_cores()
    for request in iter(connection.recv, None):
        if isinstance(request, str):
            connection.send(*llm.collective_rpc(request))
            continue
        requests, prompt, generated = request
        prompts = [{"prompt_token_ids": draw.choices(range(VOCABULARY), k=prompt)} for _ in range(requests)]
        sampling = SamplingParams(max_tokens=generated, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        connection.send(time.perf_counter() - start)


class Engine(NamedTuple):
    connection: Connection
    start_seconds: float
    blocks: int  # of its KV cache

    def run(self, request: tuple[int, int, int] | str) -> Any:
        """A load, which gives its seconds, or a method of its worker."""
        self.connection.send(request)
        return self.connection.recv()


@contextlib.contextmanager
def started(folder: str, is_ours: bool) -> Iterator[Engine]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, folder, is_ours))
    with ours:
        with theirs:
            process.start()
        yield Engine(ours, *ours.recv())
        ours.send(None)
    process.join()


def speedup(stock: Engine, ours: Engine, load: tuple[int, int, int]) -> float:
    """The median over rounds, in which each side goes first in turn. A close race gets more of them."""
    ratios: list[float] = []
    end = time.perf_counter() + MOST_SECONDS
    while len(ratios) < ROUNDS or not (is_clear(ratios) or time.perf_counter() > end):
        times = {engine: engine.run(load) for engine in (stock, ours)[:: (-1) ** len(ratios)]}
        ratios.append(times[stock] / times[ours])
    print(load, *(f"{ratio:.3f}" for ratio in ratios), f"in {times[stock]:.3f} s", file=sys.stderr)
    return statistics.median(ratios)


def is_clear(ratios: list[float]) -> bool:
    """Whether their median is about three of its standard errors from a tie."""
    low, median, high = statistics.quantiles(ratios)
    return abs(median - 1) > 3 * (high - low) / len(ratios) ** 0.5


def write_profile(title: str, engine: Engine, file: TextIO) -> None:
    for name, load in LOADS.items():
        *_, times = map(engine.run, ("record_kernels", load, "recorded_kernels"))
        lines = (f"{time / 1e3:9.2f} ms  {what[:140]}" for what, time in times[:PROFILED_LINES])
        print(f"{title}, {name}", *lines, sep="\n", file=file, flush=True)


def config_of(name: str, layers: int | None) -> str:
    depth = {"num_hidden_layers": layers} if layers else {}
    return json.dumps(MODELS[name] | depth | {"vocab_size": VOCABULARY, "torch_dtype": "bfloat16"})


def row(name: str, layers: int | None, profile: TextIO | None) -> Iterator[str]:
    yield name
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "config.json").write_text(config_of(name, layers))
        with started(folder, False) as stock, started(folder, True) as ours:
            yield against(ours.start_seconds, stock.start_seconds)
            yield f"{ours.blocks} against {stock.blocks}"
            yield from (f"{speedup(stock, ours, load):.3f}×" for load in LOADS.values())
            if profile:  # last, since the profiler leaves a process slower
                write_profile(f"{name}, stock", stock, profile)
                write_profile(f"{name}, autogemm", ours, profile)
        commands = ([sys.executable, __file__, "--start", json.dumps([folder, x])] for x in (True, False))
        yield against(*processes.in_turns([processes.Command(words, os.environ) for words in commands]))


def against(ours: float, stock: float) -> str:
    return f"{ours:.1f} against {stock:.1f}, {ours / stock:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--profile", type=argparse.FileType("w"), help="a file for the time of each kernel")
    parser.add_argument("--start", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.start:
        _running = new_engine(*options.start, kv_cache_memory_bytes=2 << 30)
        os._exit(0)  # the time of a shutdown would hide some of the start's
    columns = ["Model", "First start, s", "KV blocks", *LOADS, "Later start, s"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)
    for name in options.models:
        for cell in row(name, options.layers, options.profile):
            print("|", cell, end=" ", flush=True)
        print("|", flush=True)


if __name__ == "__main__":
    main()
