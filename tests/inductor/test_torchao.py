"""torchao's weight-only layers under the backend."""

import pytest
import torch
from torch import nn
from torchao import quantization as ao

import autogemm
from autogemm.inductor.backend import compile_graph
from autogemm.runtime.dispatch import Gemm

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler")

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def packed(planted, monkeypatch):
    """The format of each call with a packed weight."""
    seen, run = [], Gemm.run_on_torch

    def spy(gemm, *args, **more):
        if packing := gemm.signature.b.packing:
            seen.append(packing.name)
        return run(gemm, *args, **more)

    monkeypatch.setattr(Gemm, "run_on_torch", spy)
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    return seen


def block(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 128, bias=False)).to(BF16)
    ao.quantize_(model, ao.Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    return model.requires_grad_(False)


def check(compiled, model, *shape):
    x = torch.randn(*(shape or (2, 3)), 128, dtype=BF16)
    torch.testing.assert_close(compiled(x), model(x), rtol=0.03, atol=0.01)


def test_a_compiled_model_reads_torchaos_own_bytes_however_they_are_written(packed):
    model, newer = block(), block(seed=1)
    check(compiled := torch.compile(model, backend=compile_graph, fullgraph=True), model)
    model[0].weight.qdata.data.copy_(newer[0].weight.qdata)
    check(compiled, model)
    assert not packed


def test_accelerated_layers_run_on_ours_in_one_graph_that_follows_a_reload(packed):
    run = torch.compile(lambda model, x: model(x), backend=compile_graph, fullgraph=True, dynamic=True)
    first, second = block(), block(seed=1)
    for model in (first, second):
        autogemm.accelerate(model)
    check(lambda x: run(first, x), block())
    with torch.compiler.set_stance("fail_on_recompile"):
        check(lambda x: run(second, x), block(seed=1), 4, 5)
        first.load_state_dict(block(seed=2).state_dict())
        check(lambda x: run(first, x), block(seed=2))
    assert packed == ["int8"] * 6


def test_the_gradient_of_the_input_under_autocast(packed):
    model, x = block(), torch.randn(4, 128, requires_grad=True)
    autogemm.accelerate(model)
    with torch.autocast("cpu", BF16):
        y = torch.compile(model, backend=compile_graph)(x)
    assert len(packed) == 2
    expected = torch.autograd.grad(model(x.to(BF16)).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected, rtol=0.03, atol=0.01)
