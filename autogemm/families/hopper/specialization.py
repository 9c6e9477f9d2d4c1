"""What a Hopper kernel computes, as opposed to how it tiles: the part of a signature that is compiled in."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from autogemm import dtypes
from autogemm.device.arch import ARCHS
from autogemm.kernel import Tiling
from autogemm.problem.formats import LINE_BYTES, RECORD_DEPTH
from autogemm.problem.signature import ALIGNED, Signature

SHARED_BYTES = ARCHS["sm_90a"].shared_kilobytes << 10
K_BLOCK_BYTES = 128
MMA_ROWS = 64


@dataclass(frozen=True)
class Specialization:
    """A signature as the kernel sees it, with a row-major output."""

    signature: Signature
    transposed: bool  # the problem's output is column-major, and `signature` is of the transposed product

    @classmethod
    def of(cls, signature: Signature) -> Specialization:
        """The host repacks what TMA or wgmma cannot read, so one binary serves every alignment."""
        transposed = signature.out.order == "c"
        seen = signature.transposed() if transposed else signature
        reads_any_order = seen.a.dtype in dtypes.HALF  # wgmma transposes nothing else
        a, b, out = (
            replace(operand, alignment=ALIGNED, order=operand.order if reads_any_order else k_major)
            for operand, k_major in zip((seen.a, seen.b, seen.out), "rcr", strict=True)
        )
        return cls(replace(seen, a=a, b=b, out=out, k_pieces=seen.k_pieces * seen.suits_k_pieces), transposed)

    @cached_property
    def stored(self) -> dict[str, object]:
        return {"signature": self.signature.stored, "transposed": self.transposed}

    @property
    def a_is_k_major(self) -> bool:
        return self.signature.a.order == "r"

    @property
    def b_is_k_major(self) -> bool:
        return self.signature.b.order == "c"

    @property
    def block_scaled(self) -> bool:
        return self.signature.b.scaling == "block"

    @property
    def promotes(self) -> bool:
        """Whether sums move into fp32 after each k-block, or each group of weights."""
        is_coarse = self.signature.a.dtype in dtypes.FP8 and not self.signature.fast_accum
        return self.block_scaled or is_coarse or (self.is_packed and self._a_bytes == 1)

    @property
    def _a_bytes(self) -> int:
        return dtypes.size(self.signature.a.dtype)

    @property
    def products(self) -> int:
        return 2 if self.signature.gated else 1

    @property
    def groups_rows(self) -> bool:
        return self.signature.grouped and not self.signature.along_k

    @property
    def is_packed(self) -> bool:
        return self.signature.b.packing is not None

    @property
    def k_block(self) -> int:
        """The depth of a block of a stage: 128 bytes of A, or a record of packed weights."""
        return RECORD_DEPTH if self.is_packed else K_BLOCK_BYTES // self._a_bytes

    @property
    def column_step(self) -> int:
        """A tile has whole heads, and eight lanes share out the sums of 32 columns."""
        epilogue = self.signature.expression
        return max(32 if "col_sum" in epilogue.forms else 8, epilogue.head)

    @property
    def extended_registers(self) -> int:
        """What a thread holds of an extended epilogue at once, beyond what a plain one needs."""
        epilogue = self.signature.expression
        sums = sum(slot.is_sum for slot in self.signature.having("out"))
        reads_much = bool(epilogue.head) or self._input_bytes > (2 if len(epilogue.outputs) > 1 else 4)
        return 8 * (max(0, len(epilogue.outputs) - 2) + sums) + 16 * reads_much

    @property
    def _input_bytes(self) -> int:
        """For each element, of the matrices that the epilogue reads."""
        matrices = (slot for slot in self.signature.epilogue_slots if slot.kind in ("full", "head"))
        return sum(dtypes.size(slot.operand.dtype) for slot in matrices)

    @property
    def input_chunks(self) -> int:
        """How many chunks of them a warp would have on their way."""
        return min(2, self._input_bytes // 2)

    def stage_bytes(self, rows: int, columns: int, blocks: int) -> int:
        """With its barriers and scales. `columns` are those of all products."""
        scales = (4 * rows + 32) * self.block_scaled
        extra = 16 + scales + 2 * blocks * self.k_block * len(self.signature.having("norm"))
        if (packing := self.signature.b.packing) is None:
            return blocks * (rows + columns) * K_BLOCK_BYTES + extra
        weights = blocks * columns // MMA_ROWS * packing.record_bytes
        return weights + -weights % 1024 + blocks * rows * self._a_bytes * RECORD_DEPTH + extra

    def decoding_registers(self, parts: int) -> int:
        """The fragments of a consumer with so many accumulators, and the codes that they come from."""
        if not (packing := self.signature.b.packing):
            return 0
        if not self.promotes:
            return 32 + 14 * parts
        return 16 * parts if packing.record_groups == 1 else 16 + (8 + 2 * packing.record_groups) * parts

    def fits_blocks(self, blocks: int) -> bool:
        """One box of TMA holds a slab's records."""
        if packing := self.signature.b.packing:
            return blocks * packing.record_bytes <= 256 * LINE_BYTES
        return blocks == 1 or not self.block_scaled

    def inputs_of_kind(self, *kinds: str) -> int:
        return sum(slot.kind in kinds for slot in self.signature.epilogue_slots)

    def fits_order(self, rows: int, columns: int) -> bool:
        """An operand whose unit stride is not K is loaded in slabs of 64, as packed weights are."""
        b_is_in_slabs = self.is_packed or not self.b_is_k_major
        return (self.a_is_k_major or rows % MMA_ROWS == 0) and not (b_is_in_slabs and columns % MMA_ROWS)

    def oriented(self, tiling: Tiling) -> Tiling:
        """Along the M and N of the problem as it was posed."""
        if not self.transposed:
            return tiling
        return replace(
            tiling, m=tiling.n, n=tiling.m, cluster=tiling.cluster[::-1], swapped=not tiling.swapped
        )
