"""The strongest other libraries, as contenders on copies of a problem's operands.

Each gets its inputs in the form that it likes best, outside the timing. One that is not installed, or does
not take a problem, gives none. Those of ROUNDING take rows of 16 bits, and round them to 8 in the timing.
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


def strongest(
    problem: Problem, copies: Sequence[Operands], timer: Timer, rounds: bool
) -> dict[str, Contender]:
    """By library: the fastest of its ways, in a race of their own."""
    found = {}
    for name, ways in _working(problem, copies, rounds).items():
        times = [timing.time_us for timing in timer.race(ways, 0.1)] if ways[1:] else [0]
        found[name] = ways[times.index(min(times))]
    return found


def warm_up(problem: Problem, rounds: bool) -> None:
    """These build their kernels at a first call, and keep them on disk."""
    if rounds or problem.scaling == "block" or problem.weights == "int4":
        _working(problem, [samples.sample(problem, torch.device("cuda"))], rounds)


def _working(problem: Problem, copies: Sequence[Operands], rounds: bool) -> dict[str, list[Contender]]:
    """The ways of each library that has some, and runs them all."""
    found = {}
    for name, library in (ROUNDING if rounds else LIBRARIES).items():
        try:
            for way in (ways := library(problem, copies)):
                way(0)
        except Exception as error:
            print(f"{name} fails on {problem}: {error!r:.300}", file=sys.stderr)
        else:
            found[name] = ways
    return {name: ways for name, ways in found.items() if ways}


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
    is_plain_int4 = problem.weights == "int4" and not problem.epilogue and problem.batch == 1
    return _humming_from_16_bits(problem, copies) if is_plain_int4 else []


def _humming_from_16_bits(problem: Problem, copies: Sequence[Operands]) -> list[Contender]:
    """It quantizes weights of its own, to the same format."""
    if problem.scaling == "block" or not _installed("humming"):
        return []
    layers, rows = _humming_layers(problem.with_m(1), len(copies)), _rows(copies)
    return [lambda copy: layers[copy](rows[copy])]


@functools.lru_cache(1)
def _humming_layers(problem: Problem, count: int) -> list[torch.nn.Module]:
    from humming.layer import HummingLayer

    weight = torch.randn(problem.n, problem.k, device="cuda", dtype=torch.bfloat16) / problem.k**0.5
    rows = {"e4m3": {"dtype": "float8e4m3"}, "int8": {"dtype": "int8"}}.get(problem.dtype, {})
    form = {"dtype": "int4", "group_size": problem.group_size} if problem.weights else dict(rows)
    sizes = problem.n, problem.k
    layers = [HummingLayer(*sizes, form, rows, torch_dtype=weight.dtype).cuda() for _ in range(count)]
    for layer in layers:
        layer.load_from_unquantized(weight)
        layer.transform()
    return layers


def _vllm_from_16_bits(problem: Problem, copies: Sequence[Operands]) -> list[Contender]:
    """Its CUTLASS kernels. For int4 they take codes in an order of their own, and groups' scales in e4m3."""
    if problem.scaling == "block" or not (ops := _installed("vllm._custom_ops")):
        return []
    rows, scales = _rows(copies), torch.rand(problem.n, 1, device="cuda")

    def rounded(copy: int) -> tuple[torch.Tensor, torch.Tensor]:
        if problem.dtype == "int8":
            return ops.scaled_int8_quant(rows[copy])[:2]
        return ops.scaled_fp8_quant(rows[copy], use_per_token_if_dynamic=True)

    def by_bytes(copy: int) -> torch.Tensor:
        a, of_a = rounded(copy)
        return ops.cutlass_scaled_mm(a, copies[copy]["b0"][0], of_a, scales, torch.bfloat16)

    if not problem.weights:
        return [by_bytes]
    codes = torch.randint(-(2**31), 2**31, (problem.n, problem.k // 8), device="cuda", dtype=torch.int32)
    of_groups = torch.rand(problem.k // problem.group_size, problem.n, device="cuda").to(torch.float8_e4m3fn)
    weights = [
        (ops.cutlass_encode_and_reorder_int4b(codes.T), ops.cutlass_pack_scale_fp8(of_groups)) for _ in copies
    ]

    def by_codes(copy: int) -> torch.Tensor:
        a, of_a = rounded(copy)
        return ops.cutlass_w4a8_mm(a, *weights[copy], problem.group_size, scales, of_a)

    return [by_codes]


def _rows(copies: Sequence[Operands]) -> list[torch.Tensor]:
    return [copy["a"][0].bfloat16() for copy in copies]


LIBRARIES = {"cuBLASLt": _cublaslt, "DeepGEMM": _deep_gemm, "Humming": _humming}
ROUNDING = {"Humming": _humming_from_16_bits, "vLLM": _vllm_from_16_bits}
NAMES = tuple(LIBRARIES | ROUNDING)
