"""The architectures that are read without transformers. A test holds each to what transformers builds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Architecture:
    """A model's facts. A string is the config's key for one, and any other value is fixed by its code."""

    hidden: str = "hidden_size"
    layers: str = "num_hidden_layers"
    heads: str = "num_attention_heads"
    kv_heads: str | None = "num_key_value_heads"
    head_dim: str | None = "head_dim"
    inner: str = "intermediate_size"
    activation: str = "hidden_act"
    gelu: str = "gelu"  # what the config means by that word
    qkv_bias: str | bool = "attention_bias"
    out_bias: str | bool = "attention_bias"
    mlp_bias: str | bool = False
    head_bias: bool = False
    is_gated: bool = True
    is_latent: bool = False
    is_transposed: bool = False
    has_fused_qkv: bool = False
    has_fused_gate: bool = False
    has_head_transform: bool = False
    experts: str | None = None
    expert_inner: str = "moe_intermediate_size"
    shared_experts: str | None = None
    shared_inner: str | None = None
    first_sparse: str | None = None
    sparse_step: str | None = None
    dense_layers: str | None = None
    # The keys that may be absent, and then their values. None lets a size be derived.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Keys that add layers of another sort when they are on.
    unread: tuple[str, ...] = ()
    # Each part of Llama's names that a checkpoint spells otherwise, replaced in this order.
    spellings: Mapping[str, str] = field(default_factory=dict)

    def stored_name(self, name: str) -> str:
        """What a checkpoint calls the layer that Llama would call `name`."""
        for usual, own in self.spellings.items():
            name = name.replace(usual, own)
        return name

    def but(self, defaults: Mapping[str, Any] | None = None, **facts: Any) -> "Architecture":
        return replace(self, defaults={**self.defaults, **(defaults or {})}, **facts)


_BASE = Architecture(defaults={"hidden_act": "silu", "attention_bias": False, "head_dim": None})
_UNBIASED = _BASE.but(qkv_bias=False, out_bias=False)
_GROUPS_OPTIONAL = _BASE.but({"num_key_value_heads": None})
_LLAMA = _GROUPS_OPTIONAL.but({"mlp_bias": False}, mlp_bias="mlp_bias")
_GEMMA = _BASE.but(
    {"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh"}, activation="hidden_activation"
)
_QWEN2 = _UNBIASED.but(qkv_bias=True)
_DEEPSEEK = _BASE.but(
    is_latent=True,
    experts="n_routed_experts",
    shared_experts="n_shared_experts",
    first_sparse="first_k_dense_replace",
)
_CLASSIC = Architecture(
    kv_heads=None, head_dim=None, qkv_bias=True, out_bias=True, mlp_bias=True, is_gated=False
)
_BERT = _CLASSIC.but(head_bias=True, has_head_transform=True, unread=("add_cross_attention",))
_GPT = _CLASSIC.but(
    {"n_inner": None},
    hidden="n_embd",
    layers="n_layer",
    heads="n_head",
    inner="n_inner",
    activation="activation_function",
)

_PHI_NAMES = {"o_proj": "dense", "up_proj": "fc1", "down_proj": "fc2"}
_GPT_NAMES = {"model.layers": "transformer.h", "self_attn": "attn"}
_GPT2_MLP_NAMES = {"up_proj": "c_fc", "down_proj": "c_proj"}
_GPT2_NAMES = _GPT_NAMES | _GPT2_MLP_NAMES | {"qkv_proj": "c_attn", "o_proj": "c_proj"}
_GPTJ_NAMES = _GPT_NAMES | {"o_proj": "out_proj", "up_proj": "fc_in", "down_proj": "fc_out"}
_NEOX_NAMES = {
    "model.": "gpt_neox.",
    "self_attn.qkv_proj": "attention.query_key_value",
    "self_attn.o_proj": "attention.dense",
    "up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
    "lm_head": "embed_out",
}
_MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_up_proj": "0.w1", "down_proj": "0.w2"}
_GRANITE_NAMES = {
    "mlp.gate": "block_sparse_moe.router.layer",
    "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear",
    "mlp.experts.down_proj": "block_sparse_moe.output_linear",
}
_ROBERTA_NAMES = {
    "model.layers": "roberta.encoder.layer",
    **{f"self_attn.{word[0]}_proj": f"attention.self.{word}" for word in ("query", "key", "value")},
    "self_attn.o_proj": "attention.output.dense",
    "mlp.up_proj": "intermediate.dense",
    "mlp.down_proj": "output.dense",
    "lm_head": "lm_head.decoder",
    "decoder.dense": "dense",
}
_BERT_NAMES = _ROBERTA_NAMES | {
    "roberta": "bert",
    "lm_head.dense": "cls.predictions.transform.dense",
    "lm_head.": "cls.predictions.",
}

_QWEN3 = _BASE.but({"head_dim": 128})
_QWEN3_MOE = _BASE.but(
    {"decoder_sparse_step": 1, "mlp_only_layers": None},
    experts="num_experts",
    sparse_step="decoder_sparse_step",
    dense_layers="mlp_only_layers",
)
_QWEN2_VL = _QWEN2.but(head_dim=None)
_MIXTRAL = _UNBIASED.but(
    experts="num_local_experts", expert_inner="intermediate_size", spellings=_MIXTRAL_NAMES
)
_OLMOE = _GROUPS_OPTIONAL.but(experts="num_experts", expert_inner="intermediate_size")
_GLM = _BASE.but({"attention_bias": True, "head_dim": 128}, out_bias=False, has_fused_gate=True)

ARCHITECTURES = {
    "arcee": _LLAMA.but({"hidden_act": "relu2"}, is_gated=False),
    "bert": _BERT.but(spellings=_BERT_NAMES),
    "cohere": _GROUPS_OPTIONAL,
    "cohere2": _GROUPS_OPTIONAL,
    "deepseek_v2": _DEEPSEEK.but({"mlp_bias": False}, mlp_bias="mlp_bias"),
    "deepseek_v3": _DEEPSEEK,
    "ernie4_5": _BASE.but(
        {"use_bias": False, "head_dim": 128}, qkv_bias="use_bias", out_bias="use_bias", mlp_bias="use_bias"
    ),
    "exaone4": _UNBIASED,
    "flex_olmo": _OLMOE,
    "gemma": _GEMMA.but({"hidden_act": "gelu"}, activation="hidden_act", gelu="gelu_tanh"),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "glm": _GLM,
    "glm4": _GLM,
    "gpt2": _GPT.but(
        is_transposed=True, has_fused_qkv=True, unread=("add_cross_attention",), spellings=_GPT2_NAMES
    ),
    "gpt_neox": _CLASSIC.but(
        {"attention_bias": True},
        qkv_bias="attention_bias",
        out_bias="attention_bias",
        has_fused_qkv=True,
        spellings=_NEOX_NAMES,
    ),
    "gptj": _GPT.but(qkv_bias=False, out_bias=False, head_bias=True, spellings=_GPTJ_NAMES),
    "granite": _LLAMA,
    "granitemoe": _GROUPS_OPTIONAL.but(
        experts="num_local_experts", expert_inner="intermediate_size", spellings=_GRANITE_NAMES
    ),
    "llama": _LLAMA,
    "minimax_m2": _MIXTRAL.but({"head_dim": 128}),
    "ministral3": _UNBIASED.but({"head_dim": 128}),
    "mistral": _UNBIASED,
    "mixtral": _MIXTRAL,
    "olmo": _GROUPS_OPTIONAL,
    "olmo2": _GROUPS_OPTIONAL,
    "olmo3": _GROUPS_OPTIONAL,
    "olmoe": _OLMOE,
    "phi": _CLASSIC.but(
        {"num_key_value_heads": None, "head_dim": None},
        kv_heads="num_key_value_heads",
        head_dim="head_dim",
        head_bias=True,
        spellings=_PHI_NAMES,
    ),
    "phi3": _UNBIASED.but({"num_key_value_heads": None}, has_fused_qkv=True, has_fused_gate=True),
    "qwen2": _QWEN2,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen2_moe": _QWEN3_MOE.but(
        {"qkv_bias": True},
        qkv_bias="qkv_bias",
        out_bias=False,
        shared_inner="shared_expert_intermediate_size",
    ),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_vl_moe_text": _QWEN3_MOE,
    "qwen3_vl_text": _QWEN3,
    "roberta": _BERT.but(spellings=_ROBERTA_NAMES),
    "smollm3": _BASE.but({"mlp_bias": False}, mlp_bias="mlp_bias"),
    "stablelm": _UNBIASED.but({"use_qkv_bias": False}, qkv_bias="use_qkv_bias", head_dim=None),
    "starcoder2": _BASE.but(
        {"use_bias": True, "hidden_act": "gelu_pytorch_tanh"},
        qkv_bias="use_bias",
        out_bias="use_bias",
        mlp_bias="use_bias",
        is_gated=False,
        spellings=_GPT2_MLP_NAMES,
    ),
    "xlm-roberta": _BERT.but(spellings=_ROBERTA_NAMES),
}
