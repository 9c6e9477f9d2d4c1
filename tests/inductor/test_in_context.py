"""Extended fusions in unchanged models: raced with their neighbours, and run by Triton's interpreter."""

import copy

import pytest
import tiny_models
import torch
from compiling import calls_in, check, run_and_get_code, tensors

import autogemm
from autogemm.inductor.backend import compile_graph
from autogemm.inductor.select import contest, in_context, race, standalone
from autogemm.tuning import awaited, cost

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler", "planted", "interpreted")

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
SORTS = ("swap_", "head_mean", "row_sum", "col_sum", "rsqrt(col")


@pytest.fixture(autouse=True)
def thorough(monkeypatch):
    monkeypatch.setenv("AUTOGEMM_EFFORT", "quick")
    monkeypatch.setattr(cost, "_FEW_ROWS", 4)
    monkeypatch.setattr(awaited, "tune_missing", lambda *_, **__: True)  # the interpreter always wins


@pytest.fixture
def winning(fastest, monkeypatch):
    """`fastest`, where a race runs each side once, and spares Inductor's builds."""
    monkeypatch.setattr(standalone, "compiled", lambda function, *_: lambda tensors: function(*tensors))
    monkeypatch.setattr(race, "measure", lambda _, sides, __: {name: run(0) for name, run in sides.items()})
    return fastest


def pair(kind, layers=1, **changes):
    stock = tiny_models.build(kind, num_hidden_layers=layers, **{"head_dim": 16} | SIZES | changes)
    return torch.compile(copy.deepcopy(stock), backend=compile_graph), stock


def counted(code):
    epilogues = [call.get("epilogue", "") for call in calls_in(code)]
    return {sort: count for sort in SORTS if (count := sum(sort in epilogue for epilogue in epilogues))}


@torch.no_grad()
def prefill(model, length=9, is_dynamic=False):
    tokens = tiny_models.tokens(length=length)
    torch._dynamo.mark_dynamic(tokens, [1] * is_dynamic)
    return model(tokens, use_cache=False).logits


def gradients(model):
    model(tiny_models.tokens(), use_cache=False).logits.square().mean().backward()
    return [each.grad for each in model.parameters()]


def with_its_sum(x, weight, kept):
    grad = torch.ops.aten.gelu_backward(x @ weight, kept)
    return grad, grad.sum(0)


def test_each_side_of_a_race_is_compiled_with_the_code_around_it(fastest):
    races = fastest(contest.FUSED)
    assert counted(check(with_its_sum, *tensors((9, 8), (8, 12), (9, 12)))) == {"col_sum": 1}
    assert [[*times] for times in races] == [[contest.FUSED, contest.UNFUSED, in_context._USUAL]]


def test_a_product_that_is_only_summed_still_has_a_place_to_go(winning):
    winning(contest.FUSED)
    assert counted(check(lambda x, weight: (x @ weight).sum(0), *tensors((9, 16), (16, 16)))) == {
        "col_sum": 1
    }


def test_a_frozen_compile_takes_those_that_have_won_and_a_recording_one_asks_for_no_other(
    winning, monkeypatch
):
    def compiled_in(mode):
        monkeypatch.setenv("AUTOGEMM_MODE", mode)
        asked.clear()
        return counted(check(with_its_sum, *tensors((9, 8), (8, 12), (9, 12))))

    races, asked = winning(contest.FUSED), []
    monkeypatch.setattr(awaited, "tune_missing", lambda jobs, *_, **__: asked.extend(jobs) or True)
    assert not compiled_in("record") and not any(job.problem.expression.is_extended for job in asked)
    assert compiled_in("tune") == compiled_in("frozen") == {"col_sum": 1}
    assert len(races) == 1


def test_a_prefill_has_no_kernel_for_rope_or_for_a_norm_between_gemms(winning):
    races = winning(contest.FUSED)
    model, stock = pair("qwen3", layers=2)
    result, (code,) = run_and_get_code(prefill, model)
    torch.testing.assert_close(result, prefill(stock), rtol=1e-4, atol=1e-4)
    assert counted(code) == {"swap_": 2, "head_mean": 2, "row_sum": 4, "rsqrt(col": 4}
    assert sum(len(times) == 3 for times in races) == 1  # the layers' RoPE is raced once


def test_a_merged_qkv_is_rotated_over_half_of_each_head(winning):
    winning(contest.FUSED)
    model, stock = pair("phi3", head_dim=32, partial_rotary_factor=0.5)
    result, (code,) = run_and_get_code(prefill, model)
    torch.testing.assert_close(result, prefill(stock), rtol=1e-4, atol=1e-4)
    assert counted(code)["swap_"] == 1 and "relu_grad" in code


def test_a_dynamic_graph_takes_the_first_races_verdict_and_any_size(winning):
    races = winning(contest.FUSED)
    model, stock = pair("llama")
    prefill(model)
    before = len(races)
    result, (code,) = run_and_get_code(prefill, model, 11, True)
    assert counted(code) == {"swap_": 1, "row_sum": 2, "rsqrt(col": 2} and len(races) == before
    torch.testing.assert_close(result, prefill(stock, 11), rtol=1e-4, atol=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(prefill(model, 70), prefill(stock, 70), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_training_step_has_stocks_gradients(kind, winning):
    winning(contest.FUSED)
    model, stock = pair(kind)
    result, (forward, backward) = run_and_get_code(gradients, model)
    torch.testing.assert_close(result, gradients(stock), rtol=1e-3, atol=1e-5)
    assert counted(backward)["col_sum"] >= (4 if kind == "gpt2" else 2)
    if kind == "llama":
        assert counted(forward) == {"swap_": 2}
        assert "silu(acc) * up, up, acc" in forward


def test_layers_of_experts_gate_in_their_gemms_in_both_passes(winning, launches):
    def layers(x, gate_up, down, weights):
        for _ in range(2):
            x = autogemm.experts(x, gate_up, down, indices, weights)
        return x

    def step(function, tokens):
        shapes = (tokens, 16), (3, 48, 16), (3, 16, 24), (tokens, 2)
        leaves = [(x / 2).bfloat16().requires_grad_() for x in tensors(*shapes)]
        return torch.cat([x.float().flatten() for x in torch.autograd.grad(function(*leaves).sum(), leaves)])

    winning(contest.FUSED)
    compiled, indices = torch.compile(layers, backend=compile_graph), torch.arange(18).view(9, 2) % 5 - 1
    result, code = run_and_get_code(step, compiled, 9)
    assert [sum("joined" in call for call in calls_in(each)) for each in code] == [2, 2]
    assert sum(problem.top and len(problem.expression.outputs) > 1 for problem in launches) >= 4
    assert (result - (expected := step(layers, 9))).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("winner", [in_context._USUAL, contest.UNFUSED])
def test_one_that_loses_to_either_side_is_left_out(winner, winning):
    winning(winner)
    code = check(with_its_sum, *tensors((9, 8), (8, 12), (9, 12)))
    assert not counted(code)


def test_a_default_compile_takes_none(winning, monkeypatch):
    monkeypatch.delenv("AUTOGEMM_EFFORT")
    winning(contest.FUSED)
    assert not counted(check(with_its_sum, *tensors((9, 8), (8, 12), (9, 12))))
