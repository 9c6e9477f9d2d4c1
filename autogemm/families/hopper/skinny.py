"""The shapes that the skinny kernel can take."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from autogemm.device import Device
from autogemm.families.hopper.specialization import MMA_ROWS, SHARED_BYTES, Specialization
from autogemm.kernel import Knobs, Tiling
from autogemm.problem import Problem
from autogemm.problem.signature import SCALE_BLOCK

_MAX_SPLITS = 8  # the largest portable cluster
_MAX_STAGES = 24
_PARTIAL_BYTES = 512
_SYSTEM_BYTES = 1024  # of shared memory, for each block
_ENOUGH_STAGES = 5
_MOST_ROWS_BY_THREADS = 64  # where they gather A, or normalize it
_ROWS = (8, 16, 32, 48, 64, 96, 128)
_WIDTHS = (16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 192)


@dataclass(frozen=True)
class Skinny:
    rows: int
    width: int  # of each product
    blocks: int  # in a stage
    stages: int
    residents: int  # thread blocks that fit an SM

    swapped: ClassVar[bool] = True
    cluster: ClassVar[tuple[int, int]] = (1, 1)  # its blocks share no loads
    gathering_warps: ClassVar[int] = 1
    copies_rows: ClassVar[bool] = False
    turn_takers: ClassVar[int] = 1  # of a promoting loop

    @classmethod
    @functools.cache
    def legal(cls, gemm: Specialization) -> tuple[Skinny, ...]:
        residents = (1, 2, 3, 4) if gemm.is_packed else (1, 2)  # more warps hide more of the decoding
        choices = itertools.product(_ROWS, (*_WIDTHS, *[256] * gemm.is_packed), residents)
        configs = (cls._sized(gemm, *choice) for choice in choices)
        signature = gemm.signature
        may_lack_a_piece = signature.k_pieces and signature.has_tokens_along_k
        is_taken = not (signature.along_k or signature.low_rank or signature.expression.is_extended)
        is_taken &= not may_lack_a_piece
        return tuple(config for config in configs if config._is_legal(gemm)) if is_taken else ()

    @classmethod
    def _sized(cls, gemm: Specialization, rows: int, width: int, residents: int) -> Skinny:
        """Deep stages spread the cost of their barriers, and read longer runs of each row."""
        spare = _MAX_SPLITS * (1 if gemm.is_packed else 2)
        partials = (math.ceil(width / 16) * rows // 8 + spare) * gemm.products * _PARTIAL_BYTES
        fixed = partials + 32 + 8 * rows * bool(gemm.signature.norm)
        room = (SHARED_BYTES + _SYSTEM_BYTES) // residents - _SYSTEM_BYTES - fixed
        stages = {
            blocks: room // gemm.stage_bytes(rows, gemm.products * width, blocks)
            for blocks in (4, 2, 1)
            if gemm.fits_blocks(blocks) and blocks * gemm.k_block <= 512
        }
        blocks = next((n for n in stages if stages[n] >= _ENOUGH_STAGES), 1)
        return cls(rows, width, blocks, min(_MAX_STAGES, stages[blocks]), residents)

    @property
    def warpgroups(self) -> int:
        return math.ceil(self.width / MMA_ROWS)

    def _is_legal(self, gemm: Specialization) -> bool:
        signature = gemm.signature
        helpers = gemm.block_scaled or signature.top > 0
        warps = self.residents * (4 * self.warpgroups + 1 + helpers)
        registers = min(255, 512 // math.ceil(warps / 4) // 8 * 8)
        sums = (gemm.products + gemm.promotes + gemm.block_scaled / 2) * self.rows / 2
        inputs = 4 * min(4, self.rows // 8) * gemm.inputs_of_kind("row", "col", "full")
        others = 56 + inputs + gemm.is_packed * (4 + 14 * gemm.products) + 56 * bool(signature.norm)
        return (
            self.stages >= 4
            and sums + others <= registers
            and self.rows <= (_MOST_ROWS_BY_THREADS if signature.norm or signature.top else self.rows)
            and gemm.fits_order(self.rows, self.width)
            and not (gemm.block_scaled and SCALE_BLOCK % self.width)
        )

    def invariant_splits(self, gemm: Specialization) -> int:
        return gemm.signature.k_pieces or 1

    def tile(self, gemm: Specialization) -> tuple[int, int]:
        return self.rows, self.width

    def name(self, gemm: Specialization) -> str:
        return f"skinny_{self.rows}x{self.width}x{self.blocks * gemm.k_block}_{self.stages}stages"

    def mma_widths(self, gemm: Specialization) -> list[int]:
        return [self.rows]

    def tiling(self, gemm: Specialization) -> Tiling:
        return Tiling(
            *self.tile(gemm),
            self.blocks * gemm.k_block,
            self.stages,
            instruction=(MMA_ROWS, self.rows),
            swapped=True,
            cluster_reduction=True,
            trims_loads=gemm.a_is_k_major and not gemm.transposed,
            residents=self.residents,
            warpgroups=self.warpgroups,
        )

    def knobs(
        self, gemm: Specialization, problem: Problem, device: Device
    ) -> Iterator[tuple[Knobs, tuple[Knobs, ...]]]:
        if problem.batch_invariant:
            yield Knobs(self.invariant_splits(gemm)), ()
            return
        down = math.ceil(problem.m / self.rows)
        down = max(down, problem.busy_groups) if gemm.groups_rows else down * problem.batch
        tiles = down * math.ceil(problem.n / self.width)
        steps = math.ceil(problem.k / (self.blocks * gemm.k_block))
        for splits in range(1, max(1, min(_MAX_SPLITS, steps, 4 * device.sm_count // tiles)) + 1):
            yield Knobs(splits), ()
