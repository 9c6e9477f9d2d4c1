"""Grows the chains of a training step, which keep more than two outputs, join two, or take sums."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node

from autogemm.epilogue import Epilogue, call
from autogemm.epilogue.expression import MAX_INPUTS, MAX_OUTPUTS
from autogemm.inductor.graph import pointwise
from autogemm.inductor.graph.chains import Chain, Step, Tracer, best, followed, is_view, leading_to
from autogemm.inductor.graph.columns import joins_columns
from autogemm.inductor.graph.sites import READERS, Placement
from autogemm.inductor.values import Lazy, aten, has_hints, hint, is_static, meta_of, value


class Sum(NamedTuple):
    source: Node
    node: Node
    form: str


class ExtendedTracer(Tracer):
    _summed: Collection[Node] = ()  # the sums that a cut is taking in

    def best(self) -> Chain | None:
        chains = list(self.chains())
        if joined := next(filter(None, map(_up_to_a_cat, reversed(chains))), None):
            return joined
        chain = best(chains)
        return self._with_sums(chain or self._bare(), self._sums(["col_sum"])) or chain

    def _has_room(self, tensors: Sequence[Node], types: Collection[torch.dtype]) -> bool:
        may_differ = torch.float32 in types and not self._site.signature.grouped
        return len(tensors) <= MAX_OUTPUTS and len(types) <= 1 + may_differ

    def _can_read(self, matrix: Node) -> bool:
        """Also some of the columns of a dense tensor, as the halves of a merged product are."""
        x = meta_of(matrix)
        rows = zip(x.shape[1:-1], x.stride()[1:], x.stride(), strict=False)
        return x.is_contiguous() or (
            x.stride(-1) == 1 and all(size * step == outer for size, step, outer in rows)
        )

    def _bare(self) -> Chain | None:
        seed, *others = self._seeds
        epilogue, nodes = Epilogue((self._steps[seed].expression,)), frozenset([seed])
        return (
            None
            if others
            else Chain(epilogue, (), self._site.out_dtype, {seed: Placement()}, nodes, False, 0)
        )

    def _operand(self, x: Any, user: Node) -> Step:
        """A mean's gradient is one value for each row, expanded."""
        if isinstance(x, Node) and x.target is aten.expand.default and pointwise.is_float(x):
            source = x.all_input_nodes[0]
            if has_hints(source) and self._kind(source, user) == "col":
                return Step(self._input(Lazy(aten.reshape.default, source, (-1, 1)), "col"), user)
        return super()._operand(x, user)

    def _cut(self) -> Chain | None:
        """One that leads to another GEMM leaves no kernel to sum its rows in passing, so it does that too."""
        sums = self._sums(("col_sum", "row_sum"))
        self._summed = {each.node for each in sums}
        chain = self._with_sums(super()._cut(), sums) if sums else None
        self._summed = ()
        if chain and all(x.node in chain.results for x in sums) and any(map(_feeds_a_gemm, chain.results)):
            return chain
        return super()._cut()

    def _used(self) -> list[Node]:
        inside = {*self._steps, *self._summed}
        return [x for x in super()._used() if not (followed(x) and x.users.keys() <= inside)]

    def _sums(self, forms: Collection[str]) -> list[Sum]:
        met = (Sum(x, user, _form_of(user)) for x in self._steps for user in followed(x))
        free = [x for x in met if x.form in forms and x.node not in self._taken]
        return [] if self._site.signature.grouped else free

    def _with_sums(self, chain: Chain | None, sums: Sequence[Sum]) -> Chain | None:
        """With as many of these as it has room for, if any."""
        for source, node, form in sums:
            if chain is None or node in chain.results:
                continue
            term, shape = self._steps[source].expression, self._steps[source].shape or (-1, -1)
            if node.target is aten.mean.dim:
                term *= 1 / hint(value(source).shape[-1])
            epilogue = Epilogue((*chain.epilogue.outputs, call(form, term)))
            if len(epilogue.outputs) > MAX_OUTPUTS or len(epilogue.inputs) > MAX_INPUTS:
                continue
            if form == "row_sum":
                shape = [*shape[:-1], *[1] * (value(node).dim() == value(source).dim())]
            else:
                shape = [int(hint(size)) for size in value(node).shape]
            place = Placement(len(epilogue.outputs) - 1, shape, dtype=value(node).dtype)
            nodes = chain.nodes | {node} | leading_to(source, self._steps)
            chain = replace(
                chain,
                epilogue=epilogue,
                inputs=tuple(self._inputs),
                results={**chain.results, node: place},
                nodes=nodes,
            )
        return chain if chain and chain.epilogue.has_sums else None


class KeepingTracer(Tracer):
    """From the halves of a merged product that is also read whole, as a backward pass reads it."""

    def best(self) -> Chain | None:
        if not (chain := best(self.chains())) or chain.out_dtype != self._site.out_dtype:
            return None
        halves = sorted(self._seeds, key=lambda node: meta_of(node).storage_offset())
        epilogue = Epilogue((*chain.epilogue.outputs, *(self._steps[x].expression for x in halves)))
        results = {**chain.results, self._site.node: Placement(len(chain.epilogue.outputs))}
        return replace(chain, epilogue=epilogue, results=results, is_joined=True)

    def _used(self) -> list[Node]:
        """The halves stay views of the whole."""
        return [node for node in super()._used() if self._steps[node].tensor not in self._seeds]


def _up_to_a_cat(chain: Chain) -> Chain | None:
    """With two of its outputs written side by side, if all that they are for is to be joined so."""
    for cat in (user for node in chain.results for user in followed(node) if user.target is aten.cat.default):
        halves: Sequence[Node] = cat.args[0]  # type: ignore[assignment]
        if len(halves) != 2 or not chain.results.keys() >= {*halves} or any(chain.epilogue.forms):
            continue
        places = [chain.results[half].output for half in halves]
        others = {node: at for node, at in chain.results.items() if node not in halves}
        kept = sorted({at.output for at in others.values()})
        is_only_for_it = len({*kept, *places}) == len(kept) + 2 and all(
            x.users.keys() <= {cat, *chain.nodes} for x in halves
        )
        if is_only_for_it and joins_columns(cat) and meta_of(cat).is_contiguous():
            shape = chain.results[halves[0]].shape
            results = {node: at._replace(output=kept.index(at.output)) for node, at in others.items()}
            results[cat] = Placement(len(kept), shape and [*shape[:-1], int(hint(value(cat).shape[-1]))])
            epilogue = Epilogue(tuple(chain.epilogue.outputs[place] for place in (*kept, *places)))
            return replace(
                chain, epilogue=epilogue, results=results, nodes=chain.nodes | {cat}, is_joined=True
            )
    return None


def _form_of(node: Node) -> str:
    """Of a sum of floats over the last dimension or over all others, or of a mean over a static last one."""
    is_sum = node.target is aten.sum.dim_IntList
    if not ((is_sum or node.target is aten.mean.dim) and has_hints(node) and pointwise.is_float(node)):
        return ""
    if (rank := len(shape := value(node.all_input_nodes[0]).shape)) < 2:
        return ""
    dims = sorted(dim % rank for dim in cast(Sequence[int], node.args[1] or ()))
    if dims == [rank - 1] and (is_sum or is_static(shape[-1])):
        return "row_sum"
    return "col_sum" if is_sum and dims == list(range(rank - 1)) else ""


def _feeds_a_gemm(node: Node) -> bool:
    return any(x.target in READERS or (is_view(x) and _feeds_a_gemm(x)) for x in followed(node))
