"""Finds where a shallow product is added to a GEMM's, as a LoRA adapter's is in both passes.

Its chain is traced as a gated pair's would be, with the shallow product as `up`, and then folded into `acc`.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch.fx import Node

from autogemm.epilogue import ACC, UP, Apply, Const, Epilogue, Expr, Scalar
from autogemm.inductor.graph.chains import Seed
from autogemm.inductor.graph.columns import regroups_rows
from autogemm.inductor.graph.sites import Site
from autogemm.inductor.values import Lazy, aten, has_hints, is_static, value
from autogemm.problem.rules import MAX_LOW_RANK
from autogemm.problem.signature import numbered

_HOLE = Scalar(-1)


def pairs(linears: Sequence[Site]) -> Iterator[tuple[Site, Site]]:
    """Each shallow GEMM, after the deep ones with its output's shape that come just before and after it."""
    alike = defaultdict(list)
    for site in linears:
        if not (site.signature.b.packing or site.signature.grouped) and is_static(_depth(site)):
            alike[str(tuple(value(site.node).shape)), site.out_dtype, value(site.a).dtype].append(site)
    for group in alike.values():
        for place, shallow in enumerate(group):
            if _depth(shallow) <= MAX_LOW_RANK and not shallow.signature.epilogue:
                neighbours = *group[:place][-1:], *group[place + 1 : place + 2]
                yield from ((deep, shallow) for deep in neighbours if _depth(deep) >= 2 * _depth(shallow))


def seed_of(shallow: Site) -> tuple[Seed, list[Node]]:
    """With `dynamic=True` an adapter's scale is a tensor, on the CPU. It then goes into the weight.

    Also gives the nodes before the seed's.
    """
    path, shape = [shallow.node], None
    while len(path[-1].users) == 1 and value(shallow.a).dtype != torch.float16:  # which may lack the range
        (user,) = path[-1].users
        if user.target is aten.mul.Tensor and (scale := _scalar_in(user, path[-1])):
            weight = Lazy(aten.mul.Tensor, shallow.values["b0"], scale)
            return Seed(shallow, replace(shallow, values={**shallow.values, "b0": weight}), user, shape), path
        if not regroups_rows(user):
            break
        path, shape = [*path, user], cast(Sequence[Any], user.args[1])
    return Seed(shallow, shallow, shallow.node), []


def folded(epilogue: Epilogue) -> tuple[Epilogue, float] | None:
    """With `acc` in place of `acc + up * scale`, and that scale. None if it uses either in another way."""
    for total in epilogue.outputs[0].nodes:
        terms = _terms(total)
        scales = [scale for term in terms if (scale := _scale_of_up(term)) is not None]
        rest = [term for term in terms if term != ACC and _scale_of_up(term) is None]
        if len(scales) == terms.count(ACC) == 1:
            others = (*rest, *_with(epilogue, total, _HOLE).outputs)
            if any(product in other.nodes for other in others for product in (ACC, UP)):
                return None
            return _with(epilogue, total, functools.reduce(operator.add, rest, ACC)), scales[0]
    return None


def joined(deep: Site, shallow: Site, scale: float) -> Site:
    """The scale enlarges the weight or shrinks the rows, since fp16 may lack the range for the converse."""
    factors = [shallow.values["a"], shallow.values["b0"]]
    if scale != 1:
        factors[abs(scale) > 1] = Lazy(aten.mul.Tensor, factors[abs(scale) > 1], scale)
    signature = replace(deep.signature, low_rank=int(_depth(shallow)))
    return replace(deep, signature=signature, values={**deep.values, **numbered("factor", factors)})


def _scalar_in(product: Node, tensor: Node) -> Node | None:
    others = (x for x in product.all_input_nodes if x is not tensor and has_hints(x))
    return next((x for x in others if value(x).dim() == 0 and value(x).is_floating_point()), None)


def _depth(site: Site) -> int:
    return value(site.a).shape[-1]  # type: ignore[no-any-return]


def _terms(node: Expr) -> list[Expr]:
    is_sum = isinstance(node, Apply) and node.op == "add"
    return [term for arg in node.args for term in _terms(arg)] if is_sum else [node]


def _scale_of_up(term: Expr) -> float | None:
    match term:
        case Apply("mul", (Const(scale), other) | (other, Const(scale))) if other == UP:
            return scale
    return 1 if term == UP else None


def _with(epilogue: Epilogue, old: Expr, new: Expr) -> Epilogue:
    return epilogue.rewrite(lambda node: new if node is old else node)
