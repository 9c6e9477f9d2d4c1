"""`accelerate` with 8-bit activations: on request, and where a checkpoint declares them."""

import copy
import io

import pytest
import torch
import transformers
from closeness import error, randn
from quantized_checkpoints import compressed_checkpoint
from rounded_rows import rounded
from tiny_models import build, dequantize_into, logits
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Linear, replace_with_fp8_linear

import autogemm
from autogemm import workloads
from autogemm.errors import InputError

BF16 = torch.bfloat16
UP = "model.layers.0.mlp.up_proj"
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize(
    ("kind", "weights", "activations"),
    [
        ("llama", "int4", "e4m3"),
        ("gpt2", "e4m3", "e4m3"),
        ("mixtral", "int8", "int8"),
    ],
)
def test_a_model_runs_the_gemms_that_tune_reads_from_its_config(
    kind, weights, activations, interpreted, tmp_path
):
    sizes = {"num_hidden_layers": 1, "num_experts_per_tok": 4}  # so that no rounding changes a route
    model = build(kind, BF16, **sizes)
    report = autogemm.accelerate(model, weights=weights, activations=activations)
    assert f"linear layer, {weights} by {activations}" in report.changed.values()
    twin = dequantize_into(build(kind, BF16, **sizes), model)
    assert 0.01 < error(logits(model), logits(twin)) < 0.15
    model.config.save_pretrained(tmp_path)
    flags = {"weights": weights, "activations": activations}
    ran = {problem for problem in interpreted if problem.dtype == activations}
    assert len(ran) > 1 and ran <= workloads.read(tmp_path, tokens=[16], defaults=flags).counts.keys()


@pytest.mark.parametrize(("weights", "activations"), [("int4", "e4m3"), ("int8", "int8"), ("e4m3", "e4m3")])
def test_a_model_keeps_its_scheme_when_it_is_saved(weights, activations):
    model, *others = (
        build("mixtral", BF16, num_hidden_layers=1, initializer_range=x) for x in (0.1, 0.2, 0.3)
    )
    for each in (model, others[0]):
        autogemm.accelerate(each, weights=weights, activations=activations)
    others[0].load_state_dict(autogemm.packed_state_dict(model))
    autogemm.accelerate(others[1])
    others[1].load_state_dict(model.state_dict(), assign=True)
    torch.save(model, file := io.BytesIO())
    for other in (*others, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(logits(other), logits(model))


def test_activations_are_rounded_only_as_asked():
    model = build(dtype=BF16, num_hidden_layers=1)
    with pytest.raises(InputError, match="needs a format for the weights"):
        autogemm.accelerate(model, activations="e4m3")
    autogemm.accelerate(model, weights="int4")
    assert "already packed" in autogemm.accelerate(model, weights="int4", activations="e4m3").left[UP]
    assert model.get_submodule(UP).weight.activations is None


@pytest.mark.parametrize(
    ("preset", "scheme", "described"),
    [
        ("W8A8", "int8", "int8 by int8"),
        ("FP8_DYNAMIC", "e4m3", "e4m3 by e4m3"),
        ("FP8_BLOCK", "blocks", "e4m3 by e4m3"),
        ("W4AFP8", "int4-e4m3", "int4 by e4m3"),
        ("W4A8", "int4-int8", "int4 by int8"),
    ],
)
def test_a_checkpoint_gets_the_activations_that_it_declares(preset, scheme, described, tmp_path):
    plain = compressed_checkpoint(tmp_path, preset, num_hidden_layers=1, hidden_size=256)
    model, theirs, x = load(tmp_path), load(tmp_path), randn(9, 256)
    report = autogemm.accelerate(model)
    assert not report.left and report.changed[UP] == f"linear layer, {described}"
    assert error(logits(model), logits(theirs)) < 0.1
    y, weight = model.get_submodule(UP)(x), plain.get_submodule(UP).weight.double()
    assert error(y, rounded(x, scheme) @ weight.T) < 4e-3 < error(y, x.double() @ weight.T)
    assert error(y, theirs.get_submodule(UP)(x)) < 0.02  # it finds its scales in 16 bits


@pytest.mark.parametrize(
    ("preset", "changes", "reason"),
    [
        ("FP8", {}, "a fixed scale"),
        ("NVFP4", {}, "not symmetric in 8 bits"),
        ("W8A8", {"symmetric": False}, "not symmetric in 8 bits"),
        ("W8A8", {"strategy": "tensor"}, "not for each token"),
        ("W8A8", {"type": "float"}, "need weights of int4 or e4m3"),
        ("FP8_BLOCK", {"group_size": 64}, "128 activations"),
    ],
)
def test_any_other_scheme_is_left_alone_with_the_reason(preset, changes, reason, tmp_path):
    compressed_checkpoint(tmp_path, preset, num_hidden_layers=1)
    model = load(tmp_path)
    vars((layer := model.get_submodule(UP)).quantization_scheme.input_activations).update(changes)
    before = dict(layer.named_parameters())
    assert reason in autogemm.accelerate(model).left[UP]
    assert before.keys() == dict(layer.named_parameters()).keys() and hasattr(layer, "quantization_scheme")


@torch.no_grad()
def test_a_block_fp8_model_is_taken_with_its_experts(tmp_path):
    """It is set up as transformers does on a GPU, and holds the weights of a twin that we have quantized."""
    model, twin = (build("mixtral", BF16, num_hidden_layers=1) for _ in range(2))
    replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config())
    for name, weight in dict(twin.named_parameters()).items():
        if "proj" in name:
            own = autogemm.quantize(weight, "e4m3", 128, activations="e4m3").packed
            (path, _, leaf), parts = name.rpartition("."), (own.words, own.row_scales)
            for key, part in zip((leaf, f"{leaf}_scale_inv"), parts, strict=True):
                setattr(model.get_submodule(path), key, nn.Parameter(part))
            setattr(twin.get_submodule(path), leaf, autogemm.PackedTensor(own))
    autogemm.accelerate(twin)
    for _ in range(2):
        assert autogemm.accelerate(model).changed["model.layers.0.mlp.experts"] == "experts, e4m3 by e4m3"
    assert torch.equal(logits(model), logits(twin))
    model.save_pretrained(tmp_path)
    assert error(logits(load(tmp_path)), logits(model)) < 0.15


def block_fp8(**options):
    """transformers' own loader dequantizes such a layer where there is no GPU."""
    layer = FP8Linear(256, 200, **{"block_size": (128, 128)} | options)
    layer.weight.data = randn(200, 256, scale=90).to(torch.float8_e4m3fn)
    return nn.Sequential(layer, nn.LayerNorm(200, dtype=BF16))


def test_transformers_block_fp8_layer_is_taken():
    model, x, scales = block_fp8(), randn(9, 256), randn(2, 2).float().abs()
    model[0].weight_scale_inv.data = scales
    weight = model[0].weight.double() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:200]
    assert "dtype is unknown" in autogemm.accelerate(model[0]).left[""]
    assert autogemm.accelerate(model).changed == {"0": "linear layer, e4m3 by e4m3"}
    assert error(model[0](x), rounded(x, "blocks") @ weight.T) < 4e-3


@pytest.mark.parametrize(
    "options",
    [{"activation_scheme": "static"}, {"block_size": None}, {"block_size": (64, 64)}, {"scale_fmt": "ue8m0"}],
)
def test_its_other_forms_are_left_alone(options):
    report = autogemm.accelerate(model := block_fp8(**options))
    assert not report.changed and report.left["0"].startswith("alone: its") and type(model[0]) is FP8Linear
