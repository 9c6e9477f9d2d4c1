"""A signature and its sizes: everything that decides which kernel is right and fastest."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, astuple, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from autogemm import dtypes, epilogue, settings
from autogemm.epilogue import UP, Epilogue, Expr, Input
from autogemm.errors import InputError
from autogemm.problem.formats import SLAB_ROWS, Packing
from autogemm.problem.signature import ALIGNED, GROUPS, NORMS, SCALINGS, STRIDED, Signature, Slot
from autogemm.settings import one_of

OPS = ("matmul", "gated_linear", "scaled_mm", "grouped_mm")
MAX_SIZE = 2**31 - 1
MAX_PARTS = 3

_SIZES = ("m", "n", "k", "batch", "parts")
_OF_PACKING = ("weights", "group_size", "zero_points")
_LATER = ("norm", "norm_eps", "top", "along_k", "batch_invariant")
_OF_SIGNATURE = ("op", "layout", "epilogue", "scaling", "fast_accum", *_LATER)
# JSON has these only where they are set, since its text is the key of what 0.1.0 stored.
OPTIONAL = (*_OF_PACKING, *_LATER)


@dataclass(frozen=True)
class Problem:
    """`out[m, n] = epilogue(a[m, k] @ b[k, n])`, `batch` times.

    op:         "matmul"; "gated_linear", with two B of width `n`; "scaled_mm", for fp8; or
                "grouped_mm", where `batch` counts the groups and `m` the rows of all together.
    dtype:      of A, and of B unless `b_dtype` is given. "tf32" is fp32 with TF32 allowed.
    layout:     "r" (row-major) or "c" for A, B and the output. `F.linear` is "rcr".
    epilogue:   steps such as "bias,gelu", or an expression such as "gelu(acc + row0)".
    scaling:    for fp8: "tensor", "row" or "block".
    fast_accum: for fp8: torch's `use_fast_accum`.
    alignment:  in bytes, up to 16, of the rows or columns of A, B and the output; 0 for an operand
                with no unit stride. By default, that of dense tensors.
    parts:      the widths of up to three separate B that lie side by side in the output.
    weights:    the format of a quantized B, such as "int4". With it go `group_size`, which is -1 for a
                whole row and by default the format's usual one, and whether it has `zero_points`.
    norm:       "rms" or "layer", applied to each row of A first, with `norm_eps`.
    top:        for grouped_mm, as a layer of experts has it: row i of the output is row i // top of A,
                times the B that an index chooses.
    along_k:    for grouped_mm, as the experts' gradient has it: the groups are runs of K, and each has
                an output. The layout is crr.
    batch_invariant: as AUTOGEMM_BATCH_INVARIANT=1 poses every problem.

    Fields are normalised, so problems that mean the same are equal.
    """

    m: int
    n: int
    k: int
    _: KW_ONLY
    op: str = "matmul"
    dtype: str = "bf16"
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

    def __post_init__(self) -> None:
        def put(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in ("m", "n", "k", "batch"):
            put(name, _size(name, getattr(self, name)))
        put("dtype", dtypes.parse(self.dtype))
        put("op", _op(self.op, self.dtype))
        put("layout", _layout(self.layout))
        put("b_dtype", dtypes.parse(self.b_dtype or self.dtype, self._b_dtypes, "b_dtype"))
        scaling = self.scaling or (
            {"scaled_mm": "tensor"}.get(self.op, "row") if self.dtype in dtypes.FP8 else None
        )
        put("scaling", scaling and one_of("scaling", scaling, tuple(SCALINGS)))
        for name in ("fast_accum", "along_k", "batch_invariant"):
            put(name, bool(getattr(self, name)))
        put("top", _size("top", self.top) if self.top else 0)
        if not isinstance(self.epilogue, str | Epilogue | Expr | None):
            raise InputError(f"epilogue must be text, such as 'bias,gelu', not {self.epilogue!r}")
        fused = epilogue.parse(str(self.epilogue or ""), gated=self.op == "gated_linear")
        outputs = dtypes.outputs(self.dtype, not fused.is_identity)
        put("out_dtype", dtypes.parse(self.out_dtype or outputs[0], outputs, f"out_dtype for {self.dtype}"))
        fused = fused.rewrite(self._drop_default_dtype)
        put("epilogue", "" if fused.is_identity else str(fused))
        parts = tuple(_size("a part", width) for width in _whole_numbers("parts", self.parts))
        put("parts", () if parts == (self.n,) else parts)
        for name, value in zip(_OF_PACKING, astuple(self.packing) if self.packing else (), strict=False):
            put(name, value)
        put("norm", one_of("norm", self.norm, NORMS) if self.norm else "")
        put("alignment", _whole_numbers("alignment", self.alignment) or self.dense_alignment)
        self._check()
        self._check_groups()
        self._check_linear()

    @cached_property
    def packing(self) -> Packing | None:
        return Packing.of(self.weights, self.group_size, self.zero_points) if self.weights else None

    @property
    def _b_dtypes(self) -> tuple[str, ...]:
        return dtypes.FP8 if self.dtype in dtypes.FP8 else (self.dtype,)

    def _drop_default_dtype(self, node: Expr) -> Expr:
        return replace(node, dtype=None) if isinstance(node, Input) and node.dtype == self.out_dtype else node

    def _check(self) -> None:
        accepted = {
            "scaled_mm": dtypes.FP8,
            "grouped_mm": (*dtypes.HALF, *dtypes.FP8),
            "gated_linear": (*dtypes.FLOATS, "tf32"),
        }
        if self.op in accepted:
            dtypes.parse(self.dtype, accepted[self.op], f"dtype for {self.op}")
        if self.dtype not in dtypes.FP8 and (self.scaling or self.fast_accum):
            raise InputError(f"scaling and fast_accum belong to scaled_mm, with {' or '.join(dtypes.FP8)}")
        if self.op == "scaled_mm" and (self.layout != "rcr" or self.batch != 1):
            raise InputError("scaled_mm takes the layout rcr and no batch, as torch._scaled_mm does")
        if self.op == "gated_linear" and self.layout[2] != "r":
            raise InputError(f"gated_linear has a row-major output, so its layout cannot be {self.layout}")
        if self._is_gated != (self.op == "gated_linear") and (self.op != "grouped_mm" or self.scaling):
            raise InputError("the epilogue of gated_linear uses both acc and up, and no other has an up")
        sizes = (self.dtype, self.b_dtype, self.out_dtype)
        if len(self.alignment) != 3 or not all(
            value in (STRIDED, 1, 2, 4, 8, 16) and value % dtypes.size(dtype) == 0
            for value, dtype in zip(self.alignment, sizes, strict=True)
        ):
            raise InputError(
                "alignment is 3 numbers of bytes, each 0 or a power of two from the element's size to 16, "
                f"not {self.alignment}"
            )
        if self.parts and (
            self.op != "matmul"
            or self.layout[2] != "r"
            or len(self.parts) > MAX_PARTS
            or sum(self.parts) != self.n
        ):
            raise InputError(f"parts are up to {MAX_PARTS} widths that add up to n, for a row-major matmul")

    def _check_groups(self) -> None:
        if self.op != "grouped_mm":
            if self.top or self.along_k:
                raise InputError("top and along_k belong to grouped_mm")
        elif self.along_k:
            if self.layout != "crr" or self.epilogue or self.top or self.scaling:
                raise InputError("groups along K take 16 bits, the layout crr, and no epilogue or top")
        elif self.scaling and (self.scaling == "tensor" or self.layout != "rcr" or self.top):
            raise InputError("grouped_mm in fp8 takes row or block scales, the layout rcr and no top")
        elif self.layout not in ("rcr", "rrr"):
            raise InputError("grouped_mm takes the layouts rcr and rrr")

    @property
    def _is_gated(self) -> bool:
        return UP in self.expression.nodes

    def _check_linear(self) -> None:
        """What only a linear layer in 16 bits can have."""
        if not self.weights and (self.group_size or self.zero_points):
            raise InputError("group_size and zero_points belong to quantized weights; name their format")
        if not (isinstance(self.norm_eps, int | float) and 0 <= self.norm_eps <= bool(self.norm)):
            raise InputError(f"norm_eps belongs to a norm, and is from 0 to 1, not {self.norm_eps!r}")
        if what := "quantized weights" if self.weights else "a norm" if self.norm else None:
            dtypes.parse(self.dtype, dtypes.HALF, f"dtype with {what}")
            if self.layout != "rcr" or self.out_batch != 1 or (self.norm and self.op == "grouped_mm"):
                raise InputError(f"with {what}, the layout is rcr and there is no batch, as in F.linear")
        if self.packing:
            self.packing.groups_in(self.k)
            if any(width % SLAB_ROWS for width in self.parts) or self.alignment[1] != ALIGNED:
                raise InputError(f"quantized weights lie on 16 bytes, and have parts of {SLAB_ROWS}n rows")

    @classmethod
    def of(
        cls, signature: Signature, m: int, n: int, k: int, batch: int, parts: Sequence[int] = ()
    ) -> Problem:
        return cls._of(signature, n, batch, tuple(parts), signature.b.packing and k).resized(m=m, k=k)

    @classmethod
    @lru_cache(1024)
    def _of(cls, signature: Signature, n: int, batch: int, parts: tuple[int, ...], k: int | None) -> Problem:
        """At any M, and at any K unless a weight's groups must divide it."""
        a, b, out = signature.a, signature.b, signature.out
        return cls(
            1,
            n,
            k or 1,
            batch=batch,
            parts=parts,
            dtype=a.dtype,
            b_dtype=b.dtype,
            out_dtype=out.dtype,
            alignment=(a.alignment, b.alignment, out.alignment),
            **{name: getattr(signature, name) for name in _OF_SIGNATURE},
            **dict(zip(_OF_PACKING, astuple(b.packing) if b.packing else (), strict=False)),
        )

    @cached_property
    def signature(self) -> Signature:
        flat = {name: value for name, value in self.to_json().items() if name not in _SIZES + _OF_PACKING}
        return Signature.of(**flat, b_count=len(self.b_widths), packing=self.packing)

    def shape(self, slot: Slot) -> tuple[int, int, int]:
        sizes = {
            "one": 1,
            "batch": self.out_batch,
            "groups": self.batch,
            "m": self.m,
            "n": self.n,
            "k": self.k,
        }
        sizes |= {f"n{index}": width for index, width in enumerate(self.b_widths)}
        matrices, rows, cols = (-(-sizes[axis.size] // axis.block) * axis.each for axis in slot.axes)
        return matrices, rows, cols

    @cached_property
    def expression(self) -> Epilogue:
        return epilogue.parse(self.epilogue)

    @property
    def scaled_expression(self) -> Epilogue:
        return self.signature.scaled_expression

    @property
    def b_widths(self) -> tuple[int, ...]:
        """The width of each B operand."""
        return (self.n, self.n) if self._is_gated else self.parts or (self.n,)

    @property
    def out_batch(self) -> int:
        """How many matrices A holds."""
        return 1 if self.op == "grouped_mm" else self.batch

    @property
    def contiguous_extents(self) -> tuple[int, int, int]:
        """The length of A, B and the output along their unit strides."""
        a, b, out = (letter == "r" for letter in self.layout)
        return (self.k if a else self.m, math.gcd(*self.b_widths) if b else self.k, self.n if out else self.m)

    @property
    def dense_alignment(self) -> tuple[int, ...]:
        types = (self.dtype, self.b_dtype, self.out_dtype)
        extents = zip(self.contiguous_extents, types, strict=True)
        a, b, out = (math.gcd(ALIGNED, extent * dtypes.size(dtype)) for extent, dtype in extents)
        return a, ALIGNED if self.weights else b, out

    @property
    def flops(self) -> int:
        return 2 * self.out_batch * self.m * sum(self.b_widths) * self.k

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

    def input_dtype(self, node: Input) -> str:
        return node.dtype or self.out_dtype

    def with_m(self, m: int) -> Problem:
        """The same layer with another number of rows. Dense operands stay dense."""
        return replace(self, m=m, alignment=() if self.alignment == self.dense_alignment else self.alignment)

    def resized(self, **sizes: int) -> Problem:
        """With another M, K or batch, and the same alignment. Cheap for the sizes that vary by the call."""
        changed = {name for name, size in sizes.items() if size != getattr(self, name)}
        if "batch" in changed or (self.weights and "k" in changed):
            return replace(self, **dict[str, Any](sizes))
        other = object.__new__(Problem)
        checked = {name: _size(name, size) for name, size in sizes.items()}
        vars(other).update(vars(self), signature=self.signature, **checked)
        vars(other).pop("bytes_moved", None)
        return other

    def in_mode(self) -> Problem:
        """As a call would pose it under the present settings."""
        return replace(self, batch_invariant=True) if settings.batch_invariant() else self

    def transposed(self) -> Problem:
        """The same matmul, read as out' = b' @ a'."""
        return Problem.of(self.signature.transposed(), self.n, self.m, self.k, self.batch)

    def to_json(self) -> dict[str, Any]:
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name in self.__dataclass_fields__
            if (value := getattr(self, name)) or name not in OPTIONAL
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Problem:
        return cls(**data)

    def __str__(self) -> str:
        b = self.packing or self.b_dtype
        types = self.dtype if b == self.dtype else f"{self.dtype}*{b}"
        usual = dtypes.outputs(self.dtype, bool(self.epilogue))[0]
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
            "invariant" if self.batch_invariant else "",
            self.epilogue,
        ]
        return " ".join(filter(None, words))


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


def _op(op: str, dtype: str) -> str:
    if str(op).strip().lower() in ("matmul", "linear"):
        return "scaled_mm" if dtype in dtypes.FP8 else "matmul"  # torch multiplies fp8 in no other way
    return one_of("op", op, OPS)


def _layout(layout: str) -> str:
    word = str(layout).strip().lower()
    if not re.fullmatch("[rc]{3}", word):
        raise InputError(f"layout is r or c for each of A, B and the output, as in rcr, not {layout!r}")
    return word
