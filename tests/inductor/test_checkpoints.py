"""An activation checkpoint within a compiled function, whose two passes are two graphs."""

import functools

import pytest
import torch
import torch.nn.functional as F
from compiling import calls_in, run_and_get_code, tensors
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import autogemm
from autogemm.inductor.backend import compile_graph
from autogemm.inductor.select import contest
from autogemm.tuning import awaited, cost

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler", "planted", "interpreted")

seen = []


@pytest.fixture(autouse=True)
def fusions_win(fastest, monkeypatch):
    monkeypatch.setattr(awaited, "tune_missing", lambda *_, **__: True)  # the interpreter always wins
    fastest(contest.FUSED)


@torch.library.custom_op("tests::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    seen.append(x.clone())
    return x.clone()


noted.register_fake(torch.empty_like)
noted.register_autograd(lambda _, grad: grad)


def mlp(x, gate, up, down):
    return F.linear(noted(F.silu(F.linear(x, gate)) * F.linear(x, up)), down)


def router(x, gate, _, down):
    return F.linear(noted(F.linear(x, gate).sigmoid()), down)


def normed(x, gate, _, down):
    x = F.rms_norm(x + F.linear(F.linear(x, gate).sin(), down), (16,), gate[0], 1e-6)
    return noted(F.linear(x, gate)).square()


def whole(layer):
    return functools.partial(checkpoint, layer, use_reentrant=False)


def saving_products(layer):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return functools.partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)


def operands():
    return [(x / 2).bfloat16().requires_grad_() for x in tensors((9, 16), (32, 16), (32, 16), (16, 32))]


def epilogues(code):
    return [call["epilogue"] for call in calls_in(code) if "epilogue" in call]


def run(function):
    seen.clear()
    return torch.compile(lambda *x: function(*x), backend=compile_graph)(*operands())


def step(function):
    run(function).sum().backward()


@torch.no_grad()
def inferred(function):
    return run_and_get_code(run, function)[1][0]


@pytest.mark.parametrize(
    ("function", "budget"),
    [(whole(mlp), 1.0), (saving_products(router), 1.0), (mlp, 0.0)],
    ids=["whole", "selective", "by budget"],
)
def test_the_recompute_has_the_bits_of_the_forward_pass(function, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        step(function)
    forward, recomputed = seen
    assert torch.equal(forward, recomputed)


def test_compiled_autograd_recomputes_the_same_bits():
    loss = run(whole(mlp)).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=compile_graph)):
        loss.backward()
    assert torch.equal(*seen)


@pytest.mark.parametrize(("few_rows", "sign"), [(4, "row_sum"), (128, '"norm"')])
def test_a_norm_joins_its_gemms_only_where_no_backward_pass_follows(few_rows, sign, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_EFFORT", "quick")
    monkeypatch.setattr(cost, "_FEW_ROWS", few_rows)
    monkeypatch.setattr(contest, "norm_wins", lambda *_: True)
    assert sign in inferred(whole(normed))
    _, (forward, _) = run_and_get_code(step, whole(normed))
    assert sign not in forward and torch.equal(*seen)


def test_gradients_and_the_steps_outside_are_still_fused():
    def function(x, gate, up, down):
        inner = whole(lambda x: F.linear(F.gelu(F.linear(x, gate)), down))(x)
        return F.linear(inner, up).tanh()

    _, (forward, backward) = run_and_get_code(step, function)
    assert epilogues(forward) == ["tanh(acc)"]
    assert any("gelu_grad" in epilogue for epilogue in epilogues(backward))


def test_nothing_is_recomputed_without_gradients():
    assert epilogues(inferred(whole(mlp))) == ["silu(acc) * up"]


@pytest.mark.parametrize("how", [{"backend": compile_graph}, None], ids=["backend", "options"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_function_takes_no_graph_that_was_fused_outside_it(how, is_reentrant):
    def around(compiled):
        seen.clear()
        checkpoint(compiled, *operands(), use_reentrant=is_reentrant).sum().backward()
        return torch.equal(*seen)

    for _ in range(2):  # the second time from Inductor's caches
        torch.compiler.reset()
        compiled = torch.compile(mlp, **(how or {"options": autogemm.options()}))
        compiled(*operands()).sum().backward()
        with torch.no_grad():
            compiled(*operands())
        outside = seen[-1]
        assert around(compiled) and not torch.equal(outside, seen[-1])
