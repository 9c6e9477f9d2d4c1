"""Inductor compiles on a guess while the tuner works, and the graph is the one that waiting would give."""

import threading
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compiling import LARGE, OURS, K, M, N, calls_in, check, tensors
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.graph import GraphLowering

import autogemm
from autogemm import device
from autogemm.cache import store
from autogemm.inductor import guessing
from autogemm.inductor.backend import compile_graph
from autogemm.inductor.codegen import lowering
from autogemm.inductor.select import contest, standalone
from autogemm.tuning import api
from autogemm.tuning.beside import link

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler", "fixed_times", "planted")


def mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def operands(m=M):
    return [each / 2 for each in tensors((m, K), (N, K), (N, K), (K, N))]


def calls(code):
    return [line.strip() for line in code.splitlines() if "extern_kernels." in line or "cpp_fused" in line]


@pytest.fixture
def tries(monkeypatch):
    """For each time that Inductor generates a graph's code: whether that was on a guess."""
    noted, generate = [], GraphLowering.compile_to_module

    def noting(self):
        if self.graph_id is not None:
            noted.append(guessing.is_under_way())
        return generate(self)

    monkeypatch.setattr(GraphLowering, "compile_to_module", noting)
    return noted


@pytest.mark.parametrize(
    ("m", "winner", "expected"),
    [(M, contest.FUSED, [True]), (M, contest.UNFUSED, [True, False]), (LARGE, contest.FUSED, [True, False])],
    ids=["right", "a fusion loses", "torch wins"],
)
def test_the_graph_is_the_one_that_waiting_gives(fastest, tries, m, winner, expected):
    fastest(winner)
    guessed = check(mlp, *operands(m))
    assert tries == expected
    torch._dynamo.reset()
    assert calls(check(mlp, *operands(m))) == calls(guessed) and tries == [*expected, False]


def test_the_tuner_times_while_inductor_works(fastest, monkeypatch):
    fastest(contest.FUSED)
    generate, tuned = GraphLowering.compile_to_module, []

    def slowly(self):
        deadline = time.monotonic() + 120
        while self.graph_id is not None and len(tuned) < 2 and time.monotonic() < deadline:
            tuned[:] = [result.problem for _, result in store.everything() if result.is_decided]
            time.sleep(0.05)
        return generate(self)

    monkeypatch.setattr(GraphLowering, "compile_to_module", slowly)
    assert check(mlp, *operands()).count(OURS) == 2
    assert sorted(problem.epilogue for problem in tuned) == ["", "silu(acc) * up"]


def test_a_compile_waits_only_until_a_kernel_has_beaten_torch(fastest, monkeypatch):
    def states():
        return [(result.is_decided, result.is_finished) for _, result in store.everything()]

    fastest(contest.FUSED)
    check(mlp, *operands())
    assert states() == [(True, False)] * 2 and autogemm.summary().pending == 2
    assert autogemm.wait() and states() == [(True, True)] * 2


def test_torch_wins_only_a_whole_search(fastest):
    assert OURS not in check(torch.mm, *tensors((LARGE, K), (K, N)))
    [(_, result)] = store.everything()
    assert result.winner.is_torch and result.is_finished


@pytest.mark.parametrize(("winner", "searches"), [(contest.FUSED, [2]), (contest.UNFUSED, [2, 1])])
def test_a_favourites_rivals_are_tuned_only_if_it_loses(fastest, tunings, winner, searches):
    fastest(winner)
    check(mlp, *operands())
    assert list(map(len, tunings)) == searches


def test_a_frozen_compile_still_fuses_once_the_rivals_are_tuned_too(fastest, monkeypatch):
    fastest(contest.FUSED)
    check(mlp, *operands())
    autogemm.linear(*operands()[:2])
    assert len(store.everything()) == 3
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    torch._dynamo.reset()
    assert "silu(acc) * up" in check(mlp, *operands())


def test_a_wrong_guess_never_reaches_inductors_cache(fastest, monkeypatch, tmp_path):
    fastest(contest.UNFUSED)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    counters.clear()
    with config.patch(fx_graph_cache=True):
        for hits in (0, 1):
            torch._dynamo.reset()
            assert "silu(acc) * up" not in check(mlp, *operands())
            assert counters["inductor"]["fxgraph_cache_hit"] == hits


def test_a_guess_that_fails_to_compile_costs_nothing(fastest, monkeypatch):
    fastest(contest.UNFUSED)
    monkeypatch.setattr(lowering, "_as_raced", None)
    assert len(calls_in(check(mlp, *operands()))) == 3


def test_ctrl_c_during_a_guess_ends_the_tuner(monkeypatch):
    released = threading.Event()

    def interrupt(*_):
        raise KeyboardInterrupt

    def hang(*_, **__):
        released.wait(120)
        raise SystemExit  # as the tuner's process is killed, so its thread must not go on into the next test

    monkeypatch.setattr(api, "run_each", hang)
    monkeypatch.setattr(lowering.ExternCall, "codegen", interrupt)
    with pytest.raises(KeyboardInterrupt):
        torch.compile(torch.mm, backend=compile_graph)(*tensors((M, K), (K, N)))
    assert link.to(device.CPU).listener is None
    released.set()


@pytest.mark.parametrize("how", [{"mode": "max-autotune-no-cudagraphs"}, {}], ids=["Inductor times", "large"])
def test_other_graphs_wait(tries, monkeypatch, how):
    monkeypatch.setattr(guessing, "MOST_NODES", guessing.MOST_NODES if how else 2)
    assert OURS in check(torch.mm, *tensors((M, K), (K, N)), backend=compile_graph, **how)
    assert tries == [False]


@pytest.mark.parametrize(("winner", "compiles"), [(contest.FUSED, 0), (contest.UNFUSED, 1)])
def test_a_favourite_meets_inductors_code_only_if_it_loses_to_the_gemms_alone(
    fastest, monkeypatch, winner, compiles
):
    fastest(winner)
    monkeypatch.setattr(standalone, "compiled", spy := mock.Mock(wraps=standalone.compiled))
    check(mlp, *operands())
    assert spy.call_count == compiles


def test_a_real_decoder_is_built_ahead_and_compiled_once(fastest, tries, monkeypatch):
    from transformers import Qwen2Config, Qwen2Model

    monkeypatch.setattr(api, "run_each", spy := mock.Mock(wraps=api.run_each))
    fastest(contest.FUSED)
    sizes = Qwen2Config(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    model, tokens = Qwen2Model(sizes).eval(), torch.arange(M)[:, None]
    with torch.no_grad():
        code = check(lambda tokens: model(tokens, use_cache=False)[0], tokens)
    assert tries == [True] and code.count("silu(acc) * up") == 1
    built, searched = spy.call_args_list
    assert built.kwargs["compile_only"] and built.args[0] == searched.args[0]
    assert "observer" not in built.kwargs
