"""`accelerate` on PEFT's LoRA layers: each gives what PEFT's own forward gives."""

import contextlib
import copy
import pickle

import peft
import pytest
import torch
from closeness import error
from peft.tuners import lora
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.pytorch_utils import Conv1D

import autogemm
from autogemm.integrations.accelerated import adapters

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def no_tuning(where, request, monkeypatch):
    if where == "cpu":
        request.getfixturevalue("planted")
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")


@pytest.fixture
def fused(monkeypatch):
    """Whether each call of a layer was ours."""
    calls, adapt = [], adapters._adapt

    def spy(*args):
        calls.append((y := adapt(*args)) is not None)
        return y

    monkeypatch.setattr(adapters, "_adapt", spy)
    return calls


def config(**options):
    return peft.LoraConfig(target_modules=["0"], r=8, lora_alpha=12, init_lora_weights=False, **options)


def twins(where, dtype=torch.float32, in_fp32=False, base=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(base or nn.Linear(128, 64)).to(where, dtype)
    stock = peft.get_peft_model(model, config(**options), autocast_adapter_dtype=in_fp32)
    ours = copy.deepcopy(stock)
    assert autogemm.accelerate(ours).changed["base_model.model.0"] == "LoRA layer"
    return ours, stock


def layer_of(model):
    return model.base_model.model[0]


def step(model, call=None, shape=(3, 5, 128), dtype=None):
    """The output, and every gradient."""
    torch.manual_seed(1)
    weight = layer_of(model).base_layer.weight
    x = torch.randn(shape, device=weight.device, dtype=dtype or weight.dtype, requires_grad=True)
    y = call(model, x) if call else model(x)
    trained = [each for each in model.parameters() if each.requires_grad]
    found = torch.autograd.grad(y, [x, *trained], torch.randn_like(y), allow_unused=True)
    return [y, *(each for each in found if each is not None)]


def assert_agree(models, most=1e-5, **how):
    for ours, theirs in zip(*(step(each, **how) for each in models), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert torch.equal(ours, theirs) or error(ours, theirs) < most


@pytest.mark.parametrize("shape", [(3, 5, 128), (7, 128), (2, 3, 4, 128), (2, 0, 128), (128,)])
def test_any_rows(shape, where, fused):
    assert_agree(twins(where), shape=shape)
    assert fused == [len(shape) > 1]


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize(("dtype", "in_fp32"), [(BF16, False), (BF16, True), (torch.float32, False)])
def test_each_mix_of_dtypes_drops_the_same_elements(dtype, in_fp32, is_autocast, dropout, where, fused):
    def call(model, x):
        with torch.autocast(where, BF16, enabled=is_autocast):
            return model(x)

    assert_agree(twins(where, dtype, in_fp32, lora_dropout=dropout), 0.02, call=call)
    assert fused == [True]


def test_a_transposed_base_and_a_packed_one(where, fused):
    assert_agree(twins(where, base=Conv1D(64, 128), fan_in_fan_out=True))
    ours, stock = twins(where, BF16)
    autogemm.accelerate(ours, weights="int8")
    layer_of(stock).base_layer.weight.data = layer_of(ours).base_layer.weight.dequantize()
    assert_agree((ours, stock), 0.02)
    assert fused == [True, True]


def second_adapter(model):
    torch.manual_seed(3)
    model.add_adapter("other", config())
    model.base_model.set_adapter(["default", "other"])


def doubled(name):
    def hook(model):
        layer_of(model).get_submodule(name).register_forward_hook(lambda _, x, y: y * x[0].dim())

    return hook


CHANGES = {
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
    "two adapters": second_adapter,
    "a scale in a tensor": lambda model: layer_of(model).scaling.update(default=torch.tensor(3.0)),
    "a backward hook": lambda model: layer_of(model).base_layer.register_full_backward_hook(
        lambda _, grads, __: (grads[0] * 2,)
    ),
    "a parametrized base": lambda model: parametrize.register_parametrization(
        layer_of(model).base_layer, "weight", nn.Dropout(0.3)
    ),
    **{f"a hook on {name}": doubled(name) for name in ("base_layer", "lora_A.default", "lora_B.default")},
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_is_left_to_peft(name, where, fused):
    for model in (models := twins(where)):
        CHANGES[name](model)
    assert_agree(models)
    assert fused == [False]


@pytest.mark.parametrize("option", ["use_dora", "lora_bias"])
def test_so_is_a_variant(option, where, fused):
    assert_agree(twins(where, **{option: True}))
    assert fused == [False]


def test_a_hook_on_the_dropout_and_a_new_scale_count(where, fused):
    for model in (models := twins(where)):
        doubled("lora_dropout.default")(model)
        layer_of(model).scale_layer(0.25)
    assert_agree(models)
    assert fused == [True]


def test_a_batch_of_mixed_adapters(where):
    for model in (models := twins(where)):
        model.eval()
    assert_agree(models, call=lambda model, x: model(x, adapter_names=["default", "__base__", "default"]))


def test_a_forward_that_is_patched_later_runs(where, monkeypatch):
    ours, _ = twins(where)
    monkeypatch.setattr(lora.Linear, "forward", lambda _, x: x + 1)
    assert ours(torch.zeros(2, 128, device=where)).eq(1).all()


def test_a_release_whose_forward_reads_more_is_left_alone(where, monkeypatch):
    code = lora.Linear.forward.__code__
    monkeypatch.setattr(lora.Linear.forward, "__code__", code.replace(co_names=(*code.co_names, "clamp")))
    model = peft.get_peft_model(nn.Sequential(nn.Linear(128, 64)).to(where), config())
    assert "LoRA layer" not in autogemm.accelerate(model).changed.values()


@pytest.mark.parametrize("sort", ["reentrant", "plain", "selective"])
def test_checkpoints_repeat_the_bits(sort, where):
    def contexts():
        if sort == "plain":
            return contextlib.nullcontext(), contextlib.nullcontext()
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default, torch.ops.aten.addmm.default])

    def gradients(is_checkpointed):
        model, _ = twins(where, lora_dropout=0.3)
        x = torch.randn(3, 5, 128, device=where, requires_grad=True)
        how = (
            {"use_reentrant": True}
            if sort == "reentrant"
            else {"use_reentrant": False, "context_fn": contexts}
        )
        (checkpoint(model, x, **how) if is_checkpointed else model(x)).square().sum().backward()
        return [each.grad for each in (x, *model.parameters()) if each.requires_grad]

    tolerance = 1e-4 * (sort == "selective")  # which is PEFT's own forward
    torch.testing.assert_close(gradients(True), gradients(False), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shape", [(3, 5, 128), (7, 128)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_its_output_is_no_view_and_can_be_changed_in_place(is_transposed, shape, where):
    def call(model, x):
        y = model(x)
        assert not y._is_view()
        return y.mul_(2).relu_()

    models = twins(where, base=Conv1D(64, 128), fan_in_fan_out=True) if is_transposed else twins(where)
    assert_agree(models, call=call, shape=shape)


def test_it_is_pickled_and_compiled_whole(where, fused):
    ours, stock = twins(where)
    ours.base_model.model[0] = pickle.loads(pickle.dumps(layer_of(ours)))
    assert_agree((ours, stock))
    assert_agree(
        (ours, stock), call=lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    )
    assert fused == [True]
