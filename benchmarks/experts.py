"""A whole layer of experts, beside the same layer as compiled torch code around `_grouped_mm`.

Prints a Markdown table, with even and with skewed routing. Each sample rotates over several routings.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from suite import CUDA, ceilings
from torch import Tensor

import autogemm
from autogemm import Problem, device
from autogemm.tuning import samples
from autogemm.tuning.awaited import holding_the_gpu
from autogemm.tuning.timer import Timer

MODELS = {  # experts, top, hidden and inner sizes
    "DeepSeek-V3": (32, 8, 7168, 2048),  # 32 of its 256 experts
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
    "Mixtral": (8, 2, 4096, 14336),
    "gpt-oss": (32, 4, 2880, 2880),
}
STEPS = {"decoding": 4, "prefill": 4096, "training": 4096}  # tokens
SKEWS = {"even": 0, "skewed": 1}
ROUTINGS = 4

Layer = Callable[..., Tensor]


def stock(x: Tensor, gate_up: Tensor, down: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    chosen, order = indices.flatten().sort()
    offs = torch.searchsorted(chosen, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // indices.shape[1]], gate_up.mT, offs).chunk(2, 1)
    rows = torch._grouped_mm(F.silu(gate) * up, down.mT, offs)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (rows[places].view(*indices.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


def trained(layer: Layer) -> Layer:
    def step(x: Tensor, gate_up: Tensor, down: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        leaves = [each.detach().requires_grad_() for each in (x, gate_up, down, weights)]
        return torch.autograd.grad(layer(*leaves[:3], indices, leaves[3]), leaves, x)[0]

    return step


def measure(model: str, step: str, peaks: dict[str, float], is_timed: bool) -> Iterator[dict[str, float]]:
    """For each skew: each contender's microseconds, and the roofline's."""
    (count, top, hidden, inner), tokens = MODELS[model], STEPS[step]
    x, gate_up, down = (
        torch.randn(shape, device=CUDA, dtype=torch.bfloat16).div_(shape[-1] ** 0.5 if shape[2:] else 1)
        for shape in ((tokens, hidden), (count, 2 * inner, hidden), (count, hidden, inner))
    )
    torch.compiler.reset()
    layers = {"autogemm": autogemm.experts, "torch": torch.compile(stock, dynamic=False)}
    if step == "training":  # both are compiled, as the steps between the GEMMs need
        layers["autogemm"] = torch.compile(autogemm.experts, options=autogemm.options(), dynamic=False)
        layers = {name: trained(layer) for name, layer in layers.items()}
    calls = {name: functools.partial(layer, x, gate_up, down) for name, layer in layers.items()}
    for name in ("int4", "mxfp4") if step == "decoding" else ():
        packed = (autogemm.quantize(each, name, 32 if hidden % 128 else None) for each in (gate_up, down))
        calls[name] = functools.partial(autogemm.experts, x, *packed)

    routed = Problem(tokens * top, inner, hidden, op="grouped_mm", batch=count, top=top)
    weights = torch.rand(tokens, top, device=CUDA)
    for skew in SKEWS.values():
        routings = [
            samples.grouping(routed, CUDA, skew, seed).view(-1, top).long() for seed in range(ROUTINGS)
        ]
        ours, theirs, *_ = (call(routings[0], weights).float() for call in calls.values())
        if (ours - theirs).norm() > 0.02 * theirs.norm():
            raise SystemExit(f"{model}, {step}: the results differ")
        if not is_timed:
            return
        busy, passes = (
            statistics.fmean(len(each.unique()) for each in routings),
            3 if step == "training" else 1,
        )
        size = 3 * hidden * inner * passes
        least = max(2 * busy * size / peaks["gbps"] / 1e3, 2 * tokens * top * size / peaks["tflops"] / 1e6)
        timer = Timer(device.target(), 1 << 40, 0, least_copies=ROUTINGS)
        with holding_the_gpu(device.target()):
            timings = timer.race([lambda i, f=f, r=routings: f(r[i], weights) for f in calls.values()], 0.2)
        yield {"roofline": least, **{name: x.time_us for name, x in zip(calls, timings, strict=True)}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--prebuild", action="store_true", help="only compile and tune")
    options = parser.parse_args()
    with holding_the_gpu(device.target()):
        peaks = ceilings()
    print("{}: {gbps:.0f} GB/s, {tflops:.0f} TFLOP/s\n".format(device.target().name, **peaks))
    print("| Model | Step | Routing | µs | Over torch | Roofline | Over our bf16 |\n" + "|---" * 7 + "|")
    for model in options.models:
        for step in options.steps:
            for routing, times in zip(SKEWS, measure(model, step, peaks, not options.prebuild), strict=False):
                ours = times.pop("autogemm")
                cells = [
                    f"{ours:.0f}",
                    f"{times.pop('torch') / ours:.2f}×",
                    f"{times.pop('roofline') / ours:.0%}",
                ]
                packed = ", ".join(f"{name} {ours / time:.2f}×" for name, time in times.items())
                print(f"| {' | '.join([model, step, routing, *cells, packed])} |", flush=True)


if __name__ == "__main__":
    main()
