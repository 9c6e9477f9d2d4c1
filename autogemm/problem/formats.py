"""Formats of quantized weights, and the packed form that kernels read.

Version 1 is stored as these tensors. `header` is JSON in bytes: `version`, `format`, `group_size`,
`zero_points`, `k` and `dtype`. `row_scales` is the bits of N fp32, which multiply the sums. `order`, if there
is one, has the input that each column multiplies. `words` has a row of int32 for each slab of 64 weight rows.
In it is a record for each 128 of K, padded to 128 bytes:

codes        [vector][thread of 128][4 words]. A thread's 32 pairs are in the order of the left operand of
             eight MMAs of 64×16. Pair j of a word is at bit j × bits of each half; fp4 then moves its bits
             as `Format.places` says.
scales       [row of the 32 pairs][group][upper, lower], where a pair of rows is 8 apart within 16
zero points  the same, a byte each

A group larger than 128 is stored as several, and one that does not divide K as smaller ones that do. The
offset of int4_affine is kept to a millionth of its scale.

A weight for 8-bit activations is version 2, which autogemm 0.2.0 refuses. Its header also has `activations`.
For int8 and e4m3, `words` is the (N, K) bytes themselves, and with blocks `row_scales` is (N/128, K/128). For
int4, a word's codes are in the order of an 8-bit MMA: the low halves of its bytes are four neighbours along K
of the upper row, and the high halves those of the lower. Its scales are fp16, relative to the row's.

runtime/packing.py is the reference.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from autogemm.errors import InputError
from autogemm.settings import one_of

SLAB_ROWS, RECORD_DEPTH = 64, 128  # a record holds this many rows of a weight, and of K
WHOLE_ROW = -1  # as a group size
LINE_BYTES = 128  # a record is a whole number of these

_SCALE_BYTES = {"half": 2, "affine": 4, "e8m0": 1, "e4m3": 1}
_USUAL_GROUPS = (32, 64, 128)
ACTIVATION_FORMATS = ("e4m3", "int8")


class Format(ABC):
    """A weight is `(level(code) - level(zero point)) * its group's scale * its row's scale`.

    The first product is rounded to the activations' dtype. Unless the levels are integers, a group's scale
    is under 4. To define a subclass is to add a format.
    """

    known: ClassVar[dict[str, Format]] = {}

    name: str
    bits: int
    groups: tuple[int, ...]  # the usual one first
    largest: float  # the level that a group's largest weight is rounded to
    # How a group's scale is stored: as "half", the activations' dtype; "affine", the same with an offset
    # that is added to the product; "e8m0"; or "e4m3", in 256ths.
    scale = "half"
    zero: int | None = None  # the code for 0, where a group may have a zero point in its place
    is_integer = False  # if so, users give its levels; otherwise its codes
    activations: ClassVar[dict[str, tuple[int, ...]]] = {}  # those of 8 bits that it takes, with its groups

    places: tuple[int, ...] = ()  # where each bit of a half word's codes is stored, if not in order

    # A Pair of levels, less those of `zeros`: that `pair` of the `word`, whose low bits `codes` has.
    cuda: str

    def __init_subclass__(cls) -> None:
        Format.known[cls.name] = cls()

    @staticmethod
    @abstractmethod
    def level(code: Any) -> Any:
        """In operators alone: Python, torch and Triton all run it. Each step must be exact in 16 bits."""


class Int4(Format):
    name, bits, largest, is_integer = "int4", 4, 7.5, True
    groups: tuple[int, ...] = (128, 32, 64, WHOLE_ROW)
    zero: int | None = 8
    activations: ClassVar = dict.fromkeys(ACTIVATION_FORMATS, groups)
    cuda = "Pair::biased<0xF>(codes) - Pair::biased<0xF>(zeros)"

    @staticmethod
    def level(code: Any) -> Any:
        return (code - 8) * 1.0


class Int4Affine(Int4):
    name, groups, scale, zero = "int4_affine", (128, 32, 64), "affine", None
    activations: ClassVar = {}
    cuda = "Pair::biased<0xF>(codes) - Pair::biased<0xF>(8 * Pair::BOTH)"


class Int8(Format):
    name, bits, groups, largest, is_integer = "int8", 8, (WHOLE_ROW, *_USUAL_GROUPS), 127, True
    activations: ClassVar = {"int8": (WHOLE_ROW,)}
    cuda = "Pair::biased<0x7F>(codes) - Pair::biased<0x80>(codes)"

    @staticmethod
    def level(code: Any) -> Any:
        return ((code & 0x7F) - (code & 0x80)) * 1.0


class E4m3(Format):
    name, bits, groups, largest = "e4m3", 8, (WHOLE_ROW, *_USUAL_GROUPS), 448
    activations: ClassVar = {"e4m3": (WHOLE_ROW, 128)}
    cuda = "Pair::e4m3(word, pair)"

    @staticmethod
    def level(code: Any) -> Any:
        exponent = code >> 3 & 15
        is_normal = (exponent + 15) >> 4
        return (8 * is_normal + (code & 7)) * (1 - (code >> 6 & 2)) / 512 * (1 << (exponent - is_normal))


class Mxfp4(Format):
    name, bits, largest, scale = "mxfp4", 4, 6, "e8m0"
    groups: tuple[int, ...] = (32,)
    cuda = "Pair::e2m1(word, pair)"
    places = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 10, 11, 13, 14)

    @staticmethod
    def level(code: Any) -> Any:
        exponent = code >> 1 & 3
        is_normal = (exponent + 3) >> 2
        return ((2 * is_normal + (code & 1)) << (exponent - is_normal)) * (1 - (code >> 2 & 2)) / 2


class Nvfp4(Mxfp4):
    name, groups, scale = "nvfp4", (16,), "e4m3"


@dataclass(frozen=True)
class Packing:
    """How one weight is stored. A record is its codes, then its groups' scales, then their zero points.

    With `activations`, it multiplies rows that are rounded to that format. Nothing is then decoded to 16
    bits: 4-bit levels become the activations' type, and a group's scale, in fp16, multiplies its sum.
    """

    name: str
    group_size: int
    zero_points: bool = False
    activations: str = ""

    @classmethod
    def of(
        cls,
        format: object,
        group_size: int | None = None,
        zero_points: bool = False,
        activations: object = "",
    ) -> Packing:
        known = Format.known[one_of("the weight format", format, tuple(Format.known))]
        rows = "" if activations in ("", None) else one_of("activations", activations, ACTIVATION_FORMATS)
        if rows and rows not in known.activations:
            fitting = (name for name, each in Format.known.items() if rows in each.activations)
            raise InputError(f"{rows} activations need weights of {' or '.join(fitting)}, not {known.name}")
        groups, what = known.activations.get(rows, known.groups), known.name + f" by {rows}" * bool(rows)
        group_size = groups[0] if group_size is None else group_size
        if group_size not in groups:
            sizes = [f"{size} (a whole row)" if size == WHOLE_ROW else str(size) for size in groups]
            raise InputError(f"the group size of {what} is {' or '.join(sizes)}, not {group_size!r}")
        if zero_points and known.zero is None:
            raise InputError(f"{known.name} has no zero points")
        return cls(known.name, int(group_size), bool(zero_points), rows)

    @property
    def keywords(self) -> dict[str, Any]:
        """As a Problem and a Signature take them."""
        return {"weights": self.name, "group_size": self.group_size, "zero_points": self.zero_points}

    def groups_in(self, k: int) -> int:
        if self.group_size != WHOLE_ROW and k % self.group_size:
            raise InputError(f"the group size {self.group_size} does not divide K = {k}")
        return max(1, k // self.group_size)

    @property
    def format(self) -> Format:
        return Format.known[self.name]

    @property
    def is_bytewise(self) -> bool:
        """Whether the weight is a row-major matrix of the activations' type, which needs no records."""
        return self.activations == self.name

    @property
    def has_blocks(self) -> bool:
        """Whether 128×128 weights share a scale, and so do each 128 activations of a row."""
        return self.is_bytewise and self.group_size != WHOLE_ROW

    @property
    def record_groups(self) -> int:
        return self.groups_in(RECORD_DEPTH)

    @property
    def scale_bytes(self) -> int:
        """Of one group's scale. A whole row has only the row's."""
        return 0 if self.group_size == WHOLE_ROW else _SCALE_BYTES[self.format.scale]

    @property
    def sections(self) -> tuple[int, int, int]:
        """The bytes of a record's codes, scales and zero points."""
        groups = SLAB_ROWS * self.record_groups
        codes = SLAB_ROWS * RECORD_DEPTH * self.format.bits // 8
        return codes, groups * self.scale_bytes, groups * self.zero_points

    @property
    def record_bytes(self) -> int:
        return -(-sum(self.sections) // LINE_BYTES) * LINE_BYTES

    def __str__(self) -> str:
        group = "row" if self.group_size == WHOLE_ROW else self.group_size
        weights = self.name + f"/{group}" * (len(self.format.groups) > 1) + "+zeros" * self.zero_points
        return f"{weights} by {self.activations}" if self.activations else weights
