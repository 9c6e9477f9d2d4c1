"""`accelerate` with quantized weights, whose kernels run in Triton's interpreter."""

import copy
import inspect
import io
import itertools

import peft
import pytest
import torch
import transformers
from children import output_of, start
from closeness import error
from quantized_checkpoints import compressed_checkpoint
from tiny_models import build, dequantize_into, gradients, logits, tokens
from torch import nn
from torch.nn.utils import prune
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

import autogemm

BF16 = torch.bfloat16
ROUNDING = 0.03
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture
def formats(interpreted):
    """Gives the format of each packed weight that a kernel has multiplied by."""
    return lambda: [problem.packing.name for problem in interpreted if problem.packing]


def quantized(kind="llama", weights="int4", **changes):
    model = build(kind, BF16, **changes)
    return model, autogemm.accelerate(model, weights=weights)


@pytest.mark.parametrize(
    ("kind", "weights", "calls"),
    [
        ("llama", "int4", 12),
        ("llama", "nvfp4", 12),
        ("phi3", "int8", 8),
        ("gpt2", "e4m3", 8),
        ("mixtral", "int4", 12),
        ("gpt_oss", "mxfp4", 12),
    ],
)
def test_it_agrees_with_its_dequantized_twin_and_is_saved_as_that(kind, weights, calls, formats, tmp_path):
    model, report = quantized(kind, weights, num_experts_per_tok=4)  # so that no rounding changes a route
    twin = dequantize_into(build(kind, BF16, num_experts_per_tok=4), model)
    before = logits(model)
    assert error(before, logits(twin)) < ROUNDING
    assert formats() == [weights] * calls
    assert report.left["lm_head"] == "unquantized: it is the output head"
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(load(tmp_path).state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(model), before)
    assert model.generate(tokens(), max_new_tokens=2).shape == (2, 10)


def test_its_state_and_its_copies_keep_the_same_bits(formats):
    model, _ = quantized()
    expected = logits(model)
    other, _ = quantized(initializer_range=0.02)
    assert not torch.equal(logits(other), expected)
    torch.save(model.state_dict(), state := io.BytesIO())
    torch.save(model, whole := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(state.getvalue())), assign=True)
    for each in (other, copy.deepcopy(model), torch.load(io.BytesIO(whole.getvalue()), weights_only=False)):
        assert torch.equal(logits(each), expected)
    assert formats() == ["int4"] * 12 * 5
    assert error(logits(model.half()), expected) < ROUNDING


def test_a_program_that_only_imports_autogemm_can_load_its_state(tmp_path):
    torch.save(quantized()[0].state_dict(), tmp_path / "state.pt")
    program = (
        "import sys, autogemm, torch; print(*{type(x).__name__ for x in torch.load(sys.argv[1]).values()})"
    )
    assert sorted(output_of(start(program, tmp_path / "state.pt")).split()) == ["SavedTensor", "Tensor"]


def test_lora_trains_on_it(formats, tmp_path):
    model, _ = quantized()
    pair = []
    for each in (model, dequantize_into(build(dtype=BF16), model)):
        torch.manual_seed(2)
        config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        pair.append(peft.get_peft_model(each, config))
    ours, theirs = map(gradients, pair)
    assert len(ours) == 8
    assert formats() == ["int4"] * (14 + 11)  # all but the first q, k and v are unpacked for a gradient
    assert all(error(ours[name], theirs[name]) < 0.1 for name in theirs)
    pair[0].save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_it_compiles_whole():
    model, _ = quantized(num_hidden_layers=1)
    torch._dynamo.reset()
    assert error(logits(torch.compile(model, backend="aot_eager", fullgraph=True)), logits(model)) < ROUNDING


def test_what_cannot_be_quantized_keeps_its_weight_and_says_why():
    layers = {name: nn.Linear(128, 8, dtype=BF16) for name in ("good", "tied", "twin", "nan", "pruned")}
    layers |= {
        "odd": nn.Linear(100, 8, dtype=BF16),
        "wide": nn.Linear(128, 8),
        "k96": nn.Linear(96, 8, dtype=BF16),
    }
    model = nn.ModuleDict(layers)
    prune.l1_unstructured(model.pruned, "weight", 0.5)
    model.twin.weight = model.tied.weight
    model.nan.weight.data[0, 0] = torch.nan
    report = autogemm.accelerate(model, weights="int4")
    assert (model.good.weight.group_size, model.k96.weight.group_size) == (128, 32)
    reasons = {
        "tied": "tied",
        "nan": "NaN",
        "odd": "K = 100",
        "wide": "float32",
        "pruned": "computed at each call",
    }
    for name, why in reasons.items():
        assert why in report.left[name]
        assert not isinstance(model.get_submodule(name).weight, autogemm.PackedTensor)
    with pytest.raises(RuntimeError, match="2x100 and 96x8"):
        model.k96(torch.ones(2, 100, dtype=BF16))


def test_a_model_that_reads_a_weight_itself_still_runs():
    model, report = quantized("mamba", time_step_rank=32)
    assert report.changed["backbone.layers.0.mixer.dt_proj"] == "linear layer, int4"
    assert (
        error(logits(model), logits(dequantize_into(build("mamba", BF16, time_step_rank=32), model)))
        < ROUNDING
    )


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A16"])
def test_a_checkpoint_of_compressed_tensors_gets_our_kernels(scheme, formats, tmp_path):
    compressed_checkpoint(tmp_path / "theirs", scheme)
    model, expected = load(tmp_path / "theirs"), logits(load(tmp_path / "theirs"))
    assert not autogemm.accelerate(model).left
    assert error(logits(model), expected) < ROUNDING
    assert len(formats()) == 12
    model.save_pretrained(tmp_path / "ours")
    assert error(logits(load(tmp_path / "ours")), expected) < ROUNDING


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8"])
def test_a_checkpoint_that_is_unpacked_for_a_merge_is_saved_as_a_plain_model(scheme, tmp_path):
    compressed_checkpoint(tmp_path / "theirs", scheme)
    autogemm.accelerate(model := load(tmp_path / "theirs"))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    for weight in model.parameters():
        if isinstance(weight, autogemm.PackedTensor):
            weight.data = weight.dequantize()
    (model := model.merge_and_unload()).save_pretrained(tmp_path / "ours")
    assert error(logits(load(tmp_path / "ours")), logits(model)) < 1e-3


def test_no_part_of_a_saved_config_still_declares_the_checkpoints_format(tmp_path):
    vision = transformers.CLIPVisionConfig(hidden_size=96, intermediate_size=96, num_hidden_layers=1)
    config = transformers.LlavaConfig(text_config=build().config, vision_config=vision)
    model = transformers.LlavaForConditionalGeneration(config).to(BF16)
    quantize_(model.model.language_model, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    autogemm.accelerate(model)
    model.config.text_config.quantization_config = {"quant_method": "torchao"}
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


def test_a_model_that_gets_its_checkpoints_weights_back_is_saved_as_that_checkpoint(tmp_path):
    torchao_checkpoint(tmp_path / "theirs")
    model = load(tmp_path / "theirs")
    state, signature = model.state_dict(), inspect.signature(model.save_pretrained)
    autogemm.accelerate(model)
    assert inspect.signature(model.save_pretrained) == signature  # diffusers' pipelines read it
    model.load_state_dict(state, assign=True)
    model.save_pretrained(tmp_path / "ours", save_original_format=False)
    assert "torchao" in (tmp_path / "ours/config.json").read_text()


def test_torchaos_weight_only_layers_get_our_kernels_and_its_others_stay(formats, tmp_path):
    model = build(dtype=BF16)
    quantize_(model.model.layers[0], Int8WeightOnlyConfig(version=2))
    quantize_(model.model.layers[1], Int8DynamicActivationInt8WeightConfig(version=2))
    expected, report = logits(model), autogemm.accelerate(model)
    assert len(report.left) == 7
    assert all("not weight-only" in why for why in report.left.values())
    assert error(logits(model), expected) < ROUNDING
    assert len(formats()) == 6
    with pytest.raises(autogemm.AutogemmError, match="save the state_dict"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def torchao_checkpoint(folder):
    build(dtype=BF16).save_pretrained(folder / "plain")
    config = transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    load(folder / "plain", quantization_config=config).save_pretrained(folder)


@pytest.mark.parametrize(
    "write", [lambda x: compressed_checkpoint(x, "W4A16"), torchao_checkpoint], ids=["compressed", "torchao"]
)
def test_a_part_of_a_quantized_checkpoint_is_left_for_the_whole_to_save(write, tmp_path):
    write(tmp_path / "theirs")
    model = load(tmp_path / "theirs")
    for part, count in {"model": 14, "model.layers.0": 7, "model.layers.0.mlp.up_proj": 1}.items():
        report = autogemm.accelerate(model.get_submodule(part), weights="int8")
        assert not report.changed and len(report.left) == count
        assert all("accelerate the whole model" in why for why in report.left.values())
    model.save_pretrained(tmp_path / "parts", save_original_format=False)  # which torchao's lacks
    expected = logits(load(tmp_path / "theirs"))
    assert torch.equal(logits(load(tmp_path / "parts")), expected)
    assert not autogemm.accelerate(model).left
    model.save_pretrained(tmp_path / "whole")
    assert error(logits(load(tmp_path / "whole")), expected) < ROUNDING


def test_a_part_whose_own_config_says_nothing_of_the_checkpoint_is_left_too(tmp_path):
    """So it is with the language model of a multimodal one."""
    compressed_checkpoint(tmp_path, "W4A16")
    model = load(tmp_path)
    del model.config.quantization_config
    assert not autogemm.accelerate(model.model).changed


def test_a_part_that_was_quantized_after_a_plain_load_is_taken(tmp_path):
    build(dtype=BF16, attention_bias=True).save_pretrained(tmp_path)
    layer = load(tmp_path).model.layers[0].self_attn.q_proj
    quantize_(layer, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    assert autogemm.accelerate(layer).changed == {"": "linear layer, int8"}


def test_a_torchao_model_takes_newer_weights_of_torchaos_in_place(formats):
    model, newer = build(dtype=BF16), build(dtype=BF16, initializer_range=0.05)
    for each in (model, newer):
        quantize_(each.model, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    autogemm.accelerate(model)
    state = newer.state_dict()
    with torch.inference_mode():
        model.load_state_dict(state)
    assert error(logits(model), logits(newer)) < ROUNDING
    assert len(formats()) == 12


class PackedLayer(nn.Module):
    """Holds the tensors of a GPTQ or AWQ checkpoint, as those formats are written."""

    def __init__(self, form, bits, zero=128, ends=(2, 253)):
        super().__init__()
        generator, count = torch.Generator().manual_seed(0), 32 // bits
        codes, zeros = (torch.randint(1 << bits, (rows, 64), generator=generator) for rows in (256, 2))
        if bits == 8:  # by default symmetric, and with room for a zero point that is off by one
            codes, zeros = codes.clamp(*ends), torch.full_like(zeros, zero)
        scales = (torch.rand(2, 64, generator=generator) + 1).half() / 64
        self.plain = (codes - zeros.repeat_interleave(128, 0)) * scales.repeat_interleave(128, 0)
        order = {"awq": [0, 2, 4, 6, 1, 3, 5, 7], "own": [*range(count)][::-1]}.get(form, [*range(count)])

        def words(x):
            return (x.unflatten(1, (-1, count))[..., order] << torch.arange(0, 32, bits)).sum(2)

        stored = {
            "gptqmodel": words(zeros) - words(torch.ones_like(zeros)),
            "autogptq": words(zeros - 1 & (1 << bits) - 1),
        }
        self.register_buffer("qweight", (words(codes) if form == "awq" else words(codes.mT).mT).int())
        self.register_buffer("qzeros", stored.get(form, words(zeros)).int())
        self.register_buffer("scales", scales)
        self.register_buffer("bias", scales[0] * 64)

    def forward(self, x):
        return x @ self.plain + self.bias


@pytest.mark.parametrize(
    ("form", "bits"), [*itertools.product(["gptqmodel", "autogptq", "gptq_v2", "own"], [4, 8]), ("awq", 4)]
)
def test_a_layer_of_gptq_or_awq_is_taken_only_as_it_reads_itself(form, bits, formats):
    layer, x = PackedLayer(form, bits), torch.randn(3, 256).half()
    expected, report = layer(x), autogemm.accelerate(layer)
    assert error(layer(x), expected) < 0.005
    assert len(formats()) == len(report.changed) == (form != "own")
    assert form == "own" or torch.equal(layer.weight.dequantize(), layer.plain.mT)


def test_eight_bits_that_int8_cannot_hold_are_left_though_the_other_format_comes_close():
    layer, x = PackedLayer("gptq_v2", 8, zero=127, ends=(0, 255)), torch.randn(3, 256).half()
    expected = layer(x)
    assert "hold exactly" in autogemm.accelerate(layer).left[""]
    assert torch.equal(layer(x), expected)


def test_a_layer_of_gptq_that_diffusers_has_loaded_is_left_for_the_whole_to_save():
    kind = type("QuantLinear", (PackedLayer,), {"__module__": "auto_round_extension.torch.qlinear_torch"})
    model = nn.Sequential(kind("gptq_v2", 4))
    model.hf_quantizer = object()
    assert "accelerate the whole model" in autogemm.accelerate(model[0]).left[""]
    assert autogemm.accelerate(model).changed == {"0": "linear layer, int4"}


def test_a_layer_of_gptq_that_transformers_has_set_up_is_left_for_the_whole_to_save():
    model = build()
    model.model.layers[0].mlp.up_proj = layer = PackedLayer("gptq_v2", 4)
    model.initialize_weights()  # as from_pretrained does, after its quantizer has put such layers in
    assert "accelerate the whole model" in autogemm.accelerate(layer).left[""]
