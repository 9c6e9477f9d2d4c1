"""Checkpoints whose layers differ in format, under whatever names they give them."""

import json

import pytest
import safetensors
import torch
import transformers
from workload_files import EXPERTS, LLAMA, read, without

from autogemm import workloads
from autogemm.errors import InputError
from autogemm.workloads import config_keys
from autogemm.workloads.architectures import ARCHITECTURES
from autogemm.workloads.built import transformers as built
from autogemm.workloads.quantization import LayerIndex

TWO = {"num_hidden_layers": 2}
SMALL = TWO | {
    "hidden_size": 128,
    "intermediate_size": 384,
    "moe_intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 208,
    "pad_token_id": 0,
    "num_experts_per_tok": 2,
    "dtype": "bfloat16",
}
MIXTRAL = SMALL | {"model_type": "mixtral", "num_local_experts": 4}
NEMOTRON = SMALL | {"model_type": "nemotron_h", "hybrid_override_pattern": "*E", "n_routed_experts": 4}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
Q, DOWN, HEAD, EXPERTS_DOWN = (4096, 4096), (4096, 14336), (128256, 4096), (4096, 768)


def quantized(config, settings, **flags):
    with without(*["transformers"] * (config["model_type"] in ("llama", "qwen3_moe"))):  # for speed
        return read(config | {"quantization_config": settings}, tokens=[16], defaults=flags)


def formats(workload, shape):
    """How many layers of this (N, K) have each format."""
    found = [(x, count) for x, count in workload.counts.items() if (x.n, x.k) == shape]
    return {problem.weights or problem.dtype: count for problem, count in found if not problem.top}


@pytest.mark.parametrize("config", [MIXTRAL, NEMOTRON], ids=lambda config: config["model_type"])
def test_layers_are_named_as_save_pretrained_names_them(config, tmp_path):
    meta = built.build(config)
    type(meta)(meta.config).to(torch.bfloat16).save_pretrained(tmp_path)
    with safetensors.safe_open(tmp_path / "model.safetensors", "pt") as file:
        saved = [key.removesuffix(".weight") for key in file.keys()]  # noqa: SIM118
    assert {layer.stored_name for layer in built.read(config).layers} <= set(saved)
    assert any(problem.weights for problem in quantized(config, NVFP4).counts)
    assert quantized(config, NVFP4 | {"ignore": saved}).counts == quantized(config, None).counts


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_keys_name_layers_as_a_checkpoint_does(name):
    usual = json.loads(transformers.CONFIG_MAPPING[name]().to_json_string(use_diff=False))
    config = {key: value for key, value in usual.items() if not isinstance(value, list)}
    config |= {ARCHITECTURES[name].layers.name: 4, "num_experts_per_tok": 2}

    index = LayerIndex(config_keys.read(config).layers)
    for layer in built.read(config).layers:
        assert (layer.n, layer.k) in {(x.n, x.k) for x in index.find([layer.stored_name])}, layer


@pytest.mark.parametrize(
    "name",
    [
        "backbone.layers.0.mixer.k_proj",
        "backbone.layers.0.mixer.k_proj.weight",
        "backbone.*.k_proj",
        r"re:backbone\.layers\.\d\.mixer\.k",
        r".*\.k_proj$",
        "model.layers.0.mixer.k_proj",
    ],
)
def test_a_layer_is_spared_under_either_name_in_any_notation(name):
    workload = quantized(NEMOTRON, NVFP4 | {"ignore": [name]})
    assert formats(workload, (32, 128)) == {"bf16": 1, "nvfp4": 1}
    assert not any("no layer" in note for note in workload.notes)


@pytest.mark.parametrize("missing", [(), ("transformers",)])
def test_experts_are_spared_under_the_checkpoints_names(missing):
    names = [f"model.layers.1.block_sparse_moe.experts.{index}.w2" for index in range(4)]
    with without(*missing):
        assert formats(quantized(MIXTRAL, NVFP4 | {"ignore": names}), (128, 384)) == {"nvfp4": 1, "bf16": 1}


def test_a_name_that_matches_no_layer_is_said_unless_it_is_of_no_gemm():
    names = ["model.layers.0.input_layernorm", "model.visual*", "mtp*", *(f"blocks.{x}" for x in range(5))]
    (note,) = quantized(LLAMA, FP8 | {"ignored_layers": names}).notes
    assert note.endswith("no layer that was read: 'blocks.0', 'blocks.1', 'blocks.2' and 2 more")


LISTED = {
    "model.layers.0.self_attn": {"quant_algo": "FP8"},
    "model.layers.0.self_attn.o_proj": {"quant_algo": "W4A16_AWQ", "group_size": 64},
    "model.language_model.layers.1.mlp.down_proj": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    "lm_head": {"quant_algo": "W4A16_NVFP4"},
}


@pytest.mark.parametrize("is_beside", [False, True])
def test_mixed_precision_gives_each_listed_layer_its_format(tmp_path, is_beside):
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": LISTED}
    own = {} if is_beside else {"quantization_config": MIXED | settings}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | TWO | own))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    workload = workloads.read(tmp_path, tokens=[16])
    assert formats(workload, Q) == {"e4m3": 1, "int4": 1, "bf16": 2}
    assert formats(workload, DOWN) == {"bf16": 1, "nvfp4": 1}
    assert formats(workload, HEAD) == {"nvfp4": 1}
    assert not workload.skipped


def test_mixed_precision_skips_only_the_layers_that_no_kernel_serves():
    listed = LISTED | {"model.layers.0.mlp.down_proj": {"quant_algo": "W6A6"}}
    workload = quantized(LLAMA | TWO, MIXED | {"quantized_layers": listed})
    assert formats(workload, DOWN) == {"nvfp4": 1}
    assert ["'w6a6'" in reason for reason in workload.skipped] == [True]


def test_mixed_precision_over_an_fp8_checkpoint_leaves_the_rest_in_fp8():
    listed = {"layers.0.mlp.experts": {"quant_algo": "NVFP4"}}
    settings = MIXED | FP8 | {"quantized_layers": listed, "ignore": ["*.self_attn.*"]}
    workload = quantized(EXPERTS | TWO, settings)
    assert formats(workload, EXPERTS_DOWN) == {"nvfp4": 1, "e4m3": 1}
    assert formats(workload, Q) == {"e4m3": 4}


def test_flags_override_mixed_precision():
    workload = quantized(LLAMA | TWO, MIXED | {"quantized_layers": LISTED}, weights="int4")
    assert {(x.weights, x.group_size) for x in workload.counts} == {("int4", 64)}


@pytest.mark.parametrize("listed", [["lm_head"], {"lm_head": "FP8"}, {"lm_head": {}}])
def test_a_malformed_list_of_layers_is_refused(listed):
    with pytest.raises(InputError, match="must give a quant_algo for each name"):
        quantized(LLAMA, MIXED | {"quantized_layers": listed})


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        ({"expert_dtype": "fp4"}, {}, "mxfp4"),
        ({}, {"expert_dtype": "fp4"}, "mxfp4"),
        ({}, {"store_dtype": "mxfp4"}, "mxfp4"),
        ({"expert_dtype": "fp4"}, {"moe_quant_algo": "NVFP4"}, "nvfp4"),
        ({"expert_dtype": "fp8"}, {}, "e4m3"),
        ({"expert_dtype": "bfloat16"}, {}, "bf16"),
        ({"expert_dtype": "fp6"}, {}, None),
    ],
)
def test_experts_may_have_a_format_of_their_own(outer, inner, expected):
    workload = quantized(EXPERTS | TWO | outer, FP8 | inner)
    assert formats(workload, EXPERTS_DOWN) == ({expected: 2} if expected else {})
    assert formats(workload, Q) == {"e4m3": 4}
    assert ["expert_dtype is 'fp6'" in reason for reason in workload.skipped] == [True] * (not expected)


GEMMA = {"model_type": "gemma4_text", "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (GEMMA, "gelu_tanh(acc) * up"),
        (GEMMA | {"hidden_activation": "relu", "hidden_act": "silu"}, "relu(acc) * up"),
        (MIXTRAL | {"hidden_act": "gelu"}, "gelu(acc) * up"),
        (MIXTRAL | {"hidden_act": "mish"}, ""),
        ({"model_type": "jetmoe", "activation_function": "relu"}, "relu(acc) * up,"),  # and attention's
        ({"model_type": "deepseek_v4"}, ""),  # which clamps
    ],
)
def test_experts_are_gated_as_the_model_gates_them(config, expected):
    workload = read(SMALL | config, tokens=[16])
    assert {x.epilogue for x in workload.counts if x.top > 1} == set(expected.split(","))


def test_experts_that_are_a_layer_each_are_named_one_by_one():
    config = {"model_type": "switch_transformers", "num_layers": 2, "num_decoder_layers": 0, "num_experts": 4}
    config |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 0, "d_ff": 256}
    workload = quantized(
        config | {"dtype": "bfloat16"}, {"quant_method": "mxfp4", "ignore": ["experts.expert_2"]}
    )
    assert formats(workload, (768, 256)) == {"mxfp4": 3, "bf16": 2}  # and the dense layer
