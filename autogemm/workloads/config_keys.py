"""The layers of a known architecture, from the keys of its config."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from autogemm.errors import InputError
from autogemm.problem.problem import MAX_SIZE
from autogemm.workloads import cells
from autogemm.workloads.architectures import ARCHITECTURES, Architecture, Key
from autogemm.workloads.folders import INSTALL
from autogemm.workloads.layer import Layer, Model
from autogemm.workloads.reading import shown

MAX_LAYERS = 1024

_WITH_VOCABULARY = ("ForCausalLM", "LMHeadModel", "ForMaskedLM")
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "relu": "relu",
}


def read(config: Mapping[str, Any]) -> Model:
    architecture = ARCHITECTURES[config["model_type"]]
    if "num_local_experts" in config:  # as transformers 5 saves every such count
        config = {"num_experts": config["num_local_experts"], **config}
    for key in (*architecture.unread, "per_layer_config"):
        if config.get(key):
            raise InputError(f"reading a model with {key} needs transformers; {INSTALL}")
    reader = _Reader(config, architecture)
    layers, classes = list(reader.body()), config.get("architectures")
    notes = ["the code that the config names is not run"] if config.get("auto_map") else []
    if not reader.activation:
        notes.append(f"no kernel fuses the activation {shown(reader.value(architecture.activation))}")
    if isinstance(classes, list) and classes and not str(classes[0]).endswith(_WITH_VOCABULARY):
        notes.append(f"any head of {shown(classes[0])} is left out; to read it, {INSTALL}")
    else:
        layers += reader.head()
    return Model(
        [replace(layer, stored_name=architecture.stored_name(layer.name)) for layer in layers], notes
    )


@dataclass(frozen=True)
class _Reader:
    config: Mapping[str, Any]
    facts: Architecture

    def body(self) -> Iterator[Layer]:
        attention = self._latent_attention if self.facts.is_latent else self._attention
        for index in range(self._size(self.facts.layers, most=MAX_LAYERS)):
            yield from attention(f"model.layers.{index}.self_attn")
            name = f"model.layers.{index}.mlp"
            yield from self._mixture(name) if self._is_sparse(index) else self._mlp(name, self._inner)

    def head(self) -> Iterator[Layer]:
        if self.facts.has_head_transform:
            yield Layer("lm_head.dense", self._hidden, self._hidden, has_bias=True)
        yield Layer(
            "lm_head", self._size(Key("vocab_size")), self._hidden, self.facts.head_bias, is_head=True
        )

    def _attention(self, name: str) -> Iterator[Layer]:
        heads = self._size(self.facts.heads)
        kv_heads = self._optional(self.facts.kv_heads) or heads
        if not (depth := self._optional(self.facts.head_dim)) and self._hidden % heads:
            raise InputError(
                f"the hidden size, {self._hidden}, is no multiple of {heads} heads; add head_dim"
            )
        depth, has_bias = depth or self._hidden // heads, self._flag(self.facts.bias)
        apart = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
        widths = {"qkv_proj": sum(apart.values())} if self.facts.has_fused_qkv else apart
        layer = partial(Layer, is_transposed=self.facts.is_transposed, heads=heads, kv_heads=kv_heads)
        for leaf, width in widths.items():
            yield layer(f"{name}.{leaf}", width * depth, self._hidden, has_bias)
        yield layer(f"{name}.o_proj", self._hidden, heads * depth, has_bias and self.facts.has_out_bias)

    def _latent_attention(self, name: str) -> Iterator[Layer]:
        heads, has_bias = self._size(self.facts.heads), self._flag(self.facts.bias)
        plain, rotary, value = (self._size(Key(f"{part}_head_dim")) for part in ("qk_nope", "qk_rope", "v"))
        q_rank, kv_rank = self._optional(Key("q_lora_rank")), self._size(Key("kv_lora_rank"))
        if q_rank:
            yield Layer(f"{name}.q_a_proj", q_rank, self._hidden, has_bias)
        q_name = "q_b_proj" if q_rank else "q_proj"
        yield Layer(f"{name}.{q_name}", heads * (plain + rotary), q_rank or self._hidden, heads=heads)
        yield Layer(f"{name}.kv_a_proj_with_mqa", kv_rank + rotary, self._hidden, has_bias)
        yield Layer(f"{name}.kv_b_proj", heads * (plain + value), kv_rank)
        yield Layer(f"{name}.o_proj", self._hidden, heads * value, has_bias)

    def _mlp(self, name: str, inner: int) -> Iterator[Layer]:
        has_bias = self._flag(self.facts.mlp_bias)
        up = Layer(f"{name}.up_proj", inner, self._hidden, has_bias, self.facts.is_transposed)
        active = replace(up, activation=self.activation)
        if not self.facts.is_gated:
            yield active
        elif self.facts.has_fused_gate:
            yield replace(active, name=f"{name}.gate_up_proj", n=2 * inner, gating="halves")
        else:
            yield from (replace(active, name=f"{name}.gate_proj", gating="pair"), up)
        yield replace(up, name=f"{name}.down_proj", n=self._hidden, k=inner)

    def _mixture(self, name: str) -> Iterator[Layer]:
        count, inner = self._optional(self.facts.experts), self._size(self.facts.expert_inner)
        experts = partial(Layer, experts=count, rows_per_token=self._size(Key("num_experts_per_tok")))
        yield Layer(f"{name}.gate", count, self._hidden)
        gated = partial(experts, activation=self.activation, gating="halves")
        yield gated(f"{name}.experts.gate_up_proj", 2 * inner, self._hidden)
        yield experts(f"{name}.experts.down_proj", self._hidden, inner)
        if shared := self._optional(self.facts.shared_experts, least=0):
            yield from self._mlp(f"{name}.shared_experts", shared * inner)
        if shared := self._optional(self.facts.shared_inner, least=0):
            yield from self._mlp(f"{name}.shared_expert", shared)
            yield Layer(f"{name}.shared_expert_gate", 1, self._hidden)

    def _is_sparse(self, index: int) -> bool:
        if not isinstance(dense := self.value(self.facts.dense_layers) or [], list):
            raise InputError(f"mlp_only_layers must be a list of layers, not {shown(dense)}")
        return (
            self._optional(self.facts.experts, least=0) > 0
            and index >= self._optional(self.facts.first_sparse, least=0)
            and (index + 1) % (self._optional(self.facts.sparse_step) or 1) == 0
            and index not in dense
        )

    @property
    def activation(self) -> str:
        """Our name for the config's, or empty for one that no kernel fuses."""
        word = str(self.value(self.facts.activation)).strip().lower()
        return self.facts.gelu if word == "gelu" else _ACTIVATIONS.get(word, "")

    @property
    def _hidden(self) -> int:
        return self._size(self.facts.hidden)

    @property
    def _inner(self) -> int:
        is_derived = self.facts.inner.default is None and self.value(self.facts.inner) is None
        return 4 * self._hidden if is_derived else self._size(self.facts.inner)

    def value(self, key: Key | None) -> object:
        if key and key.name not in self.config and key.default is ...:
            raise InputError(f"the config has no {key.name}; add it, or {INSTALL}")
        return key and self.config.get(key.name, key.default)

    def _size(self, key: Key, least: int = 1, most: int = MAX_SIZE) -> int:
        if not least <= (size := cells.whole_number(key.name, self.value(key))) <= most:
            raise InputError(f"{key.name} must be from {least} to {most}, not {size}")
        return size

    def _optional(self, key: Key | None, least: int = 1) -> int:
        """A size, or 0 where it is null or the architecture has none."""
        return 0 if key is None or self.value(key) is None else self._size(key, least)

    def _flag(self, fact: Key | bool) -> bool:
        return fact if isinstance(fact, bool) else cells.boolean(fact.name, self.value(fact) or False)
