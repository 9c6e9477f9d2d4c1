"""Our own kernel for decoding, on sm_80 and every later GPU. It includes no CUTLASS header.

It is a `cp.async` and `mma.sync` pipeline within 99 KB of shared memory, for up to 128 rows, or that many for
each expert on average. It takes bf16 and fp16 with any epilogue, quantized weights and experts, and splits K
in one launch. It takes no 8-bit rows, norm, groups along K or batch invariance. The name
`skinny_16x64x256_w2x4_s4` gives the tile, the warps along N and along K, and the stages.

Start at templates/include/autogemm/ampere/skinny.cuh. Activations, Weights and PackedWeights say how a stage
is filled and read, Loader where a thread's copies start, and TeamEpilogue and Counter how the sums meet.
"""

import functools
from collections.abc import Iterator
from dataclasses import asdict, replace

import msgspec

from autogemm import templates
from autogemm.device import Device
from autogemm.device.arch import ARCHS
from autogemm.families.ampere.skinny import Skinny
from autogemm.families.base import FUSIONS, HALF, Family
from autogemm.families.hopper.specialization import Specialization
from autogemm.kernel import Candidate, Kernel, Source, Tiling
from autogemm.problem import Problem

_MOST_ROWS = 128  # for each B. Beyond, the tensor cores decide, and it has no tile for that.
_HOST_LEVEL = "-O1"  # of the launcher alone
_FOLDERS = ("common", "ampere")  # of templates and of headers


class AmpereFamily(Family):
    is_a_fence = True
    outclassed_on = ("sm_90a",)
    supports = (HALF | FUSIONS | {"packed weights", "parts", "grouped", "routed", "strided"},)

    def candidates(self, problem: Problem, device: Device) -> Iterator[Candidate]:
        if device.arch not in ARCHS or not device.facts.has_async_copy:
            return
        gemm = _with_rows_of_a(Specialization.of(problem.signature))
        seen = problem.transposed() if gemm.transposed else problem
        if seen.m > _MOST_ROWS * (seen.busy_groups if gemm.groups_rows else 1):
            return
        for config, kernel, tiling in _kernels(gemm, device.shared_memory):
            if all(width % config.columns == 0 for width in seen.parts[:-1]):
                yield from (Candidate(kernel, knobs, tiling) for knobs in config.knobs(gemm, seen, device))

    def source(self, kernel: Kernel) -> Source:
        gemm, config = msgspec.convert(kernel.config["gemm"], Specialization), Skinny(**kernel.config["tile"])
        text = templates.render(
            "ampere/skinny.cu.j2",
            symbol=kernel.symbol,
            name=gemm.signature.kernel_name(f"ampere_{config.name}"),
            gemm=gemm,
            signature=gemm.signature,
            config=config,
        )
        preamble = '#include "autogemm/ampere/skinny.cuh"\n'
        return Source(kernel.symbol, text, preamble=preamble, flags=(_HOST_LEVEL,))

    def toolchain(self) -> dict[str, str | None]:
        return {"ampere templates": templates.version(*_FOLDERS)}


def _with_rows_of_a(gemm: Specialization) -> Specialization:
    """A is small, so the host repacks one whose unit stride is not K."""
    return replace(gemm, signature=replace(gemm.signature, a=replace(gemm.signature.a, order="r")))


@functools.lru_cache(maxsize=32)
def _kernels(gemm: Specialization, shared_memory: int) -> list[tuple[Skinny, Kernel, Tiling]]:
    return [
        (x, Kernel("ampere", x.name, {"tile": asdict(x), "gemm": gemm.stored}), gemm.oriented(x.tiling(gemm)))
        for x in Skinny.legal(gemm, shared_memory)
    ]
