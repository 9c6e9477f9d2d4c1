"""Quantized checkpoints, --weights, and the columns of packed weights."""

import json

import pytest
from workload_files import EXPERTS, LLAMA, counts, problems, read, without

from autogemm import Problem
from autogemm.cli import inputs
from autogemm.errors import InputError

HEAD = Problem(16, 128256, 4096)
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}
INT4 = {"weights": "int4"}
BY_TOKEN = {"num_bits": 8, "strategy": "token"}


@pytest.fixture(autouse=True)
def from_keys():
    """It is quicker, and test_models.py shows that it gives the same layers."""
    with without("transformers"):
        yield


def compressed(kind, bits, strategy, inputs=None, **more):
    weights = {"num_bits": bits, "type": kind, "strategy": strategy, **more}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}, "ignore": ["lm_head"]}


def torchao(kind, **data):
    return {"quant_method": "torchao", "quant_type": {"default": {"_type": f"{kind}Config", "_data": data}}}


def quantized(settings, config=LLAMA, tp=1, **flags):
    return read(config | {"quantization_config": settings}, tokens=[16], tp=tp, defaults=flags)


def listed(*arguments, **flags):
    return dict(quantized(*arguments, **flags).counts)


@pytest.mark.parametrize(
    ("settings", "scaling"),
    [
        (FP8, "block"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "tensor"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "tensor"),
        ({"quant_method": "fbgemm_fp8"}, "row"),
        (compressed("float", 8, "channel", BY_TOKEN), "row"),
    ],
)
def test_fp8_is_scaled_mm_but_for_the_head(settings, scaling):
    *blocks, head = listed(settings)
    assert [(problem.op, problem.scaling) for problem in blocks] == [("scaled_mm", scaling)] * 6
    assert head == HEAD


@pytest.mark.parametrize(
    ("settings", "packing"),
    [
        (GPTQ, "int4/128"),
        (GPTQ | {"group_size": -1, "sym": False}, "int4/row+zeros"),
        (GPTQ | {"bits": 8}, "int8/128"),
        (AWQ, "int4/64+zeros"),
        (compressed("int", 4, "group", group_size=32, symmetric=False), "int4/32+zeros"),
        (compressed("int", 8, "channel"), "int8/row"),
        (compressed("float", 8, "channel"), "e4m3/row"),
        (compressed("float", 4, "group", group_size=32), "mxfp4"),
        (compressed("float", 4, "tensor_group", {"num_bits": 4}, group_size=16), "nvfp4"),
        (torchao("Int4WeightOnly", group_size=64), "int4/64+zeros"),
        (
            torchao("Int8WeightOnly", granularity={"_type": "PerGroup", "_data": {"group_size": 64}}),
            "int8/64",
        ),
        (torchao("Float8WeightOnly", weight_dtype={"_data": "float8_e4m3fn"}), "e4m3/row"),
        (torchao("IntxWeightOnly", weight_dtype={"_data": "int4"}), "int4/row"),
        ({"quant_method": "torchao", "quant_type": "int8_weight_only"}, "int8/row"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ", "group_size": 128}, "int4/128"),
    ],
    ids=lambda value: value if isinstance(value, str) else value["quant_method"],
)
def test_weight_only_packs_every_form_but_the_head(settings, packing):
    found, plain = listed(settings), listed(None)
    assert [str(problem.packing) for problem in found] == [packing] * 7 + ["None"]
    assert [(p.op, p.n, p.k, found[p]) for p in found] == [(p.op, p.n, p.k, plain[p]) for p in plain]


def test_activations_in_fp4_are_said_to_be_in_16_bits():
    (note,) = quantized({"quant_algo": "NVFP4"}).notes
    assert "tuned with 16-bit ones" in note


@pytest.mark.parametrize(
    ("changes", "down"),
    [
        ({"modules_to_not_convert": ["model.layers.1", "layers.2.mlp"]}, {"int4": 30, "": 2}),
        ({"ignore": [r"re:.*\.3[0-9]\.mlp\.down"]}, {"int4": 30, "": 2}),
        ({"dynamic": {r"-:.*\.0\..*": {}, r"+:.*\.[12]\..*": {"bits": 8}}}, {"": 1, "int8": 2, "int4": 29}),
        ({"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.up_proj"]]}, {"": 32}),
    ],
)
def test_some_layers_are_spared_or_differ(changes, down):
    assert {p.weights: count for p, count in listed(GPTQ | changes).items() if p.k == 14336} == down


@pytest.mark.parametrize(
    "settings", [GPTQ | {"lm_head": True}, compressed("int", 4, "group", group_size=128) | {"ignore": []}]
)
def test_a_checkpoint_may_quantize_its_head(settings):
    assert Problem(16, 128256, 4096, **INT4) in listed(settings)


def test_experts_are_packed_and_their_router_is_not():
    found = listed(GPTQ, EXPERTS)
    assert Problem(64, 1536, 4096, op="grouped_mm", batch=64, **INT4) in found
    assert Problem(16, 64, 4096) in found


def test_experts_in_fp8_are_grouped_with_their_scales():
    assert Problem(64, 1536, 4096, op="grouped_mm", batch=64, dtype="e4m3", scaling="block") in listed(
        FP8, EXPERTS
    )


def test_mxfp4_is_for_the_experts_alone():
    found = listed({"quant_method": "mxfp4"}, EXPERTS)
    assert {(p.op, p.weights) for p in found if p.weights or p.batch > 1} == {("grouped_mm", "mxfp4")}


@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [
        (EXPERTS, compressed("int", 8, "channel", BY_TOKEN), "experts in int8"),
        (EXPERTS, {"quant_method": "fp8"}, "takes row or block scales"),
        (LLAMA, {"quant_method": "bitsandbytes"}, "'bitsandbytes' quantization"),
        (LLAMA, GPTQ | {"bits": 3}, "not 'int3'"),
        (LLAMA, GPTQ | {"group_size": 256}, "not 256"),
        (LLAMA, GPTQ | {"bits": 8, "sym": False}, "int8 has no zero points"),
        (LLAMA, FP8 | {"weight_block_size": [64, 64]}, "'fp8' quantization"),
        (LLAMA, compressed("int", 4, "group", BY_TOKEN, group_size=128), "'compressed-tensors' quantization"),
        (LLAMA, torchao("ModuleFqnTo"), "ModuleFqnToConfig"),
        (LLAMA | {"intermediate_size": 14400}, GPTQ, "128 does not divide K = 14400"),
        (LLAMA | {"torch_dtype": "float32"}, GPTQ, "need 16-bit activations"),
    ],
)
def test_what_is_not_served_is_named_and_the_dtype_flag_lifts_it(config, settings, reason):
    (skipped,) = quantized(settings, config).skipped
    assert reason in skipped
    assert listed(settings, config, dtype="bf16") == listed(None, config, dtype="bf16")


def test_flags_quantize_a_plain_model():
    assert Problem(16, 6144, 4096, dtype="e4m3", scaling="row") in listed(None, dtype="fp8", scaling="row")
    assert Problem(16, 6144, 4096, scaling="nvfp4") in listed(None, scaling="nvfp4")
    assert listed(None, weights="int4") == listed(GPTQ)


def test_the_weights_flag_keeps_what_it_does_not_say_of_a_checkpoint():
    assert listed(AWQ, LLAMA | {"torch_dtype": "float16"}, dtype="bf16", weights="int4") == listed(AWQ)
    assert listed(AWQ, weights="int4", group_size=32) == listed(AWQ | {"group_size": 32})
    assert listed(AWQ, weights="mxfp4") == listed({"quant_method": "mxfp4"})


def test_the_weights_flag_leaves_a_layer_that_its_groups_do_not_divide():
    workload = quantized(None, LLAMA | {"intermediate_size": 14400}, weights="int4")
    assert Problem(16, 4096, 14400) in list(workload.counts)
    assert workload.notes == [
        "--weights leaves down_proj as it is: the group size 128 does not divide K = 14400"
    ]


def test_the_weights_flag_packs_only_the_linear_layers_of_a_file():
    plain = [
        "matmul,bf16,rrr,1,128",
        "matmul,bf16,rcr,4,128",
        "matmul,fp32,rcr,1,128",
        "linear,bf16,rcr,1,96",
    ]
    layers = ["linear+bias,fp16,rcr,1,128", "gated_linear,bf16,rcr,1,128", "grouped_mm,bf16,rrr,4,128"]
    text = "op,dtype,layout,batch,k,m,n\n" + "".join(f"{row},16,32\n" for row in plain + layers)
    flags = INT4 | {"group_size": 64}
    assert problems(text, defaults=flags) == [
        *problems(text)[:4],
        Problem(16, 32, 128, dtype="fp16", epilogue="bias", **flags),
        Problem(16, 32, 128, op="gated_linear", **flags),
        Problem(16, 32, 128, op="grouped_mm", batch=4, **flags),
    ]
    assert len(read(text, defaults=flags).notes) == 3


def test_the_columns_of_a_table():
    text = "m,n,k,Weights,Group Size,Zero Points\n8,64,256,INT4,−1,yes\n8,64,256,nvfp4,,\n8,64,256,,,no\n"
    rows = [INT4 | {"group_size": -1, "zero_points": True}, {"weights": "nvfp4"}, {}]
    assert problems(text) == [Problem(8, 64, 256, **fields) for fields in rows]
    assert problems(text, defaults={"weights": "int8"})[1:] == [
        Problem(8, 64, 256, weights=name) for name in ("nvfp4", "int8")
    ]
    assert counts("m,n,k,group_size\n8,64,256,32\n", defaults=INT4) == {
        Problem(8, 64, 256, **INT4, group_size=32): 1
    }


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("m,n,k,weights\n8,64,256,int5\n", {}, "line 2: weights must be"),
        ("m,n,k,group_size\n8,64,256,32\n", {}, "line 2: group_size belongs to quantized weights"),
        ("m,n,k,quant\n8,64,256,awq\n", {}, "line 2: quant is 'awq', which may change the GEMM"),
        ("8x64x256", {"group_size": 32}, "--group-size needs the format"),
        ("8x64x256", {"weights": "mxfp4", "group_size": 64}, "the group size of mxfp4 is 32"),
        (LLAMA, INT4 | {"dtype": "e4m3"}, "--weights is for 16-bit activations"),
        (LLAMA | {"quantization_config": "awq"}, {}, "must be a JSON object"),
        (LLAMA | {"quantization_config": GPTQ | {"bits": "four"}}, {}, "bits must be a whole number"),
    ],
)
def test_errors(content, flags, message):
    with pytest.raises(InputError, match=message):
        read(content, tokens=[16], defaults=flags)


def test_the_flags_reach_shapes_and_ranges(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    given = inputs.read(["16x64x256", str(tmp_path)], "1-64", None, INT4 | {"group_size": 32})
    assert list(given.shapes) == [Problem(16, 64, 256, **INT4, group_size=32)]
    assert [span.problem.group_size for span in given.spans] == [32] * 8 + [None]


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ({"weights": "int4", "activations": "e4m3"}, {"weights": "int4", "dtype": "e4m3"}),
        ({"weights": "e4m3", "activations": "e4m3"}, {"dtype": "e4m3", "scaling": "row"}),
        (
            {"weights": "e4m3", "activations": "e4m3", "group_size": 128},
            {"dtype": "e4m3", "scaling": "block"},
        ),
        (
            {"weights": "int8", "activations": "int8"},
            {"dtype": "int8", "epilogue": "acc * col0_fp32 * row1_fp32"},
        ),
    ],
    ids=str,
)
def test_activations_give_the_8_bit_gemm_of_a_shape_a_table_or_a_model(flags, keywords):
    wanted = Problem(16, 4096, 4096, **keywords)
    assert inputs.read(["16x4096x4096"], None, None, flags).shapes == [wanted]
    assert list(read("m,n,k\n16,4096,4096", defaults=flags).counts) == [wanted]
    assert problems(f"m,n,k,{','.join(flags)}\n16,4096,4096,{','.join(map(str, flags.values()))}") == [wanted]
    assert {wanted, HEAD} <= listed(None, **flags).keys() and not quantized(None, EXPERTS, **flags).skipped


def test_a_checkpoint_settles_what_activations_leaves_open():
    w4a8 = compressed("int", 4, "group", BY_TOKEN | {"type": "float", "dynamic": True}, group_size=128)
    assert Problem(16, 4096, 4096, weights="int4", dtype="e4m3") in listed(w4a8)
    blocks = Problem(16, 4096, 4096, dtype="e4m3", scaling="block")
    assert blocks in listed(FP8, weights="e4m3", activations="e4m3")


def test_activations_need_weights():
    with pytest.raises(InputError, match="needs the format of the weights"):
        inputs.read(["16x4096x4096"], None, None, {"activations": "e4m3"})
    with pytest.raises(InputError, match="needs the format of the weights"):
        listed(None, activations="e4m3")
