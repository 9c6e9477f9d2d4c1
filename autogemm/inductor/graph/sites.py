"""Reads the GEMMs of an FX graph as the operands and the epilogue that the runtime takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Node

from autogemm import dtypes, settings
from autogemm.epilogue import Epilogue
from autogemm.inductor.codegen.call import Call
from autogemm.inductor.codegen.lowering import planned_gemm
from autogemm.inductor.values import (
    CAST,
    Lazy,
    Value,
    aten,
    has_hints,
    hint,
    is_static,
    meta_of,
    problem_of,
    resolve,
    same,
    value,
)
from autogemm.ops import gemms
from autogemm.ops.scaled import scaling_of
from autogemm.problem import Problem
from autogemm.problem.formats import SLAB_ROWS
from autogemm.problem.layout import SCALING_TYPES, addend_kind, epilogue_of
from autogemm.problem.microscaling import MICROSCALINGS
from autogemm.problem.signature import Operand, Role, Signature, numbered
from autogemm.problem.span import Size, Span
from autogemm.runtime.host import device_of, torch_dtype

OWN = torch.ops.autogemm.gemm.default
_DTYPES = tuple(dtypes.DTYPES)
_MOST_BOUNDED = 1 << 17  # a higher bound on a size is as good as none
_SLOTS = {"self": "a", "mat2": "b0", "bias": "input0", "offs": "offsets"}  # by ATen's names for them
_SCALED = ("a", "b0", "scale_a", "scale_b")

Given = dict[str, Any]  # the arguments of a node that are not None, by their slots or else their names


class Placement(NamedTuple):
    """Where a node's value lies in the outputs of a call."""

    output: int = 0
    shape: Sequence[Any] | None = None
    columns: tuple[int, int] | None = None
    order: tuple[int, ...] = ()  # of the dimensions of that shape
    dtype: torch.dtype | None = None  # of a sum, which a kernel gives in fp32

    def of(self, output: Any) -> Any:
        x = Lazy(aten.slice.Tensor, output, -1, *self.columns) if self.columns else output
        x = x if self.shape is None else Lazy(aten.reshape.default, x, self.shape)
        x = x if list(self.order) == sorted(self.order) else Lazy(aten.permute.default, x, self.order)
        return x if self.dtype in (None, torch.float32) else Lazy(CAST, x, self.dtype)


@dataclass(frozen=True)
class Site:
    """A GEMM, as it stands in the graph or as a fusion would make it."""

    node: Node  # the GEMM; the first of them, in a fusion
    signature: Signature  # open, but for the output's dtype
    values: Mapping[str, Value]  # by slot
    scalars: tuple[float, ...] = ()
    is_joined: bool = False  # as in a Call

    @property
    def a(self) -> Node:
        return cast(Node, self.values["a"])

    @property
    def operands(self) -> tuple[Value, ...]:
        return tuple(self.values[slot.name] for slot in self.signature.arguments)

    @property
    def out_dtype(self) -> torch.dtype:
        return torch_dtype(self.signature.out.dtype)

    def having(self, role: Role) -> tuple[Value, ...]:
        return tuple(self.values[slot.name] for slot in self.signature.having(role))

    @property
    def width(self) -> int:
        """The columns of its node's product."""
        return int(hint(value(self.node).shape[-1]))

    @property
    def results(self) -> dict[Node, Placement]:
        """The nodes that hold its outputs, as it stands in the graph."""
        if self.node.target is not planned_gemm:
            return {self.node: Placement()}
        return {user: Placement(cast(int, user.args[1])) for user in self.node.users}

    @property
    def takes_an_epilogue(self) -> bool:
        """Not so a product in int8 or fp8, which has wrapped or rounded where its accumulator would not."""
        holds_accumulator, signature = self.out_dtype.itemsize > 1, self.signature
        has_one_b = not (signature.along_k or (signature.grouped and signature.epilogue))  # as a chain knows
        can_race = value(self.a).dtype != torch.float4_e2m1fn_x2  # a race makes its tensors by casting
        return (
            holds_accumulator
            and has_one_b
            and can_race
            and is_static(value(next(iter(self.results))).shape[-1])
        )

    @property
    def is_direct(self) -> bool:
        """Whether our pass makes its call itself, since Inductor offers no choices for it."""
        is_swizzled = self.node.target is aten._scaled_mm_v2.default and self.signature.microscaling
        return bool(is_swizzled) or self.node.target in (OWN, aten._scaled_grouped_mm.default)

    @property
    def picks_rows(self) -> bool:
        """Whether A's rows lie a dynamic distance apart, as those of `x[:, 0]` do."""
        a = value(self.a)
        return not (is_static(pitch := a.stride(-2)) or same(pitch, a.shape[-1]))

    def beside(self, others: Sequence["Site"], is_gated: bool) -> "Site":
        """With the B of `others` too. Side by side, they share one bias and one vector of row scales."""
        sites = self, *others
        bs = numbered("b", (site.values["b0"] for site in sites))
        scales = [site.values["scale0"] for site in sites if site.signature.b.packing]
        scales = [Lazy(aten.cat.default, tuple(scales))] if scales and not is_gated else scales
        values = {**self.values, **bs, **numbered("scale", scales)}
        if self.having("input") and not is_gated:
            biases = (Lazy(aten.reshape.default, site.values["input0"], (-1,)) for site in sites)
            values["input0"] = Lazy(aten.cat.default, tuple(biases))
        return replace(self, signature=replace(self.signature, b_count=len(bs)), values=values)

    def columns(self, start: int, stop: int) -> "Site | None":
        """The GEMM that gives only these. Packed weights part only between slabs."""
        step = SLAB_ROWS if self.signature.b.packing else 1
        if start % step or stop % step:
            return None
        vectors = (slot.name for slot in self.signature.epilogue_slots if slot.kind == "row")
        cut = {name: Lazy(aten.slice.Tensor, self.values[name], -1, start, stop) for name in vectors}
        b = Lazy(aten.slice.Tensor, self.values["b0"], -1 if step == 1 else -2, start // step, stop // step)
        return replace(self, values={**self.values, **cut, "b0": b})

    def with_epilogue(self, epilogue: Epilogue, inputs: Sequence[Value], out_dtype: torch.dtype) -> "Site":
        """Raises InputError for a dtype that we lack."""
        out = Operand(dtypes.parse(out_dtype, _DTYPES))
        signature = replace(self.signature, out=out, epilogue="" if epilogue.is_identity else str(epilogue))
        return replace(self, signature=signature, values={**self.values, **numbered("input", inputs)})

    def call(self, metas: Sequence[Tensor] = ()) -> Call | None:
        """For operands and an output that lie as `metas`, or as in the graph. None if only torch takes it."""
        problem = problem_of(self.signature, metas or resolve(self.operands, meta_of))
        if problem is None:
            return None
        varying = _varying(self)
        return Call(
            problem, _bounds(problem, *varying) if varying else None, self.scalars, is_joined=self.is_joined
        )


def read(node: Node) -> Site | None:
    """None for any other node, and for a GEMM that we do not take."""
    reader = READERS.get(node.target) if node.op == "call_function" else None
    if reader is None or not all(map(has_hints, (node, *node.all_input_nodes))):
        return None
    if dtypes.lookup(value(node).dtype) is None or node.meta.get("custom", {}).get("fallback_to_eager"):
        return None
    names = (argument.name for argument in cast(Any, node.target)._schema.arguments)
    arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
    site = reader(node, {_SLOTS.get(name, name): x for name, x in arguments.items() if x is not None})
    if site is None or not all(meta_of(each).numel() for each in (node, site.a)):
        return None
    if any(value(each).device != value(node).device for each in node.all_input_nodes):
        return None
    return site if _varying(site) is not False else None


def _varying(site: Site) -> tuple[Size, Any] | Literal[False] | None:
    """The one dynamic size, which a table can serve; None if there is none, and False if there are more.

    With `dynamic=True`, a weight that is passed as an argument has symbolic sizes that seldom change.
    Those of attention really do.
    """
    a, b = resolve((site.a, site.values["b0"]), value)
    (*batch, m, k), n = a.shape, b.shape[-1]
    m = value(site.node).shape[0] if site.signature.top else m
    sums_tokens = same(a.stride(-2), 1) and same(b.stride(-1), 1) and not same(a.stride(-1), 1)
    if b.dim() == 2 and sums_tokens and not is_static(k):
        return "k", k
    if all(map(is_static, b.shape)) or ((b.dim() == 2 or site.signature.grouped) and not is_static(m)):
        return None if is_static(m) else ("m", m)
    return ("batch", batch[0]) if batch and all(map(is_static, (m, n, k))) else False


def _bounds(problem: Problem, varies: Size, size: Any) -> tuple[Size, int, int]:
    """Dynamo gives a size of 1 a graph of its own, which the same table serves."""
    bounds, cap = size.node.shape_env.bound_sympy(size.node.expr), settings.max_m()
    first, last = 1 if bounds.lower <= 2 else int(bounds.lower), Span.open_ended(problem, varies, cap).last
    if bounds.upper <= _MOST_BOUNDED:
        last = min(int(bounds.upper), last) if cap and varies != "batch" else int(bounds.upper)
    return varies, min(first, last), last


def _site(node: Node, given: Given, scalars: tuple[float, ...] = (), **keywords: Any) -> Site:
    signature = Signature.of(out_dtype=dtypes.parse(value(node).dtype, _DTYPES), **keywords)
    return Site(node, signature, {slot.name: given[slot.name] for slot in signature.arguments}, scalars)


def _affine(node: Node, given: Given) -> Site | None:
    """Spelled as `autogemm.addmm` spells it, so that they share results. A 0 hides NaN: torch does that."""
    (c, a, b), alpha, beta = cast(Sequence[Node], node.args), given.get("alpha", 1), given.get("beta", 1)
    if not all(isinstance(x, int | float) and x and math.isfinite(x) for x in (alpha, beta)):
        return None
    scalars = () if alpha == beta == 1 else (float(alpha), float(beta))
    epilogue = epilogue_of(addend_kind(meta_of(c).shape, meta_of(c).stride()), bool(scalars))
    return _site(node, {"a": a, "b0": b, "input0": c}, scalars, epilogue=epilogue)


def _scaled(node: Node, given: Given) -> Site | None:
    names = "a", "b0", "global_scale_a", "global_scale_b", "scale_a", "scale_b"
    scaling = scaling_of(*(meta_of(given[name]) for name in names if name in given))
    if scaling is None or "scale_result" in given:
        return None
    device = device_of(value(node).device)
    if scaling in MICROSCALINGS and device and device.kind == "cuda" and not device.facts.has_microscaling:
        return None
    epilogue, fast_accum = "acc + row0" if "input0" in given else "", given.get("use_fast_accum", False)
    return _site(node, given, epilogue=epilogue, scaling=scaling, fast_accum=fast_accum)


def _scaled_v2(node: Node, given: Given) -> Site | None:
    """The tensors tell the scaling, as they do for `_scaled_mm`. The recipes and swizzles must agree."""
    of_a, of_b = given["scale_a"], given["scale_b"]
    if not 1 <= len(of_a) == len(of_b) <= 2 or tuple(given.get("contraction_dim", ())) not in ((), (1, 0)):
        return None
    scales = {"scale_a": of_a[0], "scale_b": of_b[0]}
    scales |= {"global_scale_a": of_a[1], "global_scale_b": of_b[1]} if of_a[1:] else {}
    if not (site := _scaled(node, given | scales)):
        return None
    recipes, swizzles = ((*given[f"{what}_a"], *given[f"{what}_b"]) for what in ("recipe", "swizzle"))
    if micro := site.signature.microscaling:
        return site if (recipes, swizzles) == (2 * micro.recipe, 2 * micro.swizzles) else None
    return site if SCALING_TYPES.get(recipes) == site.signature.scaling and not any(swizzles) else None


def _grouped(node: Node, given: Given) -> Site | None:
    if "offsets" not in given or "input0" in given or value(given["a"]).dim() != 2:
        return None
    return _site(node, given, op="grouped_mm", along_k=value(given["b0"]).dim() == 2)


def _scaled_grouped(node: Node, given: Given) -> Site | None:
    ranks, scale_a = [value(given[name]).dim() for name in _SCALED], given["scale_a"]
    if "offsets" not in given or given.keys() & {"input0", "scale_result"} or ranks != [2, 3, 1, 2]:
        return None
    given = given | {"scale_a": Lazy(aten.unsqueeze.default, scale_a, 1)}
    site = _site(node, given, op="grouped_mm", scaling="row", fast_accum=given.get("use_fast_accum", False))
    return site if value(scale_a).dtype == torch.float32 and meta_of(node).is_contiguous() else None


def _own(node: Node, given: Given) -> Site | None:
    """A plain float GEMM gets here only by `torch.ops.autogemm.linear` and its like, which stay whole."""
    signature, a = gemms.parse(given["signature"]).signature, value(given["tensors"][0])
    is_ours_alone = signature.b.packing or signature.grouped or a.element_size() == 1
    if not is_ours_alone or a.dim() != 2 or given.get("scalars"):
        return None
    values = dict(zip(signature.slots, given["tensors"], strict=False))
    return Site(node, replace(signature, out=Operand(dtypes.parse(value(node).dtype, _DTYPES))), values)


def of_fused(node: Node) -> Site:
    """A call that a fusion has made."""
    tensors, text = cast(tuple[Sequence[Node], str], node.args)
    call = Call.parse(text)
    signature = call.problem.signature
    return Site(
        node, signature, dict(zip(signature.slots, tensors, strict=False)), call.scalars, call.is_joined
    )


READERS: dict[Any, Callable[[Node, Given], Site | None]] = {
    aten.mm.default: _site,
    aten.mm.dtype: _site,
    aten.bmm.default: _site,
    aten.bmm.dtype: _site,
    aten._int_mm.default: _site,
    aten.addmm.default: _affine,
    aten.baddbmm.default: _affine,
    aten._scaled_mm.default: _scaled,
    aten._scaled_mm_v2.default: _scaled_v2,
    aten._grouped_mm.default: _grouped,
    aten._scaled_grouped_mm.default: _scaled_grouped,
    OWN: _own,
}
