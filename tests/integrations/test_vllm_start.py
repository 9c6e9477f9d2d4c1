"""The order of a start's tuning, with the real tuner. A plain layer stands in for a packed one."""

from types import SimpleNamespace

import pytest
import torch

import autogemm
from autogemm import Problem
from autogemm.cache import races, store
from autogemm.device import CPU
from autogemm.inductor.select import race
from autogemm.integrations.vllm import engine, foresight, repacking, rivals
from autogemm.problem.span import Span
from autogemm.runtime import serving
from autogemm.runtime.dispatch import Gemm
from autogemm.tuning import awaited

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("planted", "empty_cache", "fixed_times")

TOKENS = 48
TABLE = Span(Problem(1, 12, 8, dtype="fp32"), "m", 1, TOKENS)
CONFIG = SimpleNamespace(
    scheduler_config=SimpleNamespace(max_num_batched_tokens=TOKENS),
    compilation_config=SimpleNamespace(mode=0),
)


class Method:
    def process_weights_after_loading(self, layer):
        """vLLM would pack it here."""


class Offer(repacking.Repacking):
    def read(self, layer, given):
        return ["plain"]

    def compare(self, layer, weights, device):
        def pair(tokens, *_):
            x = torch.randn(tokens, 8)
            return lambda: autogemm.linear(x, layer.weight), lambda: layer(x)

        return rivals.compare("Marlin", TABLE.problem, pair, device, is_for_good=True)

    def install(self, layer, weights):
        """It is as ours need it."""

    def rehearse(self, layer, tokens):
        autogemm.linear(torch.zeros(tokens, 8), layer.weight)


@pytest.fixture(autouse=True)
def ours_win(monkeypatch):
    monkeypatch.setattr(rivals, "_version", lambda: "0")
    monkeypatch.setattr(race, "measure", lambda _, contenders, __: dict(zip(contenders, (1, 2), strict=True)))


def load(**how):
    Gemm.forget_routes()
    awaited._unfinished.clear()
    serving.server = serving.Server(TOKENS, **how)
    layer = torch.nn.Linear(8, 12, bias=False).requires_grad_(False)
    layer.quant_method = Method()
    Offer(layer, "Marlin")
    with repacking.racing(layer):
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def lacking():
    return [(x.first, x.last) for x in store.lacking(TABLE, store.ranges(CPU.model, TABLE), bool)]


def test_a_load_waits_for_the_raced_sizes_and_the_first_run_finds_the_rest_done(tunings):
    layer = load()
    assert repacking.is_ours(layer) and lacking() == [(2, 8)]
    with foresight.tuning_ahead(layer, CONFIG):
        assert not lacking() and len(tunings) == 2
        autogemm.linear(torch.randn(TOKENS, 8), layer.weight)
    engine.end()
    with foresight.tuning_ahead(load(), CONFIG):
        assert serving.server.is_tuned and len(tunings) == 2


def test_a_table_that_was_not_foreseen_is_whole_after_a_first_run_at_a_raced_size():
    autogemm.linear(torch.randn(TOKENS, 8), load().weight)
    assert not lacking() and serving.server.is_tuned


def test_no_race_is_stored_if_only_the_largest_size_got_its_kernel(monkeypatch):
    tune = awaited._tune
    with monkeypatch.context() as patch:
        patch.setattr(awaited, "_tune", lambda jobs, *rest: tune([x for x in jobs if x.first > 16], *rest))
        assert not repacking.is_ours(load()) and not serving.server.is_tuned and not races.everything()
    assert repacking.is_ours(load())
