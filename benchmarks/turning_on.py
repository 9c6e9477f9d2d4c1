"""What it costs to turn autogemm on, from empty caches. Each figure comes from a process of its own.

decoder:  the first call of a compiled 7B-class decoder of four layers, and the first at another batch size
generate: the first token after `accelerate`, and the longest wait for a later one, while sizes are tuned
training: compiled steps of 24 MLPs, as GPT-2 medium has them, whose sequence length changes at each one
eager:    the same steps through `autogemm.linear` and `F.linear`, with no compile
settled:  GEMMs at the sizes that `wait()` has tuned, beside the same from whole tables
memory:   the most that the worker adds to the GPU's memory, for a gated GEMM
tune:     `autogemm tune` of one shape, beside importing torch and making a first CUDA call

These are whole jobs, timed from outside: from empty caches, and again from those that they left. The second
time, stock's process and ours take turns, since a host drifts by far more than the two differ.

lora, lora_compiled: Llama 3.2 1B with adapters of rank 16, at a new length in each step
embeddings:          BERT-base, compiled, with a new batch and length in each step

cuDNN's attention is off. It makes a plan for each new length, which takes long enough to hide our costs.
"""

import argparse
import functools
import itertools
import operator
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean, mean, stdev

import processes
import torch
import torch.nn.functional as F
from clocks import Clock, seconds

OURS = "autogemm"
randn = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)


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


def generate(backend: str) -> str:
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device("cuda"):
        config = LlamaConfig(num_hidden_layers=8, eos_token_id=None, pad_token_id=0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(3, config.vocab_size, (1, 128))
    torch.cuda.synchronize()
    start, clocks = time.perf_counter(), []
    accelerate(model, backend)
    while time.perf_counter() < start + (25 if backend == OURS else 4):
        clocks.append(clock := Clock())
        model.generate(prompt, max_new_tokens=128, do_sample=False, streamer=clock)
    gaps = [later - earlier for earlier, later in itertools.pairwise([*itertools.chain(*clocks)][1:])]
    later = f"later ones {mean(gaps) * 1e3:.2f} ms, at most {max(gaps):.3f} s"
    last = f"the last 128 {(clocks[-1][-1] - clocks[-1][1]) / 127 * 1e3:.2f} ms"
    return f"first token {clocks[0][1] - start:.2f} s; {later}; {last}"


def accelerate(model: torch.nn.Module, backend: str) -> torch.nn.Module:
    if backend == OURS:
        import autogemm

        autogemm.accelerate(model)
    return model


def training(backend: str, is_compiled: bool = True) -> str:
    """Stock's steps take turns with ours, since two processes differ by more than the two do.

    cuBLAS takes long over a size only the first time, so each has lengths of its own. The two of a step fill
    the same tiles, and each side goes first, and has the longer, equally often.
    """
    import autogemm

    shapes = (4096, 1024), (1024, 4096)
    layers = [[randn(shape).div_(100).requires_grad_() for shape in shapes] for _ in range(24)]

    def loss(x: torch.Tensor, linear: Callable[..., torch.Tensor] = F.linear) -> torch.Tensor:
        for up, down in layers:
            x = x + linear(F.gelu(linear(x, up)), down)
        return x.square().mean()

    models = [functools.partial(loss, linear=autogemm.linear), loss]
    if is_compiled:  # Dynamo knows a function by its line, and would share what it learns of the sizes
        models[0] = torch.compile(lambda x: loss(x), backend=backend)
        models[1] = torch.compile(lambda x: loss(x))
    torch.empty(16 << 30, dtype=torch.uint8, device="cuda")  # or either may pay for the allocator's growth
    steps = list(enumerate(random.Random(0).sample(range(512, 8192, 8), 403)))

    def step(number: int, base: int) -> list[float]:
        def one(side: int) -> float:
            length = base + 2 + 4 * ((side + number // 2) % 2)
            return seconds(lambda: models[side](randn(length, 1024)).backward())

        times = {side: one(side) for side in (number % 2, 1 - number % 2)}
        return [times[0], times[1]]

    def means(some: list[tuple[int, int]]) -> str:
        times = [[each * 1e3 for each in step(*x)] for x in some]
        ours, stock = map(mean, zip(*times, strict=True))
        error = stdev(itertools.starmap(operator.sub, times)) / len(times) ** 0.5
        return f"{ours:.2f} ms against {stock:.2f} (the difference ± {error:.2f})"

    first = ", ".join(
        f"{ours:.1f} s against {stock:.1f}" for ours, stock in itertools.starmap(step, steps[:3])
    )
    return (
        f"first steps {first}; new lengths {means(steps[3:203])}; wait() {seconds(autogemm.wait):.1f} s; "
        f"other new lengths {means(steps[203:])}; those again {means(steps[203:])}"
    )


def eager(backend: str) -> str:
    return training(backend, is_compiled=False)


@torch.no_grad()
def settled(_backend: str) -> str:
    import autogemm
    from autogemm import device
    from autogemm.problem.span import Span
    from autogemm.runtime.dispatch import Gemm
    from autogemm.tuning import api
    from autogemm.tuning.timer import Timer

    shapes, sizes, gpu = ((4608, 3584), (3584, 18944)), (3, 24, 57, 110, 200), device.target()

    def speedups() -> Iterator[float]:
        for (n, k), m in itertools.product(shapes, sizes):
            problem = autogemm.Problem(m, n, k)
            timer = Timer(gpu, problem.bytes_moved, problem.flops)
            copies = [(randn(m, k), randn(n, k)) for _ in range(timer.copies)]
            calls = [lambda i, f=f, copies=copies: f(*copies[i]) for f in (autogemm.linear, F.linear)]
            ours, theirs = timer.race(calls, 0.1)
            yield theirs.time_us / ours.time_us

    for (n, k), m in itertools.product(
        shapes, (1, *sizes)
    ):  # each GEMM's first size is not among those timed
        autogemm.linear(randn(m, k), randn(n, k))
    autogemm.wait()
    met = list(speedups())
    os.environ["AUTOGEMM_CACHE_DIR"] += "-whole"
    api.run([Span(autogemm.Problem(1, *shape), "m", 1, 256) for shape in shapes], gpu, effort="quick")
    Gemm.forget_routes()
    ratios = [ours / whole for ours, whole in zip(met, speedups(), strict=True)]
    return f"{geometric_mean(ratios):.3f} of the tables' speed, from {min(ratios):.3f} to {max(ratios):.3f}"


@torch.no_grad()
def memory(_backend: str) -> str:
    import autogemm

    problem = autogemm.Problem(16384, 14336, 4096, op="gated_linear")
    tuning = threading.Thread(target=autogemm.tune, args=([problem],), kwargs={"effort": "quick"})
    before = least = torch.cuda.mem_get_info()[0]
    tuning.start()
    while tuning.is_alive():
        least = min(least, torch.cuda.mem_get_info()[0])
        time.sleep(0.002)
    return f"{(before - least) / 1e9:.2f} GB, for operands of {problem.bytes_moved / 1e9:.2f} GB"


def lora(backend: str, is_compiled: bool = False) -> str:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("cuda"):
        config = LlamaConfig(num_hidden_layers=16, tie_word_embeddings=True, use_cache=False, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        adapters = LoraConfig(r=16, target_modules="all-linear")
        model = get_peft_model(model, adapters, autocast_adapter_dtype=False)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-5, fused=True)
    model = torch.compile(model, backend=backend) if is_compiled else accelerate(model, backend)

    def step(length: int) -> None:
        tokens = torch.randint(config.vocab_size, (4, length), device="cuda")
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return in_steps(step, random.Random(0).sample(range(400, 1025), 600 if is_compiled else 300))


def in_steps(step: Callable[[int], None], arguments: Sequence[int]) -> str:
    """The first two hold any compiles."""
    first, rest = (seconds(lambda: list(map(step, some))) for some in (arguments[:2], arguments[2:]))  # noqa: B023
    return f"two steps took {first:.1f} s, and the rest {rest:.1f} s"


def lora_compiled(backend: str) -> str:
    return lora(backend, is_compiled=True)


@torch.no_grad()
def embeddings(backend: str) -> str:
    from transformers import BertConfig, BertModel

    with torch.device("cuda"):
        model = torch.compile(BertModel(BertConfig()).bfloat16().eval(), backend=backend)
    draw = random.Random(0)

    def step(_: int) -> None:
        tokens = torch.randint(30000, (draw.randint(2, 32), draw.randint(16, 256)), device="cuda")
        model(tokens).pooler_output.cpu()

    return in_steps(step, range(4500))


def tune(backend: str) -> str:
    ours = ["-m", "autogemm", "tune", "48x5120x3584", "--effort", "quick"]
    command = ours if backend == OURS else ["-c", "import torch; torch.ones(1).cuda()"]
    start = time.perf_counter()
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    return f"{time.perf_counter() - start:.1f} s"


JOBS = (lora, lora_compiled, embeddings)
CASES = {x.__name__: x for x in (decoder, generate, training, eager, settled, memory, tune, *JOBS)}


def compare(name: str, folder: str) -> None:
    commands, tools = [], ("AUTOGEMM", "TORCHINDUCTOR", "TRITON")
    for backend in (OURS,) if name in ("training", "eager", "settled", "memory") else ("inductor", OURS):
        caches = {f"{tool}_CACHE_DIR": f"{folder}/{backend}/{tool}" for tool in tools}
        words = [sys.executable, __file__, "--cases", name, "--alone", backend]
        commands.append(processes.Command(words, os.environ | caches))
        taken, loop_us = processes.alone(commands[-1])
        print(f"{name}, {backend}: {taken:.1f} s in all (the host's loop: {loop_us:.0f} µs)", flush=True)
    if CASES[name] in JOBS:
        stock, ours = processes.in_turns(commands)
        print(f"{name}, from those caches: {ours:.1f} s against {stock:.1f}, {ours / stock:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for name in options.cases:
        if options.alone:
            torch.backends.cuda.enable_cudnn_sdp(False)
            print(f"{name}, {options.alone}: {CASES[name](options.alone)}", flush=True)
            if autogemm := sys.modules.get(OURS):
                summary = autogemm.summary()
                tuned = sum(entry.speedup is not None for entry in summary)
                print(f"{name}: {str(summary).splitlines()[0]}, {tuned} on our kernels", flush=True)
            return
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            compare(name, folder)


if __name__ == "__main__":
    main()
