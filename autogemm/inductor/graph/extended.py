"""Grows the chains of a training step, which keep more than two outputs, join two, or sum over their rows."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch.fx import Node

from autogemm.epilogue import Epilogue, call
from autogemm.epilogue.expression import MAX_INPUTS, MAX_OUTPUTS
from autogemm.inductor.graph import pointwise
from autogemm.inductor.graph.chains import Chain, Tracer, best, followed, leading_to
from autogemm.inductor.graph.columns import joins_columns
from autogemm.inductor.graph.sites import Placement
from autogemm.inductor.values import aten, has_hints, hint, meta_of, value


class ExtendedTracer(Tracer):
    def best(self) -> Chain | None:
        chains = list(self.chains())
        if joined := next(filter(None, map(_up_to_a_cat, reversed(chains))), None):
            return joined
        chain = best(chains)
        return chain if self._site.signature.grouped else self._with_sums(chain or self._bare()) or chain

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

    def _with_sums(self, chain: Chain | None) -> Chain | None:
        """With the column sums that were met, if any: the gradients of a bias or of a norm's weight."""
        sums = [(x, user) for x in self._steps for user in followed(x) if _sums_columns(user)]
        for source, node in sums if chain else ():
            assert chain
            epilogue = Epilogue((*chain.epilogue.outputs, call("col_sum", self._steps[source].expression)))
            if (
                len(epilogue.outputs) > MAX_OUTPUTS
                or len(epilogue.inputs) > MAX_INPUTS
                or node in self._taken
            ):
                continue
            shape = [int(hint(size)) for size in value(node).shape]
            results = {
                **chain.results,
                node: Placement(len(epilogue.outputs) - 1, shape, dtype=value(node).dtype),
            }
            nodes = chain.nodes | {node} | leading_to(source, self._steps)
            chain = replace(
                chain, epilogue=epilogue, inputs=tuple(self._inputs), results=results, nodes=nodes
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


def _sums_columns(node: Node) -> bool:
    """Whether it is a sum of floats over every dimension but the last."""
    if node.target is not aten.sum.dim_IntList or not has_hints(node) or not pointwise.is_float(node):
        return False
    rank, dims = value(node.all_input_nodes[0]).dim(), node.args[1]
    return rank > 1 and sorted(dim % rank for dim in dims or ()) == list(range(rank - 1))  # type: ignore[union-attr]
