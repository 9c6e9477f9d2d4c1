"""How a Triton kernel turns the codes of a weight format into its levels.

Any format can run the source of its `level`. Where its table of levels shows that they are a run of integers,
or a small float's, the bits of two codes at once are put in place instead.
"""

import inspect
import math
import textwrap
from dataclasses import dataclass

from autogemm.problem.formats import Packing

_BOTH = 0x10001  # halves of a word
_FIELDS = {"fp16": (10, 15), "bf16": (7, 127)}  # the bits of the mantissa, and the exponent's bias


@dataclass(frozen=True)
class Decoding:
    packing: Packing
    dtype: str

    @property
    def level_source(self) -> str:
        """The body of `Format.level`."""
        return textwrap.dedent(inspect.getsource(self.packing.format.level).partition(":\n")[2]).rstrip()

    @property
    def moves(self) -> dict[int, int]:
        """Puts a word's bits back in order: for each shift to the left, the mask of those that it places."""
        masks: dict[int, int] = {}
        for bit, place in enumerate(self.packing.format.places):
            masks[bit - place] = masks.get(bit - place, 0) | _BOTH << bit
        return masks

    @property
    def run(self) -> tuple[int, float] | None:
        """A pair of the power of two whose last place is 1, and what it then exceeds a level by."""
        (mantissa, bias), levels = _FIELDS[self.dtype], self._levels
        if len(levels) > 1 << mantissa or levels != [levels[0] + code for code in range(len(levels))]:
            return None
        return ((bias + mantissa) << mantissa) * _BOTH, 2**mantissa - levels[0]

    @property
    def small_float(self) -> tuple[int, float] | None:
        """The shift that puts a code's magnitude in place, and the factor that it is then short of."""
        (mantissa, bias), levels = _FIELDS[self.dtype], self._levels
        for own in range(1, self.packing.format.bits - 1):  # bits of mantissa
            fields = (divmod(code, 1 << own) for code in range(len(levels) // 2))
            sizes = [levels[1] * (((1 << own) + low) << high - 1 if high else low) for high, low in fields]
            factor = math.ldexp(levels[1], own + bias - 1)
            if levels == sizes + [-size for size in sizes] and factor <= 2.0**bias:
                return mantissa - own, factor
        return None

    @property
    def _levels(self) -> list[float]:
        return [self.packing.format.level(code) for code in range(1 << self.packing.format.bits)]
