"""What a Hopper kernel computes, as opposed to how it tiles: the part of a Problem that is compiled in."""

from __future__ import annotations

from dataclasses import dataclass, replace

from autogemm.gemm import dtypes, epilogue
from autogemm.gemm.kernel import Tiling
from autogemm.gemm.problem import Problem

SHARED_BYTES = 227 * 1024
K_BLOCK_BYTES = 128
MMA_ROWS = 64

_PTX_TYPES = {"fp16": "f16", "int8": "s8"}


@dataclass(frozen=True)
class Mma:
    """One wgmma, as PTX spells it."""

    name: str
    registers: int
    immediates: str


@dataclass(frozen=True)
class Work:
    """Alignment is not here: the host repacks what TMA cannot read, so one binary serves all."""

    dtype: str
    b_dtype: str
    out_dtype: str
    a_is_k_major: bool
    b_is_k_major: bool
    transposed: bool  # the output is column-major, and the other fields describe the transposed product
    epilogue: str
    b_count: int
    gated: bool
    grouped: bool
    block_scaled: bool
    promotes: bool  # fp8 sums move into fp32 after each k-block

    @classmethod
    def of(cls, problem: Problem) -> Work:
        transposed = problem.layout[2] == "c"
        problem = problem.transposed() if transposed else problem
        reads_any_order = problem.dtype in dtypes.HALF  # wgmma transposes nothing else
        return cls(
            dtype=problem.dtype,
            b_dtype=problem.b_dtype,
            out_dtype=problem.out_dtype,
            a_is_k_major=problem.layout[0] == "r" or not reads_any_order,
            b_is_k_major=problem.layout[1] == "c" or not reads_any_order,
            transposed=transposed,
            epilogue=str(problem.scaled_expression),
            b_count=len(problem.b_widths),
            gated=problem.op == "gated_linear",
            grouped=problem.op == "grouped_mm",
            block_scaled=problem.scaling == "block",
            promotes=problem.scaling == "block" or (problem.op == "scaled_mm" and not problem.fast_accum),
        )

    @property
    def products(self) -> int:
        return 2 if self.gated else 1

    @property
    def k_block(self) -> int:
        return K_BLOCK_BYTES // dtypes.size(self.dtype)

    def inputs_of_kind(self, *kinds: str) -> int:
        return sum(node.kind in kinds for node in epilogue.parse(self.epilogue).inputs)

    def fits_order(self, rows: int, columns: int) -> bool:
        """An operand whose unit stride is not K is loaded in slabs of 64."""
        return (self.a_is_k_major or rows % MMA_ROWS == 0) and (self.b_is_k_major or columns % MMA_ROWS == 0)

    def mma(self, width: int, swapped: bool) -> Mma:
        """`swapped` puts B on the 64-row side."""
        sides = [(self.dtype, self.a_is_k_major), (self.b_dtype, self.b_is_k_major)][:: -1 if swapped else 1]
        types = ".".join(_PTX_TYPES.get(dtype, dtype) for dtype, _ in sides)
        immediates = "" if self.dtype == "int8" else ", 1, 1"
        if self.dtype in dtypes.HALF:
            immediates += "".join(f", {int(not is_k_major)}" for _, is_k_major in sides)
        sums = "s32" if self.dtype == "int8" else "f32"
        return Mma(f"m64n{width}k{self.k_block // 4}.{sums}.{types}", width // 2, immediates)

    def oriented(self, tiling: Tiling) -> Tiling:
        """Along the M and N of the problem as it was posed."""
        if not self.transposed:
            return tiling
        return replace(
            tiling, m=tiling.n, n=tiling.m, cluster=tiling.cluster[::-1], swapped=not tiling.swapped
        )
