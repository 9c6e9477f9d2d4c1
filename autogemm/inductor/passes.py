"""Our work on a graph before it is lowered: tune all its GEMMs together, and keep the fusions that win."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch._inductor import config
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.utils._python_dispatch import _disable_current_modes

from autogemm import settings
from autogemm.cache.races import FUSED, UNFUSED
from autogemm.device import Device
from autogemm.inductor import guessing, tuning
from autogemm.inductor.caching import or_stock
from autogemm.inductor.codegen.call import Call
from autogemm.inductor.codegen.lowering import planned_gemm
from autogemm.inductor.graph import angles, checkpoints, normed_loads, row_scales, sites, vectors
from autogemm.inductor.graph.fusions import Finder, Fusion
from autogemm.inductor.graph.rewrite import Rewriter, is_sum_of_products
from autogemm.inductor.graph.sites import Site
from autogemm.inductor.select import contest, in_context
from autogemm.inductor.values import RESHAPES, aten, has_one_stream, same, value
from autogemm.log import or_torch
from autogemm.problem.span import Span
from autogemm.runtime import invariance, serving
from autogemm.tuning import awaited


def optimize(graph: Graph) -> None:
    is_invariant = settings.batch_invariant()
    guard = contextlib.nullcontext() if is_invariant else or_stock("work on a graph")
    with guard, _disable_current_modes():
        for where, device, gemms in _by_device(graph):
            _prepare(graph, gemms, device)
            if not is_invariant and _may_extend(graph):
                _extend_epilogues(graph, where, device)
            (_make_invariant if is_invariant else _optimize)(graph, where, device)
            with Rewriter(graph) as rewriter:
                for node in () if is_invariant else angles.find(graph, where):
                    rewriter.store(node)
        with Rewriter(graph) as rewriter:
            for cats in vectors.find(graph) if has_one_stream(graph) else ():
                rewriter.join(cats)


def build_ahead(graph: Graph) -> None:
    """Starts the builds that `optimize` will likely ask for, given a graph before Inductor's passes."""
    inputs = map(value, graph.find_nodes(op="placeholder"))
    if any(isinstance(x, torch.SymInt) for x in inputs):  # mostly a recompile, which waits for nothing
        return
    with or_torch("tune"), _disable_current_modes():
        graph = copy.deepcopy(graph)
        for view in [node for node in graph.nodes if node.target in RESHAPES]:
            view.target = aten.reshape.default  # as those passes will leave it
        for where, device, _ in _by_device(graph):
            awaited.build_ahead(_Findings(graph, where, device).jobs, device, tuning.hurries())


def _by_device(graph: Graph) -> Iterator[tuple[torch.device, Device, list[Node]]]:
    gemms = [node for node in graph.nodes if node.target in sites.READERS or is_sum_of_products(node)]
    for where in dict.fromkeys(value(node).device for node in gemms):
        if device := tuning.served_device(where):
            yield where, device, [node for node in gemms if value(node).device == where]


def _prepare(graph: Graph, gemms: Sequence[Node], device: Device) -> None:
    """Uncovers hidden GEMMs, and makes those reductions of stock Inductor's that we do not race.

    They are small, and gain most by fusing with their neighbours, which no race would show.
    """
    with Rewriter(graph) as rewriter:
        for node in gemms:
            if is_sum_of_products(node):
                rewriter.split_sum_of_products(node)
            elif _is_stock_reduction(node, device):
                site = sites.read(node)
                has_one_row = node.target is aten.mm.default and not same(value(node).shape[-1], 1)
                if not (has_one_row and site and site.call()):
                    rewriter.to_reduction(node)


class _Findings:
    """A graph's GEMMs on one device, the fusions among them, and what must be tuned to decide on those."""

    def __init__(self, graph: Graph, where: torch.device, device: Device) -> None:
        read = [site for site in map(sites.read, graph.nodes) if site and value(site.node).device == where]
        self.calls = {site.node: call for site in read if (call := site.call())}
        self.products = [site for site in read if site.node in self.calls]
        self.fusions: list[Fusion] = []
        if contest.may_fuse(graph):
            with or_stock("look for fusions"):
                is_promising = functools.partial(contest.is_promising, device=device)
                self.fusions = Finder(graph, self.products, is_promising).find()
        self.recalled = {id(x): verdict for x in self.fusions if (verdict := contest.recalled(x, device))}
        self.new = [fusion for fusion in self.fusions if id(fusion) not in self.recalled]
        self.plain = self._outside(self.fusions)
        self.jobs = [job for site in self.plain for job in self.calls[site.node].to_tune(device)]
        self.jobs += [Span.exactly(call.problem) for fusion in self.new for call in contest.to_tune(fusion)]

    def apply(self, graph: Graph, verdicts: Sequence[tuple[Fusion, str]]) -> list[Call]:
        """Rewrites the graph as its races have ended, and gives the calls that it then has."""
        changes = [(fusion, verdict) for fusion, verdict in verdicts if verdict != UNFUSED]
        plain = self._outside([fusion for fusion, _ in changes])
        with Rewriter(graph) as rewriter:
            for fusion, verdict in changes:
                if verdict == FUSED:
                    rewriter.fuse(replace(fusion, call=replace(fusion.call, race=contest.name_of(fusion))))
                else:
                    for site in fusion.products:
                        rewriter.to_reduction(site.node)
            for site in plain:
                if site.is_direct:
                    rewriter.fuse(Fusion.alone(site, self.calls[site.node]))
        return [*(self.calls[x.node] for x in plain), *(x.call for x, verdict in changes if verdict == FUSED)]

    def _outside(self, fusions: Sequence[Fusion]) -> list[Site]:
        replaced = {site.node for fusion in fusions for site in fusion.products}
        return [site for site in self.products if site.node not in replaced]


def _may_extend(graph: Graph) -> bool:
    """Extended fusions gain a few percent with many rows. A server's graphs spend their time on few."""
    return not tuning.hurries() and not serving.server and contest.may_fuse(graph)


def _extend_epilogues(graph: Graph, where: torch.device, device: Device) -> None:
    """Comes first, so that the usual fusions can take the GEMMs that lose here."""
    with or_stock("look for fusions"):
        products = [
            site for site in _sites(graph, where) if site.node.target is not planned_gemm and site.call()
        ]
        is_promising = functools.partial(contest.is_promising, device=device)
        found = Finder(graph, products, is_promising, extended=True).find()
        if extended := [fusion for fusion in found if fusion.call.is_extended]:
            usual = {
                site.node: x for x in Finder(graph, products, is_promising).find() for site in x.products
            }
            in_context.apply_winners(graph, [in_context.Proposal.against(x, usual) for x in extended], device)


def _share_out_norms(graph: Graph, where: torch.device, device: Device) -> None:
    with or_stock("look for fusions"):
        found = [
            x for x in row_scales.find(graph, _sites(graph, where)) if contest.is_promising(x[0], device)
        ]
        if found:
            in_context.apply_winners(graph, list(map(in_context.Proposal, found)), device)


def _sites(graph: Graph, where: torch.device) -> list[Site]:
    """With the calls that fusions have made."""
    read = (sites.of_fused(x) if x.target is planned_gemm else sites.read(x) for x in graph.nodes)
    return [site for site in read if site and value(site.a).device == where]


def _optimize(graph: Graph, where: torch.device, device: Device) -> None:
    found = _Findings(graph, where, device)
    open_races = [fusion for fusion in found.new if not contest.is_favourite(fusion)]
    if guessing.may_begin() and tuning.start(
        found.jobs, device, lambda: contest.rehearse(open_races, device)
    ):
        twin = copy.deepcopy(graph)
        found.apply(graph, [(x, found.recalled.get(id(x), FUSED)) for x in found.fusions])
        guessing.holds_if(functools.partial(_comes_to, _outline(graph), twin, V.fake_mode, where, device))
        return
    tuning.tune_missing(found.jobs, device, lambda: contest.rehearse(found.new, device))
    singles = [
        Fusion.alone(x, found.calls[x.node]) for x in found.plain if _is_stock_reduction(x.node, device)
    ]
    # All are raced before any is applied, while each still refers to the graph that it was found in.
    verdicts = []
    for fusion in (*found.fusions, *singles):
        with or_stock("race a fusion"):
            may_reduce = all(_is_stock_reduction(site.node, device) for site in fusion.products)
            verdict = found.recalled.get(id(fusion)) or contest.winner(fusion, device, may_reduce)
            verdicts.append((fusion, verdict))
    # Only what has won is worth a whole range.
    kept = found.apply(graph, verdicts)
    tuning.tune_missing([job for call in kept for job in call.to_tune(device)], device)
    if _may_extend(graph):
        _share_out_norms(graph, where, device)
    if contest.may_fuse(graph):
        _fuse_norms(graph, where, device)
    if tuning.defers_tables(device):
        awaited.start_if_idle([call.table for call in kept if call.dynamic], device, tuning.seconds_left())


def _comes_to(
    guessed: list[object], graph: Graph, fake_mode: FakeTensorMode, where: torch.device, device: Device
) -> bool:
    """Waits for the tuner, and tells whether the races make of this graph what was guessed."""
    with V.set_fake_mode(fake_mode), _disable_current_modes():
        tuning.finish(device)
        _optimize(graph, where, device)
    return _outline(graph) == guessed


def _outline(graph: Graph) -> list[object]:
    return [node.args[1] if node.target is planned_gemm else node.target for node in graph.nodes]


def _make_invariant(graph: Graph, where: torch.device, device: Device) -> None:
    """Every GEMM becomes a call of ours. None is fused, since what can be fused depends on M."""
    fusions = []
    for node in graph.nodes:
        if node.target in sites.READERS and value(node).device == where:
            if (site := sites.read(node)) and (call := site.call()):
                fusions.append(Fusion.alone(site, call))
            elif node.target is not sites.OWN and not any(
                same(size, 0) for x in (node, *node.all_input_nodes) for size in value(x).shape
            ):
                raise invariance.broken(
                    f"no kernel takes {node.target} with these dtypes, or with so many dynamic sizes",
                    "compile with static sizes",
                )
    tuning.tune_missing([job for fusion in fusions for job in fusion.call.to_tune(device)], device)
    with Rewriter(graph) as rewriter:
        for fusion in fusions:
            rewriter.fuse(fusion)


def _fuse_norms(graph: Graph, where: torch.device, device: Device) -> None:
    recomputed = checkpoints.recomputed(graph)
    fusions = [x for x in map(normed_loads.find, _sites(graph, where)) if x and not x.nodes & recomputed]
    tuning.tune_missing([Span.exactly(fusion.call.problem) for fusion in fusions], device)
    with Rewriter(graph) as rewriter:
        for fusion in fusions:
            with or_stock("race a fusion"):
                if contest.norm_wins(fusion, device):
                    rewriter.fuse(fusion)


def _is_stock_reduction(node: Node, device: Device) -> bool:
    """Whether Inductor would have decomposed this GEMM, had our options not put that off."""
    return (
        config.coordinate_descent_tuning
        and device.kind != "cpu"
        and node.target in (aten.mm.default, aten.bmm.default)
        and any(same(size, 1) for size in value(node).shape[-2:])
    )
