"""The tiles that suit a problem on a GPU, their knobs, and what the cost model is told of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from autogemm import dtypes
from autogemm.device import Device
from autogemm.device.arch import Arch
from autogemm.kernel import Knobs, Tiling
from autogemm.problem import Problem
from autogemm.problem.formats import RECORD_DEPTH, SLAB_ROWS
from autogemm.problem.signature import ALIGNED, SCALE_BLOCK

# Rows, accumulator columns, bytes of A along K, and warps.
_TENSOR_CORE_TILES = (
    (16, 16, 1024, 2),
    (16, 32, 512, 4),
    (16, 32, 1024, 4),
    (16, 64, 256, 4),
    (16, 64, 512, 4),
    (16, 128, 256, 4),
    (32, 32, 512, 4),
    (32, 64, 256, 4),
    (32, 128, 256, 4),
    (64, 32, 256, 4),
    (64, 32, 512, 4),
    (64, 64, 256, 4),
    (64, 128, 128, 4),
    (64, 128, 256, 8),
    (64, 256, 128, 8),
    (128, 32, 256, 4),
    (128, 64, 128, 4),
    (128, 128, 128, 4),
    (128, 128, 128, 8),
    (128, 256, 128, 8),
    (256, 128, 128, 8),
)
# Plain FMA instructions, for fp32 and on sm_75, have both operands in registers, so their tiles are smaller.
_FMA_TILES = ((16, 32, 128, 2), (32, 64, 128, 4), (64, 64, 64, 4), (128, 64, 64, 4), (128, 128, 64, 8))
# Whole records. A warp decodes all of a step's weights for its rows before it multiplies.
_PACKED_TILES = (
    (16, 64, 256, 4),
    (16, 64, 512, 4),
    (16, 128, 256, 4),
    (32, 64, 256, 4),
    (32, 128, 256, 4),
    (64, 128, 256, 4),
    (128, 128, 256, 8),
)
_SCALING_TILE = (128, 64, 256, 4)  # two share an SM, so one multiplies while the other scales its sums
_SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_SWIZZLES = (8, 1, 4, 16)
_LARGE = 128 * 128  # accumulators
_NODES_OF_A_BIAS = 3  # as an epilogue
_RESERVED_BYTES = 1024  # of shared memory: for barriers, and by the driver for each block
_REGISTERS = 1 << 16  # of an SM
_ASYNC_COPY_BYTES = 4  # the least that cp.async moves; Triton pipelines no narrower load
_PROMOTED_EVERY = SCALE_BLOCK  # fp8 products, as in cuBLAS
_PLAIN_LAUNCH_US = 1.0  # which a dependent launch hides
_TOO_TALL_US = 1.5  # for each halving that a tile could take: its zeros fill shared memory too


@dataclass(frozen=True)
class Tile:
    m: int
    n: int  # of each product, if there are two
    k: int
    warps: int
    stages: int
    splits: bool = False  # whether it comes with the kernel that adds up splits of K
    persistent: bool = False  # one block on each SM, which loads its next tile during an epilogue
    interleaves: bool = False  # packed weights and A have K in the order that suits Triton's mma.sync

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}_w{self.warps}_s{self.stages}" + "_persistent" * self.persistent


class Space:
    """Its tiles depend on no size but through alignment, so that one binary serves many shapes."""

    def __init__(self, problem: Problem, device: Device, instructions: Arch) -> None:
        self._problem, self._device, self._instructions = problem, device, instructions
        self._size, self._products = dtypes.size(problem.dtype), 1 + problem.signature.gated
        self._promotes = problem.scaling == "block" or bool(problem.scaling and not problem.fast_accum)
        self._scales_groups = bool(problem.packing and problem.packing.activations)  # after each step
        self._promotes |= self._scales_groups
        self._has_tensor_cores = problem.dtype != "fp32" and instructions.has_async_copy
        self._has_full_input = any(node.kind in ("full", "head") for node in problem.expression.inputs)
        extents = problem.contiguous_extents[: 1 if problem.packing else 2]
        loaded = zip(problem.alignment, extents, strict=False)
        self._load_bytes = min(math.gcd(step or self._size, extent * self._size) for step, extent in loaded)
        self._is_pipelined = self._load_bytes >= _ASYNC_COPY_BYTES and instructions.has_async_copy

    def tiles(self) -> Iterator[Tile]:
        problem = self._problem
        for tile in dict.fromkeys(self._shapes()):
            accumulators = tile.m * tile.n * self._products
            splits = accumulators <= _LARGE and not (problem.signature.grouped or problem.batch_invariant)
            splits &= not (problem.expression.has_sums or problem.expression.head)  # they need whole tiles
            depths = (
                (2,) if not self._is_pipelined else (3, 4) if tile.m > 64 else (4, 6)[: 1 + (tile.n <= 32)]
            )
            for stages in sorted({min(depth, self._most_stages(tile)) for depth in depths} - {0, 1}):
                yield replace(tile, stages=stages, splits=splits)
            if accumulators == _LARGE and tile.warps == 8 and self._may_persist:
                staging = tile.m * tile.n * dtypes.size(problem.out_dtype)
                if (stages := min(4, self._most_stages(tile, staging))) >= 3:
                    yield replace(tile, stages=stages, persistent=True)

    def canonical(self) -> Tile:
        return min(self._shapes(), key=lambda tile: (abs(tile.m - 32) + abs(tile.n - 64), tile.k))

    def knobs(self, tile: Tile) -> Iterator[list[Knobs]]:
        """For each split of K that is worth a trial: its knobs, then their variants."""
        problem = self._problem
        has_order = problem.m > tile.m and problem.n > tile.n
        yield [Knobs(swizzle=width) for width in _SWIZZLES] if has_order else [Knobs()]
        tiles = problem.batch * math.ceil(problem.m / tile.m) * math.ceil(problem.n / tile.n)
        steps, room = math.ceil(problem.k / tile.k), self._device.sm_count * max(2, self._residents(tile))
        for splits in _SPLITS if tile.splits else ():
            share = math.ceil(steps / splits)
            if tiles * splits <= room and share >= 2 and share * (splits - 1) < steps:
                yield [Knobs(splits, _SWIZZLES[0] if has_order else 1)]

    def tiling(self, tile: Tile) -> Tiling:
        rows = self._problem.m / (self._problem.busy_groups if self._problem.top else 1)
        excess = max(0, int(math.log2(tile.m / max(rows, 16))))
        return Tiling(
            tile.m,
            tile.n,
            tile.k,
            tile.stages,
            instruction=self._instruction(tile),
            swapped=bool(self._problem.packing),
            trims_loads=True,
            residents=1 if tile.persistent else self._residents(tile),
            extra_us=_PLAIN_LAUNCH_US + _TOO_TALL_US * excess,
            efficiency=self._efficiency(tile),
            warpgroups=max(1, tile.warps // 4),
        )

    def _instruction(self, tile: Tile) -> tuple[int, int]:
        """The share of the tile for which operands are read once from shared memory."""
        tall, wide = (tile.m, tile.n * self._products)[:: -1 if self._problem.packing else 1]
        if self._is_asynchronous(tile) or tile.m < 64:  # memory bounds a short tile, whatever its warps share
            return min(tall, 64), wide
        for _ in range(tile.warps.bit_length() - 1):
            tall, wide = (tall // 2, wide) if tall >= wide else (tall, wide // 2)
        return tall, wide

    def _shapes(self) -> Iterator[Tile]:
        problem = self._problem
        shapes = _TENSOR_CORE_TILES if self._has_tensor_cores else _FMA_TILES
        interleaves = bool(problem.packing) and self._size == 2 and self._instructions.mma == "mma.sync"
        packed = (*_PACKED_TILES, *[_SCALING_TILE] * self._scales_groups)
        for m, columns, depth, warps in packed if problem.packing else shapes:
            n, k = columns // self._products, self._depth(depth)
            # With two products, Triton lays all warps along the longer side, and each would decode the same.
            least = 16 if not problem.packing else max(SLAB_ROWS, m * problem.signature.gated)
            if n >= max(least, problem.expression.head) and self._has_registers(m, columns, warps):
                yield Tile(m, n, k, warps, stages=2, interleaves=interleaves)

    def _depth(self, wanted_bytes: int) -> int:
        problem = self._problem
        if problem.packing and self._scales_groups:
            return RECORD_DEPTH // problem.packing.record_groups
        if problem.packing:
            return wanted_bytes // self._size if self._load_bytes == ALIGNED else RECORD_DEPTH
        if problem.scaling == "block" or (self._promotes and problem.batch_invariant):
            return _PROMOTED_EVERY
        if not self._has_tensor_cores:  # all is widened to fp32
            wanted_bytes = wanted_bytes // 4 * self._size
        k = wanted_bytes if self._load_bytes == ALIGNED else min(wanted_bytes, 32 * self._load_bytes)
        return min(k, _PROMOTED_EVERY) if self._promotes else max(k // self._size, 16)

    def _has_registers(self, m: int, columns: int, warps: int) -> bool:
        """Narrow loads and stores, rounding, promotion, activations and 8-bit fragments all need more."""
        problem = self._problem
        if not self._instructions.has_async_copy:  # the next step's operands wait in registers
            return m * columns <= 64 * 64
        if problem.scaling == "block" and columns > SCALE_BLOCK:
            return False
        if problem.expression.head:  # its tables, and the copies that trade places
            is_one_head = (m, columns) == (64, problem.expression.head)
            may_be_large = is_one_head and (warps == 8 or self._instructions.mma == "wgmma")
            return m * columns // (32 * warps) <= 32 or may_be_large
        is_synchronous = self._instructions.mma == "mma.sync"  # so a step's operands are in registers too
        if problem.scaling == "block" and problem.signature.grouped and is_synchronous and warps == 4:
            return m * columns <= 64 * 64  # beside two sets of accumulators, and the group's rows
        if problem.packing and problem.signature.gated and problem.packing.record_groups > 4:  # many scales
            return m < 64
        return m * columns // (32 * warps) <= 64 or not (
            min(self._load_bytes, problem.alignment[2]) < ALIGNED
            or problem.dtype == "tf32"
            or self._promotes
            or (problem.signature.grouped and warps == 4)
            or self._has_full_input
            or len(problem.expression.nodes) > _NODES_OF_A_BIAS
            or (self._size == 1 and self._instructions.mma != "wgmma")
        )

    @property
    def _may_persist(self) -> bool:
        """Triton joins the loops over tiles and over K only where nothing else branches."""
        problem = self._problem
        is_plain = not (problem.signature.grouped or problem.parts or problem.packing or self._has_full_input)
        is_plain &= not problem.expression.is_extended
        return is_plain and self._load_bytes == ALIGNED and self._has_tensor_cores and not self._promotes

    def _is_asynchronous(self, tile: Tile) -> bool:
        """Whether its MMAs read shared memory while the next loads land, which takes one more buffer."""
        rows = tile.n if self._problem.packing else tile.m
        return self._instructions.mma != "mma.sync" and rows >= 64 and self._has_tensor_cores

    def _stage_bytes(self, tile: Tile) -> int:
        columns, packing = tile.n * self._products, self._problem.packing
        if packing:
            weights = columns // SLAB_ROWS * packing.record_bytes * tile.k // RECORD_DEPTH
            return tile.m * tile.k * self._size + weights
        return (tile.m + columns) * (tile.k * self._size + 4 * (self._problem.scaling == "block"))

    def _most_stages(self, tile: Tile, set_aside: int = 0) -> int:
        buffers = (self._device.shared_memory - _RESERVED_BYTES - set_aside) // self._stage_bytes(tile)
        return buffers + (not self._is_asynchronous(tile))

    def _residents(self, tile: Tile) -> int:
        shared = (tile.stages - (not self._is_asynchronous(tile))) * self._stage_bytes(tile)
        threads, columns = 32 * tile.warps, tile.n * self._products
        decoded = columns * tile.k * self._size // 4 if self._problem.packing else 0
        registers = min(256, 64 + (tile.m * columns * 3 // 2 + decoded) // threads)
        by_memory = (self._device.shared_memory + _RESERVED_BYTES) // (shared + _RESERVED_BYTES)
        return max(1, min(by_memory, _REGISTERS // (threads * registers), 4))

    def _efficiency(self, tile: Tile) -> float:
        """Estimates."""
        facts = self._device.facts
        share = min(facts.triton_share, 1 if self._is_asynchronous(tile) else facts.mma_sync_share)
        if self._problem.dtype == "fp32":
            share = 0.7
        elif self._problem.dtype == "tf32":
            share *= 0.6
        return share * math.sqrt(self._load_bytes / ALIGNED)
