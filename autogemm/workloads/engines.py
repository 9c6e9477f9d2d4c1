"""How engines run a model's layers: split over GPUs, merged with their siblings, and fused."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autogemm.errors import InputError
from autogemm.problem.formats import SLAB_ROWS
from autogemm.workloads.layer import Layer, Role
from autogemm.workloads.reading import Reading

_MERGED = ((Role.Q, Role.KV, Role.KV), (Role.LATENT, Role.LATENT), (Role.GATE, Role.IN))


def shards(layers: Sequence[Layer], reading: Reading) -> list[Layer]:
    """What one GPU holds of each layer, as Megatron and vLLM split a model."""
    if reading.tp == 1:
        return list(layers)
    found = [_shard(layer, reading.tp) for layer in layers]
    if any(layer.is_head and layer.n % reading.tp for layer in layers):
        reading.note(
            f"the vocabulary is rounded up to a multiple of {reading.tp}; an engine may pad it further"
        )
    whole = (layer for layer in layers if layer.role is Role.OTHER)
    if names := dict.fromkeys(re.sub(r".*\.[0-9]+\.(?=[^0-9])", "", layer.name) for layer in whole):
        reading.note(f"--tp leaves these whole on every GPU: {', '.join(names)}")
    return found


def _shard(layer: Layer, tp: int) -> Layer:
    def share(total: int, what: str) -> int:
        if total % tp:
            raise InputError(f"--tp {tp} does not divide the model's {total} {what}")
        return total // tp

    def kv_share() -> int:
        """The key-value heads of one GPU. With more GPUs than heads, each holds a copy of one."""
        return 1 if tp % layer.kv_heads == 0 else share(layer.kv_heads, "key-value heads")

    match layer.role:
        case Role.HEAD:
            return replace(layer, n=-(-layer.n // tp))
        case Role.Q if layer.heads and layer.n % layer.heads == 0:
            return replace(layer, n=layer.n // layer.heads * share(layer.heads, "attention heads"))
        case Role.KV if layer.kv_heads and layer.n % layer.kv_heads == 0:
            return replace(layer, n=layer.n // layer.kv_heads * kv_share())
        case Role.QKV if layer.heads and layer.n % (every := layer.heads + 2 * layer.kv_heads) == 0:
            return replace(
                layer, n=layer.n // every * (share(layer.heads, "attention heads") + 2 * kv_share())
            )
        case Role.GATE_UP:
            return replace(layer, n=2 * share(layer.n // 2, "intermediate columns"))
        case Role.Q | Role.KV | Role.QKV | Role.GATE | Role.IN:
            return replace(layer, n=share(layer.n, f"columns of {layer.leaf}"))
        case Role.OUT:
            return replace(layer, k=share(layer.k, f"inputs of {layer.leaf}"))
    return layer


def forms(block: Sequence[Layer]) -> Iterator[Layer]:
    """The GEMMs that sibling layers run as, in any engine. A gated one is a gate and an up of its size."""
    for wanted in _MERGED:
        members = [layer for layer in block if layer.role in wanted]
        is_complete = Counter(layer.role for layer in members) == Counter(wanted)
        if is_complete and len({(x.k, x.has_bias, x.batch, x.experts) for x in members}) == 1:
            yield _bare(members[0], sum(layer.n for layer in members))
    for layer in block:
        yield _bare(layer, layer.n)
        if layer.experts and layer.role is Role.GATE_UP:
            yield from 2 * [_bare(layer, layer.n // 2)]
            is_fused = layer.activation and not layer.has_bias and layer.n % (2 * SLAB_ROWS) == 0
            gated = replace(layer, n=layer.n // 2)
            yield replace(gated if is_fused else _bare(layer, layer.n), top=layer.rows_per_token)
        elif layer.experts and layer.role in (Role.IN, Role.OUT):
            top = 1 if layer.role is Role.OUT else layer.rows_per_token
            yield replace(_bare(layer, layer.n), top=top, is_weighted=layer.role is Role.OUT)
        elif layer.activation and not (layer.gating and layer.has_bias):  # gated_linear takes no bias
            yield replace(layer, n=layer.n // 2) if layer.gating == "halves" else layer


def _bare(layer: Layer, n: int) -> Layer:
    return replace(layer, n=n, activation="", gating="")
