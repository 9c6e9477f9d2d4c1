"""Engines differ in which layers they merge and what they fuse, so a block is tuned in each form."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autogemm.problem.formats import SLAB_ROWS
from autogemm.workloads.layer import Layer
from autogemm.workloads.roles import Role, role_of

_MERGED = ((Role.Q, Role.KV, Role.KV), (Role.LATENT, Role.LATENT), (Role.GATE, Role.IN))


def forms(block: Sequence[Layer]) -> Iterator[Layer]:
    """The GEMMs that sibling layers may run as. One with gating is a gate and an up, each of its size."""
    roles = [role_of(layer) for layer in block]
    for wanted in _MERGED:
        members = [layer for layer, role in zip(block, roles, strict=True) if role in wanted]
        is_complete = Counter(map(role_of, members)) == Counter(wanted)
        if is_complete and len({(x.k, x.has_bias, x.batch, x.experts) for x in members}) == 1:
            yield _bare(members[0], sum(layer.n for layer in members))
    for layer, role in zip(block, roles, strict=True):
        yield _bare(layer, layer.n)
        if layer.experts and role is Role.GATE_UP:
            yield from 2 * [_bare(layer, layer.n // 2)]
            is_fused = layer.activation and not layer.has_bias and layer.n % (2 * SLAB_ROWS) == 0
            gated = replace(layer, n=layer.n // 2)
            yield replace(gated if is_fused else _bare(layer, layer.n), top=layer.rows_per_token)
        elif layer.experts and role in (Role.IN, Role.OUT):
            yield replace(
                _bare(layer, layer.n),
                top=1 if role is Role.OUT else layer.rows_per_token,
                is_weighted=role is Role.OUT,
            )
        elif layer.activation and not (layer.gating and layer.has_bias):  # gated_linear takes no bias
            yield replace(layer, n=layer.n // 2) if layer.gating == "halves" else layer


def _bare(layer: Layer, n: int) -> Layer:
    return replace(layer, n=n, activation="", gating="")
