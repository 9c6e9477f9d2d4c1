"""The shapes that the kernel can take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from autogemm.device import Device
from autogemm.families.hopper.persistent import FAN_IN
from autogemm.families.hopper.specialization import Specialization
from autogemm.kernel import Knobs, Tiling
from autogemm.problem import Problem
from autogemm.problem.formats import LINE_BYTES, RECORD_DEPTH, SLAB_ROWS

_MOST_SHARED_BYTES = 99 << 10  # what sm_86, sm_89 and sm_120 have
_SYSTEM_BYTES = 1024  # of shared memory, for each block
_REGISTERS_OF_AN_SM, _MOST_RESIDENTS = 1 << 16, 4
_STRIP = 16  # columns of one MMA
_LEAST_STAGES, _MOST_STAGES = 3, 8
_ROWS = (8, 16, 32, 48, 64)
# The warps of a team, and the teams. Three or seven cut a usual N into about a tile for each SM.
_BLOCKS = ((1, 4), (1, 8), (2, 2), (3, 2), (4, 1), (4, 2), (7, 1))


@dataclass(frozen=True)
class Skinny:
    rows: int
    columns: int  # of each warp and product
    depth: int  # of a team's step
    team_warps: int  # side by side along N
    teams: int  # which take turns along K
    stages: int = 1
    residents: int = 1  # thread blocks that fit an SM

    copies_rows: ClassVar[bool] = False

    @classmethod
    def legal(cls, gemm: Specialization, shared_memory: int) -> list[Skinny]:
        """A warp copies at least 64 bytes of each line of B."""
        columns = (16, 32, 64) if gemm.is_packed or gemm.b_is_k_major else (32, 64)
        depths = (RECORD_DEPTH,) if gemm.is_packed else (64, 128) if gemm.b_is_k_major else (32, 64)
        tiles = itertools.product(_ROWS, columns, depths)
        shapes = (cls(*tile, *block) for tile, block in itertools.product(tiles, _BLOCKS))
        return [config for shape in shapes for config in shape._sized(gemm, shared_memory)]

    def _sized(self, gemm: Specialization, shared_memory: int) -> list[Skinny]:
        """For each number of stages that fills a share of an SM, with the most blocks that then fit."""
        configs = {}
        for residents in range(1, _MOST_RESIDENTS + 1):
            room = min(_MOST_SHARED_BYTES, (shared_memory + _SYSTEM_BYTES) // residents - _SYSTEM_BYTES)
            stages = min(_MOST_STAGES, room // self._stage_bytes(gemm))
            config = replace(self, stages=stages, residents=residents)
            if stages >= _LEAST_STAGES and config.shared_bytes(gemm) <= room and config._fits_registers(gemm):
                configs[stages] = config
        return list(configs.values())

    @property
    def _warps(self) -> int:
        return self.teams * self.team_warps

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.rows, self.team_warps * self.columns, self.teams * self.depth

    @property
    def name(self) -> str:
        return "skinny_{}x{}x{}_w{}x{}_s{}".format(*self.tile, self.team_warps, self.teams, self.stages)

    def _stage_bytes(self, gemm: Specialization) -> int:
        strip = 2 * _STRIP * self.depth
        if packing := gemm.signature.b.packing:
            strip = math.ceil(sum(packing.sections) * _STRIP / SLAB_ROWS / LINE_BYTES) * LINE_BYTES
        return self.teams * (2 * self.rows * self.depth + gemm.products * self.tile[1] // _STRIP * strip)

    def shared_bytes(self, gemm: Specialization) -> int:
        """The teams' sums take the place of the stages."""
        sums = 4 * self.teams * gemm.products * self.rows * (self.tile[1] + 4)
        return max(self.stages * self._stage_bytes(gemm), sums)

    def _fits_registers(self, gemm: Specialization) -> bool:
        strips = gemm.products * self.columns // _STRIP
        sums, fragments = strips * self.rows // 2, self.rows // 2
        lines_of_a = self.rows * self.depth // (256 * self.team_warps)
        inputs = len(gemm.signature.epilogue_slots)
        runs = min(math.ceil(self.rows * self.tile[1] / (128 * self._warps)), math.ceil(4 / max(1, inputs)))
        each_strip = 4
        if packing := gemm.signature.b.packing:  # a thread's share of a record, and where the next is
            each_strip += 4 + sum(packing.sections[1:]) // 128 + packing.sections[0] // 512
        need = 58 + sums + fragments + 2 * lines_of_a + runs * (5 + 4 * inputs) + strips * each_strip
        warps_of_a_quarter = math.ceil(self.residents * self._warps / 4)
        return need <= min(255, _REGISTERS_OF_AN_SM // (4 * 32 * warps_of_a_quarter) // 8 * 8)

    def tiling(self, gemm: Specialization) -> Tiling:
        return Tiling(
            *self.tile,
            self.stages,
            instruction=(gemm.products * self.columns, self.rows),
            swapped=True,
            reduction_trips=1,
            trims_loads=True,
            residents=self.residents,
            warpgroups=math.ceil(self._warps / 4),
        )

    def knobs(self, gemm: Specialization, problem: Problem, device: Device) -> Iterator[Knobs]:
        """K is split only while all blocks can run at once."""
        down = math.ceil(problem.m / self.rows)
        down = max(down, problem.busy_groups) if gemm.groups_rows else down * problem.batch
        tiles, steps = down * math.ceil(problem.n / self.tile[1]), math.ceil(problem.k / self.tile[2])
        most = max(1, min(FAN_IN, steps, self.residents * device.sm_count // tiles))
        return map(Knobs, range(1, most + 1))
