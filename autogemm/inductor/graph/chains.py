"""Follows a product through the pointwise operations after it, and finds the best place to stop."""

import enum
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch._inductor.lowering import lowerings, needs_realized_inputs
from torch.fx import Node
from torch.utils._pytree import arg_tree_leaves

from autogemm.epilogue import ACC, UP, Epilogue, Expr, Input, call
from autogemm.epilogue.expression import MAX_INPUTS
from autogemm.inductor.codegen.lowering import planned_gemm
from autogemm.inductor.graph import pointwise, sites
from autogemm.inductor.graph.activations import recognise
from autogemm.inductor.graph.pointwise import NotExpressible
from autogemm.inductor.graph.sites import Placement
from autogemm.inductor.values import (
    CAST,
    RESHAPES,
    Lazy,
    Order,
    Value,
    aten,
    has_hints,
    hint,
    meta_of,
    same,
    sources,
    value,
)

# These bound the work for one product, however large the graph is.
_MOST_STEPS = 80
_MOST_USERS = 80  # a value with more ends its chain
_MOST_HELPERS = 64  # for one step
_MOST_TERMS = 600  # an epilogue's text is a tree, so a value that is used twice counts twice
_MOST_DEPTH = 96  # keeps the recursion over an expression far from Python's limit


class Seed(NamedTuple):
    """A product that a chain starts from: a GEMM's, or the gate or the up projection of a gated pair."""

    whole: sites.Site
    site: sites.Site  # with only its own columns
    node: Node
    shape: Sequence[Any] | None = None


@dataclass(frozen=True)
class Step:
    """The value of a node in a chain."""

    expression: Expr
    tensor: Node  # the node of which this one is a reshape, or itself
    shape: Sequence[Any] | None = None  # the argument that reshapes the product to it
    terms: int = 1
    depth: int = 0
    helpers: frozenset[Node] = frozenset()  # nodes that it recomputes, although they are not from the product


@dataclass(frozen=True)
class Chain:
    epilogue: Epilogue
    inputs: tuple[Value, ...]
    out_dtype: torch.dtype
    results: Mapping[Node, Placement]  # for those used elsewhere
    nodes: frozenset[Node]
    has_own_kernel: bool  # unfused; if not, Inductor folds the chain into a kernel that stays
    saved_bytes: int  # for each element, of the traffic of whichever kernel that is
    is_joined: bool = False  # as in a Call
    is_coarser: bool = False  # it rounds a value that Inductor would not


class Reader(enum.Flag):
    """How a node takes a value."""

    FROM_MEMORY = enum.auto()  # since Inductor does not write its kernel
    IN_PASSING = enum.auto()
    # As a bias's gradient does. Inductor splits such a sum, and then cannot write a chain from within it.
    SUMMING_ROWS = enum.auto()


class Uses:
    """What becomes of each value of a graph, seen through its views."""

    def __init__(self, order: Order) -> None:
        self._readers: dict[Node, Reader] = {}
        self._first_readers: dict[Node, Node | None] = {}
        for node in reversed(order):
            self._readers[node] = self.among(node.users)
            readers = filter(None, (self._first_readers[x] if is_view(x) else x for x in node.users))
            self._first_readers[node] = min(readers, key=order.__getitem__, default=None)
        # Inductor would compute such a value in passing. As an input, it needs a kernel of its own.
        self.for_one_user: set[Node] = set()
        for node in order:
            source = next(iter(node.all_input_nodes), None)
            is_inlined = source in self.for_one_user if is_view(node) else _is_inlined(node)
            if is_inlined and len(node.users) == 1:
                self.for_one_user.add(node)

    def of(self, node: Node) -> Reader:
        return self._readers[node]

    def first_reader(self, node: Node) -> Node | None:
        return self._first_readers[node]

    def among(self, users: Iterable[Node]) -> Reader:
        readers = Reader(0)
        for user in users:
            readers |= self._readers[user] if is_view(user) else _reader(user)
        return readers


class Tracer:
    """Grows one chain, from acc or from acc and up. `taken` are the nodes of other fusions."""

    def __init__(self, seeds: Sequence[Seed], order: Order, uses: Uses, taken: Collection[Node]) -> None:
        self._site, self._order, self._uses, self._taken = seeds[0].site, order, uses, taken
        self._leading = [hint(size) for size in value(self._site.node).shape[:-2]]
        self._inputs: dict[Value, Input] = {}
        self._helpers: dict[Node, Step | None] = {}  # all that were tried for the newest step
        self._accumulators = (ACC, UP)[: len(seeds)]
        self._steps = {
            seed.node: Step(self._start(seed.site, accumulator), seed.node, seed.shape)
            for seed, accumulator in zip(seeds, self._accumulators, strict=True)
        }
        self._seeds = set(self._steps)

    def _start(self, site: sites.Site, accumulator: Expr) -> Expr:
        """What a GEMM itself makes of its product."""

        def rule(node: Expr) -> Expr:
            if isinstance(node, Input):
                return self._input(site.having("input")[node.index], node.kind)
            return accumulator if node == ACC else node

        return site.signature.expression.outputs[0].rewrite(rule)

    def chains(self) -> Iterator[Chain]:
        """Those that end after each further node. `best` chooses among them."""
        place = self._order.__getitem__
        pending = sorted({user for node in self._steps for user in followed(node)}, key=place)
        while pending and len(self._steps) < _MOST_STEPS:
            node = pending.pop(0)
            try:
                self._steps[node] = self._follow(node)
            except NotExpressible:
                continue
            pending = sorted({*pending, *followed(node)}, key=place)
            if (chain := self._cut()) and chain.epilogue.outputs[0].nodes >= {*self._accumulators}:
                yield chain

    def best(self) -> Chain | None:
        return best(self.chains())

    def _follow(self, node: Node) -> Step:
        if node in self._taken or node in self._steps or not has_hints(node):
            raise NotExpressible
        if node.target in RESHAPES and node.args[0] in self._steps:
            source: Any = node.args[0]
            if not same(value(node).shape[-1:], value(source).shape[-1:]):
                raise NotExpressible
            return replace(self._steps[source], shape=node.args[1])  # type: ignore[arg-type]
        operands = pointwise.operands_of(node) or []
        ours = [x for x in operands if isinstance(x, Node) and x in self._steps]
        if not ours or not all(same(value(x).shape, value(node).shape) for x in ours):
            raise NotExpressible
        if not meta_of(node).is_contiguous() or any(map(self._is_derived_elsewhere, operands)):
            raise NotExpressible
        self._helpers = {}
        return replace(self._combine(node, operands, node), shape=self._steps[ours[0]].shape)

    def _is_derived_elsewhere(self, x: Any) -> bool:
        """Whether an argument may come from the product by way of a node that is not in the chain."""
        is_outside = isinstance(x, Node) and x not in self._steps and pointwise.filled_with(x) is None
        return is_outside and self._order.may_depend(x, self._seeds)

    def _combine(self, node: Node, operands: Sequence[Any], user: Node) -> Step:
        steps = [self._operand(x, user) for x in operands]
        terms = 1 + sum(step.terms for step in steps) * (3 if node.target is aten.pow.Tensor_Scalar else 1)
        depth = 1 + max(step.depth for step in steps)
        if terms > _MOST_TERMS or depth > _MOST_DEPTH:
            raise NotExpressible
        helpers = frozenset[Node]().union(*(step.helpers for step in steps))
        args = [
            pointwise.promoted(step.expression, node) if self._is_integer(x, step) else step.expression
            for x, step in zip(operands, steps, strict=True)
        ]
        return Step(pointwise.RULES[node.target](*args), node, None, terms, depth, helpers)

    def _is_integer(self, x: Any, step: Step) -> bool:
        """An integer product still counts as one after a cast to fp32."""
        source = self._site.node if step.expression == ACC else x
        return isinstance(source, Node) and not value(source).is_floating_point()

    def _operand(self, x: Any, user: Node) -> Step:
        """An argument of `user`, which is in the chain."""
        if not isinstance(x, Node):
            return Step(pointwise.constant(x), user)
        if x in self._steps:
            return self._steps[x]
        if (number := pointwise.filled_with(x)) is not None:
            return Step(pointwise.constant(number), user)
        if not has_hints(x) or not pointwise.is_float(x) or value(x).device != value(user).device:
            raise NotExpressible
        kind = self._kind(x, user)
        if x not in self._helpers and len(self._helpers) < _MOST_HELPERS:
            self._helpers[x] = None  # it counts while its own arguments are tried
            self._helpers[x] = self._recomputed(x, user)
        if step := self._helpers.get(x):
            return step
        if kind == "full" and (not self._can_read(x) or x in self._uses.for_one_user):
            raise NotExpressible
        width = hint(value(user).shape[-1])
        shape = {"one": (), "row": (-1,), "col": (-1, 1), "full": (*self._leading, -1, width)}[kind]
        return Step(self._input(Lazy(aten.reshape.default, x, shape), kind), user)

    def _recomputed(self, x: Node, user: Node) -> Step | None:
        """A backward pass computes its slopes from a saved tensor. Reading them would put them in memory."""
        operands = pointwise.operands_of(x)
        if operands is None or x in self._taken or self._order[user] - self._order[x] > 4 * _MOST_STEPS:
            return None
        is_widening = x.target is CAST and value(x).dtype == torch.float32
        if not is_widening and Reader.FROM_MEMORY in self._uses.of(x):
            return None
        if len({each for each in operands if isinstance(each, Node)}) > 1 and len(x.users) > 2:
            return None
        try:
            step = self._combine(x, operands, user)
        except NotExpressible:
            return None
        if len(self._helpers) >= _MOST_HELPERS:  # a recurrence, of which no part is worth doing again
            return None
        reads = {node for node in step.expression.nodes if isinstance(node, Input) and node.kind == "full"}
        return replace(step, helpers=step.helpers | {x}) if len(reads) <= 1 or len(x.users) == 1 else None

    def _kind(self, x: Node, user: Node) -> str:
        shape, whole = tuple(value(x).shape), tuple(value(user).shape)
        shape = (1,) * (len(whole) - len(shape)) + shape
        kinds = {"one": (1,) * len(whole), "row": (*(1,) * (len(whole) - 1), whole[-1]), "full": whole}
        if not self._leading:
            kinds["col"] = (*whole[:-1], 1)
        for kind, expected in kinds.items():
            if same(shape, expected):
                return kind
        raise NotExpressible

    def _input(self, operand: Value, kind: str) -> Input:
        return self._inputs.setdefault(operand, Input(kind, len(self._inputs)))

    def _cut(self) -> Chain | None:
        """The chain as it is now, if one kernel can give all that the rest of the graph needs of it."""
        steps, seeds, used = self._steps, self._seeds, self._used()
        tensors = sorted({steps[node].tensor for node in used}, key=lambda node: -self._order[node])
        types = {value(node).dtype for node in tensors}
        operand_dtype = value(self._site.a).dtype
        fuses_nothing = set(tensors) <= {steps[x].tensor for x in seeds}
        if fuses_nothing or not self._has_room(tensors, types):
            return None
        if operand_dtype.itemsize > 1 and not types <= {operand_dtype, torch.float32}:
            return None
        epilogue, out_dtype, places = laid_out([(steps[x].expression, value(x).dtype) for x in tensors])
        if len(epilogue.inputs) > MAX_INPUTS:
            return None
        operands = list(self._inputs)
        full = sources([operands[x.index] for x in epilogue.inputs if x.kind == "full"])
        nodes = frozenset(steps).union(*(step.helpers for step in steps.values()))

        # What the unfused chain reads and writes, less what the kernels after it read if it is fused.
        read = [node for node in full if not self._is_made_on_the_way(node, nodes)]
        saved = len(seeds) * self._site.out_dtype.itemsize + sum(value(x).dtype.itemsize for x in read)
        has_own_kernel = read == full
        for tensor in tensors:
            if any(steps[seed].tensor is tensor for seed in seeds):
                continue
            readers = Reader(0)
            for node in used:
                if steps[node].tensor is tensor:
                    readers |= self._readers_outside(node)
            is_stored = Reader.FROM_MEMORY in readers
            is_absorbed = Reader.IN_PASSING in readers or (Reader.SUMMING_ROWS in readers and not is_stored)
            saved += value(tensor).dtype.itemsize * (is_stored - is_absorbed)
            has_own_kernel &= not is_absorbed
        results = {
            node: Placement(places[tensors.index(steps[node].tensor)], steps[node].shape) for node in used
        }
        chain = Chain(epilogue, tuple(operands), out_dtype, results, nodes, has_own_kernel, saved)
        return replace(chain, is_coarser=any(map(self._is_spared_rounding, used)))

    def _used(self) -> list[Node]:
        """By the rest of the graph."""
        steps = self._steps
        return [x for x in steps if len(x.users) > _MOST_USERS or not x.users.keys() <= steps.keys()]

    def _is_spared_rounding(self, node: Node) -> bool:
        """Whether it is the sum with a residual that only a norm reads, as in BERT.

        Inductor rounds just the product, which is the smaller term, and hands the sum on in fp32.
        """
        if node.target is not aten.add.Tensor or value(node).dtype.itemsize > 2:
            return False
        users = [x for x in followed(node) if x not in self._steps and not _only_saves(x, node)]
        is_widened = bool(users) and all(x.target is CAST and value(x).dtype == torch.float32 for x in users)
        inputs = (x for x in self._steps[node].expression.nodes if isinstance(x, Input))
        return is_widened and any(x.kind == "full" for x in inputs)

    def _has_room(self, tensors: Sequence[Node], types: Collection[torch.dtype]) -> bool:
        return len(tensors) <= 2 and len(types) == 1

    def _can_read(self, matrix: Node) -> bool:
        return meta_of(matrix).is_contiguous()

    def _is_made_on_the_way(self, x: Node, chain: Collection[Node]) -> bool:
        """Whether the unfused chain's kernel would compute this input itself, even if it also stores it.

        That kernel then stays for the input's sake, so a fusion saves neither a launch nor this read.
        """
        while is_view(x):
            x = x.all_input_nodes[0]
        is_pointwise = pointwise.operands_of(x) is not None and x not in self._taken
        return is_pointwise and self._uses.first_reader(x) in chain

    def _readers_outside(self, node: Node) -> Reader:
        if len(node.users) > _MOST_USERS:
            return self._uses.of(node)
        return self._uses.among(user for user in node.users if user not in self._steps)


def laid_out(outputs: Sequence[tuple[Expr, torch.dtype]]) -> tuple[Epilogue, torch.dtype, list[int]]:
    """For values of one dtype, or also of fp32: their epilogue, its dtype, and the place of each in it."""
    order = sorted(range(len(outputs)), key=lambda index: outputs[index][1].itemsize)
    dtype = outputs[order[0]][1]
    assert all(its in (dtype, torch.float32) for _, its in outputs)
    formed = (x if its == dtype else call("fp32", x) for x, its in map(outputs.__getitem__, order))
    return Epilogue(tuple(formed)), dtype, [order.index(index) for index in range(len(outputs))]


def best(chains: Iterable[Chain]) -> Chain | None:
    """The one that saves the most traffic at no cost in precision, and of equals the last."""
    found, most = None, 0.0
    for chain in (x for x in chains if not x.is_coarser):
        written = len(chain.epilogue.outputs) * chain.out_dtype.itemsize
        if (score := chain.saved_bytes + chain.has_own_kernel - written / 16) >= most:
            found, most = chain, score
    return found


def followed(node: Node) -> Collection[Node]:
    return node.users if len(node.users) <= _MOST_USERS else ()


def tidy(chain: Chain) -> Chain:
    """Spelled as the tensor functions would, with inputs numbered as they appear, to share their results."""
    epilogue = Epilogue(tuple(map(recognise, chain.epilogue.outputs)))
    used = list(dict.fromkeys(x for output in epilogue.outputs for x in output.nodes if isinstance(x, Input)))
    epilogue = epilogue.rewrite(lambda x: replace(x, index=used.index(x)) if isinstance(x, Input) else x)
    return replace(chain, epilogue=epilogue, inputs=tuple(chain.inputs[x.index] for x in used))


def leading_to(end: Node, among: Collection[Node]) -> frozenset[Node]:
    """It, and those of the nodes that it is computed from."""
    found = [end]
    for node in found:
        found += [x for x in node.all_input_nodes if x in among and x not in found]
    return frozenset(found)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    return node.target in RESHAPES or bool(getattr(node.target, "is_view", False))


def _reader(node: Node) -> Reader:
    op = node.target
    if op in sites.READERS or op is planned_gemm or op in needs_realized_inputs or op not in lowerings:
        return Reader.FROM_MEMORY
    sums_rows = op is aten.sum.dim_IntList and node.args[1] in ([0], (0,))
    return Reader.SUMMING_ROWS if sums_rows else Reader.IN_PASSING


def _only_saves(user: Node, node: Node) -> bool:
    """Whether it is the graph's output, and has `node` just for the backward pass."""
    visible = user.meta.get("user_visible_output_idxs") if user.op == "output" else None
    return visible is not None and all(arg_tree_leaves(*user.args)[index] is not node for index in visible)


def _is_inlined(node: Node) -> bool:
    is_computed = node.op == "call_function" and node.target is not operator.getitem
    return is_computed and _reader(node) is not Reader.FROM_MEMORY
