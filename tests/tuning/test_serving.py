"""A server tunes whole tables while it starts, and nothing after."""

import contextlib
import fcntl
import os
import resource
from multiprocessing.connection import Connection, Pipe

import pytest
import torch
from routes import choose_without_timing

import autogemm
from autogemm import Problem
from autogemm.cache import locks, store
from autogemm.device import CPU
from autogemm.errors import NotTunedError
from autogemm.inductor.select import race
from autogemm.problem.span import Span
from autogemm.runtime import serving
from autogemm.runtime.dispatch import Gemm
from autogemm.tuning import awaited
from autogemm.tuning.beside import link
from autogemm.tuning.beside.messages import Done
from autogemm.tuning.beside.tuner import Tuner
from autogemm.tuning.session import Progress

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("planted", "empty_cache")


@pytest.fixture
def asked(monkeypatch):
    spans = []
    monkeypatch.setattr(serving, "server", serving.Server(captured=16))
    monkeypatch.setattr(awaited, "_tune", lambda jobs, *_: spans.extend(jobs))
    return spans


def test_a_table_goes_as_far_as_the_start_runs_and_a_plain_one_as_far_as_it_captures(asked):
    x, weight = torch.randn(100, 8), torch.randn(12, 8)
    (
        autogemm.linear(x, weight),
        autogemm.gated_linear(x, weight, weight + 1),
        autogemm.linear(x[:9], weight[1:]),
    )
    assert [(x.problem.op, x.first, x.last) for x in asked] == [
        ("matmul", 1, 16),
        ("gated_linear", 1, 100),
        ("matmul", 1, 9),
    ]
    assert not serving.server.is_tuned


@pytest.mark.parametrize("sort", [{"batch_invariant": True}, {"dtype": "e4m3", "scaling": "row"}], ids=str)
def test_a_table_goes_past_the_captured_sizes_where_torch_is_not_what_would_run(sort):
    span = Span(Problem(100, 12, 8, **sort), "m", 1, 4096)
    assert serving.Server(captured=16).table(span).last == 100


def test_a_search_at_the_size_that_a_start_runs_does_not_stand_for_a_table(asked):
    choose_without_timing([Span.exactly(Problem(9, 12, 8, dtype="fp32"))], CPU)
    autogemm.linear(torch.randn(9, 8), torch.randn(12, 8))
    assert [(x.first, x.last) for x in asked] == [(1, 9)]


def test_strict_mode_asks_only_for_what_a_start_tunes(asked, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_MODE", "strict")
    x, weight = torch.randn(17, 8), torch.randn(12, 8)
    torch.testing.assert_close(autogemm.linear(x, weight), x @ weight.T)
    with pytest.raises(NotTunedError):
        autogemm.gated_linear(x, weight, weight + 1)
    with pytest.raises(NotTunedError):
        autogemm.linear(x[:16], weight)


def test_no_request_tunes(asked):
    serving.server.is_starting = False
    for m in (4, 100):
        autogemm.linear(torch.randn(m, 8), torch.randn(12, 8))
    assert autogemm.wait() and not asked


@pytest.mark.parametrize(("ranks", "firsts"), [(2, [1, 3]), (8, [1, 2, 3, 4, 1, 2, 3, 4])])
def test_ranks_start_at_different_jobs(ranks, firsts, monkeypatch):
    jobs, sent = [Span.exactly(Problem(m, 8, 8)) for m in (1, 2, 3, 4)], []
    monkeypatch.setattr(link.Link, "send", lambda _, request: sent.append(request.spans))
    for rank in range(ranks):
        monkeypatch.setattr(link, "place", lambda rank=rank: (rank, ranks))
        awaited._tune(jobs, CPU, None, None, True, hurries=False)
    assert [spans[0].last for spans in sent] == firsts and all({*spans} == {*jobs} for spans in sent)


def test_a_call_that_is_only_heard_runs_on_torch_and_its_next_waits_for_the_table(asked):
    x, weight = torch.randn(100, 8), torch.randn(12, 8)
    for _ in range(2):
        with serving.server.listening() as heard:
            for _ in range(2):
                torch.testing.assert_close(autogemm.linear(x, weight), x @ weight.T)
        assert [(each.table.first, each.table.last, each.device) for each in heard] == [(1, 16, CPU)]
    assert serving.server.is_tuned and not asked
    autogemm.linear(x, weight)
    assert asked == [heard[0].table]


@pytest.mark.usefixtures("fixed_times")
def test_a_start_is_brief_until_an_effort_is_set(monkeypatch):
    monkeypatch.setattr(serving, "server", serving.Server(captured=64))

    def start():
        Gemm.forget_routes()
        autogemm.linear(torch.randn(64, 8), torch.randn(12, 8))
        table = store.ranges(CPU.model, Span(Problem(64, 12, 8, dtype="fp32"), "m", 1, 64))
        return [(each.span.last, each.is_brief) for each in table]

    assert start() == start() == [(last, True) for last in (1, 8, 16, 32, 64)]
    monkeypatch.setenv("AUTOGEMM_EFFORT", "quick")
    assert start() == [(last, False) for last in (1, 8, 16, 32, 48, 64)] and serving.server.is_tuned


def test_a_tuner_whose_program_reads_nothing_is_not_held_up_by_its_own_progress():
    ours, low = Pipe()
    most = min(2000, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 1)  # a server has many files open
    with ours, low, Connection(fcntl.fcntl(low, fcntl.F_DUPFD, most)) as theirs:
        os.set_blocking(theirs.fileno(), False)
        tuner = Tuner(theirs, CPU)
        for _ in range(2000):
            tuner._told_at = 0
            tuner._tell(CPU, Progress())
        tuner._send(Done(None))
        assert isinstance(ours.recv(), Progress)


@pytest.mark.parametrize("is_busy", [False, True])
def test_inductors_timings_wait_their_turn_while_the_tuner_has_the_gpu(is_busy, monkeypatch):
    events = []

    @contextlib.contextmanager
    def gpu(_device):
        events.append("taken")
        yield
        events.append("given back")

    monkeypatch.setattr(locks, "gpu", gpu)

    def benchmark(in_a_graph):
        return race.benchmarker.benchmark_gpu(False) if in_a_graph else events.append("timed")

    monkeypatch.setattr(race.benchmarker, "benchmark_gpu", benchmark)
    monkeypatch.setattr(link.to(CPU), "listener", print if is_busy else None)
    with race.taking_turns(CPU):
        race.benchmarker.benchmark_gpu(True)
    assert events == (["taken", "timed", "given back"] if is_busy else ["timed"])
