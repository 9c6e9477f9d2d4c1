"""Every sort of GEMM, under each of autograd's other ways to run a backward pass."""

import pytest
import torch
from routes import tune_at_once
from torch._dynamo import compiled_autograd

import autogemm

OFFSETS, INDICES = torch.tensor([1, 4], dtype=torch.int32), torch.tensor([[0, 1], [1, 0], [1, 1], [0, 1]])


def activated(name):
    return lambda *tensors: autogemm.linear(*tensors, activation=name), (2, 4, 8), (8, 8), (8,)


def packed(x):
    weight = autogemm.quantize(torch.linspace(-1, 1, 64 * 128).view(64, 128).bfloat16(), "int4")
    return autogemm.linear(x.bfloat16(), weight).float()


# A function, and the shapes of its arguments.
FUNCTIONS = {
    **{name: activated(name) for name in ("relu", "gelu", "gelu_tanh", "silu")},
    "addmm": (lambda *tensors: autogemm.addmm(*tensors, alpha=2, beta=3), (4, 8), (4, 8), (8, 8)),
    "gated_linear": (autogemm.gated_linear, (4, 8), (8, 8), (8, 8)),
    "packed": (packed, (4, 128)),
    "grouped_mm": (lambda a, b: autogemm.grouped_mm(a, b, OFFSETS), (4, 8), (2, 8, 8)),
    "experts": (
        lambda x, gate_up, down, weights: autogemm.experts(x, gate_up, down, INDICES, weights),
        *((4, 8), (2, 16, 8), (2, 8, 8), (4, 2)),
    ),
}


@pytest.fixture(params=FUNCTIONS)
def forward(request, planted, no_results, monkeypatch):
    """An output, and its leaves."""
    torch.manual_seed(0)
    tune_at_once(monkeypatch)
    function, *shapes = FUNCTIONS[request.param]
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    return function(*leaves), leaves


@pytest.mark.parametrize("create_graph", [False, True])
def test_batched_gradients_are_those_of_each_alone(forward, create_graph):
    y, leaves = forward
    grads = torch.randn(2, *y.shape)
    alone = [torch.autograd.grad(y, leaves, grad, retain_graph=True) for grad in grads]
    batched = torch.autograd.grad(y, leaves, grads, is_grads_batched=True, create_graph=create_graph)
    expected = tuple(map(torch.stack, zip(*alone, strict=True)))
    torch.testing.assert_close(batched, expected, rtol=2e-2, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
@pytest.mark.parametrize("forward", ["gelu", "grouped_mm"], indirect=True)
def test_compiled_autograd_gives_the_same_gradients(forward):
    y, leaves = forward
    grad = torch.randn_like(y)
    expected = torch.autograd.grad(y, leaves, grad, retain_graph=True)
    torch._dynamo.reset()
    with compiled_autograd._enable(torch.compile(backend="aot_eager")):
        y.backward(grad)
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected), rtol=2e-2, atol=1e-3)
