"""The shapes that templates/hopper/skinny.cu.j2 can take."""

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

_MAX_SPLITS = 8  # the largest portable cluster
_MAX_STAGES = 24
_PARTIAL_BYTES = 512
_ENOUGH_STAGES = 5
_ROWS = (8, 16, 32, 48, 64, 96, 128)
_WIDTHS = (16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 192)


@dataclass(frozen=True)
class Skinny:
    rows: int
    width: int  # of each product
    blocks: int  # k-blocks in a stage
    stages: int
    residents: int  # thread blocks that fit an SM

    @classmethod
    @functools.cache
    def legal(cls, gemm: Specialization) -> tuple[Skinny, ...]:
        configs = (cls._sized(gemm, *choice) for choice in itertools.product(_ROWS, _WIDTHS, (1, 2)))
        return () if gemm.signature.grouped else tuple(config for config in configs if config._is_legal(gemm))

    @classmethod
    def _sized(cls, gemm: Specialization, rows: int, width: int, residents: int) -> Skinny:
        """Deep stages spread the cost of their barriers, and read longer runs of each row."""
        block = (gemm.products * width + rows) * K_BLOCK_BYTES
        partials = (math.ceil(width / 16) * rows // 8 + 2 * _MAX_SPLITS) * gemm.products * _PARTIAL_BYTES
        room = (
            (SHARED_BYTES + 1024) // residents - 1024 - partials - 16
        )  # the system keeps 1 KiB for each block
        overhead = 16 + (4 * rows + 8 if gemm.block_scaled else 0)
        stages = {blocks: room // (blocks * block + overhead) for blocks in (4, 2, 1)}
        blocks = 1 if gemm.block_scaled else next((n for n in stages if stages[n] >= _ENOUGH_STAGES), 1)
        return cls(rows, width, blocks, min(_MAX_STAGES, stages[blocks]), residents)

    def _is_legal(self, gemm: Specialization) -> bool:
        warps = self.residents * (4 * math.ceil(self.width / MMA_ROWS) + 1 + gemm.block_scaled)
        registers = min(255, 512 // math.ceil(warps / 4))
        sums = (gemm.products + gemm.promotes + gemm.block_scaled / 2) * self.rows / 2
        return (
            self.stages >= 4
            and sums + 56 + 16 * gemm.inputs_of_kind("row", "col", "full") <= registers
            and gemm.fits_order(self.rows, self.width)
            and not (gemm.block_scaled and SCALE_BLOCK % self.width)
        )

    def tile(self, gemm: Specialization) -> tuple[int, int]:
        return self.rows, self.width

    def name(self, gemm: Specialization) -> str:
        return f"skinny_{self.rows}x{self.width}x{self.blocks * gemm.k_block}_{self.stages}stages"

    def mma(self, gemm: Specialization) -> Mma:
        return gemm.mma(self.rows, swapped=True)

    def tiling(self, gemm: Specialization) -> Tiling:
        depth, instruction = self.blocks * gemm.k_block, (MMA_ROWS, self.rows)
        return gemm.oriented(
            Tiling(
                self.rows,
                self.width,
                depth,
                self.stages,
                (1, 1),
                instruction,
                swapped=True,
                cluster_reduction=True,
                trims_loads=gemm.a_is_k_major and not gemm.transposed,
                residents=self.residents,
            )
        )

    def knobs(
        self, gemm: Specialization, problem: Problem, device: Device
    ) -> Iterator[tuple[Knobs, tuple[Knobs, ...]]]:
        tiles = math.ceil(problem.m / self.rows) * math.ceil(problem.n / self.width) * problem.batch
        steps = math.ceil(problem.k / (self.blocks * gemm.k_block))
        for splits in range(1, max(1, min(_MAX_SPLITS, steps, 4 * device.sm_count // tiles)) + 1):
            yield Knobs(splits), ()
