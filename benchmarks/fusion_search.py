"""How the time to find and to apply the fusions of an unrolled RNN grows with its steps. Needs no GPU.

It is the CPU time of this process, so that other work on the machine counts little.
"""

import gc
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.virtualized import V
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx

from autogemm.inductor.graph import sites
from autogemm.inductor.graph.fusions import Finder, Fusion
from autogemm.inductor.graph.rewrite import Rewriter

FEW, MANY = 500, 5000
MOST_RATIO = 12
ROUNDS = 5


def rnn(xs: torch.Tensor, h: torch.Tensor, w: torch.Tensor, u: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    states = []
    for x in xs.unbind():
        h = torch.tanh(F.linear(x, w, b) + F.linear(h, u))
        states.append(h)
    return torch.stack(states)


def traced(steps: int) -> Graph:
    shapes = (steps, 32, 64), (32, 128), (128, 64), (128, 128), (128,)
    module = make_fx(rnn, select_decomp_table(), tracing_mode="fake")(*map(torch.empty, shapes))
    view_to_reshape(module)
    return module.graph


def find(graph: Graph) -> tuple[float, list[Fusion]]:
    gc.collect()
    start = time.process_time()
    products = [site for site in map(sites.read, graph.nodes) if site]
    fusions = Finder(graph, products, lambda _: True).find()
    return time.process_time() - start, fusions


def rewrite(graph: Graph, fusions: list[Fusion]) -> float:
    gc.collect()
    start = time.process_time()
    with V.set_fake_mode(fusions[0].site.node.meta["val"].fake_mode), Rewriter(graph) as rewriter:
        for fusion in fusions:
            rewriter.fuse(fusion)
    return time.process_time() - start


def main() -> None:
    graphs = {steps: traced(steps) for steps in (FEW, MANY)}
    times: dict[int, list[float]] = {steps: [] for steps in graphs}
    fusions = {}
    for _ in range(ROUNDS):
        for steps, graph in graphs.items():
            seconds, fusions[steps] = find(graph)
            times[steps].append(seconds)

    print("| Steps | Nodes | Fusions | Finding s, median | Range | Rewriting s |\n" + "|---" * 6 + "|")
    medians = {steps: statistics.median(each) for steps, each in times.items()}
    for steps, graph in graphs.items():
        print(
            f"| {steps} | {len(graph.nodes)} | {len(fusions[steps])} | {medians[steps]:.2f} "
            f"| {min(times[steps]):.2f} to {max(times[steps]):.2f} | {rewrite(graph, fusions[steps]):.2f} |"
        )
    ratio = medians[MANY] / medians[FEW]
    print(
        f"\nFinding takes {ratio:.1f} times as long at {MANY} steps as at {FEW}; the limit is {MOST_RATIO}."
    )
    sys.exit(ratio > MOST_RATIO)


if __name__ == "__main__":
    main()
