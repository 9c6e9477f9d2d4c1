"""Which of the generator's main loops make a sound kernel, and what the cost model should know of each.

The generator lists tiles whose accumulators or stages do not fit, and would spill or fail to compile.
"""

import math

from autogemm import dtypes
from autogemm.cutlass_bridge import Installation
from autogemm.device import Device
from autogemm.families.cutlass.spec import SCHEDULES, Spec, is_fast_accum
from autogemm.kernel import Tiling
from autogemm.problem.signature import SCALE_BLOCK

_WARP, _WARP_GROUP = 32, 128
_STREAM_K_US = 4  # a memset, a plain launch and a reduction in turns
_GROUPED_US = 4  # a kernel that fills in the tables, and a plain launch
_MEMSET_US = 2
_MOST_ACCUMULATORS = 208  # of a consumer thread's 232 registers
_EPILOGUE_WIDTH = 32  # of the pieces in which a 3.x tile goes out through shared memory
_LINE_BYTES = 128  # the depth of the generator's shallowest tile: one line of the swizzle


def stage_depth(spec: Spec) -> int:
    """An ultra tile goes through shared memory in thirds."""
    return spec.tile[2] // (3 if SCHEDULES[spec.schedule].is_ultra else 1)


def stage_bytes(spec: Spec) -> int:
    rows, width, _ = spec.tile
    return dtypes.bytes_of(spec.dtype, (rows + width) * stage_depth(spec)) // SCHEDULES[spec.schedule].blocks


def stages(spec: Spec, device: Device) -> int:
    """In 3.x, as many as fit beside the epilogue's buffers."""
    if not spec.is_3x:
        return spec.stages
    piece = 64 * SCHEDULES[spec.schedule].consumers * math.gcd(spec.tile[1], _EPILOGUE_WIDTH)
    buffers = (4 if "full" in spec.epilogue else 2) * piece * dtypes.size(spec.out_dtype)
    return (device.shared_memory - buffers - 1024) // stage_bytes(spec)


def is_sound(spec: Spec, device: Device) -> bool:
    if not spec.is_3x:
        fits = spec.stages * stage_bytes(spec) <= device.shared_memory
        is_sliced = spec.generation == 75 and spec.warps[2] > 1  # along K among its warps
        return fits and not is_sliced and _accumulators(spec) <= _MOST_ACCUMULATORS
    if spec.generation == 100:
        # With block scales the sums leave tensor memory for one warp group's registers.
        fits = spec.scaling != "block" or (
            _has_whole_blocks(spec) and _accumulators(spec) <= 128 and spec.tile[1] % 16 == 0
        )
        return fits and 0 < math.prod(spec.cluster) <= 4  # 0 is a cluster chosen at run time
    if spec.generation == 120:  # its dense ping-pong kernel spills
        is_bare_by_row = spec.scaling == "row" and not spec.epilogue
        if spec.is_microscaled and (spec.stream_k or spec.tile[0] > 128 or is_bare_by_row):  # and so do these
            return False
        return _has_whole_blocks(spec) and (spec.is_grouped or SCHEDULES[spec.schedule].consumers == 2)
    is_deep = spec.tile[2] * dtypes.size(spec.dtype) > _LINE_BYTES
    return (
        _has_useful_shape(spec)
        and _accumulators(spec) <= _MOST_ACCUMULATORS
        and stages(spec, device) >= (4 if is_deep else 3)
    )


def is_accepted(spec: Spec, installation: Installation) -> bool:
    """From 4.3 on, Hopper's block-scaled main loop goes through its tile in one or two waves of 128 rows."""
    has_waves = spec.scaling == "block" and spec.generation == 90
    return not has_waves or spec.tile[0] in (128, 256) or installation.is_older_than(4, 3)


def _has_useful_shape(spec: Spec) -> bool:
    """Widths go in steps of 16. A block that does one tile and leaves suits only small tiles."""
    rows, width, _ = spec.tile
    if width % 16 and (width, spec.cluster) != (8, (1, 1)):
        return False
    if spec.scaling == "block" and not _has_whole_blocks(spec):
        return False
    if width <= 32 and spec.cluster != (1, 1):  # there is next to nothing to share
        return False
    return SCHEDULES[spec.schedule].is_persistent or (rows == 64 and width <= 128)


def _has_whole_blocks(spec: Spec) -> bool:
    """Of the weights' scales."""
    return spec.tile[0 if spec.swapped else 1] % SCALE_BLOCK == 0


def _accumulators(spec: Spec) -> int:
    """For each thread. Precise fp8 keeps a second set, into which it promotes the first."""
    sets = 2 if _promotes(spec) else 1
    if not spec.is_3x:
        return sets * spec.warp_tile[0] * spec.warp_tile[1] // _WARP
    return sets * spec.tile[0] * spec.tile[1] // (_WARP_GROUP * SCHEDULES[spec.schedule].consumers)


def _promotes(spec: Spec) -> bool:
    return spec.dtype in dtypes.FP8 and spec.generation < 100 and not is_fast_accum(spec.schedule)


def tiling(spec: Spec, device: Device) -> Tiling:
    rows, width, _ = spec.block_tile
    m, n = (width, rows) if spec.swapped else (rows, width)
    down, across = spec.cluster[::-1] if spec.swapped else spec.cluster
    tall, wide = (rows if spec.generation == 100 else 64, width) if spec.is_3x else spec.warp_tile[:2]
    return Tiling(
        m,
        n,
        stage_depth(spec),
        stages=stages(spec, device),
        cluster=(down, across),
        instruction=(tall, wide),
        swapped=spec.swapped,
        hides_epilogue=SCHEDULES[spec.schedule].hides_epilogue,
        extra_us=_STREAM_K_US * spec.stream_k
        + _GROUPED_US * spec.is_grouped
        + _MEMSET_US * spec.has_unit_scales,
        efficiency=_efficiency(spec, device),
    )


def _efficiency(spec: Spec, device: Device) -> float:
    """Estimates: only their order matters."""
    if not spec.is_3x:  # mma.sync cannot keep later tensor cores busy, and narrow loads cost more
        narrowest = min(spec.alignment[:2]) * dtypes.size(spec.dtype)
        is_halved = spec.dtype in dtypes.FP8 and device.facts.has_microscaling  # see Spec.has_unit_scales
        return device.facts.mma_sync_share * math.pow(narrowest / 16, 0.25) / (1 + is_halved)
    rows, width, depth = spec.tile
    handicaps = (
        (_promotes(spec), 0.85),
        (spec.stream_k, 0.96),  # its scheduler takes registers and time from every tile
        (spec.has_rare_width, 0.9),  # no slower, but it has to be worth a build that takes half as long again
        (stages(spec, device) < 4, 0.94),
        (spec.dtype == "e2m1" and device.arch == "sm_103a" and not SCHEDULES[spec.schedule].is_ultra, 0.95),
        (rows > 128 and _accumulators(spec) > 128, 0.95),  # the epilogue has few registers left
        (width <= 32 and depth * dtypes.size(spec.dtype) <= _LINE_BYTES, 0.85),  # mostly barriers
    )
    return math.prod(factor for applies, factor in handicaps if applies)
