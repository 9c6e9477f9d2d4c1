"""Our work on a graph before it is lowered: tune all its GEMMs together, and keep the fusions that win."""

import functools
from collections.abc import Sequence

import torch
from torch._inductor import config
from torch.fx import Graph
from torch.utils._python_dispatch import _disable_current_modes

from autogemm.device import Device
from autogemm.inductor import contest, sites, support, tuning
from autogemm.inductor.fusions import Finder, Fusion, Result
from autogemm.inductor.rewrite import Rewriter, is_sum_of_products
from autogemm.inductor.sites import Site
from autogemm.inductor.values import aten, same, value


def optimize(graph: Graph) -> None:
    with support.or_stock("work on a graph"), _disable_current_modes():
        gemms = [node for node in graph.nodes if node.target in sites.READERS or is_sum_of_products(node)]
        for where in dict.fromkeys(value(node).device for node in gemms):
            if device := support.served_device(where):
                with Rewriter(graph) as rewriter:
                    for node in gemms:
                        if is_sum_of_products(node) and value(node).device == where:
                            rewriter.split_sum_of_products(node)
                with Rewriter(graph) as rewriter:
                    _optimize(graph, where, device, rewriter)


def _optimize(graph: Graph, where: torch.device, device: Device, rewriter: Rewriter) -> None:
    products = [site for site in map(sites.read, graph.nodes) if site and value(site.node).device == where]
    calls = {site.node: call for site in products if (call := site.call())}
    products = [site for site in products if site.node in calls]
    fusions = []
    if config.epilogue_fusion and not config.emulate_precision_casts:
        with support.or_stock("look for fusions"):
            fusions = Finder(graph, products, functools.partial(contest.is_promising, device=device)).find()
    tuning.tune_missing([call.problem for call in (*calls.values(), *(x.call for x in fusions))], device)

    fused = {site.node for fusion in fusions for site in fusion.products}
    singles = [
        Fusion(site, calls[site.node], (site,), {site.node: Result()}, frozenset([site.node]))
        for site in products
        if site.node not in fused and _may_reduce([site], device)
    ]
    # All are raced before any is applied, while each still refers to the graph that it was found in.
    verdicts = []
    for fusion in (*fusions, *singles):
        with support.or_stock("race a fusion"):
            verdicts.append((fusion, contest.winner(fusion, device, _may_reduce(fusion.products, device))))
    for fusion, verdict in verdicts:
        if verdict == contest.FUSED:
            rewriter.fuse(fusion)
            calls[fusion.site.node] = fusion.call
        for site in fusion.products:
            if verdict == contest.REDUCTION:
                rewriter.to_reduction(site.node)
            if verdict != contest.UNFUSED and calls[site.node] is not fusion.call:
                del calls[site.node]
    # Where M is dynamic, only what has won is worth tuning for the rest of its range.
    tuning.tune_missing([problem for call in calls.values() for problem in call.problems[1:]], device)


def _may_reduce(products: Sequence[Site], device: Device) -> bool:
    """Whether stock Inductor would have made reductions of these."""
    return (
        config.coordinate_descent_tuning
        and device.kind != "cpu"
        and all(site.node.target is aten.mm.default and same(value(site.a).shape[0], 1) for site in products)
    )
