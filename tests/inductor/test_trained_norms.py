"""An RMSNorm before an MLP in training: its scale is put off, and then both passes are all epilogues."""

import copy

import pytest
import tiny_models
import torch
import torch.nn.functional as F
from closeness import error
from fusing import randn
from torch._inductor.compile_fx import compile_fx

from autogemm.inductor.graph import trained_norms

pytest_plugins = ["compile_fixtures"]

WIDTH = 16
VECTOR, MIXING = randn(WIDTH), randn(24, 5)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def putting_off(found):
    """A backend that takes every block, with no race. It checks each block's two sides against each other."""

    def backend(module, _):
        for block in trained_norms.find(module.graph):
            found.append([node.target for node in block.nodes].count(F.linear))
            given = [randn(*x.shape, dtype=x.dtype) / 4 for x in map(trained_norms.meta_of, block.inputs)]
            with torch.autocast("cpu", enabled=False):
                sides = [block.alone(is_put_off)(*given) for is_put_off in (True, False)]
            assert all(x.dtype == y.dtype and error(x, y) < 0.02 for x, y in zip(*sides, strict=True))
            block.put_off()
        module.graph.lint()
        module.recompile()
        return module

    return backend


def llamas(x, weight):
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gemmas(x, weight):
    normed = x.float() * (x.float().square().mean(-1, True) + 1e-5).rsqrt()
    return (normed * (1.0 + weight.float())).type_as(x)


def torchs(x, weight):
    return F.rms_norm(x, (WIDTH,), weight)


def gated(x, gate, up, bias):
    return F.silu(F.linear(x, gate, bias)) * F.linear(x, up)


def block(norm=llamas, mlp=gated):
    def function(x, first, weight, gate, up, bias, down):
        x = x + F.linear(x.tanh(), first)
        return x + F.linear(mlp(norm(x, weight), gate, up, bias), down)

    return function


def operands(dtype=torch.float32, rows=5, width=WIDTH):
    inner, random = 3 * width // 2, torch.Generator().manual_seed(0)
    shapes = (
        (2, rows, width),
        (width, width),
        (width,),
        (inner, width),
        (inner, width),
        (inner,),
        (width, inner),
    )
    drawn = (torch.randn(x, generator=random) * (x[1] ** -0.5 if len(x) == 2 else 1) for x in shapes)
    return [x.to(dtype).requires_grad_() for x in drawn]


def step(function, tensors):
    result = function(*tensors)
    grad = torch.linspace(-1, 1, result.numel(), dtype=result.dtype).view_as(result)
    return [result, *torch.autograd.grad(result, tensors, grad, materialize_grads=True)]


@pytest.mark.parametrize("norm", [llamas, torchs, gemmas])
@pytest.mark.parametrize(("mlp", "linears"), [(gated, 4), (lambda x, gate, *_: F.gelu(F.linear(x, gate)), 3)])
def test_it_is_found_and_keeps_its_gradients_at_any_size(norm, mlp, linears):
    found, function = [], block(norm, mlp)
    compiled = torch.compile(function, backend=putting_off(found), fullgraph=True)
    for rows in (5, 7):  # the second graph is dynamic
        tensors = operands(rows=rows)
        torch.testing.assert_close(step(compiled, tensors), step(function, tensors), rtol=1e-4, atol=1e-5)
    assert found == [linears] * 2


@pytest.mark.parametrize("is_mixed", [False, True])
def test_in_bf16_it_is_as_close_to_float64_as_stock_is(is_mixed, fresh_compiler):
    """Both are compiled, since Inductor drops most casts."""

    def function(x, *others):
        with torch.autocast("cpu", enabled=x.dtype == torch.float32):
            return block()(x, *others)

    def backend(module, inputs):
        return compile_fx(putting_off(found)(module, inputs), inputs)

    found, (x, *others) = [], operands(torch.float32 if is_mixed else torch.bfloat16, 200, 64)
    ours, stock = torch.compile(function, backend=backend), torch.compile(function)
    for scale in (1e-2, 1, 1e4):
        tensors = [(x * scale).detach().requires_grad_(), *others]
        exact = step(function, [each.detach().double().requires_grad_() for each in tensors])
        errors = (torch.tensor([*map(error, step(each, tensors), exact)]) for each in (ours, stock))
        ratios = torch.div(*errors).nan_to_num(1)
        assert found and ratios.mean() <= 1.05 and ratios.max() <= 1.3


def changing_its_input(x, weight):
    normed = llamas(x, weight)
    weight.data.mul_(1)
    return normed


def without_its_gradient(x, gate, up, bias):
    with torch.no_grad():
        slope = F.linear(x, up)
    return F.linear(x, gate) * slope


@pytest.mark.parametrize(
    "function",
    [
        block(lambda x, weight: F.layer_norm(x, (WIDTH,), weight)),
        block(lambda x, weight: weight * x * x.pow(2).mean(1, keepdim=True).add(1e-6).rsqrt()),
        block(lambda x, weight: weight * (x * (x.abs().mean(-1, True) + 1e-6).rsqrt())),
        block(lambda x, weight: llamas(x, weight) + weight),
        block(lambda x, weight: llamas(x, weight) * weight),
        block(lambda x, weight: (scale := (x.pow(2).mean(-1, True) + 1e-6).rsqrt()) * x * weight * scale),
        block(lambda x, weight: weight * (x * (x.pow(2).mean(None, True) + 1e-6).rsqrt())),
        block(mlp=lambda x, *_: F.linear(F.linear(x, VECTOR), MIXING).view(2, 1, 24)),
        block(changing_its_input),
        block(mlp=lambda x, *others: gated(x, *others) * x[..., :1]),
        block(mlp=lambda x, gate, *_: F.linear(x, gate).softmax(1)),
        block(mlp=lambda x, gate, *_: F.silu(F.linear(x, gate), inplace=True)),
        block(mlp=without_its_gradient),
    ],
)
def test_what_only_looks_like_one_is_left(function):
    found, tensors = [], operands()
    compiled = torch.compile(function, backend=putting_off(found), fullgraph=True)
    assert torch.equal(compiled(*tensors), function(*tensors)) and not found


def test_an_adapter_is_one_more_reader():
    def adapted(x, gate, *_):
        return (F.linear(x, gate) + F.linear(F.linear(x, low), high)).tanh()

    found, function, tensors = [], block(mlp=adapted), operands()
    low, high = randn(4, WIDTH), randn(24, 4)
    compiled = torch.compile(function, backend=putting_off(found), fullgraph=True)
    torch.testing.assert_close(step(compiled, tensors), step(function, tensors), rtol=1e-4, atol=1e-4)
    assert found == [5]


def test_a_frozen_input_may_be_changed_afterwards():
    def function(weight, gate, up, bias, down):
        x = given * 2
        x += F.linear(gated(llamas(x, weight), gate, up, bias), down)
        return x

    found, (given, _, *tensors) = [], operands()
    given, compiled = given.detach(), torch.compile(function, backend=putting_off(found), fullgraph=True)
    torch.testing.assert_close(step(compiled, tensors), step(function, tensors), rtol=1e-4, atol=1e-5)
    assert found


def test_fp16_lacks_the_range_and_inference_has_a_pass_of_its_own():
    compiled = torch.compile(block(), backend=putting_off(found := []), fullgraph=True)
    compiled(*operands(torch.float16))
    with torch.no_grad():
        compiled(*operands())
    assert not found


@pytest.mark.parametrize(("kind", "linears"), [("llama", 4), ("qwen3", 4), ("phi3", 3)])
def test_each_layer_of_a_model_has_one(kind, linears):
    stock, found = tiny_models.build(kind, use_cache=False).train(), []
    model = torch.compile(copy.deepcopy(stock), backend=putting_off(found), fullgraph=True)
    for each in (model, stock):
        each(tiny_models.tokens()).logits.square().mean().backward()
    for actual, expected in zip(model.parameters(), stock.parameters(), strict=True):
        assert error(actual.grad, expected.grad) < 1e-4
    assert found == [linears] * stock.config.num_hidden_layers
