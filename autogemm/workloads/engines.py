"""How engines run a model's layers: split over GPUs, merged with their siblings, and fused."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from autogemm.errors import InputError
from autogemm.problem.formats import SLAB_ROWS
from autogemm.workloads.layer import Layer, Role
from autogemm.workloads.reading import Reading

Form = dict[str, Any]  # a GEMM for one token, in the keywords of a Problem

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


def forms(block: Sequence[Layer]) -> Iterator[Form]:
    """The GEMMs that sibling layers run as, in any engine. A gated one is a gate and an up of its size."""
    for wanted in _MERGED:
        members = [layer for layer in block if layer.role in wanted]
        is_complete = Counter(layer.role for layer in members) == Counter(wanted)
        if is_complete and len({(x.k, x.has_bias, x.batch, x.experts) for x in members}) == 1:
            yield from _unfused(members[0], sum(layer.n for layer in members))
    for layer in block:
        yield from _unfused(layer, layer.n)
        if layer.experts:
            yield from _of_experts(layer)
        elif layer.activation and not (layer.gating and layer.has_bias):  # gated_linear takes no bias
            n = layer.n // 2 if layer.gating == "halves" else layer.n
            epilogue = f"{'bias' if layer.has_bias else ''},{layer.activation}"
            yield _form(layer, n, epilogue) | ({"op": "gated_linear"} if layer.gating else {})


def _of_experts(layer: Layer) -> Iterator[Form]:
    """Gate and up apart, and the routed GEMMs of `autogemm.experts`."""
    n, epilogue = layer.n, ""
    if layer.role is Role.GATE_UP:
        yield from 2 * _unfused(layer, n // 2)
        if layer.activation and not layer.has_bias and n % (2 * SLAB_ROWS) == 0:
            n, epilogue = n // 2, f"{layer.activation}(acc) * up"
    if layer.role in (Role.GATE_UP, Role.IN):
        yield _form(layer, n, epilogue) | {"top": layer.rows_per_token}
    elif layer.role is Role.OUT:  # times the router's weights, which some give in fp32
        weighted = "(acc + row0) * col1" if layer.has_bias else "acc * col0"
        yield from (_form(layer, n, weighted + suffix) | {"top": 1} for suffix in ("", "_fp32"))


def _unfused(layer: Layer, n: int) -> list[Form]:
    """With any bias. torch's grouped_mm leaves that to the model, so experts also run without."""
    epilogues = [""] if not layer.has_bias else ["", "bias"] if layer.experts else ["bias"]
    return [_form(layer, n, epilogue) for epilogue in epilogues]


def _form(layer: Layer, n: int, epilogue: str) -> Form:
    sizes = {"m": layer.rows_per_token, "n": n, "k": layer.k, "batch": layer.experts or layer.batch}
    op, layout = "grouped_mm" if layer.experts else "matmul", "rrr" if layer.is_transposed else "rcr"
    return sizes | {"op": op, "layout": layout, "epilogue": epilogue}
