"""The strongest other libraries, as contenders on copies of a problem's operands.

Each gets its inputs in the form that it likes best, outside the timing. One that is not installed, or does
not take a problem, gives none.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

import torch

from autogemm import Problem, device
from autogemm.errors import UnsupportedError
from autogemm.families import cublaslt
from autogemm.runtime import groups, launchers
from autogemm.runtime.operands import Operands
from autogemm.tuning import samples
from autogemm.tuning.timer import Contender, Timer


def strongest(problem: Problem, copies: Sequence[Operands], timer: Timer) -> dict[str, Contender]:
    """By library: the fastest of its ways, in a race of their own."""
    found = {}
    for name in LIBRARIES:
        if ways := _working(name, problem, copies):
            times = [timing.time_us for timing in timer.race(ways, 0.1)] if ways[1:] else [0]
            found[name] = ways[times.index(min(times))]
    return found


def warm_up(problem: Problem) -> None:
    """These build their kernels at a first call, and keep them on disk."""
    if problem.scaling == "block" or problem.weights == "int4":
        copies = [samples.sample(problem, torch.device("cuda"))]
        for name in LIBRARIES:
            _working(name, problem, copies)


def _working(name: str, problem: Problem, copies: Sequence[Operands]) -> list[Contender]:
    try:
        ways = LIBRARIES[name](problem, copies)
        for way in ways:
            way(0)
    except Exception as error:
        print(f"{name} fails on {problem}: {error!r:.300}", file=sys.stderr)
        return []
    return ways


@functools.cache
def _installed(name: str) -> ModuleType | None:
    with contextlib.suppress(ModuleNotFoundError):
        return importlib.import_module(name)
    return None


def _cublaslt(problem: Problem, copies: Sequence[Operands]) -> list[Contender]:
    """All eight, with those that add up a split of K in 16 bits, which our own family forgoes."""
    if not cublaslt.CublasLtFamily().offers(problem, device.target()):
        return []
    ways: list[Contender] = []
    addresses, scalars = [copy.addresses for copy in copies], copies[0].scalars
    with contextlib.suppress(UnsupportedError):
        for algorithm in cublaslt.algorithms(problem, 0, cublaslt.library.ANY_REDUCTION):
            launch = launchers.bind_launcher(
                cublaslt.bind(algorithm, problem, copies[0].matrices()), copies[0].placement()
            )
            ways.append(lambda copy, launch=launch: launch(addresses[copy], scalars))
    return ways


def _deep_gemm(problem: Problem, copies: Sequence[Operands]) -> list[Contender]:
    if problem.scaling != "block" or problem.epilogue or not (library := _installed("deep_gemm")):
        return []
    library.set_pdl(True)

    def scaled(a: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return a, library.get_mn_major_tma_aligned_tensor(scales.contiguous())

    def weights(x: Operands) -> tuple[torch.Tensor, torch.Tensor]:
        return x["b0"].mT.squeeze(0), x["scale_b"].mT.squeeze(0).contiguous()

    if problem.op != "grouped_mm":
        calls = [(scaled(x["a"][0], x["scale_a"][0]), weights(x), x["out0"][0]) for x in copies]
        return [lambda copy: library.fp8_gemm_nt(*calls[copy])]

    def rows(x: Operands, chosen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return scaled(x["a"][0].view(torch.uint8)[chosen].view(x["a"].dtype), x["scale_a"][0][chosen])

    def contiguous(x: Operands) -> tuple[object, ...]:
        """Each group is padded to whole tiles."""
        step, runs = library.get_mk_alignment_for_contiguous_layout(), groups.runs(x["offsets"].flatten())
        padded = [
            (g, row, run.stop)
            for g, run in enumerate(runs)
            for row in range(run.start, run.stop + (run.start - run.stop) % step)
        ]
        group, row, end = torch.tensor(padded, device="cuda").T
        out = x["out0"].new_empty(len(row), problem.n)
        return rows(x, row.minimum(end - 1)), weights(x), out, group.where(row < end, -1).int()

    def masked(x: Operands) -> tuple[object, ...]:
        """Each group has as much room as the largest."""
        ends = x["offsets"].flatten()
        counts = ends.diff(prepend=ends.new_zeros(1))
        room = torch.arange(-(-int(counts.max()) // 128) * 128, device="cuda")
        chosen = ((ends - counts)[:, None] + room).clamp_max(problem.m - 1)
        out = x["out0"].new_empty(*chosen.shape, problem.n)
        return rows(x, chosen), weights(x), out, counts, -(-problem.m // problem.batch)

    forms = {library.m_grouped_fp8_gemm_nt_contiguous: contiguous}
    forms |= {library.m_grouped_fp8_gemm_nt_masked: masked} if problem.m <= 128 * problem.batch else {}
    calls_of = {function: list(map(form, copies)) for function, form in forms.items()}
    return [lambda copy, function=function: function(*calls_of[function][copy]) for function in forms]


def _humming(problem: Problem, copies: Sequence[Operands]) -> list[Contender]:
    """It quantizes weights of its own, to the same format."""
    if problem.weights != "int4" or problem.epilogue or problem.batch > 1 or not _installed("humming"):
        return []
    layers = _humming_layers(problem.with_m(1), len(copies))
    return [lambda copy: layers[copy](copies[copy]["a"][0])]


@functools.lru_cache(1)
def _humming_layers(problem: Problem, count: int) -> list[torch.nn.Module]:
    from humming.layer import HummingLayer

    weight = torch.randn(problem.n, problem.k, device="cuda", dtype=torch.bfloat16) / problem.k**0.5
    form = {"dtype": "int4", "group_size": problem.group_size}
    layers = [HummingLayer(problem.n, problem.k, form, torch_dtype=weight.dtype).cuda() for _ in range(count)]
    for layer in layers:
        layer.load_from_unquantized(weight)
        layer.transform()
    return layers


LIBRARIES = {"cuBLASLt": _cublaslt, "DeepGEMM": _deep_gemm, "Humming": _humming}
