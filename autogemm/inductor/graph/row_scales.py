"""Finds an RMSNorm between GEMMs, and shares it out among their epilogues.

A row's scale commutes with a product. So the GEMM before writes its rows times the norm's weight, with the
mean of their squares, and each GEMM after scales its own sums. No kernel is left between them.
"""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from autogemm.epilogue import ACC, UP, Epilogue, Input, call
from autogemm.errors import InputError
from autogemm.inductor.graph import checkpoints, norms
from autogemm.inductor.graph.chains import Seed, Tracer, Uses, laid_out, tidy
from autogemm.inductor.graph.fusions import Fusion, fusion_of, mutates
from autogemm.inductor.graph.sites import Placement, Site
from autogemm.inductor.values import (
    CAST,
    RESHAPES,
    Lazy,
    Order,
    aten,
    has_hints,
    hint,
    is_static,
    meta_of,
    same,
    sources,
    value,
)

_DTYPES = (torch.bfloat16, torch.float32)  # fp16 lacks the range for rows that are not yet scaled
_MOST_STEPS = 8  # from a product to the residual stream


def find(graph: Graph, sites: Sequence[Site]) -> list[list[Fusion]]:
    """For each norm: the GEMM before it, and then those after. `sites` include calls of ours."""
    readers: defaultdict[Node, list[Site]] = defaultdict(list)
    for site in sites:
        readers[norms.bare(site.a)].append(site)
    found = [(norm, after) for node, after in readers.items() if (norm := _norm_for(node, after))]
    if not found:
        return []
    order, groups, taken = Order(graph), [], checkpoints.recomputed(graph)
    uses, mutations = Uses(order), [place for node, place in order.items() if mutates(node)]
    makers = {node: site for site in sites for node in site.results}
    for norm, after in found:
        with contextlib.suppress(InputError, norms.Mismatch):
            fusions = _shared_out(norm, _up_to(norm.x, makers, order, uses), after)
            nodes = {node for fusion in fusions for node in fusion.nodes}
            first, last = min(map(order.__getitem__, nodes)), max(map(order.__getitem__, nodes))
            if nodes.isdisjoint(taken) and not any(first < place < last for place in mutations):
                taken |= nodes
                groups.append(fusions)
    # The GEMM before now waits for the norm's weight, which may itself follow from such a GEMM.
    stuck = order.deadlocked({before.site.node: sources(before.site.operands) for before, *_ in groups})
    return [fusions for fusions in groups if fusions[0].site.node not in stuck]


def _norm_for(node: Node, readers: Sequence[Site]) -> norms.Norm | None:
    """The RMSNorm that gives this node, if it is nothing but the A of these GEMMs."""
    for site in readers:
        a, others = value(site.a), sources([x for name, x in site.values.items() if name != "a"])
        is_plain = a.dim() == 2 and is_static(a.shape[1]) and meta_of(site.a).is_contiguous()
        if not (is_plain and a.dtype in _DTYPES and a.dtype == value(readers[0].a).dtype):
            return None
        if site.signature.features & {"grouped", "low rank", "norm"} or any(
            has_hints(x) and norms.bare(x) is node for x in others
        ):
            return None
    norm = norms.match(node) if _readers_of(node) == {site.node for site in readers} else None
    return norm if norm and len(norm.factors) == 1 else None


def _readers_of(node: Node) -> set[Node]:
    """Seen through reshapes and casts."""
    return {
        x for user in node.users for x in (_readers_of(user) if user.target in (CAST, *RESHAPES) else [user])
    }


def _up_to(x: Node, makers: Mapping[Node, Site], order: Order, uses: Uses) -> Fusion:
    """The GEMM that has just `x` as its output, with the steps that lead there."""
    near = {x}
    for _ in range(_MOST_STEPS):
        near |= {each for node in near if node not in makers for each in node.all_input_nodes}
    last = max((node for node in near if node in makers), key=order.__getitem__, default=None)
    site = makers.get(last)  # type: ignore[arg-type]
    if not (site and site.takes_an_epilogue and len(site.signature.having("out")) == 1):
        raise norms.Mismatch
    if last is x and (its_call := site.call()):
        return Fusion.alone(site, its_call)
    for chain in Tracer([Seed(site, site, site.node)], order, uses, ()).chains() if last is site.node else ():
        is_just_x = x in chain.results and len(chain.epilogue.outputs) == 1
        if is_just_x and (fusion := fusion_of(site, tidy(chain), (site,))):
            return fusion
    raise norms.Mismatch


def _shared_out(norm: norms.Norm, before: Fusion, after: Sequence[Site]) -> list[Fusion]:
    site, a = before.site, value(after[0].a)
    has_its_rows = value(site.a).dim() == 2 and same(value(site.a).shape[0], a.shape[0])
    if not has_its_rows or site.signature.grouped or site.out_dtype not in _DTYPES:
        raise norms.Mismatch
    # The rows times the weight are no value of the graph. This stands for them until the fusions are applied.
    weighted = Graph().placeholder("weighted")
    weighted.meta["val"] = a

    (x,), inputs = site.signature.expression.outputs, site.having("input")
    is_kept = any(_readers_of(node) - before.nodes - norm.nodes for node in before.results)
    outputs = [(x * Input("row", len(inputs)), a.dtype), *[(x, site.out_dtype)] * is_kept]
    epilogue, dtype, places = laid_out(outputs)
    epilogue = Epilogue((*epilogue.outputs, call("row_sum", x * x * (1 / hint(a.shape[1])))))
    results = {node: at._replace(output=places[1]) for node, at in before.results.items() if is_kept}
    results |= {weighted: Placement(places[0]), norm.spread: Placement(len(outputs), _shape_of(norm))}
    site = site.with_epilogue(epilogue, (*inputs, norm.factors[0]), dtype)
    nodes = before.nodes | norm.nodes
    return [
        _fusion(site, before.products, results, nodes),
        *(_scaled(each, weighted, norm) for each in after),
    ]


def _shape_of(norm: norms.Norm) -> Sequence[object]:
    """Of its means. If several sizes are dynamic, each must be an input of the graph."""
    shape = value(norm.spread).shape
    sizes = [int(hint(size)) if is_static(size) else -1 for size in shape]
    if sizes.count(-1) < 2:
        return sizes
    symbols = {str(value(x)): x for x in norm.spread.graph.find_nodes(op="placeholder")}
    if not all(is_static(size) or str(size) in symbols for size in shape):
        raise norms.Mismatch
    return [int(hint(size)) if is_static(size) else symbols[str(size)] for size in shape]


def _scaled(site: Site, weighted: Node, norm: norms.Norm) -> Fusion:
    inputs = site.having("input")
    scale = call("rsqrt", Input("col", len(inputs)) + norm.eps)
    epilogue = site.signature.expression.rewrite(lambda node: node * scale if node in (ACC, UP) else node)
    means = Lazy(aten.reshape.default, norm.spread, (-1, 1))
    scaled = replace(site, values={**site.values, "a": weighted})
    scaled = scaled.with_epilogue(epilogue, (*inputs, means), site.out_dtype)
    return _fusion(scaled, (site,), site.results, frozenset({site.node, *site.results}))


def _fusion(
    site: Site, products: tuple[Site, ...], results: Mapping[Node, Placement], nodes: frozenset[Node]
) -> Fusion:
    if (its_call := site.call()) is None:
        raise norms.Mismatch
    return Fusion(site, its_call, products, results, nodes)
