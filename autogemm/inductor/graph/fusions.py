"""Finds what one launch could replace: a GEMM with its adapter or chain, a gated pair, or GEMMs of one A."""

import bisect
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from autogemm.epilogue import ACC, UP, Apply, Epilogue, Expr
from autogemm.epilogue.operations import vanishes
from autogemm.errors import InputError
from autogemm.inductor.codegen.call import Call
from autogemm.inductor.codegen.lowering import planned_gemm
from autogemm.inductor.graph import checkpoints, low_rank, rotating
from autogemm.inductor.graph.chains import Chain, Seed, Tracer, Uses, best, is_view, tidy
from autogemm.inductor.graph.columns import cut_of, width_of
from autogemm.inductor.graph.extended import ExtendedTracer, KeepingTracer
from autogemm.inductor.graph.rotating import Part
from autogemm.inductor.graph.sites import READERS, Placement, Site
from autogemm.inductor.values import (
    CAST,
    RESHAPES,
    Lazy,
    Order,
    meta_of,
    resolve,
    same,
    sources,
    unshaped,
    value,
)
from autogemm.problem.formats import SLAB_ROWS
from autogemm.problem.rules import MAX_PARTS

_MOST_CONVERSIONS = 16  # reshapes and casts in a row that are seen through
_NARROW = 16  # times narrower than its widest neighbour


@dataclass(frozen=True)
class Fusion:
    site: Site
    call: Call
    products: tuple[Site, ...]  # the GEMMs that it replaces
    results: Mapping[Node, Placement]
    nodes: frozenset[Node]
    has_own_kernel: bool = False  # these two are a Chain's
    saved_bytes: int = 0

    @classmethod
    def alone(cls, site: Site, call: Call) -> "Fusion":
        """The GEMM as it is, but as a call of ours."""
        return cls(site, call, (site,), site.results, frozenset([site.node, *site.results]))

    def replacements(self) -> dict[Node, Lazy]:
        """What takes the place of each of its results."""
        fused = Lazy(planned_gemm, self.site.operands, str(self.call))
        outputs = [Lazy(operator.getitem, fused, slot.index) for slot in self.site.signature.having("out")]
        return {node: placement.of(outputs[placement.output]) for node, placement in self.results.items()}


class Finder:
    """No two of its fusions share a node. `is_promising` passes over those that are not worth tuning.

    `extended` adds those with RoPE, sums, or more, unlike or joined outputs, and those of routed GEMMs.

    It takes linear time: each GEMM looks at a bounded part of the graph, and at tables that are made once.
    """

    def __init__(
        self,
        graph: Graph,
        products: Sequence[Site],
        is_promising: Callable[[Fusion], bool],
        extended: bool = False,
    ) -> None:
        self._extended = extended
        self._order = Order(graph)
        self._uses = Uses(self._order)
        self._bound_to_strides = _bound_to_strides(self._order)
        self._mutations = [place for node, place in self._order.items() if mutates(node)]
        self._recomputed = checkpoints.recomputed(graph)
        products = [x for x in products if x.takes_an_epilogue and x.node not in self._recomputed]
        self._products = [x for x in products if extended or not x.signature.top]
        self._product_nodes = {site.node for site in self._products}
        self._is_promising = is_promising
        self._taken: set[Node] = set()

    def find(self) -> list[Fusion]:
        found = []
        chains = (self._chain([Seed(x, x, x.node)]) for x in self._products if x.node not in self._taken)
        for fusion in itertools.chain(
            self._adapted(), self._rotated(), self._gated(), chains, self._side_by_side()
        ):
            if fusion and self._is_free(fusion) and self._is_promising(fusion):
                self._taken |= fusion.nodes
                found.append(fusion)
        # Each of two fusions may take an operand from the other.
        waits = {site.node: sources(fusion.site.operands) for fusion in found for site in fusion.products}
        stuck = self._order.deadlocked(waits)
        return [fusion for fusion in found if not any(site.node in stuck for site in fusion.products)]

    def _is_free(self, fusion: Fusion) -> bool:
        """Whether it can be one node. Its reads move to its last, so nothing may be written in between."""
        places = [self._order[node] for node in fusion.nodes]
        first, last = (bisect.bisect(self._mutations, place) for place in (min(places), max(places)))
        if first != last or fusion.nodes & self._taken or not self._recomputed.isdisjoint(fusion.results):
            return False
        products = [site.node for site in fusion.products]
        return not any(self._order.may_depend(node, products) for node in sources(fusion.site.operands))

    def _adapted(self) -> Iterator[Fusion | None]:
        for sites in low_rank.pairs(list(filter(_is_linear, self._products))):
            if self._taken.isdisjoint(site.node for site in sites):
                fusion = self._with_adapter(*sites)
                yield (fusion := fusion and (self._then_rotated(fusion) or fusion))
                if fusion and fusion.nodes <= self._taken:  # the next layer of a sum may read this one's
                    self._uses.for_one_user -= fusion.nodes

    def _with_adapter(self, deep: Site, shallow: Site) -> Fusion | None:
        """Its chain reads no more of other GEMMs' products than it must, since they may have adapters too."""
        seed, between = low_rank.seed_of(shallow)
        seeds = [Seed(deep, deep, deep.node), seed]
        chains = [
            chain
            for chain in Tracer(seeds, self._order, self._uses, self._taken).chains()
            if low_rank.folded(chain.epilogue)
        ]
        read = list(map(self._products_read, chains))
        chain = best(x for x, products in zip(chains, read, strict=True) if products == read[0])
        if not (chain and (folded := low_rank.folded((chain := tidy(chain)).epilogue))):
            return None
        site = low_rank.joined(deep, seed.site, folded[1])
        return fusion_of(site, replace(chain, epilogue=folded[0]), (deep, shallow), between)

    def _products_read(self, chain: Chain) -> set[Node]:
        read = map(unshaped, sources([chain.inputs[x.index] for x in chain.epilogue.inputs]))
        return self._product_nodes.intersection(read)

    def _rotated(self) -> Iterator[Fusion | None]:
        """q, k and v side by side where they may lie so, and otherwise each alone, or as one merged GEMM."""
        for group in self._sharing_an_input() if self._extended else ():
            sites = [site for site in group if not site.signature.grouped]
            parts = [Part.of(site.node) for site in sites]
            if 1 < len(sites) <= MAX_PARTS:
                yield self._with_rope(sites[0].beside(sites[1:], is_gated=False), parts, tuple(sites))
            for site, part in zip(sites, parts, strict=True):
                yield self._with_rope(site, [part], (site,))
                if (cut := cut_of(site.node)) and cut.is_only_use:
                    pieces = [Part.of(piece, cut.shape_of(piece)) for piece in cut.pieces]
                    yield self._with_rope(site, pieces, (site,), cut.path)

    def _then_rotated(self, fusion: Fusion) -> Fusion | None:
        """With the RoPE that follows its one result."""
        (node, placement), *others = fusion.results.items()
        if others or not self._extended:
            return None
        return self._with_rope(
            fusion.site, [Part.of(node, placement.shape)], fusion.products, [*fusion.nodes]
        )

    def _with_rope(
        self, site: Site, parts: Sequence[Part], products: tuple[Site, ...], between: Sequence[Node] = ()
    ) -> Fusion | None:
        chain = rotating.chain(site, parts, self._bound_to_strides)
        return fusion_of(site, chain, products, between) if chain else None

    def _sharing_an_input(self) -> list[list[Site]]:
        groups = defaultdict(list)
        for site in self._products:
            b = meta_of(site.values["b0"])  # type: ignore[arg-type]
            if _is_linear(site) and site.node not in self._taken:
                sort = site.signature, b.stride(-2) == 1, site.having("groups")
                groups[_identity(site.a), sort].append(site)
        return list(groups.values())

    def _gated(self) -> Iterator[Fusion | None]:
        for group in self._sharing_an_input():
            for place, first in enumerate(group):
                yield from self._merged_weight(first)
                for second in group[place + 1 : place + 3]:
                    if same(value(first.node).shape, value(second.node).shape):
                        yield self._chain([Seed(x, x, x.node) for x in (first, second)])

    def _merged_weight(self, site: Site) -> Iterator[Fusion | None]:
        """The gate and the up projection as the halves of one GEMM's output."""
        cut, half = cut_of(site.node), site.width // 2
        if not cut or list(map(width_of, cut.pieces)) != [half, half]:
            return
        # A half that is kept would become a tensor of its own.
        is_kept = not (cut.is_only_use and self._bound_to_strides.isdisjoint(cut.pieces))
        seeds = [
            Seed(site, own, piece, cut.shape_of(piece))
            for piece, start in zip(cut.pieces, (0, half), strict=True)
            if (own := site.columns(start, start + half))
        ]
        if len(seeds) == 2 and (self._extended or not is_kept):
            yield self._chain(seeds, cut.path, KeepingTracer if is_kept else None)

    def _chain(
        self, seeds: Sequence[Seed], between: Sequence[Node] = (), kind: type[Tracer] | None = None
    ) -> Fusion | None:
        """One product or two, with the best chain after them. Of two, the activated one becomes the gate."""
        is_extended = self._extended and value(seeds[0].site.node).dim() == 2
        tracer = kind or (ExtendedTracer if is_extended else Tracer)

        def traced(seeds: Sequence[Seed]) -> Chain | None:
            return (chain := tracer(seeds, self._order, self._uses, self._taken).best()) and tidy(chain)

        if (chain := traced(seeds)) and seeds[1:] and _activated(chain.epilogue) == {UP}:
            chain = traced(seeds := seeds[::-1])
        # The rows of a routed GEMM that no B has are zeros, which pass the epilogue by.
        if chain is None or (seeds[0].site.signature.top and not all(map(vanishes, chain.epilogue.outputs))):
            return None
        site = seeds[0].site.beside([seeds[1].site], is_gated=True) if seeds[1:] else seeds[0].site
        return fusion_of(site, chain, tuple({x.site.node: x.whole for x in seeds}.values()), between)

    def _side_by_side(self) -> Iterator[Fusion | None]:
        for group in self._sharing_an_input():
            members = [site for site in group if site.node not in self._bound_to_strides and _has_parts(site)]
            # Adapters go last: a kernel's parts start at the edge of a tile, and q, k and v belong together.
            widest = max((site.width for site in members), default=0)
            members.sort(key=lambda site: site.width * _NARROW <= widest)
            for start in range(0, len(members) - 1, MAX_PARTS):
                parts = members[start : start + MAX_PARTS]
                ends = list(itertools.accumulate(part.width for part in parts))
                site = parts[0].beside(parts[1:], is_gated=False)
                results = {
                    part.node: Placement(columns=columns)
                    for part, columns in zip(parts, itertools.pairwise([0, *ends]), strict=True)
                }
                if call := site.call():
                    yield Fusion(site, call, tuple(parts), results, frozenset(results))


def fusion_of(
    site: Site, chain: Chain, products: tuple[Site, ...], between: Sequence[Node] = ()
) -> Fusion | None:
    try:
        site = site.with_epilogue(chain.epilogue, chain.inputs, chain.out_dtype)
        site = replace(site, is_joined=chain.is_joined)
        call = site.call()
    except InputError:  # a dtype that we lack, or more than a kernel's arguments can hold
        return None
    nodes, savings = chain.nodes | {*between}, (chain.has_own_kernel, chain.saved_bytes)
    return Fusion(site, call, products, chain.results, nodes, *savings) if call else None


def _has_parts(site: Site) -> bool:
    step = SLAB_ROWS if site.signature.b.packing else 1
    return not site.signature.grouped and site.width % step == 0


def _is_linear(site: Site) -> bool:
    """A 2-D product of floats, with at most a bias for each column."""
    width, biases = meta_of(site.node).shape[-1], resolve(site.having("input"), meta_of)
    return (
        not site.signature.a.scaling
        and value(site.a).dim() == 2
        and value(site.a).is_floating_point()
        and site.signature.epilogue in ("", "acc + row0")
        and all(bias.shape[-1:] == (width,) and bias.numel() == width for bias in biases)
    )


def _identity(node: Node) -> Hashable:
    """Equal for nodes that are the same reshapes and casts of one tensor: each linear layer makes its own."""
    path: list[Hashable] = []
    while node.target in (*RESHAPES, CAST) and len(path) < _MOST_CONVERSIONS:
        path.append((str(tuple(value(node).shape)), value(node).dtype))
        node = node.all_input_nodes[0]
    return node, *path


def _activated(epilogue: Epilogue) -> set[Expr]:
    """Those of acc and up that pass through more than sums and products."""
    curves = (x for x in epilogue.nodes if isinstance(x, Apply) and x.op not in ("add", "sub", "mul"))
    return {x for curve in curves for x in (ACC, UP) if x in curve.nodes}


def _bound_to_strides(order: Order) -> set[Node]:
    """The values that could not lie otherwise in memory with nobody the wiser."""
    bound: set[Node] = set()
    for node in reversed(order):
        if _sees_strides(node) or (node in bound and is_view(node)):
            bound.update(node.all_input_nodes)
    return bound


def _sees_strides(node: Node) -> bool:
    if node.target is operator.getitem:
        return False
    schema = getattr(node.target, "_schema", None)
    if schema is None or schema.is_mutable:
        return getattr(node.target, "__name__", "") != "flex_attention"
    space, _, name = schema.name.partition("::")
    sees_memory = name.startswith(("as_strided", "view", "_unsafe_view", "resize", "sym_st"))
    return sees_memory or (space not in ("aten", "prims") and node.target not in READERS)


def mutates(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return node.op == "call_function" and (schema.is_mutable if schema else "mutation" in str(node.target))
