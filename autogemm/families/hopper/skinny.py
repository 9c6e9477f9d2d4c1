"""The shapes that templates/hopper/skinny.cu.j2 can take."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from autogemm.families.hopper.work import K_BLOCK_BYTES, MMA_ROWS, SHARED_BYTES, Mma, Work
from autogemm.gemm.kernel import Knobs, Tiling
from autogemm.gemm.problem import SCALE_BLOCK, Problem
from autogemm.hardware.device import Device

_MAX_SPLITS = 8  # the largest portable cluster
_MAX_STAGES = 24
_LETTER_BYTES = 512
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
    def legal(cls, work: Work) -> tuple[Skinny, ...]:
        forms = (cls._sized(work, *choice) for choice in itertools.product(_ROWS, _WIDTHS, (1, 2)))
        return () if work.grouped else tuple(form for form in forms if form._is_legal(work))

    @classmethod
    def _sized(cls, work: Work, rows: int, width: int, residents: int) -> Skinny:
        """Deep stages spread the cost of their barriers, and read longer runs of each row."""
        block = (work.products * width + rows) * K_BLOCK_BYTES
        inbox = (math.ceil(width / 16) * rows // 8 + 2 * _MAX_SPLITS) * work.products * _LETTER_BYTES
        room = (SHARED_BYTES + 1024) // residents - 1024 - inbox - 16  # the system keeps 1 KiB for each block
        overhead = 16 + (4 * rows + 8 if work.block_scaled else 0)
        stages = {blocks: room // (blocks * block + overhead) for blocks in (4, 2, 1)}
        blocks = 1 if work.block_scaled else next((n for n in stages if stages[n] >= _ENOUGH_STAGES), 1)
        return cls(rows, width, blocks, min(_MAX_STAGES, stages[blocks]), residents)

    def _is_legal(self, work: Work) -> bool:
        warps = self.residents * (4 * math.ceil(self.width / MMA_ROWS) + 1 + work.block_scaled)
        registers = min(255, 512 // math.ceil(warps / 4))
        sums = (work.products + work.promotes + work.block_scaled / 2) * self.rows / 2
        return (
            self.stages >= 4
            and sums + 56 + 16 * work.inputs_of_kind("row", "col", "full") <= registers
            and work.fits_order(self.rows, self.width)
            and not (work.block_scaled and SCALE_BLOCK % self.width)
        )

    def tile(self, work: Work) -> tuple[int, int]:
        return self.rows, self.width

    def name(self, work: Work) -> str:
        return f"skinny_{self.rows}x{self.width}x{self.blocks * work.k_block}_{self.stages}stages"

    def mma(self, work: Work) -> Mma:
        return work.mma(self.rows, swapped=True)

    def tiling(self, work: Work) -> Tiling:
        depth, instruction = self.blocks * work.k_block, (MMA_ROWS, self.rows)
        return work.oriented(
            Tiling(
                self.rows,
                self.width,
                depth,
                self.stages,
                (1, 1),
                instruction,
                swapped=True,
                cluster_reduction=True,
                trims_loads=work.a_is_k_major and not work.transposed,
                residents=self.residents,
            )
        )

    def knobs(
        self, work: Work, problem: Problem, device: Device
    ) -> Iterator[tuple[Knobs, tuple[Knobs, ...]]]:
        tiles = math.ceil(problem.m / self.rows) * math.ceil(problem.n / self.width) * problem.batch
        steps = math.ceil(problem.k / (self.blocks * work.k_block))
        for splits in range(1, max(1, min(_MAX_SPLITS, steps, 4 * device.sm_count // tiles)) + 1):
            yield Knobs(splits), ()
