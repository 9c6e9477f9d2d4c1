"""Off Hopper, CUTLASS's kernels are built while the program runs, and a cell's search then tries them."""

import threading
import time
from concurrent.futures import Future
from dataclasses import replace

import pytest
import torch

import autogemm
from autogemm import Problem, device, families
from autogemm.cache import binaries
from autogemm.compiler.builder import Builder
from autogemm.kernel import Failure
from autogemm.problem.span import Span
from autogemm.runtime import journal
from autogemm.tuning import api, cost
from autogemm.tuning.beside import cells, slow_builds
from autogemm.tuning.planner import Planner
from autogemm.tuning.shortlist import PRESETS

pytest_plugins = ["compile_fixtures"]

LARGE = Span.exactly(Problem(4096, 4096, 4096))
A100 = replace(device.REFERENCE["sm_80"], index=0)


@pytest.fixture(autouse=True)
def much_memory(monkeypatch):
    monkeypatch.setattr(slow_builds, "available_gigabytes", lambda: 64)


@pytest.mark.parametrize(
    ("arch", "m", "is_wanted"),
    [("sm_80", 129, True), ("sm_100a", 4096, True), ("sm_80", 128, False), ("sm_90a", 4096, False)],
)
def test_only_many_rows_off_hopper_want_them(arch, m, is_wanted):
    assert cost.needs_slow_builds(Problem(m, 4096, 4096), device.REFERENCE[arch]) == is_wanted


def test_a_host_that_is_short_of_memory_searches_at_once(monkeypatch):
    monkeypatch.setattr(slow_builds, "available_gigabytes", lambda: 15)
    builds = slow_builds.SlowBuilds(A100)
    assert builds.ready([LARGE]) == [LARGE] and not builds.are_awaited


def test_a_quick_search_tries_the_cutlass_kernels_that_were_built(monkeypatch):
    built = set()

    def submit(builder, sources):
        keys, done = list(map(builder.key, sources)), Future()
        built.update(keys)
        done.set_result(Failure("resources", "nothing is really built"))
        return [done] * len(keys)

    def tried():
        with Builder(A100) as builder:
            (plan,) = Planner(A100, families.select("cutlass"), builder).plan([[LARGE]], PRESETS["quick"])
        return plan.at(LARGE.problem)

    monkeypatch.setattr(Builder, "submit", submit)
    monkeypatch.setattr(binaries, "is_present", built.__contains__)
    builds = slow_builds.SlowBuilds(A100)
    assert not tried() and builds.ready([LARGE]) == []
    while not builds.ready([LARGE]):
        time.sleep(0.01)
    assert tried() and not builds.are_awaited


@pytest.fixture
def may_finish(planted, no_results, fixed_times, monkeypatch):
    """The planted family builds slowly: until this event is set."""
    event, run = threading.Event(), api.run_each
    monkeypatch.setattr(journal, "totals", journal.Totals())
    monkeypatch.setattr(cells, "PRICE_US", 1e-9)
    monkeypatch.setattr(cells, "floor_us", lambda *_: 1e-3)
    monkeypatch.setattr(type(families.registry()["planted"]), "builds_slowly", True)
    for module in (cells, slow_builds):
        monkeypatch.setattr(module, "needs_slow_builds", lambda *_: True)

    def held(*args, **how):
        if how.get("compile_only"):
            event.has_begun = True
            event.wait(300)
        return run(*args, **how)

    event.has_begun = False
    monkeypatch.setattr(api, "run_each", held)
    yield event
    event.set()


@pytest.mark.parametrize("then", ["they finish", "it waits"])
@torch.no_grad()
def test_the_program_runs_on_meanwhile_and_never_waits_for_them(then, may_finish, launches):
    autogemm.accelerate(layer := torch.nn.Linear(8, 8, bias=False))
    x, deadline = torch.randn(20, 8), time.monotonic() + 300

    def run_until(is_done):
        while not is_done():
            assert time.monotonic() < deadline
            torch.testing.assert_close(layer(x), x @ layer.weight.T)
            time.sleep(0.005)

    run_until(lambda: may_finish.has_begun and not cells._queues[device.CPU].link.listener)
    assert autogemm.summary().pending == 1 and not launches
    may_finish.set() if then == "they finish" else autogemm.wait()
    run_until(lambda: launches)
