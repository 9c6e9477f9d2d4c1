"""The formats that Blackwell's tensor cores scale as they multiply: MXFP8, MXFP4 and NVFP4.

Each line of A and of B has a one-byte scale for every 16 or 32 values along K. The scales are swizzled: they
lie in tiles of 128 lines by 4 scales, with the tiles of the same lines one after another, and zeros as
padding. A tile is 32 rows of 16 bytes, of which row r has the scales of lines r, r + 32, r + 64 and r + 96.
"""

from typing import NamedTuple

from autogemm import dtypes

TILE_LINES, TILE_SCALES = 128, 4
TILE_BYTES = TILE_LINES * TILE_SCALES


class Microscaling(NamedTuple):
    values: tuple[str, ...]  # the dtypes that A and B may have, the usual one first
    scale: str  # the dtype of the scales
    block: int  # how many values share one
    recipe: tuple[int, ...]  # torch's ScalingType for each level of an operand's scales

    @property
    def has_global_scale(self) -> bool:
        """Whether each operand also has one fp32 number, as a second level."""
        return len(self.recipe) > 1

    @property
    def swizzles(self) -> tuple[int, ...]:
        """torch's SwizzleType for each level: SWIZZLE_32_4_4, and then none."""
        return (1, 0)[: len(self.recipe)]

    @property
    def values_per_byte(self) -> int:
        return dtypes.values_in(self.values[0])

    @property
    def tile_depth(self) -> int:
        """The values along K that one tile scales."""
        return TILE_SCALES * self.block

    def tiles(self, lines: int, k: int) -> tuple[int, int]:
        """Down so many lines, and along K."""
        return (lines + TILE_LINES - 1) // TILE_LINES, (k + self.tile_depth - 1) // self.tile_depth

    def scale_count(self, lines: int, k: int) -> int:
        """The scales of so many lines, with their padding."""
        down, along = self.tiles(lines, k)
        return down * along * TILE_BYTES


MICROSCALINGS = {
    "mxfp8": Microscaling(dtypes.FP8, "e8m0", 32, (3,)),
    "mxfp4": Microscaling(("e2m1",), "e8m0", 32, (3,)),
    "nvfp4": Microscaling(("e2m1",), "e4m3", 16, (2,)),
    "nvfp4_global": Microscaling(("e2m1",), "e4m3", 16, (2, 0)),
}
