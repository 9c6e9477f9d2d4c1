"""The `cutlass` family: kernels from CUTLASS's generator.

It filters the catalog of cutlass_bridge, and renders templates/cutlass/3x.cu.j2 or 2x.cu.j2. An epilogue with
one output becomes one node of CUTLASS's visitor tree. The first kernel of a file takes about a minute to
build, and each further one seconds.

sm_75 to sm_89    2.x kernels
sm_90a            3.x: plain warp-specialised, ping-pong and cooperative
sm_100a to 110a   3.x, with one SM or two for each tile. On sm_103a, int8 gets 2.x, and fp4 also gets `ultra`
                  kernels, with that GPU's deeper MMA.
sm_120a, sm_121a  2.x, and 3.x for fp8 and fp4. e4m3 also gets `unit scales` kernels, which reach a GeForce
                  card's full fp8 rate through MXFP8's MMA, with scales of 1.

sm_100a needs CUTLASS 3.8. Later GPUs, block scales and the microscaled formats need 4.2, and an older copy
offers only its 2.x kernels. From 4.3, block-scaled tiles must have 128 or 256 rows.

3.x kernels need lines of A, B and the output that are whole, aligned 16-byte vectors. Other problems get 2.x
kernels, which take A and B aligned to 4 bytes, or 16 for 8-bit types. int8, fp8 and fp4 need a row-major A
and a column-major B. There is nothing for fp32 without TF32, gating, several B or two outputs.

Groups take two launches, of which the first turns the offsets into CUTLASS's tables. They are offered in 16
bits from sm_90a to sm_110a, and with block scales on sm_90a, sm_120a and sm_121a: the kernels for sm_100a
load four scales at once, which a group that starts on any row does not allow.

A `swapped` kernel computes the transposed product, so that a small M lies along the tile's narrow side. A
name such as `64x16x256 plain swapped` gives the tile after the swap.
"""

import functools
from collections.abc import Iterator

from autogemm import cutlass_bridge, templates
from autogemm.cutlass_bridge import Installation
from autogemm.device import Device
from autogemm.errors import ToolchainError
from autogemm.families.base import BLOCK_SCALES, HALF, MICROSCALED, TENSOR_CORE_TYPES, Family
from autogemm.families.cutlass import space
from autogemm.families.cutlass.spec import SCHEDULES, Spec
from autogemm.kernel import BuildCost, Candidate, Kernel, Source
from autogemm.log import warn_once
from autogemm.problem import Problem

_BLOCK_SCALES_SINCE = (4, 2)
_TYPES = {
    "fp16": "cutlass::half_t",
    "bf16": "cutlass::bfloat16_t",
    "fp32": "float",
    "tf32": "float",
    "e4m3": "cutlass::float_e4m3_t",
    "e5m2": "cutlass::float_e5m2_t",
    "e2m1": "cutlass::float_e2m1_t",
    "int8": "int8_t",
    "int32": "int32_t",
}
_MATH = {
    "multiply_add": "OpMultiplyAdd",
    "multiply_add_saturate": "OpMultiplyAddSaturate",
    "multiply_add_fast_accum": "OpMultiplyAddFastAccum",
}
_COST = BuildCost(seconds=60, seconds_each=7, gigabytes=3.4, gigabytes_each=0.3)


class CutlassFamily(Family):
    """Of one copy of CUTLASS: by default, the one that the settings name when it is first needed."""

    builds_slowly = True
    supports = (
        TENSOR_CORE_TYPES | {"fp32", "epilogue"},
        HALF | {"grouped"},
        BLOCK_SCALES | {"e4m3", "e5m2", "grouped"},
        MICROSCALED | {"epilogue"},
    )

    def __init__(self, installation: Installation | None = None) -> None:
        self._given = installation
        self._options = functools.lru_cache(64)(space.options)

    @functools.cached_property
    def installation(self) -> Installation:
        return self._given or cutlass_bridge.locate()

    def candidates(self, problem: Problem, device: Device) -> Iterator[Candidate]:
        for query in space.queries(problem, device, self._generations(problem, device)):
            for option in self._options(query, device, self.installation):
                yield from space.candidates(problem, device, option)

    def source(self, kernel: Kernel) -> Source:
        spec = Spec.from_config(kernel.config)
        interface, epilogue = "3x" if spec.is_3x else "2x", spec.signature.scaled_expression
        text = templates.render(
            f"cutlass/{interface}.cu.j2",
            symbol=kernel.symbol,
            title=spec.signature.kernel_name(spec.name + " stream_k" * spec.stream_k),
            spec=spec,
            slots=spec.signature.slots,
            epilogue=epilogue.transposed() if spec.swapped else epilogue,
            schedule=SCHEDULES[spec.schedule],
            tag=SCHEDULES[spec.schedule].tag or _tag(spec.schedule),
            types=_TYPES,
        )
        preamble = f'#include "autogemm/cutlass/{"grouped" if spec.is_grouped else interface}.cuh"\n'
        return Source(
            kernel.symbol, text, "nvcc", preamble, _flags(spec), (self.installation.include,), _COST
        )

    def toolchain(self) -> dict[str, str | None]:
        try:
            identity = self.installation.identity
        except ToolchainError:
            identity = None
        return {"cutlass": identity, "cutlass templates": templates.version("common", "cutlass")}

    def _generations(self, problem: Problem, device: Device) -> tuple[int, ...]:
        """An older copy's 3.x kernels would build for a later GPU, and do nothing on it."""
        generations = device.facts.cutlass_generations
        is_blockwise = problem.scaling == "block" or problem.signature.microscaling
        since = max(device.facts.cutlass_since, _BLOCK_SCALES_SINCE if is_blockwise else (0, 0))
        if max(generations, default=0) < 90 or not self.installation.is_older_than(*since):
            return generations
        warn_once(
            f"CUTLASS {self.installation.version} has no {'block-scaled' if is_blockwise else '3.x'} kernels "
            f"for {device.arch}; {since[0]}.{since[1]} has: pip install --upgrade nvidia-cutlass"
        )
        return generations[:-1]


def _tag(schedule: str) -> str:
    """The C++ name of a 3.x kernel schedule, or of a 2.x math operation."""
    if schedule.endswith("Sm120"):  # whose builder knows a grouped kernel by its layouts
        schedule = schedule.removeprefix("PtrArray")
    before, blockwise, after = schedule.partition("BlockwiseTmaWarpSpecialized")
    if blockwise:
        ending = f"Blockwise{after}" if "Sm1" in after else f"{after}FP8Blockwise"
        return f"Kernel{before}TmaWarpSpecialized{ending}"
    return _MATH.get(schedule, f"Kernel{schedule}")


def _flags(spec: Spec) -> tuple[str, ...]:
    flags = []
    # Dependent launch. Stream-K follows a memset, so it has nothing to gain, and 4.2 cannot compile both.
    # With block scales, the warp that loads them does not wait for the kernel that wrote them.
    # A grouped kernel does not wait at all.
    if spec.generation == 90 and not (spec.stream_k or spec.is_grouped or spec.scaling == "block"):
        flags.append("-DCUTLASS_ENABLE_GDC_FOR_SM90")
    # Without this, such a tile is made of narrow instructions. With it, every build takes longer.
    if spec.has_rare_width:
        flags.append("-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED")
    return tuple(flags)
