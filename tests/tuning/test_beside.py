"""A program runs at once, and its tuner works beside it. That is a real process, but with `fixed_times`."""

import os
import signal
import time
from contextlib import nullcontext
from dataclasses import replace

import children
import psutil
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autogemm
from autogemm import Problem, device
from autogemm.cache import lookup, store
from autogemm.cache.results import TORCH, Trial
from autogemm.device import CPU
from autogemm.kernel import Failure
from autogemm.problem.span import Span
from autogemm.runtime import host, journal
from autogemm.tuning import api, awaited, client, cost
from autogemm.tuning.beside import cells, link, notice, tuner
from autogemm.tuning.beside.messages import Request
from autogemm.tuning.beside.paused import Paused
from autogemm.tuning.session import Progress

pytest_plugins = ["compile_fixtures"]

CELL = Span(Problem(32, 8, 8, dtype="fp32"), "m", 17, 32)


@pytest.fixture(autouse=True)
def untuned(planted, no_results, monkeypatch):
    monkeypatch.setattr(journal, "totals", journal.Totals())


@pytest.fixture
def layer():
    autogemm.accelerate(made := nn.Linear(8, 8, bias=False))
    return made


@pytest.fixture
def cheap(monkeypatch):
    """Any cell that is called is worth tuning."""
    monkeypatch.setattr(cells, "PRICE_US", 1e-9)
    monkeypatch.setattr(cells, "floor_us", lambda *_: 1e-3)


def run_until(is_done, step):
    deadline = time.monotonic() + 300
    while not is_done():
        assert time.monotonic() < deadline
        step()
        time.sleep(0.005)


def stored():
    return store.ranges(CPU.model, CELL)


@torch.no_grad()
def test_a_layer_runs_at_once_and_a_few_calls_start_no_tuner(layer, launches):
    x = torch.randn(20, 8)
    for _ in range(100):
        torch.testing.assert_close(layer(x), x @ layer.weight.T)
    assert not launches and link.to(CPU)._process is None
    assert (autogemm.summary().pending, autogemm.summary().tuning_seconds) == (1, 0)


@torch.no_grad()
def test_a_cell_that_holds_time_is_surveyed_and_then_searched_in_pauses(layer, cheap):
    x, seen = torch.randn(20, 8), []

    def step():
        torch.testing.assert_close(layer(x), x @ layer.weight.T)
        seen.extend(result.is_finished for result in stored())

    run_until(lambda: seen and not autogemm.summary().pending, step)
    assert (seen[0], stored()[-1].is_finished) == (False, True)
    assert autogemm.summary().tuning_seconds > 0


@torch.no_grad()
def test_the_winner_takes_over_under_a_running_program(layer, cheap, fixed_times, launches):
    x = torch.randn(20, 8)
    run_until(lambda: launches, lambda: torch.testing.assert_close(layer(x), x @ layer.weight.T))
    assert [entry.runs for entry in autogemm.summary() if entry.problem == CELL.at(20)] == ["planted none"]


@torch.no_grad()
def test_where_torch_is_at_the_roofline_nothing_is_built_in_this_run_or_the_next(
    layer, fixed_times, tunings, monkeypatch
):
    monkeypatch.setattr(cells, "floor_us", lambda *_: cells.PRICE_US)
    x = torch.randn(20, 8)
    run_until(lambda: stored() and not link.to(CPU).listener, lambda: layer(x))
    cells.forget()
    autogemm.ops.dense.Gemm.forget_routes()
    for _ in range(100):
        layer(x)
    assert not tunings and link.to(CPU)._process is None
    api.run([CELL], CPU, effort="quick")  # a tune that is asked for still searches it
    assert stored()[-1].is_finished


def test_the_costliest_cells_go_first(layer, fixed_times, tunings):
    for m, calls in ((2, 1), (20, 50), (40, 10)):
        for _ in range(calls):
            layer(torch.randn(m, 8))
    assert autogemm.wait()
    assert [span.first for span in tunings[0]] == [17, 33, 2]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_winner_waits_until_each_checkpoint_has_been_recomputed(is_reentrant, layer, fixed_times, launches):
    def forward():
        x = torch.randn(20, 8, requires_grad=True)
        return checkpoint(lambda x: layer(x).sin(), x, use_reentrant=is_reentrant).sum()

    def forwards():
        return sum(problem.layout == "rcr" for problem in launches)

    first = forward()
    assert autogemm.wait()
    second = forward()  # as in a pipeline
    first.backward(retain_graph=not is_reentrant)
    if not is_reentrant:
        forward().backward()
        first.backward()
    second.backward()
    assert forwards() == 0
    forward().backward()
    assert forwards() == 2


@torch.no_grad()
def test_a_capture_waits_for_its_own_size_and_that_of_the_gemms_to_come(
    layer, fixed_times, tunings, launches, monkeypatch
):
    autogemm.accelerate(model := nn.Sequential(layer, nn.Linear(8, 16, bias=False)))
    model(x := torch.randn(20, 8))
    monkeypatch.setattr(host, "is_capturing", lambda _: True)
    model(x)
    assert [len(each) for each in tunings] == [2] and set(launches) == set(tunings[0])


def test_wait_returns_at_its_timeout_and_refuses_a_bad_one(layer):
    layer(torch.randn(20, 8))
    assert not autogemm.wait(timeout=0.01)
    with pytest.raises(autogemm.AutogemmError, match="timeout must be a number of seconds"):
        autogemm.wait("1m")
    assert autogemm.wait() and stored()[-1].is_finished


@torch.no_grad()
def test_packed_weights_get_a_verified_kernel_before_any_timing(fixed_times, launches, monkeypatch):
    """The planted family has no packed weights, so a plain cell starts where theirs do."""
    autogemm.accelerate(layer := nn.Linear(8, 8, bias=False))
    monkeypatch.setenv("PLANTED_FLAWS", "skips_last_tile,none")
    layer(x := torch.randn(20, 8))
    (cell,) = journal.totals.pending
    cell.work, cell.due_at, cell._is_read = "pick", 0, True
    run_until(lambda: launches, lambda: torch.testing.assert_close(layer(x), x @ layer.weight.T))
    assert cell.pick.candidate.kernel.name == "none" and not stored()


class Scripted:
    """A worker whose races have these noises."""

    device = device.REFERENCE["sm_90a"]

    def __init__(self, *noises):
        self.noises = list(noises)

    def race(self, _problem, trials, _seconds):
        noise = self.noises.pop(0)
        return [replace(trial, time_us=1 + noise, noise=noise) for trial in trials]


@pytest.mark.parametrize(
    ("noises", "pauses", "kept"),
    [
        ((0.3, 0.01), (9, 9), 1.01),
        ((0.02, 0.01), (0, 9), 1.01),
        ((0.3, 0.3, 0.3), (9, 9, 9), None),
        ((0.01, 0.01, 0.01), (0, 0, 0), None),
    ],
    ids=["another stream", "the program went on", "never quiet", "never in time"],
)
def test_a_disturbed_timing_is_thrown_away(noises, pauses, kept):
    ends = (time.monotonic() + seconds for seconds in pauses)
    timed = Paused(Scripted(*noises), lambda _: nullcontext(next(ends))).race(CELL.problem, [Trial(TORCH)])
    assert timed[0].time_us == kept if kept else isinstance(timed, Failure) and timed.is_transient


def test_batch_invariance_gets_a_kernel_on_a_card_that_is_never_quiet():
    paused = Paused(Scripted(0.3, 0.3, 0.2), lambda _: nullcontext(time.monotonic() + 9))
    assert paused.race(CELL.problem.replace(batch_invariant=True), [Trial(TORCH)])[0].time_us == 1.2


@pytest.mark.parametrize(
    ("problem", "is_worth_it"),
    [
        (Problem(16, 4096, 4096), True),
        (Problem(128, 1000, 768), False),
        (Problem(4096, 16, 2048), False),
        (Problem(16, 2048, 4096, layout="crr"), False),
        (Problem(4096, 48, 2048, parts=(16, 16, 16)), False),
        (Problem(1, 256, 256, weights="int4"), True),
    ],
    ids=["decoding", "a head", "an adapter", "its gradient", "three adapters", "packed"],
)
def test_what_cannot_repay_is_not_tuned_unasked(problem, is_worth_it):
    assert cost.can_repay(problem, device.REFERENCE["sm_90a"]) == is_worth_it


def test_a_wait_in_a_pipe_gives_progress_and_an_estimate(capsys, monkeypatch):
    monkeypatch.setattr(notice, "_LINE_EVERY_SECONDS", 0)
    with notice.announced([CELL], "once") as show:
        show(Progress(searches=4, searched=1, kernels=9, built=3))
    assert capsys.readouterr().err.endswith("1/4 tuned, 3/9 kernels built, about 0 s left\n")


PROGRAM = """
import os, sys, time, torch, autogemm
from autogemm.tuning.beside import cells, link
cells.PRICE_US, cells.floor_us = 1e-9, lambda *_: 1e-3
autogemm.accelerate(layer := torch.nn.Linear(8, 8, bias=False))
layer(layer(torch.randn(20, 8)))
"""


@pytest.mark.parametrize("ending", ["", "raise KeyboardInterrupt"])
def test_only_a_normal_exit_finishes_what_is_due(ending):
    _, err = children.start(PROGRAM + ending).communicate(timeout=300)
    assert ("for the next run" in err) == any(x.is_finished for x in stored()) == (not ending)


def test_a_forked_child_neither_tunes_nor_keeps_a_killed_programs_tuner_alive():
    forking = """
if os.fork() == 0:
    sys.exit()
os.wait()
if (child := os.fork()) == 0:
    os.close(1), os.close(2), time.sleep(300)
print(child, link.to(autogemm.device.CPU)._process[0].process.pid, flush=True)
time.sleep(300)
"""
    program = children.start(PROGRAM + forking)
    child, pid = map(int, program.stdout.readline().split())
    its_tuner = psutil.Process(pid)
    try:
        program.kill()
        assert "autogemm" not in program.communicate(timeout=60)[1]  # the tuner shares its stderr
        run_until(lambda: not children.is_running(its_tuner), lambda: None)
    finally:
        os.kill(child, signal.SIGKILL)


@torch.no_grad()
def test_a_nested_tensor_passes_a_layer_whose_calls_go_to_torch(layer):
    rows = [torch.randn(3, 8), torch.randn(5, 8)]
    for _ in range(3):
        layer(rows[0])
    for row, y in zip(rows, layer(torch.nested.nested_tensor(rows)).unbind(), strict=True):
        torch.testing.assert_close(y, row @ layer.weight.T)


@torch.no_grad()
def test_a_call_whose_winner_has_come_no_longer_asks_its_cell(layer, fixed_times, launches, monkeypatch):
    x = torch.randn(20, 8)
    for _ in range(3):
        layer(x)
    assert autogemm.wait()
    layer(x)
    monkeypatch.delattr(cells.Cell, "note")
    layer(x)
    assert len(launches) == 2


@torch.no_grad()
def test_strict_mode_does_not_take_a_survey_for_a_search(layer, fixed_times, monkeypatch):
    monkeypatch.setattr(cells, "floor_us", lambda *_: cells.PRICE_US)
    x = torch.randn(20, 8)
    run_until(stored, lambda: layer(x))
    autogemm.ops.dense.Gemm.forget_routes()
    monkeypatch.setenv("AUTOGEMM_MODE", "strict")
    with pytest.raises(autogemm.AutogemmError, match="is not tuned"):
        layer(x)


def test_a_survey_does_not_hide_the_winner_of_a_nearby_size(fixed_times):
    api.run([Span.exactly(CELL.at(20))], CPU, effort="quick")
    (own := link.to(CPU)).send(Request("survey", [CELL], is_awaited=True))
    own.finish()
    assert stored() and lookup.lookup(CPU.model, CELL.at(19)).kernels


def test_a_survey_leaves_a_search_that_another_rank_has_just_stored(fixed_times, monkeypatch):
    api.run([CELL], CPU, effort="quick")
    store.remove(CPU.model, searched := stored()[0])
    monkeypatch.setattr(tuner.toolchain, "current", lambda _: store.save(CPU.model, searched) or {})
    (own := link.to(CPU)).send(Request("survey", [CELL], is_awaited=True))
    own.finish()
    assert stored() == [searched]


def test_a_wait_outlives_a_tuner_that_was_just_ending(fixed_times, monkeypatch):
    serve, ends = tuner.Tuner.serve, [lambda self: self._receive()]
    monkeypatch.setattr(tuner.Tuner, "serve", lambda self: (ends.pop() if ends else serve)(self))
    assert awaited.tune_missing([CELL], CPU, None) and not ends


@pytest.fixture
def busy(layer, cheap, fixed_times, monkeypatch):
    """A survey is under way beside the program, and takes two seconds."""
    monkeypatch.setattr(tuner.Tuner, "_survey", lambda *_: time.sleep(2))
    run_until(lambda: link.to(CPU).listener, lambda: layer(torch.randn(20, 8)))


def test_a_budget_bounds_the_wait_for_what_is_under_way(busy):
    start = time.monotonic()
    assert not awaited.tune_missing([Span.exactly(Problem(4, 16, 8, dtype="fp32"))], CPU, 0.2)
    assert time.monotonic() < start + 1.5


def test_a_wait_for_what_is_under_way_says_so(busy, capsys):
    assert not autogemm.wait(timeout=0.1)
    assert f"autogemm: tuning {CELL}" in capsys.readouterr().err


def test_a_worker_that_has_given_way_does_not_come_back_for_the_next_candidate():
    with client.borrow(CPU) as worker:
        worker.gives_way = True
        assert not worker.trial(CELL.problem, Trial(TORCH)).failure
        worker._process._child.kill()
        assert all(worker.trial(CELL.problem, Trial(TORCH)).failure.is_transient for _ in range(2))
    with client.borrow(CPU) as worker:
        assert not worker.trial(CELL.problem, Trial(TORCH)).failure


def test_a_forked_childs_calls_leave_its_parents_tuner_alone():
    forking = """
if os.fork() == 0:
    time.sleep(0.1), layer(torch.randn(20, 8))
os._exit(0)
"""
    program = children.start(PROGRAM + forking, OMP_NUM_THREADS="1")  # OpenMP does not survive a fork
    assert "cannot tune" not in program.communicate(timeout=60)[1]
