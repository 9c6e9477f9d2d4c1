import pytest
from workload_files import EXPERTS, LLAMA, counts, problems, read, without

from autogemm import Problem
from autogemm.errors import InputError

LATENT = LLAMA | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 32,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 96,
    "first_k_dense_replace": 32,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 768,
}


@pytest.fixture(autouse=True, params=["built", "from keys"])
def reader(request):
    with without(*["transformers"] * (request.param == "from keys")):
        yield


def weights(config, **options):
    return {(problem.n, problem.k) for problem in problems(config, tokens=[16], **options)}


def test_llama_has_the_merged_separate_and_gated_forms():
    assert counts(LLAMA, tokens=[16]) == {
        Problem(16, 6144, 4096): 32,
        Problem(16, 4096, 4096): 64,
        Problem(16, 1024, 4096): 64,
        Problem(16, 14336, 4096): 64,
        Problem(16, 28672, 4096): 32,
        Problem(16, 14336, 4096, op="gated_linear"): 32,
        Problem(16, 4096, 14336): 32,
        Problem(16, 128256, 4096): 1,
    }


def test_tensor_parallelism_splits_n_going_in_and_k_coming_out():
    going_in = {(n, 4096) for n in (1536, 1024, 256, 3584, 7168, 32064)}
    assert weights(LLAMA, tp=4) == going_in | {(4096, 1024), (4096, 3584)}
    assert {(128, 4096), (256 + 2 * 128, 4096)} <= weights(LLAMA, tp=16)  # key-value heads are copied


def test_a_nested_config_with_its_own_head_size():
    inner = LLAMA | {"model_type": "gemma3_text", "hidden_act": "gelu_pytorch_tanh", "head_dim": 256}
    found = problems({"dtype": "float16", "text_config": inner | {"torch_dtype": None}}, tokens=[16])
    assert Problem(16, 4096, 8192, dtype="fp16") in found
    assert Problem(16, 14336, 4096, dtype="fp16", op="gated_linear", epilogue="gelu_tanh") in found


def test_qwen2_has_a_bias_on_qkv_alone():
    found = problems(LLAMA | {"model_type": "qwen2"}, tokens=[16])
    assert {problem.n for problem in found if problem.epilogue == "acc + row0"} == {6144, 4096, 1024}
    assert Problem(16, 4096, 4096) in found


def test_gpt2_keeps_its_weights_transposed():
    config = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 2, "vocab_size": 50257}
    assert set(problems(config | {"activation_function": "gelu_new"}, tokens=[16])) == {
        *(Problem(16, n, 768, layout="rrr", epilogue="bias") for n in (2304, 768, 3072)),
        Problem(16, 3072, 768, layout="rrr", epilogue="bias,gelu_tanh"),
        Problem(16, 768, 3072, layout="rrr", epilogue="bias"),
        Problem(16, 50257, 768),
    }


def test_experts_are_grouped_and_replace_the_dense_mlp():
    found = counts(EXPERTS, tokens=[16])
    assert {
        problem: count for problem, count in found.items() if problem.op == "grouped_mm" and not problem.top
    } == {
        Problem(64, n, k, op="grouped_mm", batch=64): count
        for n, k, count in ((768, 4096, 64), (1536, 4096, 32), (4096, 768, 32))
    }
    assert {(x.n, x.top, x.epilogue) for x in found if x.top} == {
        (768, 4, "silu(acc) * up"),
        (4096, 1, "acc * col0"),
        (4096, 1, "acc * col0_fp32"),
    }
    assert Problem(16, 64, 4096) in found
    assert Problem(16, 4096, 14336) not in found


def test_dense_layers_and_shared_experts():
    found = counts(LATENT | {"first_k_dense_replace": 3}, tokens=[16])
    assert (found[Problem(16, 4096, 14336)], found[Problem(16, 4096, 1536)]) == (3, 29)


def test_latent_attention():
    rest = {(7168, 4096), (14336, 4096), (4096, 7168), (64128, 4096)}
    common = rest | {(576, 4096), (16 * 224, 512), (4096, 16 * 96)}
    assert weights(LATENT, tp=2) == common | {(16 * 192, 4096)}
    assert weights(LATENT | {"q_lora_rank": 1536}, tp=2) == common | {
        (1536, 4096),
        (2112, 4096),
        (3072, 1536),
    }


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"tokens": ()}, "--tokens 1,16,512"),
        ({}, {"tp": 3}, "--tp 3 does not divide the model's 32 attention heads"),
        ({"num_attention_heads": None}, {}, "'llama': num_attention_heads must be a whole number"),
        ({"model_type": None}, {}, "has no model_type"),
        ({"model_type": "nemotron-nas"}, {}, "the architecture 'nemotron-nas': .*transformers"),
        ({"num_hidden_layers": 10**9}, {}, "num_hidden_layers must be at most"),
        ({"num_key_value_heads": 0}, {}, "num_key_value_heads must be from 1"),
        ({"hidden_size": "big"}, {}, "hidden_size must be a whole number"),
    ],
)
def test_errors(changes, options, message):
    with pytest.raises(InputError, match=message):
        read(LLAMA | changes, **{"tokens": [16]} | options)


def test_experts_that_the_architecture_lacks_are_noted():
    (note,) = read(LLAMA | {"num_experts": 8}, tokens=[16]).notes
    assert "no experts, though its config has num_experts" in note


def test_an_activation_in_capitals_is_fused_and_an_unknown_one_is_noted():
    assert counts(LLAMA | {"hidden_act": " SiLU"}, tokens=[16]) == counts(LLAMA, tokens=[16])
    assert "no kernel fuses the activation 'odd'" in read(LLAMA | {"hidden_act": "odd"}, tokens=[16]).notes


def test_a_flag_that_cannot_apply_is_noted():
    assert read(LLAMA, tokens=[16], defaults={"batch": 8}).notes == [
        "--batch does not apply to a file of this format"
    ]


@pytest.mark.parametrize(("word", "ours"), [("swish", "silu"), ("gelu_new", "gelu_tanh")])
def test_experts_are_gated_under_any_name_of_their_activation(word, ours):
    config = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    found = problems(config | {"hidden_act": word}, tokens=[16])
    assert f"{ours}(acc) * up" in {problem.epilogue for problem in found if problem.top}
