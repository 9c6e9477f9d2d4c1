"""Reads the GEMMs of an FX graph as the operands and the epilogue that the runtime takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import ScalingType

from autogemm.cache.store import NEARBY
from autogemm.gemm import dtypes
from autogemm.gemm.epilogue import Epilogue
from autogemm.gemm.signature import Operand, Role, Signature, numbered
from autogemm.inductor.codegen.call import Call
from autogemm.inductor.values import Value, aten, has_hints, hint, is_static, meta_of, resolve, value
from autogemm.ops.affine import epilogue_of
from autogemm.ops.routing import kind_of
from autogemm.ops.scaled import scaling_of
from autogemm.runtime.host import torch_dtype
from autogemm.runtime.operands import arrange

MOST_ROWS = 16384  # where a dynamic M has no upper bound
_MOST_BOUNDED_ROWS = 1 << 17


@dataclass(frozen=True)
class Site:
    """A GEMM, as it stands in the graph or as a fusion would make it."""

    node: Node  # the GEMM; the first of them, in a fusion
    signature: Signature  # open, but for the output's dtype
    values: Mapping[str, Value]  # by slot
    scalars: tuple[float, ...] = ()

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

    def with_bs(self, bs: Sequence[Value]) -> "Site":
        signature = replace(self.signature, b_count=len(bs))
        return replace(self, signature=signature, values={**self.values, **numbered("b", bs)})

    def with_epilogue(self, epilogue: Epilogue, inputs: Sequence[Value], out_dtype: torch.dtype) -> "Site":
        """Raises InputError for a dtype that we lack."""
        out = Operand(dtypes.parse(out_dtype, tuple(dtypes.DTYPES)))
        signature = replace(self.signature, out=out, epilogue="" if epilogue.is_identity else str(epilogue))
        return replace(self, signature=signature, values={**self.values, **numbered("input", inputs)})

    def call(self, metas: Sequence[Tensor] | None = None, out: Tensor | None = None) -> Call | None:
        """For operands that are laid out as `metas`, or else as in the graph. None if only torch takes it."""
        metas = metas or resolve(self.operands, meta_of)
        problem = arrange(self.signature, metas, [] if out is None else [out]).problem()
        return Call(problem, _other_rows(value(self.a).shape[-2]), self.scalars) if problem else None


def read(node: Node) -> Site | None:
    """None for any other node, and for a GEMM that we do not take."""
    reader = READERS.get(node.target) if node.op == "call_function" else None
    if reader is None or not all(map(has_hints, (node, *node.all_input_nodes))):
        return None
    if dtypes.lookup(value(node).dtype) is None:
        return None
    site = reader(node, *node.args, **node.kwargs)
    if site is None or not all(meta_of(each).numel() for each in (node, site.a)):
        return None
    if any(value(each).device != value(node).device for each in node.all_input_nodes):
        return None
    (*_, m, _), b = value(site.a).shape, resolve(site.values["b0"], value).shape
    # Only M has a range of results. With `dynamic=True`, a weight that is passed as an argument has
    # symbolic sizes that seldom change; those of attention and of weight gradients really do.
    return site if all(map(is_static, b)) or (len(b) == 2 and not is_static(m)) else None


def _other_rows(m: Any) -> tuple[int, ...]:
    """The fewest M besides the hint whose results serve the whole range of a dynamic size."""
    if is_static(m):
        return ()
    bounds, step = m.node.shape_env.bound_sympy(m.node.expr), NEARBY**2
    fewest = int(max(bounds.lower, 2))
    most = int(bounds.upper) if bounds.upper <= _MOST_BOUNDED_ROWS else MOST_ROWS
    rows = [int(hint(m))]
    while math.ceil(rows[0] / NEARBY) > fewest:
        rows.insert(0, max(math.ceil(rows[0] / step), fewest))
    while rows[-1] * NEARBY < most:
        rows.append(min(rows[-1] * step, most))
    return tuple(count for count in rows if count != hint(m))


def _site(
    node: Node, values: Mapping[str, Node | None], scalars: tuple[float, ...] = (), **flat: Any
) -> Site:
    signature = Signature.of(out_dtype=dtypes.parse(value(node).dtype, tuple(dtypes.DTYPES)), **flat)
    return Site(node, signature, {name: x for name, x in values.items() if x}, scalars)


def _product(node: Node, a: Node, b: Node, out_dtype: torch.dtype | None = None) -> Site:
    return _site(node, {"a": a, "b0": b})


def _affine(node: Node, c: Node, a: Node, b: Node, *, beta: Any = 1, alpha: Any = 1) -> Site | None:
    """Spelled as `autogemm.addmm` spells it, so that they share results. A 0 hides NaN: torch does that."""
    if not all(isinstance(x, int | float) and x and math.isfinite(x) for x in (alpha, beta)):
        return None
    scalars = () if alpha == beta == 1 else (float(alpha), float(beta))
    epilogue = epilogue_of(kind_of(meta_of(c)), bool(scalars), None, None, False)
    return _site(node, {"a": a, "b0": b, "input0": c}, scalars, epilogue=epilogue)


def _scaled(
    node: Node,
    a: Node,
    b: Node,
    scale_a: Node,
    scale_b: Node,
    bias: Node | None = None,
    scale_result: Node | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Site | None:
    scaling = scaling_of(*map(meta_of, (a, b, scale_a, scale_b)))
    if scaling is None or scale_result is not None:
        return None
    values = {"a": a, "b0": b, "input0": bias, "scale_a": scale_a, "scale_b": scale_b}
    return _site(
        node, values, epilogue="acc + row0" if bias else "", scaling=scaling, fast_accum=use_fast_accum
    )


_V2_SCALINGS: dict[tuple[int, ...], str] = {
    (ScalingType.TensorWise.value, ScalingType.TensorWise.value): "tensor",
    (ScalingType.RowWise.value, ScalingType.RowWise.value): "row",
    (ScalingType.BlockWise1x128.value, ScalingType.BlockWise128x128.value): "block",
}


def _scaled_v2(
    node: Node,
    a: Node,
    b: Node,
    scale_a: list[Node],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Node],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Node | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Site | None:
    scaling = _V2_SCALINGS.get((*recipe_a, *recipe_b))
    if scaling is None or any((*swizzle_a, *swizzle_b)) or tuple(contraction_dim) not in ((), (1, 0)):
        return None
    site = _scaled(node, a, b, scale_a[0], scale_b[0], bias, use_fast_accum=use_fast_accum)
    return site if site and site.signature.scaling == scaling else None


def _grouped(
    node: Node,
    a: Node,
    b: Node,
    offs: Node | None = None,
    bias: Node | None = None,
    out_dtype: torch.dtype | None = None,
) -> Site | None:
    if offs is None or bias is not None or (value(a).dim(), value(b).dim()) != (2, 3):
        return None
    return _site(node, {"a": a, "b0": b, "offsets": offs}, op="grouped_mm")


READERS: dict[Any, Callable[..., Site | None]] = {
    aten.mm.default: _product,
    aten.mm.dtype: _product,
    aten.bmm.default: _product,
    aten.bmm.dtype: _product,
    aten._int_mm.default: _product,
    aten.addmm.default: _affine,
    aten.baddbmm.default: _affine,
    aten._scaled_mm.default: _scaled,
    aten._scaled_mm_v2.default: _scaled_v2,
    aten._grouped_mm.default: _grouped,
}
