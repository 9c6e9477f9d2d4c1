"""Races extended fusions together with the code around them.

They move work between kernels, and Inductor then fuses what is left in another way. So each side of the race
is a whole region of the graph, as Inductor compiles it.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch.fx import Graph, GraphModule, Node

from autogemm import settings
from autogemm.cache import store
from autogemm.cache.races import FUSED, UNFUSED, Times
from autogemm.device import Device
from autogemm.inductor import tuning, values
from autogemm.inductor.caching import or_stock
from autogemm.inductor.codegen.call import Call
from autogemm.inductor.graph.fusions import Fusion
from autogemm.inductor.graph.regions import Excerpt, Region
from autogemm.inductor.graph.rewrite import Rewriter
from autogemm.inductor.select import contest, race, report, standalone
from autogemm.kernel import digest
from autogemm.problem.span import Span, varying_sizes
from autogemm.runtime.ranges import stored_result
from autogemm.tuning.timer import Contender

_USUAL = "fused as usual"


@dataclass(frozen=True)
class Proposal:
    """Fusions that stand or fall together, the first of them extended. `usual` ones would be tried next."""

    fusions: Sequence[Fusion]
    usual: Sequence[Fusion] = ()

    @classmethod
    def against(cls, fusion: Fusion, usual: Mapping[Node, Fusion]) -> "Proposal":
        """`usual` has the fusion that would take each GEMM."""
        rivals = {id(x): x for site in fusion.products if (x := usual.get(site.node))}
        return cls([fusion], list(rivals.values()))

    @functools.cached_property
    def sides(self) -> dict[str, list[Fusion]]:
        """Each has a call of ours for every GEMM that any of them touches."""
        sites = {site.node: site for fusion in (*self.fusions, *self.usual) for site in fusion.products}
        alone = {node: Fusion.alone(site, call) for node, site in sites.items() if (call := site.call())}

        def completed(fusions: Sequence[Fusion]) -> list[Fusion]:
            replaced = {site.node for fusion in fusions for site in fusion.products}
            return [*fusions, *(fusion for node, fusion in alone.items() if node not in replaced)]

        sides = {FUSED: self.fusions, UNFUSED: ()} | ({_USUAL: self.usual} if self.usual else {})
        return {name: completed(fusions) for name, fusions in sides.items()}

    @property
    def calls(self) -> list[Call]:
        return [fusion.call for side in self.sides.values() for fusion in side]

    @property
    def at_any_size(self) -> str:
        return digest(_USUAL, [store.series(x.problem, varying_sizes(x.problem)[0]) for x in self.calls])

    @property
    def is_dynamic(self) -> bool:
        return self.fusions[0].call.dynamic is not None


def apply_winners(graph: Graph, proposals: Sequence[Proposal], device: Device) -> None:
    """As for any fusion, a dynamic size takes the verdict of the first race."""
    if settings.mode() != "tune":  # which races nothing, and should record nothing for a race
        proposals = [x for x in proposals if race.recall(device, x.at_any_size)]
    new = [x for x in proposals if not (x.is_dynamic and race.recall(device, x.at_any_size))]
    tuning.tune_missing([Span.exactly(call.problem) for x in new for call in x.calls], device)
    order, won = values.Order(graph), []
    for proposal in proposals:
        with or_stock("race a fusion"):
            if name := _race_won(proposal, order, device):
                won += [replace(x, call=replace(x.call, race=name)) for x in proposal.fusions]
    with Rewriter(graph) as rewriter:
        for fusion in won:
            rewriter.fuse(fusion)
    tuning.tune_missing([job for fusion in won for job in fusion.call.to_tune(device)], device)


def _race_won(proposal: Proposal, order: values.Order, device: Device) -> str | None:
    """What its times are stored as, if it beats every other side."""
    first, name = proposal.fusions[0], proposal.at_any_size
    times = race.recall(device, name) if proposal.is_dynamic else None
    if not times:
        results = [stored_result(call.problem, device) for call in proposal.calls]
        if not all(x and x.is_decided for x in results) or (results[0] and results[0].winner.is_torch):
            return None
        region = Region([*proposal.fusions, *proposal.usual], order)
        excerpts = {side: region.excerpt(fusions) for side, fusions in proposal.sides.items()}
        key, overlaps = [x.outline for x in excerpts.values()], values.overlaps(first.site.node.graph)
        enter = functools.partial(_enter, excerpts, overlaps)
        if not (times := race.race(first.call.problem, device, (key, overlaps), enter)):
            return None
        race.remember(first.call.problem, device, name, times)
        name = name if proposal.is_dynamic else race.name_of(first.call.problem, (key, overlaps))
        report.log(first.site.node, first.call.problem, min(times, key=times.__getitem__), times)
    return name if _beats_the_rest(times) else None


def _beats_the_rest(times: Times) -> bool:
    rest = min(time for name, time in times.items() if name != FUSED)
    return contest.fused_or_not({FUSED: times[FUSED], UNFUSED: rest}) == FUSED


def _enter(
    excerpts: Mapping[str, Excerpt], overlaps: bool, random: race.RandomTensors
) -> dict[str, Contender]:
    sources = list(dict.fromkeys(source for each in excerpts.values() for source in each.given))
    metas = values.resolve(sources, values.meta_of)
    copies = [dict(zip(sources, tensors, strict=True)) for tensors in random.like(metas)]

    def contender(excerpt: Excerpt) -> Contender:
        arguments = [[tensors[source] for source in excerpt.given] for tensors in copies]
        function = standalone.compiled(GraphModule({}, excerpt.graph), arguments[0], overlaps)
        return lambda copy: function(arguments[copy])

    return {name: contender(excerpt) for name, excerpt in excerpts.items()}
