"""What a tuned call costs the host, beside F.linear: the time to queue it, with the GPU never the limit."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from unittest import mock

import torch
import torch.nn.functional as F

import autogemm
from autogemm import Problem, device
from autogemm.cache import store
from autogemm.ops import operator
from autogemm.problem.span import Span
from autogemm.tuning import api

CALLS, ROUNDS = 200, 41  # few enough calls that CUDA's launch queue never fills
SHAPES = ((16, 4096, 4096), (16, 1024, 4096), (1024, 6144, 4096))
FUNCTIONS = (autogemm.linear, F.linear)

Linear = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def microseconds(function: Callable[..., object], *arguments: object, calls: int = CALLS) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function(*arguments)
    return (time.perf_counter() - start) / calls * 1e6


def show(case: str, kernel: str, rounds: Iterable[Sequence[float]]) -> None:
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"| {case} | {kernel} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


def known_sizes() -> None:
    for result in autogemm.tune([Problem(*shape) for shape in SHAPES], effort="quick"):
        m, n, k = result.problem.m, result.problem.n, result.problem.k
        x, weight = randn(m, k), randn(n, k)
        rounds = ([microseconds(each, x, weight) for each in FUNCTIONS] for _ in range(ROUNDS))
        show(f"{m}x{n}x{k}", result.kernel, rounds)


def new_sizes(n: int = 5120, k: int = 3584) -> None:
    """One call at each M that the process has not met, in the ranges that a kernel has.

    Each range has served one size before, which read it from the cache and loaded its kernel.
    """
    span, x, weight = Span(Problem(16, n, k), "m", 1, 128), randn(128, k), randn(n, k)
    api.run([span], device.target(), effort="quick")
    rounds = []
    for result in store.ranges(device.target().model, span):
        sizes = () if result.winner.is_torch else range(max(2, result.span.first), result.span.last + 1)
        rounds += [[microseconds(each, x[:m], weight, calls=1) for each in FUNCTIONS] for m in sizes][1:]
    show(f"{len(rounds)} new M, x{n}x{k}", "its table's", rounds)


@mock.patch.object(operator, "_choosy", lambda gemm, _: gemm)
def with_backward() -> None:
    """The gradients of both operands, as a layer that trains has them.

    These kernels save too little to be given such a layer. They are forced on it, to show what one costs.
    """

    def step(linear: Linear) -> object:
        return torch.autograd.grad(linear(x, weight), (x, weight), grad)

    for result in autogemm.tune([Problem(*shape) for shape in SHAPES[:2]], effort="quick"):
        m, n, k = result.problem.m, result.problem.n, result.problem.k
        x, weight, grad = randn(m, k).requires_grad_(), randn(n, k).requires_grad_(), randn(m, n)
        step(autogemm.linear)
        autogemm.wait()  # for the backward pass's GEMMs
        rounds = ([microseconds(step, each, calls=50) for each in FUNCTIONS] for _ in range(ROUNDS))
        show(f"{m}x{n}x{k} with backward", result.kernel, rounds)


def main() -> None:
    print("| Call | Kernel | autogemm.linear µs | F.linear µs | Ratio |\n" + "|---" * 5 + "|")
    known_sizes()
    new_sizes()
    with_backward()


if __name__ == "__main__":
    main()
