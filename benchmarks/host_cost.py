"""What a tuned call costs the host, beside F.linear: the time to queue it, with the GPU never the limit."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import autogemm

CALLS, ROUNDS = 200, 41  # few enough calls that CUDA's launch queue never fills
SHAPES = ((16, 4096, 4096), (16, 1024, 4096), (1024, 6144, 4096))


def microseconds(function: Callable[..., torch.Tensor], *arguments: torch.Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        function(*arguments)
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    print("| Shape | Kernel | autogemm.linear µs | F.linear µs | Ratio |\n" + "|---" * 5 + "|")
    for result in autogemm.tune([autogemm.Problem(*shape) for shape in SHAPES], effort="quick"):
        m, n, k = result.problem.m, result.problem.n, result.problem.k
        x, weight = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
        rounds = [[microseconds(f, x, weight) for f in (autogemm.linear, F.linear)] for _ in range(ROUNDS)]
        ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"| {m}x{n}x{k} | {result.kernel} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
