"""Tunes a table for each of some layers, and races it against eager torch at values of M drawn afterwards.

Each M goes through three routes: an eager call, one dynamic graph, and a frozen copy of the cache that came
through a bundle. Prints the geometric mean and the worst point of each band.
"""

import argparse
import functools
import json
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

import autogemm
from autogemm import Problem, device
from autogemm.cache import bundle, store
from autogemm.problem.span import Span
from autogemm.runtime.dispatch import Gemm
from autogemm.tuning import api
from autogemm.tuning.awaited import holding_the_gpu
from autogemm.tuning.timer import Timer

LAYERS = {  # N and K
    "Qwen2.5 14B, qkv": (7168, 5120),
    "Phi-3 mini, down": (3072, 8192),
    "Gemma 3 4B, up": (10240, 2560),
    "Llama 3.2 1B, o": (2048, 2048),
}
BANDS = ((1, 64), (65, 256), (257, 1024), (1025, 8192))
MOST = BANDS[-1][1]

Layer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
FORMS: dict[str, tuple[Layer, Layer]] = {  # by epilogue: torch's and ours
    "": (lambda x, w, _: F.linear(x, w), lambda x, w, _: autogemm.linear(x, w)),
    "bias,gelu": (
        lambda x, w, bias: F.gelu(F.linear(x, w, bias)),
        lambda x, w, bias: autogemm.linear(x, w, bias, activation="gelu"),
    ),
}


def draw(span: Span, count: int, rng: random.Random) -> list[int]:
    """One row past each range, where tiles end too, and more at random, evenly on a log scale."""
    sizes = {each.span.first for each in store.ranges(device.target().model, span)}
    assert sizes
    wanted = max(count, len(sizes) + count // 2)
    while len(sizes) < wanted:
        sizes.add(round(math.exp(rng.uniform(0, math.log(MOST)))))
    return sorted(sizes)


def shipped(folder: Path) -> dict[str, str]:
    """The settings of a server that has only a bundle of this cache."""
    (folder / "tuned.zip").write_bytes(bundle.pack(bundle.collect()[0]))
    settings = {"AUTOGEMM_CACHE_DIR": str(folder / "cache"), "AUTOGEMM_MODE": "strict"}
    with mock.patch.dict(os.environ, settings):
        bundle.merge(bundle.unpack(folder / "tuned.zip"))
    return settings


def points(
    span: Span, epilogue: str, sizes: list[int], server: dict[str, str], seconds: float
) -> Iterator[dict[str, Any]]:
    gpu, (theirs, ours), (n, k) = device.target(), FORMS[epilogue], (span.problem.n, span.problem.k)
    randn = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    torch.compiler.reset()
    graph, bias, first = torch.compile(theirs, backend="autogemm"), randn(n), randn(24, k)
    torch._dynamo.mark_dynamic(first, 0, min=2, max=MOST)
    graph(first, randn(n, k), bias)

    for m in sizes:
        problem = span.at(m)
        timer = Timer(gpu, problem.bytes_moved, problem.flops)
        copies = [(randn(m, k), randn(n, k).mul_(k**-0.5), bias) for _ in range(timer.copies)]
        eager, compiled = gains(timer, copies, theirs, [ours, graph], seconds)
        with mock.patch.dict(os.environ, server):
            Gemm.forget_routes()
            (frozen,) = gains(timer, copies, theirs, [ours], seconds)
        Gemm.forget_routes()
        yield {"m": m, "eager": eager, "graph": compiled, "bundle": frozen}
        del timer
        torch.cuda.empty_cache()


def gains(timer: Timer, copies: list[Any], theirs: Layer, routes: list[Layer], seconds: float) -> list[float]:
    for route in routes:
        torch.testing.assert_close(route(*copies[0]), theirs(*copies[0]), rtol=0.03, atol=0.05)
    contenders = [functools.partial(lambda f, copy: f(*copies[copy]), f) for f in (theirs, *routes)]
    with holding_the_gpu(device.target()):
        baseline, *others = timer.race(contenders, seconds)
    return [baseline.time_us / timing.time_us for timing in others]


def summarise(curves: list[dict[str, Any]]) -> None:
    print("| Epilogue | M | Points | Eager call | Dynamic graph | Frozen bundle |\n" + "|---" * 6 + "|")
    for epilogue in dict.fromkeys(curve["epilogue"] for curve in curves):
        found = [point for curve in curves if curve["epilogue"] == epilogue for point in curve["points"]]
        for first, last in BANDS:
            band = [point for point in found if first <= point["m"] <= last]
            columns = [[point[route] for point in band] for route in ("eager", "graph", "bundle")]
            cells = [f"{statistics.geometric_mean(each):.3f}×, worst {min(each):.3f}×" for each in columns]
            print(f"| {epilogue or 'none'} | {first} to {last} | {len(band)} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=60, help="at least, for each layer")
    parser.add_argument("--seconds", type=float, default=0.05, help="of timing for each point")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options, gpu = parser.parse_args(), device.target()
    if gpu.index is None:
        parser.error("the sweep needs an NVIDIA GPU")
    torch.set_grad_enabled(False)

    curves: list[dict[str, Any]] = []
    for epilogue in FORMS:
        for name, (n, k) in LAYERS.items():
            span, start = Span(Problem(24, n, k, epilogue=epilogue), "m", 1, MOST), time.monotonic()
            api.run([span], gpu, effort="quick")
            curve = {
                "layer": name,
                "n": n,
                "k": k,
                "epilogue": epilogue,
                "tuning_s": time.monotonic() - start,
            }
            with tempfile.TemporaryDirectory() as folder:
                sizes = draw(span, options.points, random.Random())
                found = list(points(span, epilogue, sizes, shipped(Path(folder)), options.seconds))
            curves.append({**curve, "points": found})
            print(f"{span}: tuned in {curve['tuning_s']:.1f} s, {len(found)} points", flush=True)
            if options.json:
                options.json.write_text(
                    json.dumps({"gpu": gpu.name, "torch": torch.__version__, "curves": curves})
                )
    summarise(curves)


if __name__ == "__main__":
    main()
