"""A packed weight under torch's own tools, several of which go round the dispatcher."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import transformers
from safetensors.torch import load, load_file, save
from tiny_models import build
from torch import nn
from torch.nn.utils import parametrizations

import autogemm
from autogemm import PackedTensor

BF16 = torch.bfloat16


@pytest.fixture
def layer():
    autogemm.accelerate(made := nn.Linear(128, 64, dtype=BF16), weights="int4")
    return made


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("keep_vars", [False, True])
def test_an_asynchronous_checkpoint_has_its_values(keep_vars, layer, tmp_path):
    checkpoint.async_save(layer.state_dict(keep_vars=keep_vars), checkpoint_id=tmp_path).result()
    state = nn.Linear(128, 64, dtype=BF16).state_dict()
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert torch.equal(state["weight"], layer.weight.dequantize())


def test_a_collective_may_write_only_what_is_there(layer, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    before = layer.weight.dequantize()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.broadcast(layer.weight.data, 0)
        with pytest.raises(autogemm.AutogemmError, match="cannot be trained"):
            dist.scatter(layer.weight.data, [before + 1])
    finally:
        dist.destroy_process_group()
    assert torch.equal(layer.weight.dequantize(), before)


def test_its_memory_can_be_shared(layer):
    assert layer.share_memory().weight.words.is_shared()


def test_it_is_cast_while_a_graph_and_a_view_hold_it(layer):
    before = layer.weight.dequantize()
    y, view = layer(x := torch.ones(128, dtype=BF16, requires_grad=True)), layer.weight.T
    layer.half()
    assert isinstance(layer.weight, PackedTensor) and layer.weight.dtype == torch.half
    assert torch.equal(view.T, before)
    torch.testing.assert_close(torch.autograd.grad(y[0], x)[0], before[0])


def test_a_write_through_numpy_is_refused(layer):
    with pytest.raises(ValueError, match="read-only"):
        layer.half().weight.numpy().fill(0)


@pytest.mark.parametrize(
    "make", [nn.Linear, lambda k, n: transformers.Conv1D(n, k)], ids=["Linear", "Conv1D"]
)
def test_contiguous_copies_only_where_a_plain_parameter_does(make):
    autogemm.accelerate(made := make(128, 64).to(BF16), weights="int4")
    weight, before = made.weight, made.weight.dequantize()
    assert weight.contiguous() is weight and weight.stride() == before.stride() == (weight.shape[1], 1)
    for own in (weight, weight.data, weight[3:5], weight.T.T, weight.view(-1)):
        with pytest.raises(autogemm.AutogemmError, match="cannot be trained"):
            own.contiguous().add_(1)
    assert torch.equal(weight.T.contiguous().add_(1), before.T + 1)
    assert torch.equal(weight.T.reshape(-1), before.T.reshape(-1))
    assert torch.equal(weight.dequantize(), before)


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_a_state_dicts_entry_and_its_views_have_bytes_once_contiguous(layer):
    entry, plain = layer.state_dict()["weight"], layer.weight.dequantize()
    saved = load(save({"whole": entry.contiguous(), "part": entry[3:5].contiguous()}))
    assert torch.equal(saved["whole"], plain) and torch.equal(saved["part"], plain[3:5])
    with pytest.raises(RuntimeError, match="storage"):
        save({"weight": layer.weight.contiguous()})


def test_unpacking_keeps_the_marks_of_other_libraries(layer):
    layer.weight.mark = 1
    layer.weight.data = layer.weight.dequantize()
    assert type(layer.weight) is nn.Parameter and vars(layer.weight) == {"mark": 1}


def test_its_own_plain_values_are_not_rounded_again(layer):
    before = layer.weight.dequantize()
    layer.load_state_dict({"weight": before, "bias": layer.bias})
    assert torch.equal(layer.weight.dequantize(), before)


def test_a_weight_that_is_parametrized_afterwards_is_saved_and_loaded(tmp_path):
    model = build(dtype=BF16, num_hidden_layers=1)
    autogemm.accelerate(model, weights="int4")
    weight = parametrizations.weight_norm(model.model.layers[0].mlp.up_proj).parametrizations.weight.original1
    before, packed = weight.dequantize(), copy.deepcopy(autogemm.packed_state_dict(model))
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / transformers.utils.SAFE_WEIGHTS_NAME)
    assert torch.equal(saved["model.layers.0.mlp.up_proj.parametrizations.weight.original1"], before)
    weight.data.copy_(torch.zeros(()))
    model.load_state_dict(packed)
    assert torch.equal(weight.dequantize(), before)


@pytest.mark.filterwarnings("ignore:.*deprecated", "ignore::torch.jit.TracerWarning")
def test_torchscript_is_refused_since_it_would_save_zeros(layer):
    x, weight = torch.ones(2, 128, dtype=BF16), autogemm.quantize(layer.weight.dequantize(), "int4")
    experts = build("mixtral", BF16, num_hidden_layers=1).model.layers[0].mlp.experts
    autogemm.accelerate(experts, weights="int4")
    for function in (
        layer,
        lambda x: autogemm.linear(x, weight),
        lambda x: autogemm.gated_linear(x, layer.weight, layer.weight),
        lambda x: experts(x, torch.zeros(2, 1, dtype=torch.long), x[:, :1]),
    ):
        with pytest.raises(autogemm.AutogemmError, match="TorchScript"):
            torch.jit.trace(function, x)
