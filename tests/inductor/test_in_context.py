"""Extended fusions in unchanged models: raced with their neighbours, and run by Triton's interpreter."""

import copy

import pytest
import tiny_models
import torch
from compiling import calls_in, run_and_get_code

from autogemm.inductor.backend import compile_graph
from autogemm.inductor.select import contest, in_context
from autogemm.runtime import serving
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


def pair(kind, layers=1):
    stock = tiny_models.build(kind, num_hidden_layers=layers, head_dim=16, **SIZES)
    return torch.compile(copy.deepcopy(stock), backend=compile_graph), stock


def counted(code):
    epilogues = [call.get("epilogue", "") for call in calls_in(code)]
    return {sort: count for sort in SORTS if (count := sum(sort in epilogue for epilogue in epilogues))}


@torch.no_grad()
def prefill(model, length=9):
    return model(tiny_models.tokens(length=length), use_cache=False).logits


def test_a_prefill_has_no_kernel_for_rope_or_for_a_norm_between_gemms(fastest):
    races = fastest(contest.FUSED)
    model, stock = pair("qwen3", layers=2)
    result, (code,) = run_and_get_code(prefill, model)
    torch.testing.assert_close(result, prefill(stock), rtol=1e-4, atol=1e-4)
    assert counted(code) == {"swap_": 2, "head_mean": 2, "row_sum": 4, "rsqrt(col": 4}
    assert sum(len(times) == 3 for times in races) == 1  # the layers' RoPE is raced once


def test_a_dynamic_graph_takes_the_first_races_verdict_and_any_size(fastest):
    races = fastest(contest.FUSED)
    model, stock = pair("llama")
    prefill(model)
    before = len(races)
    result, (code,) = run_and_get_code(prefill, model, 11)
    assert counted(code) == {"swap_": 1, "row_sum": 2, "rsqrt(col": 2} and len(races) == before
    torch.testing.assert_close(result, prefill(stock, 11), rtol=1e-4, atol=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(prefill(model, 70), prefill(stock, 70), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_training_step_has_stocks_gradients(kind, fastest):
    fastest(contest.FUSED)
    model, stock = pair(kind)
    result, (forward, backward) = run_and_get_code(tiny_models.gradients, model)
    torch.testing.assert_close(
        [*result.values()], [*tiny_models.gradients(stock).values()], rtol=1e-3, atol=1e-5
    )
    assert counted(backward)["col_sum"] >= 3
    if kind == "llama":
        assert counted(forward) == {"swap_": 2}
        assert "silu(acc) * up, up, acc" in forward


@pytest.mark.parametrize("winner", [in_context._USUAL, contest.UNFUSED])
def test_one_that_loses_to_either_side_is_left_out(winner, fastest):
    fastest(winner)
    model, stock = pair("llama")
    result, (code,) = run_and_get_code(prefill, model)
    torch.testing.assert_close(result, prefill(stock), rtol=1e-4, atol=1e-4)
    assert not counted(code)


def test_a_default_compile_does_not_even_look(fastest, monkeypatch):
    monkeypatch.delenv("AUTOGEMM_EFFORT")
    monkeypatch.setattr(in_context, "Proposal", None)
    fastest(contest.FUSED)
    _, (code,) = run_and_get_code(prefill, pair("llama")[0])
    assert not counted(code) and serving.server is None
