"""What it costs to turn autogemm on, from empty caches. Each figure comes from a process of its own.

decoder:  the first call of a compiled 7B-class decoder of four layers, and the first at another batch size
training: compiled steps of 24 MLPs, as GPT-2 medium has them, whose sequence length changes at each one
eager:    the same steps through `autogemm.linear` and `F.linear`, with no compile
memory:   the tuner's peak on the GPU, for a gated GEMM
tune:     `autogemm tune` of one shape, beside importing torch and making a first CUDA call
"""

import argparse
import functools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import mean

import torch
import torch.nn.functional as F

import autogemm
from autogemm import Problem, device
from autogemm.tuning.worker import Bench


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def decoder(backend: str) -> str:
    from transformers import Qwen2Config, Qwen2Model

    sizes = {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    }
    with torch.device("cuda"):
        model = Qwen2Model(Qwen2Config(num_hidden_layers=4, **sizes)).bfloat16().eval()
    compiled = torch.compile(model, backend=backend)
    batches = (torch.zeros(size, 1, dtype=torch.long, device="cuda") for size in (16, 40))
    first, second = (seconds(lambda: compiled(tokens, use_cache=False)) for tokens in batches)  # noqa: B023
    return f"first call {first:.1f} s, at another batch size {second:.1f} s"


def training(backend: str, is_compiled: bool = True) -> str:
    linear = F.linear if is_compiled or backend != "autogemm" else autogemm.linear
    draw = random.Random(0)
    lengths = [8 * draw.randint(64, 1024) for _ in range(200)]
    randn = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    layers = [
        [randn(shape).div_(100).requires_grad_() for shape in ((4096, 1024), (1024, 4096))] for _ in range(24)
    ]

    def loss(x: torch.Tensor) -> torch.Tensor:
        for up, down in layers:
            x = x + linear(F.gelu(linear(x, up)), down)
        return x.square().mean()

    model = torch.compile(loss, backend=backend) if is_compiled else loss

    def step(length: int) -> None:
        model(randn(length, 1024)).backward()

    times, again = ([seconds(functools.partial(step, length)) for length in lengths] for _ in range(2))
    early = ", ".join(f"{each:.1f}" for each in times[:3])
    later = f"{mean(times[3:]) * 1e3:.2f} ms, at most {max(times[3:]):.3f} s"
    return f"first steps {early} s; later ones {later}; each length again {mean(again[3:]) * 1e3:.2f} ms"


def eager(backend: str) -> str:
    return training(backend, is_compiled=False)


@torch.no_grad()
def memory(_backend: str) -> str:
    """The worker's own class, in this process, checks and times the finalists of a search."""
    problem = Problem(16384, 14336, 4096, op="gated_linear")
    (result,) = autogemm.tune([problem], effort="quick")
    bench = Bench(problem, device.target())
    for trial in sorted(result.finalists, key=lambda trial: not trial.is_torch):
        bench.trial(trial)
    return (
        f"{torch.cuda.max_memory_reserved() / 1e9:.1f} GB, for operands of {problem.bytes_moved / 1e9:.2f} GB"
    )


def tune(backend: str) -> str:
    ours = ["-m", "autogemm", "tune", "48x5120x3584", "--effort", "quick"]
    command = ours if backend == "autogemm" else ["-c", "import torch; torch.ones(1).cuda()"]
    start = time.perf_counter()
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    return f"{time.perf_counter() - start:.1f} s"


CASES = {case.__name__: case for case in (decoder, training, eager, memory, tune)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for name in options.cases:
        if options.alone:
            print(f"{name}, {options.alone}: {CASES[name](options.alone)}", flush=True)
            return
        for backend in ("autogemm",) if name == "memory" else ("inductor", "autogemm"):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                caches = {
                    f"{tool}_CACHE_DIR": f"{folder}/{tool}"
                    for tool in ("AUTOGEMM", "TORCHINDUCTOR", "TRITON")
                }
                command = [sys.executable, __file__, "--cases", name, "--alone", backend]
                subprocess.run(command, env=os.environ | caches, check=False)


if __name__ == "__main__":
    main()
