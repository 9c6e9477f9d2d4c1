"""Races a fusion against the code that it would replace."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch._inductor import config
from torch.fx import Graph, Node, map_arg

from autogemm import families
from autogemm.cache import lookup, store
from autogemm.cache.races import FUSED, REDUCTION, UNFUSED, Times
from autogemm.device import Device
from autogemm.inductor import tuning, values
from autogemm.inductor.codegen.call import Call, Runner
from autogemm.inductor.graph.fusions import Fusion
from autogemm.inductor.graph.sites import Site
from autogemm.inductor.select import race, report, standalone
from autogemm.kernel import digest
from autogemm.log import or_torch
from autogemm.problem.span import varying_sizes
from autogemm.runtime.dispatch import LaunchOrder
from autogemm.runtime.operands import new_outputs
from autogemm.runtime.ranges import stored_result
from autogemm.tuning.cost import LAUNCH_US, can_repay, is_near_torch, least_us
from autogemm.tuning.timer import Contender

_TAIL = "what follows the GEMMs"
_MARGIN = 1.01  # in a tie, the graph stays as it is
_WORTH_TUNING = 0.03  # of the GEMM's time, saved in the next kernel or in launches
_CHAINED = 3
_FEW_ROWS = 64


def may_fuse(graph: Graph) -> bool:
    """A fusion could move work to another stream, for which its readers do not wait."""
    return config.epilogue_fusion and not config.emulate_precision_casts and values.has_one_stream(graph)


def is_promising(fusion: Fusion, device: Device) -> bool:
    """A chain that Inductor folds into the next kernel saves no launch, and often too little to tune for.

    With many rows it wins by a few percent at best, which only a thorough compile waits to find out. So do
    long GEMMs side by side, which save only launches, and an adapter in its base layer's K loop.
    """
    problem = fusion.call.problem
    if not can_repay(problem, device):
        return False
    if fusion.call.is_extended:  # no kernel for few rows takes one
        return is_near_torch(problem) and families.any_supports(problem.signature, device.kind)
    enough_us = _WORTH_TUNING * least_us(problem, device)
    if problem.low_rank:  # no kernel for few rows takes one
        return is_near_torch(problem) and (not tuning.hurries() or _first_race(fusion, device) is not None)
    if problem.parts and is_near_torch(problem) and tuning.hurries():
        return (len(problem.parts) - 1) * LAUNCH_US > enough_us or _first_race(fusion, device) is not None
    if fusion.has_own_kernel or len(problem.b_widths) > 1:
        return True
    if _saved_us(fusion, device) <= enough_us:
        return False
    return not _races_stock(fusion) or _first_race(fusion, device) is not None


def _first_race(fusion: Fusion, device: Device) -> Times | None:
    return race.recall(device, _at_any_size(fusion))


def _saved_us(fusion: Fusion, device: Device) -> float:
    """Of the next kernel's time. It is not in the race, so this is the least that its traffic can take."""
    problem = fusion.call.problem
    elements = 0 if fusion.has_own_kernel else problem.out_batch * problem.m * problem.n
    return fusion.saved_bytes * elements / device.bandwidth_gbs / 1e3


def rivals(fusion: Fusion) -> list[Call]:
    """The plain GEMMs that it would replace."""
    return [call for site in fusion.products if (call := site.call())]


def to_tune(fusion: Fusion) -> list[Call]:
    """What its race needs."""
    return [fusion.call, *(() if _races_stock(fusion) else rivals(fusion))]


def _races_stock(fusion: Fusion) -> bool:
    """Whether its rivals run as stock has them. They are then tuned only if it loses."""
    return is_favourite(fusion) or (is_near_torch(fusion.call.problem) and not tuning.is_thorough())


def is_favourite(fusion: Fusion) -> bool:
    """With few rows, a launch that is saved outweighs what tuning the plain GEMMs could add to their side.

    On packed weights, torch is too slow to be a rival.
    """
    problem = fusion.call.problem
    saves_a_launch = fusion.has_own_kernel or len(fusion.products) > 1
    return saves_a_launch and problem.out_batch * problem.m <= _FEW_ROWS and not problem.weights


def rehearse(fusions: Sequence[Fusion], device: Device) -> None:
    """Has Inductor build its side of each race. That also starts Triton, which the compile needs anyway."""
    for problem, fusion in {x.call.problem: x for x in fusions if x.has_own_kernel}.items():
        with or_torch("race a fusion"), race.really_running(device):
            _enter(fusion, (), [_TAIL], False, race.RandomTensors(problem, device, 1))[_TAIL](0)


def winner(fusion: Fusion, device: Device, may_reduce: bool) -> str:
    """FUSED, UNFUSED, or REDUCTION where Inductor would have made one of a one-row GEMM."""
    problem, plain = fusion.call.problem, rivals(fusion)
    results = [stored_result(call.problem, device) for call in (fusion.call, *plain)]
    own, *theirs = [report.kernel_of(x) if x and x.is_decided else None for x in results]
    if own is None or len(theirs) < len(fusion.products) or not (all(theirs) or _races_stock(fusion)):
        return UNFUSED
    is_fusion = fusion.site != fusion.products[0]
    if is_fusion and not _outlasts_its_size(fusion, device):  # which is no verdict on its other sizes
        return UNFUSED
    names = [FUSED] * (is_fusion and own != "torch") + [UNFUSED] + [REDUCTION] * may_reduce

    def key(kernels: Sequence[str | None], has_tail: bool = fusion.has_own_kernel) -> object:
        return names, [own, *kernels], [str(call.problem) for call in plain], has_tail

    # A race that has been run against tuned rivals stands.
    is_stock = _races_stock(fusion) and not race.recall(device, race.name_of(problem, key(theirs)))

    def raced(has_tail: bool) -> Times:
        entrant = replace(fusion, has_own_kernel=has_tail)
        enter = functools.partial(_enter, entrant, plain, names, is_stock)
        kernels = ["torch"] * len(plain) if is_stock else theirs
        times = race.race(problem, device, key(kernels, has_tail), enter) if names[1:] else {UNFUSED: 1.0}
        saved_us = _saved_us(entrant, device) if is_fusion else 0
        return {name: time + saved_us * (name != FUSED) for name, time in (times or {}).items()}

    # Inductor takes most of a second over what follows the GEMMs, and a favourite often beats them alone.
    times = raced(has_tail=False) if is_stock and is_favourite(fusion) and names == [FUSED, UNFUSED] else {}
    if not (times and _best(times) == FUSED):
        # A search that went on after the race may have changed a kernel, and not every compile may race anew.
        times = raced(fusion.has_own_kernel) or race.recall(device, name_of(fusion)) or {}
    if not times:
        return UNFUSED
    for name in {name_of(fusion), _at_any_size(fusion)} if is_fusion else ():
        race.remember(problem, device, name, {x: times[x] for x in times if x != REDUCTION})
    labels, best = {FUSED: f"fused {own}", UNFUSED: UNFUSED if is_fusion else own}, _best(times)
    if names[1:]:
        report.log(
            fusion.site.node, problem, labels.get(best, best), {labels.get(x, x): times[x] for x in times}
        )
    return best


def recalled(fusion: Fusion, device: Device) -> str | None:
    """For a dynamic size: the verdict of this fusion's first race, whatever size that had."""
    times = _first_race(fusion, device) if fusion.call.dynamic else None
    return (_best(times) if _outlasts_its_size(fusion, device) else UNFUSED) if times else None


def _outlasts_its_size(fusion: Fusion, device: Device) -> bool:
    """A library's kernel leads at lone sizes, and is lent to no others. There torch would run the steps."""
    problem = fusion.call.problem
    if not (fusion.call.dynamic and is_near_torch(problem) and tuning.hurries()):
        return True
    nearest = lookup.any_size(device.model, problem)
    return nearest is None or nearest.winner.binary is not None


def name_of(fusion: Fusion) -> str:
    """What the times that decide it are stored as. That is known before any kernel is."""
    any_size = _at_any_size(fusion)
    return any_size if fusion.call.dynamic else race.name_of(fusion.call.problem, any_size)


def fused_or_not(times: Times) -> str:
    return FUSED if times[FUSED] * _MARGIN < times[UNFUSED] else UNFUSED


def _best(times: Times) -> str:
    return min(times, key=lambda name: times[name] * (1 if name == UNFUSED else _MARGIN))


def _at_any_size(fusion: Fusion) -> str:
    problems = (call.problem for call in (fusion.call, *rivals(fusion)))
    return digest([store.series(x, varying_sizes(x)[0]) for x in problems], fusion.has_own_kernel)


def norm_wins(fusion: Fusion, device: Device) -> bool:
    """Each runs as a chain, after a GEMM like itself: a lone norm hides behind its neighbours' loads."""
    plain = fusion.products[0].call()
    results = [stored_result(call.problem, device) for call in (fusion.call, plain) if call]
    kernels = [report.kernel_of(result) for result in results if result]
    if plain is None or len(kernels) < 2 or kernels[0] == "torch":
        return False
    problem, enter = fusion.call.problem, functools.partial(_enter_chains, fusion, plain)
    with_any_kernels = race.name_of(problem, _overlaps(fusion))
    times = race.race(problem, device, (kernels, _overlaps(fusion)), enter)
    if not (times := times or race.recall(device, with_any_kernels)):
        return False
    race.remember(problem, device, with_any_kernels, times)
    best = fused_or_not(times)
    report.log(fusion.site.node, problem, best, times)
    return best == FUSED


def _enter_chains(fusion: Fusion, plain: Call, random: race.RandomTensors) -> dict[str, Contender]:
    (site,), given = fusion.products, values.sources([fusion.site.a, *fusion.site.having("norm")])
    sources = values.sources(fusion.site.operands)
    copies = [
        dict(zip(sources, each, strict=True)) for each in random.like([values.meta_of(x) for x in sources])
    ]
    outs = random.like(new_outputs(site.signature, values.resolve(site.operands, values.meta_of)))
    norm = standalone.compiled(_replay(given, {}, [site.a]), [copies[0][x] for x in given], _overlaps(fusion))
    order: LaunchOrder | None = "steady" if _overlaps(fusion) else None
    fused, unfused = (Runner(replace(call, order=order)) for call in (fusion.call, plain))

    def run_fused(copy: int) -> None:
        fused(values.resolve(fusion.site.operands, copies[copy].__getitem__), outs[copy])

    def run_unfused(copy: int) -> None:
        tensors = copies[copy] | {site.a: norm([copies[copy][x] for x in given])[0]}
        unfused(values.resolve(site.operands, tensors.__getitem__), outs[copy])

    def chain(step: Contender) -> Contender:
        return lambda copy: [step((_CHAINED * copy + i) % len(copies)) for i in range(_CHAINED)]

    return {FUSED: chain(run_fused), UNFUSED: chain(run_unfused)}


def _overlaps(fusion: Fusion) -> bool:
    return values.overlaps(fusion.site.node.graph)


def _enter(
    fusion: Fusion, plain: Sequence[Call], names: Collection[str], is_stock: bool, random: race.RandomTensors
) -> dict[str, Contender]:
    # Each linear layer has its own view of a shared input. As one tensor, it is in L2 for the later ones.
    sharing = fusion.products[: fusion.site.signature.b_count]
    twins = {site.a: fusion.site.a for site in sharing if site.a is not fusion.site.a}
    operands = [x for site in (fusion.site, *fusion.products) for x in site.operands]
    sources = [node for node in values.sources(operands) if node not in twins]
    products = [site.node for site in fusion.products]
    nodes = [*sources, *products]
    copies = [dict(zip(nodes, each, strict=True)) for each in random.like([values.meta_of(x) for x in nodes])]
    for tensors in copies:
        tensors.update({twin: tensors[original] for twin, original in twins.items()})

    def gemm(site: Site, call: Call, outs: Sequence[Sequence[Tensor]]) -> Contender:
        runner = Runner(call).on_torch if is_stock and site is not fusion.site else Runner(call)
        return lambda copy: runner(values.resolve(site.operands, copies[copy].__getitem__), outs[copy])

    def inductor(given: Sequence[Node], wanted: Sequence[Node]) -> Contender:
        function = standalone.compiled(
            _replay(given, twins, wanted), [copies[0][node] for node in given], _overlaps(fusion)
        )
        return lambda copy: function([copies[copy][node] for node in given])

    def fused() -> Contender:
        outs = new_outputs(fusion.site.signature, values.resolve(fusion.site.operands, values.meta_of))
        return gemm(fusion.site, fusion.call, random.like(outs))

    def tail() -> Contender:
        return inductor(nodes, list(fusion.results))

    def unfused() -> Contender:
        steps = [
            gemm(site, call, [[tensors[site.node]] for tensors in copies])
            for site, call in zip(fusion.products, plain, strict=True)
        ]
        steps += [tail()] if fusion.has_own_kernel else []
        return lambda copy: [step(copy) for step in steps]

    def reduction() -> Contender:
        return inductor(sources, list(fusion.results) if fusion.has_own_kernel else products)

    makers = {FUSED: fused, UNFUSED: unfused, REDUCTION: reduction, _TAIL: tail}
    return {name: makers[name]() for name in names}


def _replay(
    given: Sequence[Node], twins: Mapping[Node, Node], wanted: Sequence[Node]
) -> Callable[..., list[Tensor]]:
    """The graph's own operations from `given` to `wanted`, at the hinted sizes."""

    def function(*tensors: Tensor) -> list[Tensor]:
        known: dict[Node, Any] = dict(zip(given, tensors, strict=True))
        known |= {twin: known[original] for twin, original in twins.items()}

        def compute(node: Node) -> Any:
            if node not in known:
                if isinstance(values.value(node), Tensor | list | tuple):
                    known[node] = node.target(*map_arg(node.args, compute), **map_arg(node.kwargs, compute))  # type: ignore[operator]
                else:
                    known[node] = values.hint(values.value(node))
            return known[node]

        return [compute(node) for node in wanted]

    return function
