"""The architectures that are read without transformers. A test holds each to what transformers builds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Key:
    """A fact that the config gives. With no default it must be there; a size that is None is derived."""

    name: str
    default: object = ...


@dataclass(frozen=True)
class Architecture:
    """A model's facts. One that is no Key is fixed by its code."""

    hidden: Key = Key("hidden_size")
    layers: Key = Key("num_hidden_layers")
    heads: Key = Key("num_attention_heads")
    kv_heads: Key | None = Key("num_key_value_heads")
    head_dim: Key | None = Key("head_dim", None)
    inner: Key = Key("intermediate_size")
    activation: Key = Key("hidden_act", "silu")
    gelu: str = "gelu"  # what the config means by that word
    bias: Key | bool = Key("attention_bias", False)  # of attention
    has_out_bias: bool = True  # whether that goes for its output too
    mlp_bias: Key | bool = False
    head_bias: bool = False
    is_gated: bool = True
    is_latent: bool = False
    is_transposed: bool = False
    has_fused_qkv: bool = False
    has_fused_gate: bool = False
    has_head_transform: bool = False
    experts: Key | None = None
    expert_inner: Key = Key("moe_intermediate_size")
    shared_experts: Key | None = None
    shared_inner: Key | None = None
    first_sparse: Key | None = None
    sparse_step: Key | None = None
    dense_layers: Key | None = None
    # Keys that add layers of another sort when they are on.
    unread: tuple[str, ...] = ()
    # Each part of Llama's names that a checkpoint spells otherwise, replaced in this order.
    spellings: Mapping[str, str] = field(default_factory=dict)

    def stored_name(self, name: str) -> str:
        """What a checkpoint calls the layer that Llama would call `name`."""
        for usual, own in self.spellings.items():
            name = name.replace(usual, own)
        return name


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

_HEAD_128, _ANY_GROUPS = Key("head_dim", 128), Key("num_key_value_heads", None)
_MLP_BIAS, _INNER = Key("mlp_bias", False), Key("intermediate_size")

_UNBIASED = Architecture(bias=False)
_OLMO = Architecture(kv_heads=_ANY_GROUPS)
_LLAMA = replace(_OLMO, mlp_bias=_MLP_BIAS)
_GEMMA = Architecture(head_dim=Key("head_dim", 256), activation=Key("hidden_activation", "gelu_pytorch_tanh"))
_QWEN2 = Architecture(bias=True, has_out_bias=False)
_GLM = replace(_QWEN2, head_dim=_HEAD_128, bias=Key("attention_bias", True), has_fused_gate=True)
_QWEN3 = Architecture(head_dim=_HEAD_128)

_OLMOE = replace(_OLMO, experts=Key("num_experts"), expert_inner=_INNER)
_MIXTRAL = replace(_UNBIASED, experts=Key("num_local_experts"), expert_inner=_INNER, spellings=_MIXTRAL_NAMES)
_QWEN3_MOE = Architecture(
    experts=Key("num_experts"),
    sparse_step=Key("decoder_sparse_step", 1),
    dense_layers=Key("mlp_only_layers", None),
)
_DEEPSEEK = Architecture(
    is_latent=True,
    experts=Key("n_routed_experts"),
    shared_experts=Key("n_shared_experts"),
    first_sparse=Key("first_k_dense_replace"),
)

_CLASSIC = Architecture(activation=Key("hidden_act"), bias=True, mlp_bias=True, is_gated=False)
_UNGROUPED = replace(_CLASSIC, kv_heads=None, head_dim=None)
_BERT = replace(_UNGROUPED, head_bias=True, has_head_transform=True, unread=("add_cross_attention",))
_GPT = replace(
    _UNGROUPED,
    hidden=Key("n_embd"),
    layers=Key("n_layer"),
    heads=Key("n_head"),
    inner=Key("n_inner", None),
    activation=Key("activation_function"),
)

ARCHITECTURES = {
    "arcee": replace(_LLAMA, activation=Key("hidden_act", "relu2"), is_gated=False),
    "bert": replace(_BERT, spellings=_BERT_NAMES),
    "cohere": _OLMO,
    "cohere2": _OLMO,
    "deepseek_v2": replace(_DEEPSEEK, mlp_bias=_MLP_BIAS),
    "deepseek_v3": _DEEPSEEK,
    "ernie4_5": replace(_QWEN3, bias=Key("use_bias", False), mlp_bias=Key("use_bias", False)),
    "exaone4": _UNBIASED,
    "flex_olmo": _OLMOE,
    "gemma": replace(_GEMMA, activation=Key("hidden_act", "gelu"), gelu="gelu_tanh"),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "glm": _GLM,
    "glm4": _GLM,
    "gpt2": replace(_GPT, is_transposed=True, has_fused_qkv=True, unread=_BERT.unread, spellings=_GPT2_NAMES),
    "gpt_neox": replace(
        _UNGROUPED, bias=Key("attention_bias", True), has_fused_qkv=True, spellings=_NEOX_NAMES
    ),
    "gptj": replace(_GPT, bias=False, head_bias=True, spellings=_GPTJ_NAMES),
    "granite": _LLAMA,
    "granitemoe": replace(_OLMOE, experts=Key("num_local_experts"), spellings=_GRANITE_NAMES),
    "llama": _LLAMA,
    "minimax_m2": replace(_MIXTRAL, head_dim=_HEAD_128),
    "ministral3": replace(_UNBIASED, head_dim=_HEAD_128),
    "mistral": _UNBIASED,
    "mixtral": _MIXTRAL,
    "olmo": _OLMO,
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "olmoe": _OLMOE,
    "phi": replace(_CLASSIC, kv_heads=_ANY_GROUPS, head_bias=True, spellings=_PHI_NAMES),
    "phi3": replace(_UNBIASED, kv_heads=_ANY_GROUPS, has_fused_qkv=True, has_fused_gate=True),
    "qwen2": _QWEN2,
    "qwen2_5_vl_text": replace(_QWEN2, head_dim=None),
    "qwen2_moe": replace(
        _QWEN3_MOE,
        bias=Key("qkv_bias", True),
        has_out_bias=False,
        shared_inner=Key("shared_expert_intermediate_size"),
    ),
    "qwen2_vl_text": replace(_QWEN2, head_dim=None),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_vl_moe_text": _QWEN3_MOE,
    "qwen3_vl_text": _QWEN3,
    "roberta": replace(_BERT, spellings=_ROBERTA_NAMES),
    "smollm3": Architecture(mlp_bias=_MLP_BIAS),
    "stablelm": replace(_QWEN2, bias=Key("use_qkv_bias", False), head_dim=None),
    "starcoder2": replace(
        _CLASSIC,
        activation=Key("hidden_act", "gelu_pytorch_tanh"),
        bias=Key("use_bias", True),
        mlp_bias=Key("use_bias", True),
        spellings=_GPT2_MLP_NAMES,
    ),
    "xlm-roberta": replace(_BERT, spellings=_ROBERTA_NAMES),
}
