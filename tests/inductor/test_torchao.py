"""torchao's weight-only layers under the backend."""

import copy
import gc
import weakref

import pytest
import torch
from compiling import warnings
from torch import nn
from torch._inductor import compile_fx
from torch._inductor.utils import run_and_get_code
from torchao import quantization as ao

from autogemm.inductor.backend import compile_graph
from autogemm.inductor.hooks import torchao
from autogemm.runtime.dispatch import Gemm

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler")

BF16 = torch.bfloat16
INT8 = ao.Int8WeightOnlyConfig(version=2)
INT4 = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)


@pytest.fixture(autouse=True)
def packed(planted, monkeypatch):
    """The format of each call with a packed weight."""
    seen, run = [], Gemm.run

    def spy(gemm, *args, **more):
        if packing := gemm.signature.b.packing:
            seen.append(packing.name)
        return run(gemm, *args, **more)

    monkeypatch.setattr(Gemm, "run", spy)
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    return seen


def block(config=INT8, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 128, bias=False)).to(BF16)
    config = copy.copy(config)
    config.set_inductor_config = False
    ao.quantize_(model, config)
    return model.requires_grad_(False)


def check(compiled, model, *shape):
    x = torch.randn(*(shape or (2, 3)), 128, dtype=BF16)
    torch.testing.assert_close(compiled(x), model(x), rtol=0.03, atol=0.01)


@pytest.mark.parametrize(
    ("config", "format"), [(INT8, "int8"), (INT4, "int4"), (ao.Float8WeightOnlyConfig(), "e4m3")]
)
def test_the_layers_become_ours_and_the_model_is_unchanged(config, format, packed):
    model = block(config)
    kind = type(model[0].weight)
    check(torch.compile(model, backend=compile_graph, fullgraph=True), model)
    assert packed == [format] * 2
    assert type(model[0].weight) is kind


def test_one_graph_serves_other_layers_and_follows_a_change(packed):
    run = torch.compile(lambda model, x: model(x), backend=compile_graph, fullgraph=True)
    first, second = block(), block(seed=1)
    check(lambda x: run(first, x), first)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(lambda x: run(second, x), second)
        first.load_state_dict(block(seed=2).state_dict())
        check(lambda x: run(first, x), first)
    assert len(packed) == 6
    held = weakref.ref(torchao._pack(second[0].weight))
    assert held()
    second.to("meta")
    gc.collect()
    assert held() is None


def test_a_weight_that_packs_otherwise_still_gets_the_right_values(packed, caplog):
    run = torch.compile(lambda model, x: model(x), backend=compile_graph, fullgraph=True)
    first, second = block(INT4), block(INT4, seed=1)
    second[0].weight.zero_point.zero_()
    for model in (first, second):
        check(lambda x, model=model: run(model, x), model)
    assert len(packed) == 2
    assert any("uncompiled" in message for message in warnings(caplog))


def test_dynamic_sizes_and_inference_mode(packed):
    with torch.inference_mode():
        model = block()
        compiled = torch.compile(model, backend=compile_graph, dynamic=True)
        check(compiled, model, 5)
        with torch.compiler.set_stance("fail_on_recompile"):
            check(compiled, model, 9)
    assert len(packed) == 4


def test_the_gradient_of_the_input_under_autocast(packed):
    model, x = block(ao.Float8WeightOnlyConfig()), torch.randn(4, 128, requires_grad=True)
    with torch.autocast("cpu", BF16):
        y = torch.compile(model, backend=compile_graph)(x)
    expected = torch.autograd.grad(model(x.to(BF16)).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected, rtol=0.03, atol=0.01)
    assert len(packed) == 2


def test_cuda_graphs_would_read_the_weights_in_place(monkeypatch):
    seen, inner = [], compile_fx._compile_fx_inner

    def spy(graph, inputs, **how):
        seen.extend(x.dtype for place, x in enumerate(inputs) if place in how["static_input_idxs"])
        return inner(graph, inputs, **how)

    monkeypatch.setattr(compile_fx, "_compile_fx_inner", spy)
    check(torch.compile(model := block(), backend=compile_graph), model)
    assert seen.count(torch.int32) == 4


def test_a_layer_that_quantizes_its_activations_stays_torchaos(packed):
    model, x = block(ao.Int8DynamicActivationInt8WeightConfig(version=2)), torch.randn(32, 128, dtype=BF16)
    y, (code,) = run_and_get_code(torch.compile(model, backend=compile_graph), x)
    torch.testing.assert_close(y, model(x), rtol=0.05, atol=0.02)
    assert "_int_mm" in code
    assert not packed
