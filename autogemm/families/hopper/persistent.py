"""The shapes that templates/hopper/persistent.cu.j2 can take."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from autogemm.families.hopper.specialization import K_BLOCK_BYTES, MMA_ROWS, SHARED_BYTES, Mma, Specialization
from autogemm.gemm.kernel import Knobs, Tiling
from autogemm.gemm.problem import Problem
from autogemm.gemm.signature import SCALE_BLOCK
from autogemm.hardware.device import Device

_CHUNK_BYTES = 2048
_BARRIER_BYTES = 256
_MAX_STAGES = 14
_MAX_SPLITS = 64
_LEAST_STEPS_PER_SPLIT = 4

# Rows of a tile, consumer warpgroups, and whether each has tiles of its own.
_TEAMS = ((64, 2, True), (128, 2, True), (128, 2, False), (256, 2, False), (192, 3, False))
_WIDTHS = (*range(32, 128, 8), *range(128, 257, 16))
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))


@dataclass(frozen=True)
class Persistent:
    rows: int
    width: int  # of the MMA; a gated GEMM's two products share it
    consumers: int
    pingpong: bool
    cluster_m: int
    cluster_n: int
    stages: int
    buffers: int  # of each warp, for its output
    blocks: int  # k-blocks in a stage

    @classmethod
    @functools.cache
    def legal(cls, gemm: Specialization) -> tuple[Persistent, ...]:
        configs = []
        for (rows, consumers, pingpong), width, (down, across) in itertools.product(
            _TEAMS, _WIDTHS, _CLUSTERS
        ):
            roomy, lean = (_k_blocks_that_fit(gemm, rows, width, consumers, buffers) for buffers in (2, 1))
            fitting, buffers = (lean, 1) if roomy < min(lean, 4) else (roomy, 2)
            # A small tile is through a k-block sooner than through its barriers.
            for blocks in (1, 2) if rows + width <= 160 and not gemm.block_scaled else (1,):
                stages = fitting // blocks
                configs.append(cls(rows, width, consumers, pingpong, down, across, stages, buffers, blocks))
        return tuple(config for config in configs if config._fits_registers(gemm) and config._is_legal(gemm))

    def _fits_registers(self, gemm: Specialization) -> bool:
        """ptxas wants each MMA to fit a thread's share at launch too, before the producer gives any up."""
        parts = self.rows // MMA_ROWS // (1 if self.pingpong else self.consumers)
        sums = (parts + gemm.promotes) * self.width // 2
        return sums + 32 <= self.registers and self.width // 2 + 26 <= 512 // (self.consumers + 1)

    def _is_legal(self, gemm: Specialization) -> bool:
        """To promote needs two consumers at work: one multiplies while the other adds."""
        rows, columns = self.tile(gemm)
        return (
            self.stages >= 3
            and columns % (8 * self.cluster_m if gemm.b_is_k_major else 8) == 0
            and (self.width % 16 == 0 or gemm.signature.a.dtype != "int8")
            and gemm.fits_order(rows, columns)
            and not (gemm.block_scaled and SCALE_BLOCK % columns)
            and not (gemm.promotes and self.pingpong)
        )

    @property
    def registers(self) -> int:
        return 232 if self.consumers == 2 else 160

    @property
    def producer_registers(self) -> int:
        return 40 if self.consumers == 2 else 32

    def tile(self, gemm: Specialization) -> tuple[int, int]:
        return self.rows, self.width // gemm.products

    def name(self, gemm: Specialization) -> str:
        team = "pingpong" if self.pingpong else "cooperative"
        depth = self.blocks * gemm.k_block
        return "{}_{}x{}x{}_{}x{}".format(team, *self.tile(gemm), depth, self.cluster_m, self.cluster_n)

    def mma(self, gemm: Specialization) -> Mma:
        return gemm.mma(self.width, swapped=False)

    def tiling(self, gemm: Specialization) -> Tiling:
        cluster, instruction = (self.cluster_m, self.cluster_n), (MMA_ROWS, self.width)
        return gemm.oriented(
            Tiling(
                *self.tile(gemm),
                self.blocks * gemm.k_block,
                self.stages,
                cluster,
                instruction,
                hides_epilogue=self.pingpong,
                trims_loads=gemm.a_is_k_major and not gemm.transposed and self.cluster_n == 1,
            )
        )

    def knobs(
        self, gemm: Specialization, problem: Problem, device: Device
    ) -> Iterator[tuple[Knobs, tuple[Knobs, ...]]]:
        """Each with its variants. K is split only where that fills SMs that would be idle."""
        rows, columns = self.tile(gemm)
        span_m, span_n = rows * self.cluster_m, columns * self.cluster_n
        down, across = math.ceil(problem.m / span_m), math.ceil(problem.n / span_n)
        tiles, slots = down * across * problem.batch, device.sm_count // (self.cluster_m * self.cluster_n)
        raster = int(problem.n < problem.m)  # bands lie across the shorter side, which is the one to reread
        if tiles > slots:
            # A wave reads least when it is square.
            band = max(1, round(math.sqrt(slots * (span_m / span_n if raster else span_n / span_m))))
            widths = (max(1, band // 2), 2 * band, across if raster else down)
            yield Knobs(1, band, raster), (*(Knobs(1, w, raster) for w in widths), Knobs(1, band, 1 - raster))
            return
        most = min(_MAX_SPLITS, problem.k // (self.blocks * gemm.k_block) // _LEAST_STEPS_PER_SPLIT)
        fitting = {
            min(waves * slots // tiles, most)
            for waves in (1, 2)
            if tiles < slots and not gemm.signature.grouped
        }
        # In a single wave the order only decides which SMs are neighbours, and those that read the same
        # lines are served together: up to 5%, mostly where they share the larger operand.
        orders = ((1, 1 - raster), (1, raster), (2, raster), (2, 1 - raster))
        for splits in sorted((fitting | {1}) - {0}):
            first, *others = (Knobs(splits, *order, prefetch) for prefetch in (0, 1) for order in orders)
            yield first, tuple(others)


def _k_blocks_that_fit(gemm: Specialization, rows: int, width: int, consumers: int, buffers: int) -> int:
    vectors = gemm.inputs_of_kind("row") * 4 * width // gemm.products
    fixed = consumers * (4 * buffers * _CHUNK_BYTES + max(8, vectors)) + _BARRIER_BYTES
    stage = (rows + width) * K_BLOCK_BYTES + (4 * rows + 8 if gemm.block_scaled else 0)
    return min(_MAX_STAGES, (SHARED_BYTES - fixed) // stage)
