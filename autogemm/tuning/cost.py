"""The cost model. It only has to rank: its job is to put the winner among the few that are built.

The constants are a least-squares fit to screenings of the hopper kernels on an H200, as
benchmarks/fit_cost.py makes one. Other GPUs scale them by the rates that tuning/calibration.py has measured
on them, and until then by their data sheets.
"""

import math
import re
from typing import NamedTuple

from autogemm import dtypes
from autogemm.cache import cards
from autogemm.device import Device
from autogemm.families.hopper.persistent import FAN_IN, stream_k_pieces
from autogemm.kernel import Candidate, Tiling
from autogemm.problem import Problem
from autogemm.problem.formats import RECORD_DEPTH, SLAB_ROWS
from autogemm.problem.span import varying_sizes

_THIN, _SHORT_US, _FEW_ROWS = 32, 0.75, 128

_TRUE_TO_SHEET = re.compile(r"\b(A100|H100|G?H200)\b(?!.*MIG)")
_MOST_BOOST = 1.15  # of a GeForce over the clock that it reports; a server's card reports its highest
_TORCH_OF_LIMIT = 0.96  # on an H200, in a large product
_TORCH_OF_BANDWIDTH = 0.6, 0.88, 1.0  # of a right data sheet's: the least, the usual and the most

_FMA_FLOP_PER_CYCLE = 256
_SHARED_BYTES_PER_CYCLE = 128

_SHARPNESS = 4.3  # of the soft maximum
LAUNCH_US = 3.5
_SUSTAINED_BANDWIDTH = 0.92  # of the data sheet's
_SUSTAINED_CLOCK = 0.95  # of the boost clock, for tensor cores that are fed for free
_LOADED_CLOCK = 0.76  # the same under a large GEMM's load
_POWER_PER_L2_BYTE = 4.4  # in FLOP
_POWER_PER_SHARED_BYTE = 1

# Of one SM, in cycles.
_INGEST_BYTES_PER_CYCLE = 73
_L2_BYTES_PER_CYCLE = 67  # when all read at once
_STORE_BYTES_PER_CYCLE = 28
_ZERO_ROW = 5  # loading a row past the edge, against a real one
_LOAD_LATENCY = 1600
_STEP_OVERHEAD = 130  # barriers
_MMA_ISSUE = 21
_MULTICAST_STALL = 0.0077  # a stage is free only when it is free in every block of the cluster
_EPILOGUE_OVERHEAD = 1100
_EPILOGUE_OPERATION = 2.1  # instructions for each node of the expression
_EXCHANGE_OVERHEAD = 1200
_EXCHANGE_BYTES_PER_CYCLE = 14
_PARTIAL_BYTES_PER_CYCLE = 10
_SECOND_KERNEL_US = 1.7
_ARRIVAL = 4600  # of a piece of a tile: a fence and an atomic
_PIECE_WRITE_BYTES_PER_CYCLE = 37
_PIECE_READ_BYTES_PER_CYCLE = 61
_PIECE_LATENCY = 230
_STAGGERED_STEP = 1.2  # shares that straddle tiles read K at different times, and so miss L2
_DECODED_PAIRS_PER_CYCLE = 90  # over the instructions that one takes
_DECODED_PAIRS_PER_WARPGROUP = 45
_DECODED_PAIRS_BESIDE_PROMOTING = 54
_REGISTER_MMA = 16  # the least that one takes
_SWAPPED_EPILOGUE = 1.3
_GATHERED_ROWS_PER_CYCLE = 0.14


class Rates(NamedTuple):
    tensor_flop: float  # as `Arch.tensor_flop`
    loaded_clock: float  # the share of that which the card sustains
    bandwidth_gbs: float


def needs_measuring(device: Device) -> bool:
    return device.kind == "cuda" and device.index is not None and not _TRUE_TO_SHEET.search(device.name)


def rates(device: Device) -> Rates:
    """A measurement is rounded to what the hardware can be, so that its noise does not change a ranking.

    Tensor cores do a power of two in each cycle. A bandwidth that fits the driver's leaves that in place.
    """
    if not (sustained := needs_measuring(device) and cards.load(device)):
        return _data_sheet(device)
    reached = sustained.tflops * 1e3 / device.sm_count / device.clock_ghz
    peak = 2 ** math.ceil(math.log2(reached / (_MOST_BOOST if "GeForce" in device.name else 1)))
    least, usual, most = _TORCH_OF_BANDWIDTH
    fits = least * device.bandwidth_gbs < sustained.gbps < most * device.bandwidth_gbs
    bandwidth = device.bandwidth_gbs if fits else sustained.gbps / usual
    return Rates(peak, reached / peak / _TORCH_OF_LIMIT, bandwidth)


def _data_sheet(device: Device) -> Rates:
    return Rates(device.facts.tensor_flop, _LOADED_CLOCK, device.bandwidth_gbs)


def tensor_rate(problem: Problem, device: Device, card: Rates) -> float:
    """FLOP for each SM and cycle. A GeForce, which halves the others, runs int8 and microscaling in full."""
    if problem.dtype == "fp32":
        return _FMA_FLOP_PER_CYCLE
    is_full = device.facts.mma == "mma.sync" and (problem.dtype == "int8" or problem.signature.microscaling)
    flop = max(card.tensor_flop, device.facts.tensor_flop) if is_full else card.tensor_flop
    return flop * 2 * dtypes.values_in(problem.dtype) / dtypes.size(problem.dtype)


def least_us(problem: Problem, device: Device) -> float:
    """The card's limit by its data sheet. It decides what a graph needs, which no measurement may change."""
    return _limit_us(problem, device, _data_sheet(device))


def floor_us(problem: Problem, device: Device) -> float:
    """What no call can beat: the card's own limit, and a launch."""
    return _limit_us(problem, device, rates(device)) + LAUNCH_US


def _limit_us(problem: Problem, device: Device, card: Rates) -> float:
    """By its memory or by its tensor cores."""
    rate = tensor_rate(problem, device, card) * device.sm_count * device.clock_ghz * 1e3 * card.loaded_clock
    return max(problem.bytes_moved / card.bandwidth_gbs / 1e3, problem.flops / rate)


def can_repay(problem: Problem, device: Device) -> bool:
    """Whether a kernel could gain enough to be worth tuning unasked.

    A GEMM of a few microseconds is all launch, and an adapter's or a router's only streams its tokens.
    """
    if device.kind != "cuda" or problem.weights or problem.batch_invariant:
        return True
    other = problem.m if varying_sizes(problem)[0] == "k" else problem.k
    return min(other, max(problem.b_widths)) > _THIN and least_us(problem, device) > _SHORT_US


def is_near_torch(problem: Problem) -> bool:
    """Whether a plain GEMM gains so little that only a whole search tells if a kernel wins."""
    return problem.out_batch * problem.m > _FEW_ROWS and not problem.weights


def needs_slow_builds(problem: Problem, device: Device) -> bool:
    """Off Hopper, our templates suit only few rows, and none takes Blackwell's microscaled formats."""
    is_unsuited = is_near_torch(problem) or bool(problem.signature.microscaling)
    return is_unsuited and device.kind == "cuda" and device.facts.mma != "wgmma"


def estimate_us(problem: Problem, device: Device, candidate: Candidate) -> float:
    """The slowest of three limits: the busiest SM's tiles, device memory, and the power that all draw."""
    tiling, splits = candidate.tiling, candidate.knobs.splits
    if tiling is None:
        return 0
    depth = problem.k / (problem.batch if problem.along_k else 1)
    steps = math.ceil(depth / tiling.k) + math.ceil(problem.low_rank / tiling.k)
    tiles = _tile_count(problem, tiling)
    sms = _usable_sms(device, tiling, splits)
    units, pieces, steps_in_turn = _schedule(tiling, splits, tiles, steps, sms)
    waves = math.ceil(units / sms)
    together = min(waves, tiling.residents)
    card = rates(device)
    step_cycles, step_energy = _step(problem, device, card, tiling, min(units, sms), together)
    main_loop = steps_in_turn * step_cycles

    epilogue = _epilogue_cycles(problem, tiling, splits)
    if tiling.hides_epilogue:
        main_loop = _slowest(main_loop, (waves - 1) * epilogue)
    else:  # a block that ends leaves its successor a cold pipeline
        main_loop += (math.ceil(waves / together) - 1) * (epilogue + tiling.cluster_reduction * _LOAD_LATENCY)
    power = step_energy * tiles * steps / device.sm_count / _SUSTAINED_CLOCK
    cycles_per_us, bytes_per_us = 1e3 * device.clock_ghz, 1e3 * card.bandwidth_gbs * _SUSTAINED_BANDWIDTH
    memory = problem.bytes_moved / bytes_per_us * cycles_per_us
    total_us = LAUNCH_US + tiling.extra_us + (_slowest(main_loop, memory, power) + epilogue) / cycles_per_us
    if tiling.copies_rows:
        copied = problem.m * dtypes.bytes_of(problem.dtype, problem.k) * (1 + 1 / problem.top)
        total_us += _SECOND_KERNEL_US + copied / bytes_per_us
    if splits == 1 or tiling.cluster_reduction:
        return total_us
    tile_bytes = 4 * min(tiling.m, problem.m) * tiling.n * (2 if problem.signature.gated else 1)
    if tiling.reduction_trips:
        turns = waves if splits else 1
        return total_us + turns * _reduction_cycles(tiling, pieces, tile_bytes) / cycles_per_us
    partial_bytes = (units if splits else sms + min(tiles, sms)) * tile_bytes
    return total_us + _SECOND_KERNEL_US + partial_bytes / (sms * _PARTIAL_BYTES_PER_CYCLE * cycles_per_us)


def waves(problem: Problem, device: Device, candidate: Candidate) -> int:
    """How many tiles the busiest SM takes in turn. 0 where that is not known, or means nothing."""
    tiling, splits = candidate.tiling, candidate.knobs.splits
    if tiling is None:
        return 0
    if not splits and tiling.reduction_trips:  # our Stream-K has a step at each row of tiles instead
        return _row_tiles(problem, tiling)
    return math.ceil(_tile_count(problem, tiling) * splits / _usable_sms(device, tiling, splits))


def _schedule(tiling: Tiling, splits: int, tiles: int, steps: int, sms: int) -> tuple[int, float, float]:
    """The units of work, the pieces of a tile that is split, and the steps of the busiest SM."""
    if splits:
        return tiles * splits, splits, math.ceil(tiles * splits / sms) * math.ceil(steps / splits)
    if not tiling.reduction_trips:  # CUTLASS's Stream-K
        return max(tiles, sms), sms / tiles, tiles * steps / sms
    full_waves, left = divmod(tiles - 1, sms)
    pieces = stream_k_pieces(left + 1, steps, sms)
    share = steps / pieces * (_STAGGERED_STEP if pieces % 1 else 1)
    return full_waves * sms + round((left + 1) * pieces), pieces, full_waves * steps + share


def _reduction_cycles(tiling: Tiling, pieces: float, tile_bytes: int) -> float:
    """Each block leaves its sums, and the last reads them. Many pieces take a tree."""
    if pieces <= 1:
        return 0
    read = min(math.ceil(pieces), FAN_IN) - (pieces <= 2)
    cycles = _ARRIVAL + tile_bytes / _PIECE_WRITE_BYTES_PER_CYCLE
    cycles += read * (tiling.reduction_trips * _PIECE_LATENCY + tile_bytes / _PIECE_READ_BYTES_PER_CYCLE)
    return cycles + _reduction_cycles(tiling, math.ceil(pieces / FAN_IN), tile_bytes)


def _slowest(*limits: float) -> float:
    """A soft maximum: no limit hides the others completely, and they break ties."""
    return math.pow(sum(limit**_SHARPNESS for limit in limits), 1 / _SHARPNESS)


def _tile_count(problem: Problem, tiling: Tiling) -> int:
    """Idle blocks at the edge of a cluster count too."""
    across = tiling.cluster[1]
    return _row_tiles(problem, tiling) * math.ceil(problem.n / (tiling.n * across)) * across


def _row_tiles(problem: Problem, tiling: Tiling) -> int:
    """Of all matrices."""
    down = tiling.cluster[0]
    if not problem.signature.grouped or problem.along_k:
        return problem.batch * math.ceil(problem.m / (tiling.m * down)) * down
    tiles_each = problem.m / problem.busy_groups / (tiling.m * down)
    # Groups are uneven, so on average half a tile is left over.
    return math.ceil(problem.busy_groups * math.pow(1 + (tiles_each + 0.5) ** 6, 1 / 6)) * down


def _usable_sms(device: Device, tiling: Tiling, splits: int) -> int:
    """A cluster lies within one group of up to 18 SMs, so sizes over 2 leave some idle."""
    cluster_size = math.prod(tiling.cluster) * (splits if tiling.cluster_reduction else 1)
    usable = device.sm_count if cluster_size <= 2 else device.sm_count * 0.92 - 2 * max(0, cluster_size - 4)
    return max(1, int(usable) // cluster_size) * cluster_size


def _step(
    problem: Problem, device: Device, card: Rates, tiling: Tiling, busy_sms: int, blocks_together: int
) -> tuple[float, float]:
    """The cycles that one k-step of one tile takes, and its energy in cycles of the tensor cores."""
    width = tiling.n * (2 if problem.signature.gated else 1)
    depth, rows = dtypes.bytes_of(problem.dtype, tiling.k), min(tiling.m, problem.m)
    tall, wide = tiling.instruction
    left, right = (width, tiling.m) if tiling.swapped else (tiling.m, width)
    instructions = math.ceil(left / tall) * math.ceil(right / wide)
    issues = math.ceil(right / wide) * depth / 32
    b_depth, least_mma, gathered, decoded = float(depth), 0.0, 0.0, 0.0
    filled = problem.m / _row_tiles(problem, tiling)
    if tiling.narrows:
        wide = min(wide, math.ceil(filled + max(8, wide / 8)))
    if problem.top and not tiling.copies_rows:
        rows = math.ceil(filled)
        gathered = rows * depth / 128 / _GATHERED_ROWS_PER_CYCLE
    if packing := problem.packing:
        b_depth, least_mma = packing.record_bytes / SLAB_ROWS * tiling.k / RECORD_DEPTH, _REGISTER_MMA
        to_16_bits = (3 if packing.format.is_integer else 5) + bool(packing.scale_bytes)
        operations = 2 if packing.activations else to_16_bits
        decoded = width * tiling.k / 2 * (operations + packing.record_groups / 8)
    mma = max(2 * tall * wide * tiling.k / tensor_rate(problem, device, card), least_mma * depth / 32)
    multiplying = instructions * mma
    if packing and packing.activations:  # promoting leaves no time in which the decoding could hide
        multiplying += decoded / _DECODED_PAIRS_BESIDE_PROMOTING
    shared_bytes = instructions * (tall * b_depth + wide * depth)
    past_edge = (not tiling.trims_loads) * _ZERO_ROW * (tiling.m - rows)
    l2_bytes = rows * depth / tiling.cluster[1] + width * b_depth / tiling.cluster[0]
    cycles = _slowest(
        multiplying,
        shared_bytes / _SHARED_BYTES_PER_CYCLE,
        ((rows + past_edge) * depth + width * b_depth) / _INGEST_BYTES_PER_CYCLE,
        l2_bytes / _L2_BYTES_PER_CYCLE * busy_sms / device.sm_count,
        _LOAD_LATENCY / max(0.5, tiling.stages - 1.5) / blocks_together,
        (_STEP_OVERHEAD + _MMA_ISSUE * issues) / blocks_together,
        decoded / _DECODED_PAIRS_PER_CYCLE,
        decoded / _DECODED_PAIRS_PER_WARPGROUP / tiling.warpgroups / blocks_together,
        gathered / blocks_together,
    )
    stalls = 1 + _MULTICAST_STALL * (math.prod(tiling.cluster) - 1)
    traffic = _POWER_PER_L2_BYTE * l2_bytes + _POWER_PER_SHARED_BYTE * shared_bytes
    return cycles * stalls / tiling.efficiency, (multiplying + traffic / 4096) / tiling.efficiency


def _epilogue_cycles(problem: Problem, tiling: Tiling, splits: int) -> float:
    elements = min(tiling.m, problem.m) * tiling.n
    matrices = (slot for slot in problem.signature.having("out") if not slot.is_sum)
    stored = elements * sum(dtypes.size(slot.operand.dtype) for slot in matrices)
    arithmetic = elements * _EPILOGUE_OPERATION * (len(problem.scaled_expression.nodes) - 1) / 128
    work = stored / _STORE_BYTES_PER_CYCLE + arithmetic
    if not tiling.cluster_reduction:
        return _EPILOGUE_OVERHEAD + work * (_SWAPPED_EPILOGUE if tiling.swapped else 1)
    exchange = _EXCHANGE_OVERHEAD * (splits > 1) + 4 * tiling.m * tiling.n / _EXCHANGE_BYTES_PER_CYCLE
    return exchange + work / splits
