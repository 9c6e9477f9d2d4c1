"""A model's head with its loss, forward and backward: time and peak memory, beside stock torch and Liger.

Prints a Markdown table. Liger is in it if `liger-kernel` is installed. It sums the weight's gradient in 16
bits unless it is told otherwise, so it has two rows. The error, against fp32, is of that gradient, or with a
frozen weight of x's.
"""

import argparse
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import autogemm
from autogemm import device
from autogemm.tuning.awaited import holding_the_gpu

SHAPES = ["8192x128256x4096", "6144x151936x2048", "32768x128256x4096", "2048x128256x4096", "12288x50257x768"]
ROUNDS = 15

Head = Callable[[Tensor, Tensor, Tensor], Tensor]


def stock(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """As transformers writes it."""
    return F.cross_entropy(F.linear(x, weight).float(), target)


def contenders(where: torch.device) -> dict[str, Head]:
    torch.compiler.reset()
    heads: dict[str, Head] = {
        "eager": stock,
        "torch.compile": torch.compile(stock, dynamic=False),
        "linear_cross_entropy": autogemm.linear_cross_entropy,
        "the backend": torch.compile(lambda *tensors: stock(*tensors), backend="autogemm", dynamic=False),
    }
    if where.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as liger

        heads |= {"Liger": liger, "Liger, fp32 sums": functools.partial(liger, accum_dtype=torch.float32)}
    return heads


def gradient(head: Head, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """The loss is divided, as under gradient accumulation."""
    return torch.autograd.grad(head(x, weight, target) / 3, [t for t in (x, weight) if t.requires_grad])[-1]


def in_fp32(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """What `gradient` should give, from a few rows at a time."""
    x, weight = (each.detach().float().requires_grad_(each.requires_grad) for each in (x, weight))
    for first in range(0, len(x), 1024):
        rows = slice(first, first + 1024)
        loss = F.cross_entropy(F.linear(x[rows], weight), target[rows], reduction="sum")
        (loss / (3 * (target >= 0).sum())).backward()
    return weight.grad if weight.requires_grad else x.grad


def sample(step: Callable[[], Tensor], where: torch.device) -> tuple[float, float]:
    """Milliseconds, and the most gigabytes beyond the operands. A CPU does not count those.

    The time is the wall's, since these steps are too large to keep a CUDA graph of each.
    """
    if is_cuda := where.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated() if is_cuda else 0, time.perf_counter()
    step()
    if is_cuda:
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() - before if is_cuda else float("nan")
    return (time.perf_counter() - start) * 1e3, peak / 1e9


def measure(shape: str, is_frozen: bool, where: torch.device) -> dict[str, tuple[float, float, float]]:
    """Each contender's milliseconds, gigabytes and error. One that runs out of memory is left out."""
    rows, classes, depth = map(int, shape.split("x"))
    torch.manual_seed(0)
    x, weight = (torch.randn(count, depth, device=where, dtype=torch.bfloat16) for count in (rows, classes))
    target = torch.randint(classes, (rows,), device=where)
    target[::16] = -100
    tensors = x.requires_grad_(), weight.mul_(depth**-0.5).requires_grad_(not is_frozen), target
    expected, steps, errors = in_fp32(*tensors), {}, {}
    for name, head in contenders(where).items():
        step = functools.partial(gradient, head, *tensors)
        try:
            step()
            autogemm.wait()
            errors[name], steps[name] = ((step() - expected).norm() / expected.norm()).item(), step
        except torch.OutOfMemoryError:
            continue
    del expected
    with holding_the_gpu(device.target() if where.type == "cuda" else device.CPU):
        rounds = [{name: sample(step, where) for name, step in steps.items()} for _ in range(ROUNDS)]
    return {
        name: (*map(statistics.median, zip(*(each[name] for each in rounds), strict=True)), errors[name])
        for name in steps
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="rows x classes x hidden size")
    parser.add_argument("--frozen", action="store_true", help="train only x, as under LoRA")
    parser.add_argument("--device", type=torch.device, default="cuda")
    options = parser.parse_args()
    print("| Shape | Head | ms | Peak GB | Error |\n" + "|---" * 5 + "|")
    for shape in options.shapes:
        for name, (ms, gigabytes, error) in measure(shape, options.frozen, options.device).items():
            print(f"| {shape} | {name} | {ms:.2f} | {gigabytes:.2f} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
