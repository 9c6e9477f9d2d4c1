"""The layers of a torch model. A matrix whose use is not known refuses the model."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from autogemm.errors import InputError
from autogemm.integrations import activations
from autogemm.workloads.built import probe
from autogemm.workloads.layer import Layer, Model, Role

_CONVOLUTIONS = nn.modules.conv._ConvNd
# These two match "Class.parameter". The first is for what F.linear takes, the second for what no GEMM does.
_BARE_WEIGHTS = re.compile(
    r"\w*(Router|Gate|Linear)\.weight|\w*Hyper\w+\.(hc_)?fn|\w+\.(in_proj_weight|\w+_compress_gate)"
)
_TABLES = re.compile(
    r"\w*(Norm\w*|Embeddings?|Bias|RelativeLogits|Convolution|ParametrizationList)\.\w+"
    r"|\w+\.(\w+_)?(bias|pos|emb(ed|edding)?s?|tokens?|latents|query|queries|scale|table|ape|A_log|D)(_[thw])?"
    r"|\w+\.(modulation|pos_frequencies)"
)
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "kv_heads")
_CHOSEN = ("top_k", "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


def read(model: nn.Module, roots: Sequence[str] = ("",), head: nn.Module | None = None) -> Model:
    """The layers of the submodules named in `roots`. The model is of no use afterwards."""
    parts = {
        name: part for root in roots for name, part in model.get_submodule(root).named_modules(prefix=root)
    }
    layers = []
    for name, part in parts.items():
        parent = model.get_submodule(name.rpartition(".")[0])
        for layer in _layers(name, part, parent):
            if layer.n and layer.k:
                layers.append(replace(layer, is_head=part is head, **_heads(parent)))
    notes = []
    if any(isinstance(part, _CONVOLUTIONS) for part in parts.values()):
        notes.append("convolutions are not read")
    if any(layer.is_expert and not layer.experts for layer in layers):
        notes.append("each expert is a layer whose M depends on the routing; give --tokens a range")
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        notes.append("the encoder and the decoder are both read at each of --tokens")
    return Model(probe.with_activations(model, layers), notes)


def _layers(name: str, part: nn.Module, parent: nn.Module) -> Iterator[Layer]:
    kind, own = type(part).__name__, dict(part.named_parameters(recurse=False))
    for key, weight in own.items():
        path = name if key == "weight" else f"{name}.{key}"
        has_bias = (key.replace("weight", "bias") if key.endswith("weight") else f"{key}_bias") in own
        if key == "weight" and isinstance(part, nn.Linear):
            batch = getattr(part, "n_groups", 1)
            yield Layer(path, len(weight) // batch, weight.shape[1], has_bias, batch=batch)
        elif weight.dim() == 2 and kind == "Conv1D":  # GPT-2's linear layer
            yield Layer(path, weight.shape[1], len(weight), has_bias, is_transposed=True)
        elif weight.dim() == 2 and _BARE_WEIGHTS.fullmatch(f"{kind}.{key}"):
            yield Layer(path, len(weight), weight.shape[1], has_bias)
        elif weight.dim() == 3 and kind.endswith("Experts"):
            yield _experts(path, weight, has_bias, part, parent)
        elif not (
            sum(size > 1 for size in weight.shape) < 2
            or isinstance(part, nn.Embedding | _CONVOLUTIONS)
            or _TABLES.fullmatch(f"{kind}.{key}")
        ):
            raise InputError(f"{kind}.{key} is in no linear layer, so its GEMM is unknown")


def _experts(name: str, weight: Tensor, has_bias: bool, part: Any, parent: nn.Module) -> Layer:
    count, n, k = weight.shape
    is_transposed = getattr(part, "is_transposed", False)
    if hasattr(part, "gate_up_proj"):  # not every model says, but gate and up together are twice as wide
        is_transposed = part.gate_up_proj.shape[2] == 2 * part.down_proj.shape[1]
    layer = Layer(name, *((k, n) if is_transposed else (n, k)), has_bias, is_transposed)
    if type(part).__name__.endswith("SharedExperts"):
        return replace(layer, batch=count)
    if not (chosen := _first(_CHOSEN, parent, *parent.children(), getattr(part, "config", None))):
        raise InputError(f"{type(parent).__name__} does not say how many experts a token goes to")
    if layer.role is Role.GATE_UP:
        layer = replace(layer, activation=_experts_activation(part, parent), gating="halves")
    return replace(layer, experts=count, rows_per_token=chosen)


def _experts_activation(experts: Any, parent: nn.Module) -> str:
    """What gates the experts. Empty where no kernel fuses it, as when the model's own gate clamps."""
    if hasattr(experts, "_apply_gate") and experts._apply_gate.__name__ != "_default_apply_gate":
        return ""
    return activations.name_of(getattr(experts, "act_fn", getattr(parent, "activation", None))) or ""


def _heads(attention: nn.Module) -> dict[str, Any]:
    heads = _first(_HEADS, attention, getattr(attention, "config", None))
    groups = _first(["num_key_value_groups"], attention) or 1
    return {"heads": heads, "kv_heads": _first(_KV_HEADS, attention) or heads // groups}


def _first(names: Sequence[str], *owners: object) -> int:
    for owner, name in itertools.product(owners, names):
        # transformers raises the second for what varies by layer, and diffusers warns of a config's key.
        with contextlib.suppress(AttributeError, RuntimeError), warnings.catch_warnings(action="ignore"):
            if isinstance(value := getattr(owner, name), int):
                return value
    return 0
