"""With many rows, a compile waits only for its fusions, whose other sizes get a glance as they are met."""

import math
import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compiling import OURS, K, M, N, check, tensors
from fusing import find, trace
from torch._inductor import config

import autogemm
from autogemm import device
from autogemm.cache import store
from autogemm.cache.lookup import any_size
from autogemm.device import CPU
from autogemm.inductor.backend import Pass, compile_graph
from autogemm.inductor.codegen import call
from autogemm.inductor.select import contest, report
from autogemm.runtime import journal
from autogemm.runtime.dispatch import Gemm
from autogemm.tuning import awaited, cost
from autogemm.tuning.beside import cells, link
from autogemm.tuning.beside.borrowing import Loan

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler", "fixed_times", "planted")


@pytest.fixture(autouse=True)
def many_rows(monkeypatch):
    monkeypatch.setattr(cost, "_FEW_ROWS", M - 1)
    monkeypatch.setattr(journal, "totals", journal.Totals())


def activated(x, weight):
    return F.gelu(F.linear(x, weight))


def test_a_plain_gemm_is_tuned_only_once_it_has_been_met(tunings, launches):
    x, weight = tensors((M, K), (N, K))
    assert OURS in check(F.linear, x, weight) and not tunings and not launches
    assert autogemm.wait()
    check(F.linear, x, weight)
    assert [problem.m for problem in launches] == [M]


def test_each_static_graph_gets_a_search_at_its_own_size(tunings):
    for m in (20, 24):  # of one cell
        torch._dynamo.reset()
        check(F.linear, *tensors((m, K), (N, K)))
    assert autogemm.wait() and sorted(problem.m for problem in tunings[0]) == [20, 24]


@pytest.mark.parametrize("asks", ["effort", "max-autotune"])
def test_a_user_who_asks_for_tuning_gets_it_in_the_compile(asks, monkeypatch, launches):
    if asks == "effort":
        monkeypatch.setenv("AUTOGEMM_EFFORT", "quick")
    options = autogemm.options("max-autotune-no-cudagraphs" if asks == "max-autotune" else None)
    check(F.linear, *tensors((M, K), (N, K)), options=options)
    assert launches and [result.is_finished for _, result in store.everything()] == [True]


def test_a_fusion_races_stock_and_a_frozen_program_finds_that_race(fastest, tunings, monkeypatch):
    races, operands = fastest(contest.FUSED), tensors((M, K), (N, K))
    assert '"gelu(acc)"' in check(activated, *operands)
    assert [[problem.epilogue for problem in each] for each in tunings] == [["gelu(acc)"]]
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    torch._dynamo.reset()
    assert '"gelu(acc)"' in check(activated, *operands) and len(races) == 1


def test_a_fusion_stays_in_a_bundle_whose_later_search_found_another_kernel(fastest, launches, monkeypatch):
    monkeypatch.setattr(report, "kernel_of", lambda result: "searched" if result.is_finished else "glanced")
    races, operands = fastest(contest.FUSED), tensors((M, K), (N, K))
    check(activated, *operands)
    assert autogemm.wait()
    monkeypatch.setenv("AUTOGEMM_MODE", "strict")
    torch._dynamo.reset()
    assert '"gelu(acc)"' in check(activated, *operands) and len(races) == 1


def test_a_thorough_compile_does_not_take_a_hurried_ones_graph_from_the_cache(monkeypatch):
    hurried = Pass((), descends=False).uuid()
    monkeypatch.setenv("AUTOGEMM_EFFORT", "quick")
    assert Pass((), descends=False).uuid() != hurried


def test_a_graph_that_went_to_stock_for_want_of_a_tuner_is_not_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with config.patch(fx_graph_cache=True):
        for may_tune in (False, True):
            monkeypatch.setattr(awaited, "may_tune", lambda _, may_tune=may_tune: may_tune)
            torch._dynamo.reset()
            assert (OURS in check(F.linear, *tensors((M, K), (N, K)))) == may_tune


@pytest.mark.parametrize(("k", "thorough"), [(768, True), (16384, False)])
def test_only_a_thorough_compile_races_a_residual_that_saves_no_launch(k, thorough, monkeypatch):
    shapes = (4096, k), (1024, k), (4096, 1024)
    module = trace(
        lambda x, weight, residual: (total := residual + F.linear(x, weight), F.rms_norm(total, (1024,))),
        *(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes),
    )
    fusion = replace(*find(module), has_own_kernel=False, saved_bytes=4)
    assert not contest.is_promising(fusion, device.REFERENCE["sm_90a"])
    monkeypatch.setenv("AUTOGEMM_EFFORT", "quick")
    assert contest.is_promising(fusion, device.REFERENCE["sm_90a"]) == thorough


@pytest.mark.parametrize(("widths", "is_raced"), [((2048, 512, 512), True), ((8192, 8192), False)])
def test_only_a_thorough_compile_races_long_gemms_side_by_side(widths, is_raced, monkeypatch):
    module = trace(
        lambda x, *weights: [F.linear(x, weight).cumsum(1) for weight in weights],
        *(torch.empty(rows, 2048, dtype=torch.bfloat16) for rows in (3176, *widths)),
    )
    (fusion,) = find(module)
    assert contest.is_promising(fusion, device.REFERENCE["sm_90a"]) == is_raced
    monkeypatch.setenv("AUTOGEMM_EFFORT", "quick")
    assert contest.is_promising(fusion, device.REFERENCE["sm_90a"])


@pytest.fixture
def step(fastest, monkeypatch):
    """Of a dynamic graph, at a size far from its first. A call's floor is a hundredth of the price."""
    fastest(contest.FUSED)
    monkeypatch.setattr(cells, "floor_us", lambda *_: cells.PRICE_US / 100)
    compiled = torch.compile(activated, backend=compile_graph)
    first, later, weight = tensors((M, K), (40, K), (N, K))
    torch._dynamo.mark_dynamic(first, 0)
    compiled(first, weight)
    return lambda m=40: torch.testing.assert_close(compiled(later[:m], weight), activated(later[:m], weight))


def ranges():
    return [result for _, result in store.everything() if result.varies]


def test_a_glance_takes_over_under_the_program_and_the_next_run_tunes_nothing(step, launches, tunings):
    launches.clear()
    deadline = time.monotonic() + 300
    while not launches:
        assert time.monotonic() < deadline
        step()
    (glanced,) = ranges()
    assert (glanced.span.first, glanced.span.last, glanced.is_finished) == (33, 48, False)

    for forget in (cells.forget, Gemm.forget_routes, call._runners.clear, launches.clear, tunings.clear):
        forget()
    for _ in range(200):
        step()
    assert len(launches) == 200 and link.to(CPU)._process is None
    assert autogemm.wait() and [result.is_finished for result in ranges()] == [True]


@pytest.mark.parametrize(("calls", "is_glanced"), [(50, False), (100, True)])
def test_an_exit_glances_only_once_the_fusions_have_paid_for_a_tuner(step, monkeypatch, calls, is_glanced):
    monkeypatch.setattr(cells.Queue, "attend", lambda _: None)
    for _ in range(calls):
        step()
    cells._queues[CPU].finish(math.inf, is_exiting=True)
    assert [bool(result.kernels) for result in ranges()] == [True] * is_glanced


def test_a_cell_with_a_kernel_pays_for_no_glance_at_another(step, monkeypatch):
    monkeypatch.setattr(cells.Queue, "attend", lambda _: None)
    for m in (40, 20):
        for _ in range(100 if m == 40 else 10):
            step(m)
        cells._queues[CPU].finish(math.inf, is_exiting=True)
    assert [result.span.last for result in ranges()] == [48]


@pytest.fixture
def lends(monkeypatch):
    """The first size's kernel, which is expected to take twice the floor. No model ranks a planted one."""

    def borrow(cell, device):
        kernel = any_size(device.model, cell.problem).winner
        return Loan(replace(kernel, time_us=None), 2 * cells.floor_us())

    monkeypatch.setattr(cells, "borrow", borrow)


@pytest.mark.parametrize(("calls", "is_glanced"), [(99, False), (100, True)])
def test_a_borrowed_kernel_serves_at_once_and_its_cell_is_tuned_when_that_pays(
    step, lends, launches, monkeypatch, calls, is_glanced
):
    monkeypatch.setattr(cells.Queue, "attend", lambda _: None)
    launches.clear()
    for _ in range(calls):
        step()
    assert [problem.m for problem in launches] == [40] * calls
    cells._queues[CPU].finish(math.inf, is_exiting=True)
    step()
    (entry,) = (x for x in autogemm.summary() if x.problem.m == 40 and x.problem.epilogue == "gelu(acc)")
    assert (bool(ranges()), entry.reason) == (is_glanced, "" if is_glanced else "not yet timed")


def test_a_borrowed_kernel_goes_back_where_torch_then_wins(step, lends, launches, monkeypatch):
    monkeypatch.setattr("compile_fixtures.LARGE", 33)
    monkeypatch.setattr(cells.Queue, "attend", lambda _: None)
    for _ in range(100):
        step()
    (cell,) = (x for x in cells._queues[CPU].cells.values() if x.pick)
    cells._queues[CPU]._send("glance", [cell], is_awaited=True)
    link.to(CPU).finish()
    launches.clear()
    step()
    assert not launches and cell.work == "search"


def test_a_row_for_each_sequence_is_judged_by_its_own_size(monkeypatch):
    monkeypatch.setattr("autogemm.inductor.select.choices.can_repay", lambda problem, _: problem.m > 100)
    x, weight = tensors((M, 5, K), (N, K))
    for dim in (0, 1):
        torch._dynamo.mark_dynamic(x, dim)
    assert OURS not in check(lambda x, weight: F.linear(x[:, 0], weight), x, weight)
    assert OURS in check(lambda x, weight: F.linear(x, weight), x, weight)
