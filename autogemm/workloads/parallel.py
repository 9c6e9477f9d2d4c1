"""What one GPU holds of each layer, as Megatron and vLLM split a model."""

import re
from collections.abc import Sequence
from dataclasses import replace

from autogemm.errors import InputError
from autogemm.workloads.layer import Layer
from autogemm.workloads.reading import Reading
from autogemm.workloads.roles import Role, role_of


def shards(layers: Sequence[Layer], reading: Reading) -> list[Layer]:
    if reading.tp == 1:
        return list(layers)
    found = [_shard(layer, reading.tp) for layer in layers]
    if any(layer.is_head and layer.n % reading.tp for layer in layers):
        reading.note(
            f"the vocabulary is rounded up to a multiple of {reading.tp}; an engine may pad it further"
        )
    whole = (layer for layer in layers if role_of(layer) is Role.OTHER)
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

    match role_of(layer):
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
