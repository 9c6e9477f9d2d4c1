"""A signature and its sizes: everything that decides which kernel is right and fastest."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any

from autogemm import dtypes, settings
from autogemm.epilogue import Epilogue
from autogemm.errors import InputError
from autogemm.problem import rules
from autogemm.problem.formats import Packing
from autogemm.problem.signature import ALIGNED, GROUPS, Signature, Slot

MAX_SIZE = 2**31 - 1


@dataclass(frozen=True, repr=False)
class Problem:
    """`out[m, n] = epilogue(a[m, k] @ b[k, n])`, `batch` times.

    op:         "matmul"; "gated_linear", with two B of width `n`; "scaled_mm", for fp8 and fp4; or
                "grouped_mm", where `batch` counts the groups and `m` the rows of all together.
    dtype:      of A, and of B unless `b_dtype` is given. "tf32" is fp32 with TF32 allowed. By default
                it is bf16, or the one that the scaling names.
    layout:     "r" (row-major) or "c" for A, B and the output. `F.linear` is "rcr".
    epilogue:   steps such as "bias,gelu", or an expression such as "gelu(acc + row0)".
    scaling:    for fp8: "tensor", "row", "block" or "mxfp8". For fp4, where K counts values and not
                bytes: "mxfp4", "nvfp4", or "nvfp4_global", which has a second scale for each tensor.
    fast_accum: for fp8: torch's `use_fast_accum`.
    alignment:  in bytes, up to 16, of the rows or columns of A, B and the output; 0 for an operand
                with no unit stride. By default, that of dense tensors.
    parts:      the widths of up to three separate B that lie side by side in the output.
    weights:    the format of a quantized B, such as "int4". With it go `group_size`, which is -1 for a
                whole row and by default the format's usual one, and whether it has `zero_points`.
                int4 also takes a `dtype` of e4m3 or int8, whose rows then have a scale each.
    norm:       "rms" or "layer", applied to each row of A first, with `norm_eps`.
    top:        for grouped_mm, as a layer of experts has it: row i of the output is row i // top of A,
                times the B that an index chooses.
    along_k:    for grouped_mm, as the experts' gradient has it: the groups are runs of K, and each has
                an output. The layout is crr.
    batch_invariant: as AUTOGEMM_BATCH_INVARIANT=1 poses every problem.
    k_pieces:   with that, how many pieces of K a family may sum apart, as the mode `split` allows.
    low_rank:   adds a second product of this depth before the epilogue, as a LoRA adapter does.

    It is immutable, and each keyword is an attribute. Problems that mean the same are equal.
    """

    m: int
    n: int
    k: int
    _: KW_ONLY
    op: str = "matmul"
    dtype: str = ""
    layout: str = "rcr"
    batch: int = 1
    epilogue: str = ""
    out_dtype: str = ""
    b_dtype: str = ""
    scaling: str | None = None
    fast_accum: bool = False
    alignment: tuple[int, ...] = ()
    parts: tuple[int, ...] = ()
    weights: str = ""
    group_size: int | None = None
    zero_points: bool = False
    norm: str = ""
    norm_eps: float = 0
    top: int = 0
    along_k: bool = False
    batch_invariant: bool = False
    low_rank: int = 0
    k_pieces: int = 0
    signature: Signature = field(init=False, compare=False)

    def __post_init__(self) -> None:
        given = dict(vars(self))
        m, n, k, batch = (_size(name, given.pop(name)) for name in ("m", "n", "k", "batch"))
        parts = tuple(_size("a part", width) for width in _whole_numbers("parts", given.pop("parts")))
        parts = () if parts == (n,) else parts
        alignment = given.pop("alignment")
        given |= {flag: bool(given[flag]) for flag in ("fast_accum", "along_k", "batch_invariant")}
        counts = ("top", "low_rank", "k_pieces")
        given |= {name: _size(name, given[name]) if given[name] else 0 for name in counts}
        given["norm_eps"] = self.norm_eps or 0
        signature = rules.spelled(b_count=len(parts) or 1, **given)
        vars(self).update(signature.keywords, signature=signature, m=m, n=n, k=k, batch=batch, parts=parts)
        if len(alignment := _whole_numbers("alignment", alignment) or self.dense_alignment) != 3:
            raise rules.bad_alignment(alignment)
        a, b, out = (
            replace(x, alignment=value) for x, value in zip(signature.operands, alignment, strict=True)
        )
        vars(self).update(signature=replace(signature, a=a, b=b, out=out), alignment=alignment)
        rules.check(self.signature)
        rules.check_sizes(self.signature, n, k, batch, parts)

    @classmethod
    def of(
        cls, signature: Signature, m: int, n: int, k: int, batch: int, parts: Sequence[int] = ()
    ) -> Problem:
        """For a signature whose dtypes are all settled."""
        return cls._of(signature, n, batch, tuple(parts), signature.b.packing and k).resized(m=m, k=k)

    @classmethod
    @lru_cache(1024)
    def _of(cls, signature: Signature, n: int, batch: int, parts: tuple[int, ...], k: int | None) -> Problem:
        """At any M, and at any K unless a weight's groups must divide it. fp4 needs an even one."""
        keywords = {name: value for name, value in signature.keywords.items() if name in KEYWORDS}
        return cls(1, n, k or 2, batch=batch, parts=parts, **keywords)

    def __repr__(self) -> str:
        return f"Problem({', '.join(f'{name}={value!r}' for name, value in self.to_json().items())})"

    def replace(self, **keywords: Any) -> Problem:
        """With other values for these keywords."""
        return replace(self, **keywords)

    @property
    def packing(self) -> Packing | None:
        return self.signature.b.packing

    def shape(self, slot: Slot) -> tuple[int, int, int]:
        sizes = vars(self) | {"one": 1, "out_batch": self.out_batch}
        sizes |= {f"n{index}": width for index, width in enumerate(self.b_widths)}
        matrices, rows, cols = (-(-sizes[axis.size] // axis.block) * axis.each for axis in slot.axes)
        return matrices, rows, cols

    @property
    def expression(self) -> Epilogue:
        return self.signature.expression

    @property
    def scaled_expression(self) -> Epilogue:
        return self.signature.scaled_expression

    @property
    def b_widths(self) -> tuple[int, ...]:
        """The width of each B operand."""
        return (self.n, self.n) if self.signature.gated else self.parts or (self.n,)

    @property
    def out_batch(self) -> int:
        """How many matrices A holds."""
        return 1 if self.op == "grouped_mm" else self.batch

    @property
    def contiguous_extents(self) -> tuple[int, int, int]:
        """The length of A, B and the output along their unit strides, in elements."""
        a, b, out = (letter == "r" for letter in self.layout)
        k = self.k // dtypes.values_in(self.dtype)
        return (k if a else self.m, math.gcd(*self.b_widths) if b else k, self.n if out else self.m)

    @property
    def dense_alignment(self) -> tuple[int, ...]:
        types = (self.dtype, self.b_dtype, self.out_dtype)
        extents = zip(self.contiguous_extents, types, strict=True)
        a, b, out = (math.gcd(ALIGNED, extent * dtypes.size(dtype)) for extent, dtype in extents)
        return a, ALIGNED if self.weights else b, out

    @property
    def flops(self) -> int:
        return 2 * self.out_batch * self.m * sum(self.b_widths) * (self.k + self.low_rank)

    @cached_property
    def bytes_moved(self) -> int:
        """The least traffic to device memory: each matrix once. Scales and vectors are too small to count."""
        slots = self.signature.slots.values()
        matrices = (slot for slot in slots if slot.role in ("a", "b", "out") or slot.kind == "full")
        return sum(
            math.prod(self.shape(slot)[1:])
            * dtypes.size(slot.operand.dtype)
            * (self.busy_groups if slot.role == "b" and GROUPS in slot.axes else self.shape(slot)[0])
            for slot in matrices
        )

    @property
    def busy_groups(self) -> int:
        """How many get a row, if each row chooses at random."""
        return round(self.batch * (1 - (1 - 1 / self.batch) ** self.m))

    def with_m(self, m: int) -> Problem:
        """The same layer with another number of rows. Dense operands stay dense."""
        return self.replace(m=m, alignment=() if self.alignment == self.dense_alignment else self.alignment)

    def resized(self, **sizes: int) -> Problem:
        """With another M, K or batch, and the same alignment. Cheap for the sizes that vary by the call."""
        other = object.__new__(Problem)
        (fields := vars(other)).update(vars(self))
        for name, size in sizes.items():
            fields[name] = size if type(size) is int and 1 <= size <= MAX_SIZE else _size(name, size)
        if other.k != self.k or other.batch != self.batch:
            rules.check_sizes(self.signature, self.n, other.k, other.batch, self.parts)
        fields.pop("bytes_moved", None)
        return other

    def in_mode(self) -> Problem:
        """As a call would pose it under the present settings."""
        if not (mode := settings.batch_invariant()):
            return self
        pieces = rules.usual_k_pieces(self.signature, sum(self.b_widths), self.k) if mode == "split" else 0
        return self.replace(batch_invariant=True, k_pieces=pieces)

    def transposed(self) -> Problem:
        """The same matmul, read as out' = b' @ a'."""
        return Problem.of(self.signature.transposed(), self.n, self.m, self.k, self.batch)

    def to_json(self) -> dict[str, Any]:
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name in KEYWORDS
            if (value := getattr(self, name)) or name in USUAL_KEYWORDS
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Problem:
        return cls(**data)

    def __str__(self) -> str:
        b = replace(self.packing, activations="") if self.packing else self.b_dtype
        types = self.dtype if b == self.dtype else f"{self.dtype}*{b}"
        usual = dtypes.outputs(self.dtype, bool(self.epilogue or self.weights))[0]
        words = [
            f"{self.m}x{'+'.join(map(str, self.parts or (self.n,)))}x{self.k}",
            types if self.out_dtype == usual else f"{types}->{self.out_dtype}",
            self.layout,
            self.op if self.op != "matmul" else "",
            f"batch={self.batch}" if self.batch > 1 else "",
            f"top={self.top}" if self.top else "along_k" if self.along_k else "",
            self.scaling or "",
            "fast_accum" if self.fast_accum else "",
            "align=" + "/".join(map(str, self.alignment)) if self.alignment != self.dense_alignment else "",
            self.norm and f"{self.norm}_norm",
            f"low_rank={self.low_rank}" if self.low_rank else "",
            "invariant" if self.batch_invariant else "",
            f"k_pieces={self.k_pieces}" if self.k_pieces else "",
            self.epilogue,
        ]
        return " ".join(filter(None, words))


# In the order of JSON. That has those from `weights` on only where they are set, so stored keys stay.
KEYWORDS = tuple(each.name for each in fields(Problem) if each.init)
USUAL_KEYWORDS = KEYWORDS[: KEYWORDS.index("weights")]


def parse_shape(text: str) -> tuple[int, int, int]:
    """The sizes in "MxNxK"."""
    found = re.fullmatch(r"\s*([0-9]{1,20})\s*[xX×]\s*([0-9]{1,20})\s*[xX×]\s*([0-9]{1,20})\s*", text)
    if not found:
        raise InputError(f"{text!r} is not a shape; write MxNxK, as in 4096x4096x4096")
    return int(found[1]), int(found[2]), int(found[3])


def _size(name: str, value: Any) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        size = 0
    if isinstance(value, bool) or not 1 <= size <= MAX_SIZE:
        raise InputError(f"{name} must be a whole number from 1 to {MAX_SIZE}, not {value!r}")
    return size


def _whole_numbers(name: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values or ()))
    except TypeError:
        raise InputError(f"{name} must be a tuple of whole numbers, not {values!r}") from None
