"""The shapes of suite.csv through autogemm's public functions, beside torch and others in the same run.

Prints a Markdown table of the shapes, and one of each class's geometric mean and worst shape, against torch
and against each library of peers.py that is installed.
"""

import argparse
import functools
import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import peers
import shape_classes
import torch
from error_meter import ErrorMeter
from suite_cases import Function, case_for, with_rounded_rows
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

import autogemm
from autogemm import Problem, device, dtypes
from autogemm.cache.results import Result
from autogemm.problem.span import Span
from autogemm.tuning import api, samples
from autogemm.tuning.awaited import holding_the_gpu
from autogemm.tuning.timer import Timer

PEERS = {"compile": None, "max-autotune": "max-autotune-no-cudagraphs"}  # the timer adds the graphs
ROUNDS = "_by_"  # in the name of a class whose calls round their rows to 8 bits
CUDA = torch.device("cuda")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("table", nargs="?", type=Path, default=Path(__file__).with_name("suite.csv"))
    add("--classes", nargs="+", help="only these (default: all)")
    add("--effort", default="default", choices=("quick", "default", "full"))
    add("--families")
    add("--seconds", type=float, default=0.5, help="of timing for each shape")
    add("--peers", action="store_true", help="race fused shapes against torch.compile and max-autotune too")
    add("--precompile", type=int, metavar="JOBS", help="only build the kernels of --peers, in parallel")
    add("--prebuild", action="store_true", help="only build our kernels, and those of the libraries")
    add("--json", type=Path, help="also write the figures here")
    if not device.gpus():
        parser.error("the suite needs an NVIDIA GPU")
    return parser.parse_args()


def ceilings() -> dict[str, float]:
    """What torch sustains on this card now: a pass over a large tensor, and a large bf16 product."""
    source = torch.randn(1 << 29, device=CUDA)
    target, square = torch.empty_like(source), torch.randn(8192, 8192, device=CUDA, dtype=torch.bfloat16)
    timer = Timer(device.target(), 2 * source.nbytes, 0)
    (copy,) = timer.race([lambda _: torch.neg(source, out=target)])
    (product,) = timer.race([lambda _: square @ square.mT])
    return {"gbps": 2 * source.nbytes / copy.time_us / 1e3, "tflops": 2 * 8192**3 / product.time_us / 1e6}


def compiled(problem: Problem) -> dict[str, Function]:
    torch.compiler.reset()
    return {
        name: torch.compile(case_for(problem).eager, mode=mode, dynamic=False) for name, mode in PEERS.items()
    }


@torch.no_grad()
def run_peers(problem: Problem) -> None:
    for function in compiled(problem).values():
        function(*case_for(problem).arguments(samples.sample(problem, CUDA)))


def precompile(problems: list[Problem], jobs: int) -> None:
    """Keeps Triton's builds and none of Inductor's choices, since the jobs disturb each other's timings."""
    os.environ["TRITON_CACHE_DIR"] = triton_cache_dir(0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as choices:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = choices
        with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
            list(pool.map(run_peers, problems))


def measure(result: Result, skew: float | None, rounds: bool, options: argparse.Namespace) -> dict[str, Any]:
    """`skew` is the Zipf exponent of a grouped GEMM's group sizes.

    If a call `rounds` its rows to 8 bits, that is timed too.
    """
    problem, case = result.problem, (with_rounded_rows if rounds else case_for)(result.problem)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if problem.dtype == "tf32" else "ieee"
    operands = samples.sample(problem, CUDA, seed=1)  # not the data that it was tuned on
    if skew is not None:
        operands["offsets"].copy_(samples.group_ends(problem.m, problem.batch, CUDA, skew))
    timer = Timer(device.target(), problem.bytes_moved, problem.flops)
    duplicates = [samples.duplicate(operands) for _ in range(timer.copies)]
    copies = list(map(case.arguments, duplicates))
    functions = {"autogemm": case.ours, "eager": case.eager}
    functions |= compiled(problem) if options.peers and problem.epilogue and not rounds else {}
    meter = ErrorMeter(problem, operands)
    errors = {name: meter.relative_error(function(*copies[0])) for name, function in functions.items()}
    contenders = [functools.partial(lambda f, copy: f(*copies[copy]), f) for f in functions.values()]
    with holding_the_gpu(device.target()):
        usual = problem.replace(batch_invariant=False, k_pieces=0)
        libraries = peers.strongest(usual, duplicates, timer, rounds)
        raced = timer.race([*contenders, *libraries.values()], options.seconds)
    timings = dict(zip([*functions, *libraries], raced, strict=True))
    peer = min(list(functions)[1:], key=lambda name: timings[name].time_us)
    return {
        "problem": str(problem) + ("" if skew is None else " zipf" if skew else " even"),
        "family": result.family,
        "kernel": result.kernel,
        "time_us": {name: timing.time_us for name, timing in timings.items()},
        "noise": timings["autogemm"].noise + timings[peer].noise,
        "error": errors,
        "peer": peer,
        "speedup": timings[peer].time_us / timings["autogemm"].time_us,
    }


def roofline_us(problem: Problem, peaks: dict[str, float]) -> float:
    tflops = peaks["tflops"] * 2 / dtypes.size(problem.dtype)
    return max(problem.bytes_moved / peaks["gbps"] / 1e3, problem.flops / tflops / 1e6)


def run(
    rows: list[tuple[str, Problem]], peaks: dict[str, float], options: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    results = autogemm.tune(
        [problem for _, problem in rows], effort=options.effort, families=options.families
    )
    for (label, problem), result in zip(rows, results, strict=True):
        for skew in (0.0, 1.0) if problem.op == "grouped_mm" else (None,):
            figures = measure(result, skew, ROUNDS in label, options)
            share = roofline_us(problem, peaks) / figures["time_us"]["autogemm"]
            yield {"class": f"{label}_zipf" if skew else label, **figures, "roofline": share}
            torch.cuda.empty_cache()


def main() -> None:
    options = parse_arguments()
    rows = shape_classes.read(options.table)
    rows = [(label, problem) for label, problem in rows if label in (options.classes or [label])]
    if options.precompile:
        precompile([problem for _, problem in rows if problem.epilogue], options.precompile)
        return

    torch.set_grad_enabled(False)
    if options.prebuild:
        problems = [problem for _, problem in rows]
        api.run(
            list(map(Span.exactly, problems)),
            device.target(),
            effort=options.effort,
            families=options.families,
            compile_only=True,
        )
        for label, problem in rows:
            peers.warm_up(problem, ROUNDS in label)
        return

    with holding_the_gpu(device.target()):
        peaks = ceilings()
    report = {"gpu": device.target().name, "torch": torch.__version__, "effort": options.effort, **peaks}
    print("{gpu}, torch {torch}, effort {effort}: {gbps:.0f} GB/s, {tflops:.0f} TFLOP/s\n".format(**report))
    print(
        "| Class | Problem | Kernel | µs | Peer µs | Speed-up | Library | Roofline | Error / eager's |\n"
        + "|---" * 9
        + "|"
    )
    shapes: list[dict[str, Any]] = []
    for shape in run(rows, peaks, options):
        shapes.append(shape)
        times, errors = shape["time_us"], shape["error"]
        peer = f"{times[shape['peer']]:.1f}" + ("" if shape["peer"] == "eager" else f" ({shape['peer']})")
        library = ", ".join(f"{times[x] / times['autogemm']:.2f}× {x}" for x in peers.NAMES if x in times)
        error = (
            f"{errors['autogemm'] / errors['eager']:.2f}"
            if errors["eager"]
            else f"{errors['autogemm']:g} / 0"
        )
        print(
            f"| {shape['class']} | {shape['problem']} | {shape['kernel']} | {times['autogemm']:.1f} | {peer} "
            f"| {shape['speedup']:.2f}× | {library} | {shape['roofline']:.0%} | {error} |",
            flush=True,
        )
        if options.json:
            options.json.write_text(json.dumps({**report, "shapes": shapes}, indent=1))

    summarise(shapes)


def summarise(shapes: list[dict[str, Any]]) -> None:
    """Each cell is the geometric mean and the worst."""

    def cell(speedups: list[float]) -> str:
        return f"{statistics.geometric_mean(speedups):.3f}×, {min(speedups):.3f}×" if speedups else ""

    libraries = [name for name in peers.NAMES if any(name in shape["time_us"] for shape in shapes)]
    titles = ["Class", "torch", *libraries, "Roofline", "Won by a generated kernel"]
    print(f"\n| {' | '.join(titles)} |\n" + "|---" * len(titles) + "|")
    for label in dict.fromkeys(shape["class"] for shape in shapes):
        own = [shape for shape in shapes if shape["class"] == label]
        times = [shape["time_us"] for shape in own]
        cells = [cell([x[name] / x["autogemm"] for x in times if name in x]) for name in libraries]
        share = statistics.geometric_mean(shape["roofline"] for shape in own)
        won = f"{sum(shape['family'] not in ('aten', 'cublaslt') for shape in own)} of {len(own)}"
        print(f"| {' | '.join([label, cell([x['speedup'] for x in own]), *cells, f'{share:.0%}', won])} |")


if __name__ == "__main__":
    main()
