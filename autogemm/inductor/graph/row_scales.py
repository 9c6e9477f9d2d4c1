"""Finds an RMSNorm between GEMMs, and shares it out among their epilogues.

A row's scale commutes with a product. So the GEMM before writes its rows times the norm's weight, with the
mean of their squares, and each GEMM after scales its own sums. No kernel is left between them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from autogemm.epilogue import ACC, UP, Input, call
from autogemm.errors import InputError
from autogemm.inductor.graph import norms
from autogemm.inductor.graph.chains import Seed, Tracer, Uses, laid_out, tidy
from autogemm.inductor.graph.fusions import Fusion, fusion_of, mutates
from autogemm.inductor.graph.sites import Placement, Site
from autogemm.inductor.values import CAST, RESHAPES, Lazy, Order, aten, hint, is_static, meta_of, same, value

_DTYPES = (torch.bfloat16, torch.float32)  # fp16 lacks the range for rows that are not yet scaled
_MOST_STEPS = 8  # from a product to the residual stream


def find(graph: Graph, sites: Sequence[Site]) -> Iterator[list[Fusion]]:
    """For each norm: the GEMM before it, and then those after. `sites` include calls of ours."""
    readers: defaultdict[Node, list[Site]] = defaultdict(list)
    for site in sites:
        readers[norms.bare(site.a)].append(site)
    found = [(norm, after) for node, after in readers.items() if (norm := _norm_for(node, after))]
    if not found:
        return
    order = Order(graph)
    uses, taken = Uses(order), set[Node]()
    alone = [Fusion.alone(site, its_call) for site in sites if (its_call := site.call())]
    makers = {node: fusion for fusion in alone for node in fusion.results}
    mutations = [place for node, place in order.items() if mutates(node)]
    for norm, after in found:
        if not (before := _up_to(norm.x, makers, order, uses)):
            continue
        if order.may_depend(norm.factors[0], [before.site.node]):
            continue
        try:
            fusions = [_measuring(before, norm, after), *(_scaled(site, norm) for site in after)]
        except (InputError, norms.Mismatch):
            continue
        nodes = {node for fusion in fusions for node in fusion.nodes}
        first, last = min(map(order.__getitem__, nodes)), max(map(order.__getitem__, nodes))
        if nodes.isdisjoint(taken) and not any(first < place < last for place in mutations):
            taken |= nodes
            yield fusions


def _norm_for(node: Node, readers: Sequence[Site]) -> norms.Norm | None:
    """The RMSNorm that gives this node, if it is nothing but the A of these GEMMs."""
    for site in readers:
        a, others = value(site.a), (x for name, x in site.values.items() if name != "a")
        is_plain = (
            a.dim() == 2 and a.dtype in _DTYPES and is_static(a.shape[1]) and meta_of(site.a).is_contiguous()
        )
        is_alike = a.dtype == value(readers[0].a).dtype and site.a not in others
        if not (is_plain and is_alike) or site.signature.features & {"grouped", "low rank", "norm"}:
            return None
    norm = norms.match(node) if _readers_of(node) == {site.node for site in readers} else None
    return norm if norm and len(norm.factors) == 1 else None


def _readers_of(node: Node) -> set[Node]:
    """Seen through reshapes and casts."""
    return {
        x for user in node.users for x in (_readers_of(user) if user.target in (CAST, *RESHAPES) else [user])
    }


def _up_to(x: Node, makers: Mapping[Node, Fusion], order: Order, uses: Uses) -> Fusion | None:
    """The GEMM that has just `x` as its output, with the steps that lead there."""
    if x in makers:
        return makers[x] if len(makers[x].site.signature.having("out")) == 1 else None
    near = {x}
    for _ in range(_MOST_STEPS):
        near |= {each for node in near if node not in makers for each in node.all_input_nodes}
    last = max((node for node in near if node in makers), key=order.__getitem__, default=None)
    if last is None or last is not (site := makers[last].site).node or not site.takes_an_epilogue:
        return None
    for chain in Tracer([Seed(site, site, site.node)], order, uses, ()).chains():
        if x in chain.results and len(chain.epilogue.outputs) == 1:
            return fusion_of(site, tidy(chain), (site,))
    return None


def _measuring(before: Fusion, norm: norms.Norm, after: Sequence[Site]) -> Fusion:
    """The GEMMs after it get its first output in place of their A, which no other node reads."""
    site, a = before.site, value(after[0].a)
    if (
        not site.takes_an_epilogue
        or site.signature.grouped
        or value(site.a).dim() != 2
        or not same(value(site.a).shape[0], a.shape[0])
    ):
        raise norms.Mismatch
    (x,), inputs = site.signature.expression.outputs, site.having("input")
    outputs = [(x * Input("row", len(inputs)), a.dtype)]
    is_kept = any(_readers_of(node) - before.nodes - norm.nodes for node in before.results)
    epilogue, dtype, places = laid_out(outputs + [(x, site.out_dtype)] * is_kept)
    mean = call("row_sum", x * x * (1 / hint(a.shape[1])))
    epilogue = replace(epilogue, outputs=(*epilogue.outputs, mean))
    results = {node: at._replace(output=places[1]) for node, at in before.results.items() if is_kept}
    results |= {each.a: Placement(places[0]) for each in after}
    results[norm.spread] = Placement(len(epilogue.outputs) - 1, _shape_of(norm))
    site = site.with_epilogue(epilogue, (*inputs, norm.factors[0]), dtype)
    return _fusion(site, before.products, results, before.nodes | norm.nodes | set(results))


def _shape_of(norm: norms.Norm) -> Sequence[object]:
    """Of its means. Any dynamic size but one is a node of the graph, which some reshape of the rows has."""
    shape = value(norm.spread).shape
    sizes = [int(hint(size)) if is_static(size) else -1 for size in shape]
    if sizes.count(-1) < 2:
        return sizes
    symbols = {str(value(x)): x for x in norm.spread.graph.find_nodes(op="placeholder")}
    if not all(is_static(size) or str(size) in symbols for size in shape):
        raise norms.Mismatch
    return [int(hint(size)) if is_static(size) else symbols[str(size)] for size in shape]


def _scaled(site: Site, norm: norms.Norm) -> Fusion:
    inputs = site.having("input")
    scale = call("rsqrt", Input("col", len(inputs)) + norm.eps)
    epilogue = site.signature.expression.rewrite(lambda node: node * scale if node in (ACC, UP) else node)
    means = Lazy(aten.reshape.default, norm.spread, (-1, 1))
    scaled = site.with_epilogue(epilogue, (*inputs, means), site.out_dtype)
    return _fusion(scaled, (site,), site.results, frozenset({site.node, *site.results}))


def _fusion(
    site: Site, products: tuple[Site, ...], results: Mapping[Node, Placement], nodes: frozenset[Node]
) -> Fusion:
    if (its_call := site.call()) is None:
        raise norms.Mismatch
    return Fusion(site, its_call, products, results, nodes)
