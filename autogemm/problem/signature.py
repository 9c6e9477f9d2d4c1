"""The one description of a GEMM, less its sizes. Every stage reads it, and finds tensors by its slots."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from autogemm import dtypes
from autogemm.epilogue import ACC, UP, Epilogue, Expr, Input, parse
from autogemm.epilogue.expression import SUMS
from autogemm.problem.formats import ACTIVATION_FORMATS, RECORD_DEPTH, SLAB_ROWS, Packing
from autogemm.problem.microscaling import MICROSCALINGS, TILE_BYTES, TILE_LINES, Microscaling

ALIGNED = 16  # bytes: what TMA and the widest loads need
STRIDED = 0  # the alignment of an operand whose rows and columns both have gaps, or overlap
SCALE_BLOCK = 128
FIRST_OUTPUTS = 2  # that autogemm_call has in `out`

# By the name that a Problem has for both: how A is scaled, and how B is.
SCALINGS = {"tensor": ("tensor", "tensor"), "row": ("row", "row"), "block": ("group", "block")}
SCALINGS |= {name: (name, name) for name in MICROSCALINGS}

NORMS = ("rms", "layer")
_UNPACKED: dict[str, Any] = {"weights": "", "group_size": None, "zero_points": False}

Role = Literal["a", "b", "input", "scale", "groups", "norm", "factor", "out"]
T = TypeVar("T")


@dataclass(frozen=True)
class Operand:
    """How a matrix is stored. With no dtype it is open, and the tensors of a call settle it.

    scaling: what shares one scale. "tensor": all of it. "row": a row of A, or a column of B. "group": 128
             of such a line along K. "block": a group of each of 128 lines. Or one of MICROSCALINGS.
    packing: of quantized weights, whose `dtype` is then what they are decoded to.
    """

    dtype: str = ""
    order: str = "r"  # or "c"
    alignment: int = ALIGNED  # in bytes, of its lines
    scaling: str | None = None
    packing: Packing | None = None

    def transposed(self) -> Operand:
        return replace(self, order="c" if self.order == "r" else "r")


class Axis(NamedTuple):
    """The Problem's size of this name, in steps of `block` and rounded up. `Problem.shape` computes it."""

    size: str
    block: int = 1
    each: int = 1  # elements for each step


Axes = tuple[Axis, Axis, Axis]
ONE, BATCH, GROUPS, M, N, K, RANK = map(Axis, ("one", "out_batch", "batch", "m", "n", "k", "low_rank"))


@dataclass(frozen=True)
class Slot:
    """One tensor of a call, as a kernel sees it: (matrices, rows, columns)."""

    name: str
    role: Role
    index: int  # among the B, among the outputs, or else in `inputs` of autogemm_call
    operand: Operand
    axes: Axes
    kind: str | None = None  # of one that the epilogue reads: along which of M and N it varies
    scales: str = ""  # of a scale: the slot whose values it multiplies
    is_swizzled: bool = False  # of a scale: each row is the tiles of 128 lines, as in microscaling.py
    form: str = ""  # of an output, as in `Epilogue.forms`

    @property
    def array(self) -> str:
        """The field of autogemm_call and of autogemm_plan that holds it."""
        if self.role == "out" and self.index >= FIRST_OUTPUTS:
            return "more_out"
        return self.role if self.role in ("a", "b", "out") else "inputs"

    @property
    def field(self) -> str:
        """Its path there, such as "b.1"."""
        return (
            "a"
            if self.role == "a"
            else f"{self.array}.{self.index - FIRST_OUTPUTS * (self.array == 'more_out')}"
        )

    @property
    def is_sum(self) -> bool:
        return self.form in SUMS

    @property
    def varies(self) -> tuple[bool, bool]:
        """Along its rows and its columns. Where it does not, it is broadcast."""
        return self.kind not in ("row", "one"), self.kind not in ("col", "one")


@dataclass(frozen=True)
class Signature:
    """`outs = epilogue(a @ b)`. Gating, scaling, grouping and the epilogue are independent of each other.

    Its fields are a stored format: a kernel's config holds them, and is known by their digest.
    """

    a: Operand = Operand()
    b: Operand = Operand(order="c")
    out: Operand = Operand()
    epilogue: str = ""  # an expression; one that reads `up` makes the GEMM gated
    b_count: int = 1  # a gate and its up projection, or else parts that lie side by side in the output
    grouped: bool = False  # runs of A's rows each have a B of their own
    fast_accum: bool = False
    norm: str = ""  # of each row of A, first: "rms" has a weight, and "layer" a bias too
    norm_eps: float = 0
    top: int = 0  # if grouped: each row of A makes this many of the output, whose indices choose their B
    along_k: bool = False  # if grouped: runs of K each have an output of their own, instead
    batch_invariant: bool = False  # K is summed in one order, whatever the kernel
    k_pieces: int = 0  # if so: that order may add up so many pieces of K, each summed apart
    low_rank: int = 0  # the depth of two factors, whose product is added to `acc` as further steps along K

    @classmethod
    def of(
        cls,
        op: str = "matmul",
        epilogue: str = "",
        *,
        dtype: str = "",
        b_dtype: str = "",
        out_dtype: str = "",
        layout: str = "rcr",
        alignment: Sequence[int] = (ALIGNED,) * 3,
        scaling: str | None = None,
        b_count: int = 1,
        weights: str = "",
        group_size: int | None = None,
        zero_points: bool = False,
        **own: Any,
    ) -> Signature:
        """Builds one from the keywords that a Problem takes. Those that are left out stay open."""
        activations = dtype if weights and dtype in ACTIVATION_FORMATS else ""
        packing = Packing.of(weights, group_size, zero_points, activations) if weights else None
        scalings = (*SCALINGS[scaling], None) if scaling else ("row" if activations else None, None, None)
        a, b, out = map(
            Operand, (dtype, b_dtype, out_dtype), layout, alignment, scalings, (None, packing, None)
        )
        b_count = 2 if op == "gated_linear" else b_count
        return cls(a, b, out, epilogue, b_count, op == "grouped_mm", **own)

    def __hash__(self) -> int:
        return hash(self.text)  # a string keeps its hash, and a launch at a new size asks for this one

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """The arguments of `of` that give this signature."""
        a, b, out = self.operands
        own = (each.name for each in fields(self) if each.name not in ("a", "b", "out", "grouped"))
        return {
            **{name: getattr(self, name) for name in ("op", "layout", "scaling", *own)},
            "dtype": a.dtype,
            "b_dtype": b.dtype,
            "out_dtype": out.dtype,
            "alignment": (a.alignment, b.alignment, out.alignment),
            **(b.packing.keywords if b.packing else _UNPACKED),
        }

    @cached_property
    def text(self) -> str:
        """The keywords that differ from a plain GEMM's, in JSON. Graphs and exported programs hold it."""
        plain = Signature().keywords
        return json.dumps({name: x for name, x in self.keywords.items() if x != plain[name]})

    @cached_property
    def stored(self) -> dict[str, Any]:
        """As a kernel's config holds it. Some are left out if 0, or stored digests would change."""
        return {name: x for name, x in asdict(self).items() if x or name not in ("k_pieces", "low_rank")}

    @cached_property
    def expression(self) -> Epilogue:
        return parse(self.epilogue)

    @cached_property
    def gated(self) -> bool:
        return UP in self.expression.nodes

    @property
    def scaling(self) -> str | None:
        pair = self.a.scaling, self.b.scaling
        return next((name for name, each in SCALINGS.items() if each == pair), None)

    @cached_property
    def microscaling(self) -> Microscaling | None:
        return MICROSCALINGS.get(self.scaling or "")

    @property
    def op(self) -> str:
        """The tensor function whose work this is."""
        if self.grouped:
            return "grouped_mm"
        return "gated_linear" if self.gated else "scaled_mm" if self.scaling else "matmul"

    @property
    def has_tokens_along_k(self) -> bool:
        """Whether it lies as a weight's gradient does, whose K varies from call to call."""
        return self.layout.startswith("cr")

    @property
    def suits_k_pieces(self) -> bool:
        """Groups fill a card by themselves, and fp8 leaves no registers for a second sum."""
        return self.a.dtype in dtypes.HALF and not self.grouped

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        return self.a, self.b, self.out

    @property
    def layout(self) -> str:
        return self.a.order + self.b.order + self.out.order

    @cached_property
    def features(self) -> frozenset[str]:
        """What a family has to support: the operands' dtypes, and a word for all that a plain GEMM lacks.

        "strided" is for a matrix that is neither row- nor column-major, or not as the others of its role are.
        """
        present = {
            "epilogue": not self.expression.is_identity,
            "two outputs": len(self.expression.outputs) > 1,
            "more outputs": len(self.expression.outputs) > 2,
            "fp32 beside 16 bits": "fp32" in self.expression.forms,
            "sums": self.expression.has_sums,
            "heads": self.expression.head,
            "gated": self.gated,
            "scales of up": self.gated and self.scaling,
            "parts": self.b_count > 1 and not self.gated,
            "grouped": self.grouped,
            "routed": self.top,
            "groups along K": self.along_k,
            "packed weights": self.b.packing,
            "packed weights by 8 bits": self.b.packing and self.b.packing.activations,
            "norm": self.norm,
            "low rank": self.low_rank,
            "e4m3 output": self.out.dtype == "e4m3",
            "batch invariance": self.batch_invariant,
            "strided": STRIDED in (self.a.alignment, self.b.alignment, self.out.alignment),
            **{f"{operand.scaling} scales": operand.scaling for operand in (self.a, self.b)},
        }
        return frozenset({self.a.dtype, self.b.dtype, *(word for word, holds in present.items() if holds)})

    @cached_property
    def slots(self) -> dict[str, Slot]:
        """Every tensor of a call, by name, in the order in which callers pass them. The outputs are last."""
        slots = [
            Slot("a", "a", 0, self.a, (BATCH, Axis("m", self.top or 1), self._depth)),
            *map(self._b_slot, range(self.b_count)),
            *(replace(slot, index=i) for i, slot in enumerate(self._further_slots())),
            *itertools.starmap(self._out_slot, enumerate(self.expression.forms)),
        ]
        return {slot.name: slot for slot in slots}

    @property
    def _of_b(self) -> Axis:
        """What counts the B. Each has its own row vectors and scales."""
        return GROUPS if self.grouped and not self.along_k else BATCH

    @property
    def _depth(self) -> Axis:
        """K, in the elements of A and B."""
        return Axis("k", self.microscaling.values_per_byte) if self.microscaling else K

    def _b_slot(self, index: int) -> Slot:
        """A packed one has a line of records for each slab of its rows."""
        matrices, width = self._of_b, f"n{index}"
        if not (packing := self.b.packing):
            return Slot(f"b{index}", "b", index, self.b, (matrices, self._depth, Axis(width)))
        axes = matrices, Axis(width, SLAB_ROWS), Axis("k", RECORD_DEPTH, packing.record_bytes // 4)
        return Slot(f"b{index}", "b", index, Operand("int32", packing=packing), axes)

    def _out_slot(self, index: int, form: str) -> Slot:
        """One with a form is in fp32. A matrix then lies as the first does, and a sum in any way."""
        axes = (
            GROUPS if self.along_k else BATCH,
            ONE if form == "col_sum" else M,
            ONE if form == "row_sum" else N,
        )
        alignment = STRIDED if form in SUMS else self.out.alignment and max(self.out.alignment, 4)
        operand = Operand("fp32", self.out.order, alignment) if form else self.out
        return Slot(f"out{index}", "out", index, operand, axes, form=form)

    def _further_slots(self) -> Iterator[Slot]:
        """Those that share `inputs` in autogemm_call. How they lie in memory is no part of a signature."""

        def slot(name: str, role: Role, dtype: str, axes: Axes, kind: str | None, scales: str = "") -> Slot:
            return Slot(name, role, 0, Operand(dtype, self.out.order, STRIDED), axes, kind, scales)

        of_b = self._of_b
        for x in self.expression.inputs:
            axes = of_b if x.kind == "row" else BATCH, M, Axis("one", each=x.width) if x.width else N
            yield slot(f"input{x.index}", "input", x.dtype or self.out.dtype, axes, x.kind)
        sides = ("scale_a", "a", self.a, M), ("scale_b", "b0", self.b, N), ("scale_up", "b1", self.b, N)
        micro = self.microscaling
        for name, scaled, _, _ in sides[:2] if micro and micro.has_global_scale else ():
            yield slot(f"global_{name}", "scale", "fp32", (BATCH, M, N), "one", scaled)
        for name, scaled, operand, lines in sides[: 2 + self.gated]:
            if micro:
                tiles = ONE, Axis(lines.size, TILE_LINES), Axis("k", micro.tile_depth, TILE_BYTES)
                yield Slot(name, "scale", 0, Operand(micro.scale), tiles, None, scaled, is_swizzled=True)
            elif operand.scaling in ("tensor", "row"):  # constant along K, so the epilogue can apply it
                kind = "one" if operand.scaling == "tensor" else "col" if lines == M else "row"
                yield slot(name, "scale", "fp32", (of_b if kind == "row" else BATCH, M, N), kind, scaled)
            elif operand.scaling:
                depth = Axis("k", SCALE_BLOCK)
                side = lines if operand.scaling == "group" else Axis(lines.size, SCALE_BLOCK)
                axes = (BATCH, side, depth) if lines == M else (of_b, depth, side)
                yield slot(name, "scale", "fp32", axes, None, scaled)
        for index in range(1 + self.gated if self.b.packing else 0):  # parts share one vector, as for a bias
            yield slot(f"scale{index}", "scale", "fp32", (of_b, M, N), "row", f"b{index}")
        if self.top:
            yield slot("indices", "groups", "int32", (ONE, M, ONE), None)
        elif self.grouped:
            yield slot("offsets", "groups", "int32", (ONE, ONE, GROUPS), None)
        for index in range(NORMS.index(self.norm) + 1 if self.norm else 0):
            yield slot(f"norm{index}", "norm", self.a.dtype, (ONE, ONE, K), None)
        factors = (self.a, (ONE, M, RANK)), (self.b, (ONE, RANK, N))
        for index, (like, axes) in enumerate(factors if self.low_rank else ()):
            yield Slot(f"factor{index}", "factor", 0, Operand(self.a.dtype, like.order, STRIDED), axes)

    def kernel_name(self, tiling: str) -> str:
        """The identifier that a profiler shows, such as "routed_gated_gemm_bf16_int4_skinny_8x64x256"."""
        words = (
            self.norm and f"{self.norm}_norm",
            "routed" if self.top else "grouped" * self.grouped,
            "gated" * self.gated,
            f"rank_{self.low_rank}" if self.low_rank else "",
            "gemm",
            self.microscaling and self.scaling,
            *dict.fromkeys((self.a.dtype, self.b.packing.name if self.b.packing else self.b.dtype)),
            *tiling.replace("=", " ").split(),
        )
        return "_".join(filter(None, words))

    def having(self, role: Role) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.role == role]

    def scale_of(self, name: str) -> Slot | None:
        """The slot of the scales that multiply the slot `name`, if it has any; of two levels, the finer."""
        return next((slot for slot in reversed(self.slots.values()) if slot.scales == name), None)

    @cached_property
    def arguments(self) -> list[Slot]:
        """All but the outputs."""
        return [slot for slot in self.slots.values() if slot.role != "out"]

    @cached_property
    def epilogue_slots(self) -> list[Slot]:
        """The inputs of `scaled_expression`."""
        return [slot for slot in self.slots.values() if slot.kind]

    @cached_property
    def scaled_expression(self) -> Epilogue:
        """The epilogue as a kernel runs it: after the scales that are constant along K."""
        scaled: dict[Expr, Expr] = {ACC: ACC, UP: UP}
        for product, b in ((ACC, "b0"), (UP, "b1")):
            for slot in self.having("scale"):
                if slot.kind and slot.scales in ("a", b):
                    scaled[product] *= Input(slot.kind, slot.index, "fp32")
        return self.expression.rewrite(lambda node: scaled.get(node, node))

    def transposed(self) -> Signature:
        """The same product, read as out' = b' @ a'."""
        a, b, out = (operand.transposed() for operand in (self.b, self.a, self.out))
        return replace(self, a=a, b=b, out=out, epilogue=self.epilogue and str(self.expression.transposed()))


def keywords_for(packing: Packing, dtype: str, epilogue: str) -> dict[str, Any]:
    """Of a Signature or a Problem: a product by such a weight, in a layer whose rows are of `dtype`.

    A weight of bytes makes the GEMM of `scaled_mm`. As there, int8 has its scales as the epilogue's first
    inputs, and every other scheme has them after those.
    """
    if not packing.activations:
        return {"epilogue": epilogue, **packing.keywords}
    keywords = {"dtype": packing.activations, "out_dtype": dtype, "epilogue": epilogue}
    if not packing.is_bytewise:
        return keywords | packing.keywords
    if packing.name == "e4m3":
        return keywords | {"scaling": "block" if packing.has_blocks else "row"}
    own = parse(epilogue)
    products = (ACC, UP) if UP in own.nodes else (ACC,)
    moved: dict[Expr, Expr] = {x: replace(x, index=x.index + 1 + len(products)) for x in own.inputs}
    moved |= {x: x * Input("col", 0, "fp32") * Input("row", i, "fp32") for i, x in enumerate(products, 1)}
    return keywords | {"epilogue": str(own.rewrite(lambda node: moved.get(node, node)))}


def numbered(role: Role, values: Iterable[T]) -> dict[str, T]:
    """By the names of their slots: the B, their rows' scales, the inputs, the factors and so on."""
    return {f"{role}{index}": value for index, value in enumerate(values)}
