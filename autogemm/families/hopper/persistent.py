"""The shapes that the persistent kernel can take."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from autogemm import dtypes
from autogemm.device import Device
from autogemm.families.hopper.specialization import MMA_ROWS, SHARED_BYTES, Specialization
from autogemm.kernel import Knobs, Tiling
from autogemm.problem import Problem
from autogemm.problem.signature import SCALE_BLOCK

FAN_IN = 8  # of common/counter.cuh

_CHUNK_BYTES = 2048
_BARRIER_BYTES = 40
_MAX_STAGES = 14
_MAX_SPLITS = 64
_LEAST_STEPS_PER_SPLIT = 4
_STREAM_K_STEPS, _STREAM_K_SHARE = 8, 0.03  # it must save so many steps, and this share of them all besides
_SWAPPED_BLOCK_SCALES = 0.72  # of the usual rate, since each thread reads the scales of a quarter of the rows
_MOST_ROWS_TO_SWAP = 2048  # beyond, the rows that are left over in a tile of 64 are too few to matter

# The MMAs' 64-row side of a tile, consumer warpgroups, and whether each has tiles of its own.
_TEAMS = ((64, 2, True), (128, 2, True), (128, 2, False), (256, 2, False), (192, 3, False))
_WIDTHS = (*range(32, 128, 8), *range(128, 257, 16))
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))


@dataclass(frozen=True)
class Persistent:
    rows: int
    width: int  # a gated GEMM's two products share it
    consumers: int
    pingpong: bool
    cluster_m: int
    cluster_n: int
    stages: int
    buffers: int  # of each warp, for its outputs and for the matrices among its inputs
    blocks: int  # in a stage
    swapped: bool = False  # B takes the MMAs' 64-row side
    copies_rows: bool = False  # of a routed GEMM: a kernel before it gathers them

    gathering_warps: ClassVar[int] = 3  # of a routed GEMM: all that the producer's warpgroup has to spare

    @classmethod
    @functools.cache
    def legal(cls, gemm: Specialization) -> tuple[Persistent, ...]:
        configs = []
        for (swapped, copies), (tall, *team), wide in itertools.product(_forms(gemm), _TEAMS, _WIDTHS):
            rows, width = (wide, tall) if swapped else (tall, wide)
            # A small tile is through a block sooner than through its barriers.
            for blocks in (1, 2) if rows + width <= 160 and gemm.fits_blocks(2) else (1,):
                bare = cls(rows, width, team[0], bool(team[1]), 1, 1, 0, 2, blocks, swapped, copies)
                if (sized := bare._sized(gemm))._fits_registers(gemm) and sized._is_legal(gemm):
                    configs += [
                        replace(sized, cluster_m=down, cluster_n=across) for down, across in _CLUSTERS
                    ]
        return tuple(config for config in configs if config._can_share(gemm))

    def _sized(self, gemm: Specialization) -> Persistent:
        """All buffers but one for each direction give way to a fourth block of K."""

        def stages(buffers: int) -> int:
            vectors = 1 + gemm.inputs_of_kind("col") if self.swapped else gemm.inputs_of_kind("row")
            each = 4 * buffers * _CHUNK_BYTES + max(8, 4 * vectors * self.tile(gemm)[not self.swapped])
            room = SHARED_BYTES - self.consumers * (each + 32 * gemm.input_chunks) - _BARRIER_BYTES
            return min(
                _MAX_STAGES // self.blocks, room // gemm.stage_bytes(self.rows, self.width, self.blocks)
            )

        least, most = (1, 1) if self.swapped else (1 + bool(gemm.input_chunks), 2 + gemm.input_chunks)
        enough = min(stages(least), 4 // self.blocks)
        buffers = max(count for count in range(least, most + 1) if stages(count) >= enough)
        return replace(self, stages=stages(buffers), buffers=buffers)

    def slots(self, gemm: Specialization) -> int:
        """Those of its buffers that are for inputs."""
        return min(gemm.input_chunks, self.buffers - 1)

    @property
    def _sides(self) -> tuple[int, int]:
        """The MMAs' 64-row side first."""
        return (self.width, self.rows) if self.swapped else (self.rows, self.width)

    @property
    def cluster(self) -> tuple[int, int]:
        return self.cluster_m, self.cluster_n

    @property
    def warpgroups(self) -> int:
        """The consumers that share a tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def turn_takers(self) -> int:
        """Of a promoting loop."""
        return self.consumers

    @property
    def _parts(self) -> int:
        """A consumer's accumulators."""
        return self._sides[0] // MMA_ROWS // self.warpgroups

    def _fits_registers(self, gemm: Specialization) -> bool:
        """ptxas wants each MMA to fit a thread's share at launch too, before the producer gives any up."""
        each = self._sides[1] // 2
        sets = 2 if gemm.signature.k_pieces else 1
        sums = (sets * self._parts + gemm.promotes + gemm.block_scaled * self.swapped / 2) * each
        decoding = gemm.decoding_registers(self._parts)
        fits_at_launch = each + 26 + 4 * gemm.is_packed <= 512 // (self.consumers + 1)
        return (
            sums + decoding + gemm.extended_registers + 32 + 8 * self.swapped <= self.registers(gemm)
            and fits_at_launch
        )

    def _is_legal(self, gemm: Specialization) -> bool:
        """To promote needs two consumers at work: one multiplies while the other adds."""
        rows, columns = self.tile(gemm)
        scale_blocks = math.ceil((SCALE_BLOCK - math.gcd(SCALE_BLOCK, columns) + columns) / SCALE_BLOCK)
        return (
            self.stages >= 3
            and columns % gemm.column_step == 0
            and (self._sides[1] % 16 == 0 or not (self.swapped or gemm.signature.a.dtype == "int8"))
            and not (self.swapped and self._parts % gemm.products)
            and gemm.fits_order(rows, columns)
            and not (gemm.block_scaled and scale_blocks > (1 if self.swapped else 2))
            and not (gemm.promotes and self.pingpong)
            and not (self.copies_rows and rows < MMA_ROWS)
        )

    def _gathers(self, gemm: Specialization) -> bool:
        return bool(gemm.signature.top) and not self.copies_rows

    def _can_share(self, gemm: Specialization) -> bool:
        """Each block of a cluster loads a slice of what they share, by TMA."""
        shares_a = self.cluster_n == 1 or not self._gathers(gemm)
        whole_lines = self.tile(gemm)[1] % 16 == 0 or not gemm.b_is_k_major
        return shares_a and (self.cluster_m == 1 or (whole_lines and not gemm.is_packed))

    def registers(self, gemm: Specialization) -> int:
        return (
            ((504 if self.consumers == 2 else 512) - self.producer_registers(gemm)) // self.consumers // 8 * 8
        )

    def producer_registers(self, gemm: Specialization) -> int:
        return 56 if self._gathers(gemm) else 40 if self.consumers == 2 else 32

    def may_split(self, gemm: Specialization) -> bool:
        return not (gemm.signature.grouped or gemm.signature.batch_invariant)

    def invariant_splits(self, gemm: Specialization) -> int:
        """Its main loop takes any pieces in turn."""
        return 1

    def tile(self, gemm: Specialization) -> tuple[int, int]:
        return self.rows, self.width // gemm.products

    def name(self, gemm: Specialization) -> str:
        team = "copying_" * self.copies_rows + "swapped_" * self.swapped
        team += "pingpong" if self.pingpong else "cooperative"
        depth = self.blocks * gemm.k_block
        return "{}_{}x{}x{}_{}x{}".format(team, *self.tile(gemm), depth, *self.cluster)

    def _narrows(self, gemm: Specialization) -> bool:
        """Whether narrower MMAs serve the last tile of a group."""
        return self.swapped and gemm.groups_rows and not gemm.promotes

    def mma_widths(self, gemm: Specialization) -> list[int]:
        wide, shares = self._sides[1], (1, 2, 3, 4) if self._narrows(gemm) else (4,)
        return sorted({min(wide, math.ceil(wide * share / 4 / 16) * 16) for share in shares})

    def _reduction_trips(self, gemm: Specialization) -> int:
        """A thread loads as many sums at once as it has registers to spare."""
        sums = self._parts * self._sides[1] // 2
        return math.ceil(sums / (self.registers(gemm) - sums - 28))

    def tiling(self, gemm: Specialization) -> Tiling:
        return Tiling(
            *self.tile(gemm),
            self.blocks * gemm.k_block,
            self.stages,
            self.cluster,
            (MMA_ROWS, self._sides[1]),
            swapped=self.swapped,
            hides_epilogue=self.pingpong,
            reduction_trips=self._reduction_trips(gemm),
            trims_loads=gemm.a_is_k_major and not gemm.transposed and self.cluster_n == 1,
            warpgroups=self.warpgroups,
            narrows=self._narrows(gemm),
            copies_rows=self.copies_rows,
            efficiency=_SWAPPED_BLOCK_SCALES if gemm.block_scaled and self.swapped and self.rows > 64 else 1,
        )

    def knobs(
        self, gemm: Specialization, problem: Problem, device: Device
    ) -> Iterator[tuple[Knobs, tuple[Knobs, ...]]]:
        """Each with its variants. K is split only where that fills SMs that would be idle."""
        rows, columns = self.tile(gemm)
        is_plain = not (gemm.is_packed or gemm.signature.grouped)
        if self.swapped and is_plain and (rows % MMA_ROWS == 0 or problem.m > _MOST_ROWS_TO_SWAP):
            return
        span_m, span_n = rows * self.cluster_m, columns * self.cluster_n
        down, across = math.ceil(problem.m / span_m), math.ceil(problem.n / span_n)
        tiles = (down + problem.busy_groups if gemm.groups_rows else down * problem.batch) * across
        slots = device.sm_count // (self.cluster_m * self.cluster_n)
        raster = int(problem.n < problem.m)  # bands lie across the shorter side, which is the one to reread
        steps = math.ceil(problem.k / (self.blocks * gemm.k_block))
        pieces = stream_k_pieces(tiles % slots, steps, slots) if tiles % slots and self.may_split(gemm) else 1
        streams = steps * (1 - 1 / pieces - _STREAM_K_SHARE * tiles / slots) > _STREAM_K_STEPS
        if tiles > slots:
            # A wave reads least when it is square.
            band = max(1, round(math.sqrt(slots * (span_m / span_n if raster else span_n / span_m))))
            for splits in (1, 0) if streams else (1,):
                yield _bands(splits, band, across if raster else down, raster)
            return
        yield _one_wave(1, raster)
        # In one wave a ping-pong kernel's second consumer is idle, and its cooperative twin adds up sooner.
        has_twin = self.pingpong and self._parts > (gemm.products if self.swapped else 1)
        if has_twin or not self.may_split(gemm):
            return
        if (splits := min(slots // tiles, _MAX_SPLITS, steps // _LEAST_STEPS_PER_SPLIT)) > 1:
            yield _one_wave(splits, raster)
        if streams and pieces != splits:
            yield _one_wave(0, raster)


def stream_k_pieces(tiles: int, steps: int, slots: int) -> float:
    """How many pieces common/split_k_scheduler.cuh makes of each tile that the full waves leave over."""
    pieces = next((count for count in range(1, FAN_IN) if 2 * count * (count + 1) >= steps), FAN_IN)
    if tiles * pieces <= slots:
        return pieces
    pieces = slots // tiles
    return slots / tiles if steps // pieces - 6 * steps * tiles // (5 * slots) > 8 else pieces


@functools.lru_cache(4096)
def _bands(splits: int, band: int, whole: int, raster: int) -> tuple[Knobs, tuple[Knobs, ...]]:
    others = (Knobs(splits, width, raster) for width in (max(1, band // 2), 2 * band, whole))
    return Knobs(splits, band, raster), (*others, Knobs(splits, band, 1 - raster))


@functools.cache
def _one_wave(splits: int, raster: int) -> tuple[Knobs, tuple[Knobs, ...]]:
    """The order only decides which SMs are neighbours. Those that read the same lines are served together.

    That is worth up to 5%, mostly where they share the larger operand.
    """
    orders = ((1, 1 - raster), (1, raster), (2, raster), (2, 1 - raster))
    first, *others = (Knobs(splits, *order, prefetch) for prefetch in (0, 1) for order in orders)
    return first, tuple(others)


def _forms(gemm: Specialization) -> list[tuple[bool, bool]]:
    """Whether a kernel is swapped, and whether it copies its rows.

    Only the left operand can be decoded, and only a swapped epilogue scatters.
    """
    signature = gemm.signature
    if signature.norm:
        return []
    sums_floats = signature.a.dtype != "int8" or gemm.is_packed
    may_swap = signature.out.dtype in dtypes.HALF and sums_floats and not signature.along_k
    may_swap &= not signature.expression.needs_one_matrix
    if signature.top:
        return [(True, False), (True, True)] * may_swap
    return [(False, False)] * (not gemm.is_packed) + [(True, False)] * may_swap
