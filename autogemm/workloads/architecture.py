"""The weights of a transformer, from the keys of its Hugging Face config."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autogemm.errors import InputError
from autogemm.gemm.problem import MAX_SIZE
from autogemm.workloads import cells, jsontext
from autogemm.workloads.reading import shown

HIDDEN = ("hidden_size", "n_embd", "d_model", "n_embed", "dim")
_LAYERS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "decoder_layers")
_HEADS = ("num_attention_heads", "n_head", "num_heads", "n_heads", "decoder_attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "multi_query_group_num")
_INNER = (
    "intermediate_size",
    "n_inner",
    "ffn_dim",
    "d_ff",
    "ffn_hidden_size",
    "hidden_dim",
    "decoder_ffn_dim",
)
_ACTIVATION = ("hidden_activation", "hidden_act", "activation_function", "dense_act_fn", "activation")
_EXPERTS = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "experts_per_token", "moe_top_k", "moe_k", "top_k_experts")
_SHARED_EXPERTS = ("n_shared_experts", "num_shared_experts")
_SHARED_INNER = ("shared_expert_intermediate_size", "shared_intermediate_size")
_MAY_BE_ZERO = (*_SHARED_EXPERTS, *_SHARED_INNER, "first_k_dense_replace")
_ANY_BIAS = ("use_bias", "bias", "enable_bias", "add_bias_linear")
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish", "swiglu"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("gelu", "geglu"), "gelu"),
    "relu": "relu",
}

# What a model's code says, and its config does not.
_GATED_GELU = ("gemma", "recurrent_gemma", "modernbert")
_PLAIN_MLP = ("bert", "gpt2", "bloom", "mpt")
_QKV_BIAS = ("qwen2",)
_NO_BIAS = ("t5", "mt5", "mpt")
_MLP_BIAS = ("gptj", "codegen")  # and none in attention
_TRANSPOSED = ("gpt2", "openai-gpt")  # Conv1D keeps its weight as (K, N)
_ONE_SHARED_EXPERT = ("llama4",)
_HEAD_BIAS = ("bert", "roberta", "xlm-roberta", "distilbert", "gptj", "phi")


@dataclass(frozen=True)
class Weight:
    """An (n, k) matrix on one GPU, and how many like it a forward pass multiplies by."""

    n: int
    k: int
    count: int
    has_bias: bool = False
    activation: str = ""  # fused into the GEMM
    is_gated: bool = False  # it stands for gate and up, each (n, k)
    experts: int = 0
    rows_per_token: int = 1
    is_in_block: bool = True  # the head and the router are never quantized or transposed


@dataclass(frozen=True)
class Architecture:
    """Engines differ in which weights they merge, so each form is given."""

    config: Mapping[str, Any]
    tp: int

    def weights(self) -> Iterator[Weight]:
        yield from self._latent_attention() if self._size("kv_lora_rank", default=0) else self._attention()
        sparse = self._sparse_layers()
        if sparse < self._layers:
            inner = self._size("intermediate_size_mlp", *_INNER, default=4 * self._hidden)
            yield from self._mlp(inner, self._layers - sparse)
        if sparse:
            yield from self._mixture(sparse)
        if vocabulary := self._size("vocab_size", "padded_vocab_size", default=0):
            has_bias = self._flag("lm_head_bias", default=self._model_type in _HEAD_BIAS)
            yield Weight(-(-vocabulary // self.tp), self._hidden, 1, has_bias, is_in_block=False)

    @property
    def is_transposed(self) -> bool:
        return self._model_type in _TRANSPOSED

    def doubts(self) -> Iterator[str]:
        """What the user should know was assumed."""
        if not self._activation:
            name = self._word(*_ACTIVATION)
            cause = (
                f"no kernel fuses the activation {shown(name)}" if name else "the config names no activation"
            )
            yield f"{cause}; the MLP is taken to be {'gated' if self._is_gated else 'plain'}"
        if self._size("vocab_size", default=0) % self.tp:
            yield f"the vocabulary is rounded up to a multiple of {self.tp}; an engine may pad it further"

    def _attention(self) -> Iterator[Weight]:
        heads = self._size(*_HEADS)
        depth = self._size("head_dim", "d_kv", "kv_channels", default=0) or self._head_depth(heads)
        is_multi_query = self._flag("multi_query") and not self._flag("new_decoder_architecture")
        kv_heads = 1 if is_multi_query else self._size(*_KV_HEADS, default=heads)
        q = self._share(heads, "attention heads") * depth
        # With more GPUs than key-value heads, each holds a copy of one.
        kv = depth * (1 if self.tp % kv_heads == 0 else self._share(kv_heads, "key-value heads"))
        has_bias = self._flag(
            "attention_bias", default=self._has_biases and self._model_type not in _MLP_BIAS
        )
        usual = has_bias or self._model_type.startswith(_QKV_BIAS)
        qkv_bias = self._flag("qkv_bias", "add_qkv_bias", "use_qkv_bias", default=usual)
        for n, copies in ((q + 2 * kv, 1), (q, 1), (kv, 2)):
            yield Weight(n, self._hidden, copies * self._layers, qkv_bias)
        yield Weight(self._hidden, q, self._layers, has_bias)

    def _latent_attention(self) -> Iterator[Weight]:
        """The projections down to the latents are on every GPU; those up from them are split by head."""
        heads = self._share(self._size(*_HEADS), "attention heads")
        plain, rotary, value = map(self._size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        q_rank, kv_rank = self._size("q_lora_rank", default=0), self._size("kv_lora_rank")
        has_bias = self._flag("attention_bias")
        for n in (kv_rank + rotary, *((q_rank, q_rank + kv_rank + rotary) if q_rank else ())):
            yield Weight(n, self._hidden, self._layers, has_bias)
        yield Weight(heads * (plain + rotary), q_rank or self._hidden, self._layers)
        yield Weight(heads * (plain + value), kv_rank, self._layers)
        yield Weight(self._hidden, heads * value, self._layers, has_bias)

    def _mlp(self, whole: int, layers: int) -> Iterator[Weight]:
        inner = self._share(whole, "intermediate columns")
        up = Weight(inner, self._hidden, layers, self._flag("mlp_bias", default=self._has_biases))
        yield replace(up, count=2 * layers) if self._is_gated else up
        if self._is_gated:
            yield replace(up, n=2 * inner)
        if self._activation and not (self._is_gated and up.has_bias):  # gated_linear takes no bias
            yield replace(up, activation=self._activation, is_gated=self._is_gated)
        yield replace(up, n=self._hidden, k=inner)

    def _mixture(self, layers: int) -> Iterator[Weight]:
        experts, chosen = self._size(*_EXPERTS), self._size(*_CHOSEN)
        inner = self._size("moe_intermediate_size", *_INNER)
        yield Weight(experts, self._hidden, layers, is_in_block=False)
        for weight in self._mlp(inner, layers):
            if not weight.activation:  # models apply it after grouped_mm, which takes none
                yield replace(weight, has_bias=False, experts=experts, rows_per_token=chosen)
        usual = int(self._model_type.startswith(_ONE_SHARED_EXPERT))
        shared = inner * self._size(*_SHARED_EXPERTS, default=usual)
        if shared := self._size(*_SHARED_INNER, default=shared):
            yield from self._mlp(shared, layers)
            if self._model_type.startswith("qwen"):  # one more column weighs the shared expert
                yield Weight(1, self._hidden, layers, is_in_block=False)

    def _sparse_layers(self) -> int:
        if self._size(*_EXPERTS, default=0) <= 1:
            return 0
        step = self._size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
        listed = self.config.get("mlp_only_layers")
        dense = self._size("first_k_dense_replace", default=len(listed) if isinstance(listed, list) else 0)
        return max(0, self._layers - dense) // step

    @property
    def _hidden(self) -> int:
        return self._size(*HIDDEN)

    @property
    def _layers(self) -> int:
        return self._size(*_LAYERS, default=1)

    @property
    def _model_type(self) -> str:
        return self._word("model_type")

    @property
    def _activation(self) -> str:
        """Empty for one that no kernel fuses."""
        usual = "silu" if self._is_gated else ""
        return _ACTIVATIONS.get(self._word(*_ACTIVATION) or usual, "")

    @property
    def _is_gated(self) -> bool:
        name = self._word(*_ACTIVATION)
        if self._model_type.startswith(_GATED_GELU) or self._word("feed_forward_proj").startswith("gated"):
            return True
        if name.endswith("glu") or "elu" in name:
            return name.endswith("glu")
        has_layer_norm = self._find(("layer_norm_epsilon", "layer_norm_eps", "n_embd")) is not None
        return name in _ACTIVATIONS or not (has_layer_norm or self._model_type.endswith(_PLAIN_MLP))

    @property
    def _has_biases(self) -> bool:
        """Models with a plain MLP are of the generation that had biases everywhere."""
        return self._flag(*_ANY_BIAS, default=not self._is_gated and self._model_type not in _NO_BIAS)

    def _head_depth(self, heads: int) -> int:
        if self._hidden % heads:
            raise InputError(
                f"the hidden size, {self._hidden}, is no multiple of {heads} heads; add head_dim"
            )
        return self._hidden // heads

    def _share(self, total: int, what: str) -> int:
        if total % self.tp:
            raise InputError(f"--tp {self.tp} does not divide the model's {total} {what}")
        return total // self.tp

    def _find(self, keys: tuple[str, ...]) -> str | None:
        return next((key for key in keys if self.config.get(key) is not None), None)

    def _size(self, *keys: str, default: int | None = None) -> int:
        """By the first of the keys that the config has. Only one with a default may be absent."""
        if (key := self._find(keys)) is None:
            if default is None:
                raise InputError(
                    f"the config has no {keys[0]}; save it whole, with config.to_json_string(False)"
                )
            return default
        size = jsontext.integer(key, self.config[key])
        if size > MAX_SIZE or (size == 0 and default != 0 and key not in _MAY_BE_ZERO):
            raise InputError(f"{key} must be from 1 to {MAX_SIZE}, not {size}")
        return size

    def _flag(self, *keys: str, default: bool = False) -> bool:
        return cells.boolean(key, self.config[key]) if (key := self._find(keys)) else default

    def _word(self, *keys: str) -> str:
        return str(self.config[key]).strip().lower() if (key := self._find(keys)) else ""
