"""Our own sm_90a kernels. They include no CUTLASS header, and build in seconds.

`persistent` has a producer thread and two or three consumer warpgroups, which share a tile (cooperative) or
take turns (ping-pong). In its swapped form the weights take wgmma's 64-row side, as quantized weights always
do, since that side can come from registers. Its knob `splits` cuts every tile along K, or with Stream-K those
that the full waves leave over. Grouped and batch-invariant kernels have neither. `skinny` is for small M, and
a cluster splits its K. Under batch invariance both sum the same `k_pieces`. A routed GEMM sorts its indices
in a first kernel. It gathers A with `cp.async`, or where many tiles would each gather the same rows, copies
them once. An operand that TMA cannot read is first repacked into the workspace.

A kernel is put together from C++ types in templates/include/autogemm/. Start at hopper/persistent.cuh or
hopper/skinny.cuh. Those in common/ need no Hopper instruction.

rows       which B a row meets, and where its output goes: SameRows, GroupedRows, RoutedRows, CopiedRows
scheduler  which tile and share of K a block takes: TileScheduler, SplitKScheduler, RowGroupScheduler,
           DepthGroupScheduler, GridScheduler, PieceScheduler
loader     what fills a stage: TmaLoader, GatherLoader, BlockScaleLoader, NormLoader, DepthGroupLoader,
           LowRankLoader
team       how consumers share tiles: Cooperative, PingPong
main loop  how the MMAs sum over K: DirectLoop, PiecewiseLoop, and PromotingLoop for fp8 and int4 by 8 bits
epilogue   how outputs are stored: TileEpilogue, SwappedEpilogue, ClusterEpilogue. Each applies the user's
           expression through `EpilogueArguments::apply`. Only the first takes heads, sums or unlike
           outputs, and the last takes no more than two. Sums end in a second launch. The first reads
           matrices through MatrixInputs.

The templates in templates/hopper/ pick the types, and write what C++ cannot: the MMA's list of registers, the
epilogue's expression and a format's decoding. So a new part is a header and a line in a template. A profiler
shows a kernel by what it is, as in `routed_gated_gemm_bf16_swapped_pingpong_176x64x64_1x1`.
"""

import functools
from collections.abc import Iterator

import msgspec

from autogemm import templates
from autogemm.device import Device
from autogemm.families.base import (
    BLOCK_SCALES,
    EIGHT_BIT_LAYERS,
    EXTENDED,
    FUSIONS,
    GENERAL,
    HALF,
    LOW_RANK,
    TENSOR_CORE_TYPES,
    Family,
)
from autogemm.families.hopper.persistent import Persistent
from autogemm.families.hopper.skinny import Skinny
from autogemm.families.hopper.specialization import Specialization
from autogemm.kernel import Candidate, Kernel, Knobs, Source, Tiling
from autogemm.problem import Problem

TileConfig = Persistent | Skinny

_TEMPLATES: dict[str, type[TileConfig]] = {"persistent": Persistent, "skinny": Skinny}
_HOST_LEVEL = "-O1"  # of the launcher alone, which at -O3 takes a fifth of the build
_FOLDERS = ("common", "hopper")  # of templates and of headers


class HopperFamily(Family):
    is_a_fence = True
    supports = (
        TENSOR_CORE_TYPES | GENERAL | {"parts"},
        HALF | GENERAL | {"packed weights", "parts"},
        HALF | FUSIONS | {"norm", "packed weights", "parts", "strided"},
        HALF | GENERAL | {"grouped", "routed", "groups along K", "packed weights"},
        HALF | EXTENDED | LOW_RANK,
        HALF | FUSIONS | {"more outputs", "grouped", "routed", "strided"},
        BLOCK_SCALES | GENERAL | {"e4m3", "e5m2", "row scales", "grouped"},
        EIGHT_BIT_LAYERS | {"packed weights", "packed weights by 8 bits"},
    )

    def candidates(self, problem: Problem, device: Device) -> Iterator[Candidate]:
        if device.arch != "sm_90a":
            return
        gemm = Specialization.of(problem.signature)
        seen = problem.transposed() if gemm.transposed else problem
        if problem.batch_invariant:
            yield _canonical(gemm)
        for config, kernel, tiling in _kernels(gemm):
            if not seen.parts or all(width % config.tile(gemm)[1] == 0 for width in seen.parts[:-1]):
                for knobs, variants in config.knobs(gemm, seen, device):
                    yield Candidate(kernel, knobs, tiling, variants)

    def source(self, kernel: Kernel) -> Source:
        template, gemm = kernel.config["template"], msgspec.convert(kernel.config["gemm"], Specialization)
        config = _TEMPLATES[template](**kernel.config["tile"])
        text = templates.render(
            f"hopper/{template}.cu.j2",
            symbol=kernel.symbol,
            name=gemm.signature.kernel_name(config.name(gemm)),
            gemm=gemm,
            signature=gemm.signature,
            config=config,
        )
        # Left free, the compiler could fuse a product into a sum in one kernel, and not in another.
        flags = (_HOST_LEVEL, *["--fmad=false"] * gemm.signature.batch_invariant)
        return Source(kernel.symbol, text, preamble=templates.including(*_FOLDERS), flags=flags)

    def toolchain(self) -> dict[str, str | None]:
        return {"hopper templates": templates.version(*_FOLDERS)}


@functools.lru_cache(maxsize=32)
def _kernels(gemm: Specialization) -> list[tuple[TileConfig, Kernel, Tiling]]:
    return [
        (config, _kernel(template, config, gemm), gemm.oriented(config.tiling(gemm)))
        for template, kind in _TEMPLATES.items()
        for config in kind.legal(gemm)
    ]


def _canonical(gemm: Specialization) -> Candidate:
    """A persistent one, unless its epilogues cannot store this."""

    def rank(config: TileConfig) -> tuple[bool, int]:
        return isinstance(config, Skinny), sum(abs(side - 64) for side in config.tile(gemm))

    config, kernel, _ = min(_kernels(gemm), key=lambda each: rank(each[0]))
    return Candidate(kernel, Knobs.of(splits=config.invariant_splits(gemm), canonical=1), is_canonical=True)


def _kernel(template: str, config: TileConfig, gemm: Specialization) -> Kernel:
    stored = {"template": template, "tile": dict(vars(config)), "gemm": gemm.stored}
    return Kernel("hopper", config.name(gemm), stored)
