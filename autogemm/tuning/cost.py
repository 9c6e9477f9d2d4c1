"""The cost model. It only has to rank: its job is to put the winner among the few that are built."""

import math

from autogemm import dtypes
from autogemm.device import Device
from autogemm.kernel import Candidate, Tiling
from autogemm.problem import Problem

# Dense 16-bit tensor-core FLOP for each SM and cycle.
_FLOP_PER_CYCLE = {80: 2048, 86: 1024, 89: 1024, 90: 4096, 100: 8192}
_SUSTAINED_CLOCK = 0.80  # of the boost clock, under a GEMM's power draw
_SUSTAINED_BANDWIDTH = 0.90
_SHARED_BYTES_PER_CYCLE = 128
_INGEST_BYTES_PER_CYCLE = 56  # from L2 into one SM
_L2_BYTES_PER_CYCLE = 38  # for each SM, when all read at once
_STORE_BYTES_PER_CYCLE = 32
_LATENCY_US = 0.9  # of a load from device memory, under load
_LAUNCH_US = 2.5


def tensor_rate(problem: Problem, device: Device) -> float:
    """FLOP for each SM and cycle."""
    rate = _FLOP_PER_CYCLE.get(device.capability, 1024)
    return 256 if problem.dtype == "fp32" else rate * 2 / dtypes.size(problem.dtype)


def estimate_us(problem: Problem, device: Device, candidate: Candidate) -> float:
    """Waves of tiles, each bound by its tensor cores or its loads, against the time that memory needs."""
    tiling, splits = candidate.tiling, candidate.knobs.splits
    if tiling is None:
        return 0
    cycles_per_us = 1e3 * device.clock_ghz * _SUSTAINED_CLOCK
    tiles, steps = _tile_count(problem, tiling), math.ceil(problem.k / tiling.k)
    slots = _usable_sms(device, math.prod(tiling.cluster) * (splits if tiling.cluster_reduction else 1))
    if splits == 0:  # Stream-K shares the steps out evenly
        waves, busy, steps_in_turn = math.ceil(tiles / slots), slots, tiles * steps / slots
    else:
        waves, busy = math.ceil(tiles * splits / slots), min(tiles * splits, slots)
        steps_in_turn = waves * math.ceil(steps / splits)

    main_loop = steps_in_turn * _step_cycles(problem, device, tiling, busy, cycles_per_us)
    epilogue = _epilogue_cycles(problem, tiling) / (splits if tiling.cluster_reduction else 1)
    if tiling.hides_epilogue:
        compute = max(main_loop, (waves - 1) * epilogue) + epilogue
    else:
        compute = main_loop + waves * (
            epilogue + (cycles_per_us * _LATENCY_US if tiling.cluster_reduction else 0)
        )
    memory_us = problem.bytes_moved / (1e3 * device.bandwidth_gbs * _SUSTAINED_BANDWIDTH)
    # Neither hides the other completely, and the smaller of the two breaks ties.
    overlapped: float = ((compute / cycles_per_us) ** 4 + memory_us**4) ** 0.25
    return _LAUNCH_US + overlapped + _reduction_us(problem, tiling, splits, tiles, slots, cycles_per_us)


def _tile_count(problem: Problem, tiling: Tiling) -> int:
    """Idle blocks at the edge of a cluster count too."""
    down, across = tiling.cluster
    rows = problem.m / problem.batch if problem.op == "grouped_mm" else problem.m
    clusters_down: float = math.ceil(rows / (tiling.m * down))
    if problem.op == "grouped_mm":  # groups are uneven, so on average half a tile is left over
        clusters_down = max(1, rows / (tiling.m * down) + 0.5)
    return (
        math.ceil(problem.batch * clusters_down) * down * math.ceil(problem.n / (tiling.n * across)) * across
    )


def _usable_sms(device: Device, cluster_size: int) -> int:
    """A cluster lies within one group of 16 or 18 SMs, so sizes over 2 leave some idle."""
    usable = device.sm_count if cluster_size <= 2 else device.sm_count * 0.92
    return max(1, int(usable) // cluster_size) * cluster_size


def _step_cycles(problem: Problem, device: Device, tiling: Tiling, busy: int, cycles_per_us: float) -> float:
    """For one k-step of one tile, while `busy` SMs work."""
    width = tiling.n * (2 if problem.op == "gated_linear" else 1)
    depth = tiling.k * dtypes.size(problem.dtype)
    tall, wide = tiling.instruction
    left, right = (width, tiling.m) if tiling.swapped else (tiling.m, width)
    instructions = math.ceil(left / tall) * math.ceil(right / wide)
    multiply = 2 * instructions * tall * wide * tiling.k / tensor_rate(problem, device)
    read_shared = instructions * (tall + wide) * depth / _SHARED_BYTES_PER_CYCLE
    loaded = (tiling.m + width) * depth
    from_l2 = (min(tiling.m, problem.m) / tiling.cluster[1] + width / tiling.cluster[0]) * depth
    limits = (
        multiply,
        read_shared,
        loaded / _INGEST_BYTES_PER_CYCLE,
        from_l2 / _L2_BYTES_PER_CYCLE * busy / device.sm_count,
        _LATENCY_US * cycles_per_us / max(1, tiling.stages - 1),
    )
    return float(sum(limit**6 for limit in limits) ** (1 / 6)) / tiling.efficiency


def _epilogue_cycles(problem: Problem, tiling: Tiling) -> float:
    elements = min(tiling.m, problem.m) * tiling.n
    stored = elements * dtypes.size(problem.out_dtype) * len(problem.expression.outputs)
    arithmetic = elements * 3 * (len(problem.scaled_expression.nodes) - 1) / 128
    return 300 + stored / _STORE_BYTES_PER_CYCLE + arithmetic


def _reduction_us(
    problem: Problem, tiling: Tiling, splits: int, tiles: int, slots: int, cycles_per_us: float
) -> float:
    if splits == 1:
        return 0
    partial_bytes = 4 * min(tiling.m, problem.m) * tiling.n
    if tiling.cluster_reduction:
        return 0.4 + partial_bytes / _STORE_BYTES_PER_CYCLE / cycles_per_us
    partials = tiles * splits if splits else slots + min(tiles, slots)
    return 2 + 2 * partials * partial_bytes / (slots * _STORE_BYTES_PER_CYCLE * cycles_per_us)
