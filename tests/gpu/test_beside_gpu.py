"""The tuner's own process, beside a program that keeps the GPU busy."""

import threading
import time

import pytest
import torch
from closeness import assert_close, randn
from torch import nn

import autogemm
from autogemm import device
from autogemm.cache import store
from autogemm.cache.results import TORCH, Trial
from autogemm.inductor import guessing
from autogemm.tuning import client
from autogemm.tuning.beside import cells, link

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("as_a_user")]


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    monkeypatch.setenv("AUTOGEMM_FAMILIES", "hopper" if device.gpus()[0].arch == "sm_90a" else "triton")
    monkeypatch.setattr(cells, "PRICE_US", 10)
    with torch.no_grad():
        yield


def layer(weights=None):
    made = nn.Linear(4096, 1024, bias=False, device="cuda", dtype=torch.bfloat16)
    autogemm.accelerate(made, weights=weights)
    return made, randn(16, 4096, where="cuda")


def run_until(is_done, step):
    deadline = time.monotonic() + 120
    while not is_done():
        assert time.monotonic() < deadline, autogemm.summary()
        step()


def test_a_winner_takes_over_while_another_thread_captures():
    (model, x), scratch, captures = layer(), torch.zeros(8, device="cuda"), []
    expected, is_over = x.double() @ model.weight.double().T, threading.Event()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        # torch may not allocate from the driver during a capture, so it has all that it needs before.
        model(x)
        torch.empty(1 << 25, device="cuda")

    def capture():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not is_over.is_set():
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin()
                scratch.add_(1)
                time.sleep(0.05)
                graph.capture_end()
                captures.append(graph)

    (thread := threading.Thread(target=capture)).start()
    try:
        with torch.cuda.stream(stream):
            run_until(lambda: not autogemm.summary().pending, lambda: time.sleep(model(x).dim() / 1e4))
        assert thread.is_alive() and captures
    finally:
        is_over.set()
        thread.join()
    assert_close(model(x), expected)
    assert all(result.is_finished for _, result in store.everything())


def test_packed_weights_get_a_kernel_before_their_search_ends(launches):
    model, x = layer("int4")
    expected = model(x)
    run_until(lambda: launches, lambda: assert_close(model(x), expected, 0.02))
    assert autogemm.summary().pending == 1
    assert autogemm.wait()


def test_no_tuner_starts_where_memory_is_short(monkeypatch):
    monkeypatch.setattr(cells, "SPARED_MEMORY", 0.999)
    model, x = layer()
    for _ in range(1000):
        model(x)
    assert link.to(device.gpus()[0])._process is None


def test_the_worker_gives_way_when_memory_runs_short(monkeypatch):
    with client.borrow(device.gpus()[0]) as worker:
        problem, torchs = autogemm.Problem(64, 64, 64), Trial(TORCH)
        assert not worker.trial(problem, torchs).failure
        monkeypatch.setattr(client, "SPARED_MEMORY", 0.9999)
        worker.release_memory()
        assert worker._process is None


def test_a_first_compile_works_on_a_guess_and_ends_tuned(monkeypatch, launches):
    guesses, holds_if = [], guessing.holds_if
    monkeypatch.setattr(guessing, "holds_if", lambda check: (guesses.append(check), holds_if(check)))
    (model, x), (up, _) = layer(), layer()
    weights = model.weight, up.weight

    def gated(x, gate, up):
        return nn.functional.silu(x @ gate.T) * (x @ up.T)

    result = torch.compile(gated, backend="autogemm")(x, *weights)
    assert_close(result, gated(*(each.double() for each in (x, *weights))))
    assert guesses and launches[-1].signature.gated and not autogemm.summary().pending


@pytest.mark.skipif(device.target().arch != "sm_90a", reason="needs a Hopper GPU")
def test_a_dynamic_graphs_fusions_borrow_the_kernels_of_its_first_size(monkeypatch, launches):
    monkeypatch.setattr(cells, "PRICE_US", 1e12)

    def block(x, up, bias, *parts):
        q, k, v = (nn.functional.linear(x, part) for part in parts)
        return nn.functional.gelu(nn.functional.linear(x, up, bias)), q * k + v

    shapes, compiled = [(3072, 768), (3072,), *[(768, 768)] * 3], torch.compile(block, backend="autogemm")
    weights = [randn(*shape, where="cuda", scale=1 / 28, seed=seed) for seed, shape in enumerate(shapes)]
    for m in (3306, 8191, 2048, 1025, 457, 130, 17, 2):
        x = randn(m, 768, where="cuda")
        expected = block(x.double(), *(each.double() for each in weights))
        for found, wanted in zip(compiled(x, *weights), expected, strict=True):
            assert_close(found, wanted, 0.02)
    assert {8191, 2048} <= {problem.m for problem in launches}
    assert not any(result.varies for _, result in store.everything())


def test_a_captured_training_step_gets_the_kernels_that_an_eager_one_declines(launches, monkeypatch):
    monkeypatch.setattr("autogemm.runtime.ranges._HOST_US", 12)
    (model, x), graph = layer(), torch.cuda.CUDAGraph()
    with torch.enable_grad():
        x.requires_grad_()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            torch.autograd.grad(model(x).sum(), x)
            assert autogemm.wait()
            (expected,) = torch.autograd.grad(model(x).sum(), x)
        assert not launches
        with torch.cuda.graph(graph, stream=stream):
            (found,) = torch.autograd.grad(model(x).sum(), x)
    graph.replay()
    assert launches
    assert_close(found, expected)


def test_reduce_overhead_captures_tuned_kernels_for_a_new_size():
    (model, x), m = layer(), 40
    compiled = torch.compile(model, backend="autogemm", mode="reduce-overhead", dynamic=True)
    for rows in (16, 16, 16, m, m, m):
        x = randn(rows, 4096, where="cuda")
        assert_close(compiled(x), x.double() @ model.weight.double().T)
    assert store.load(device.gpus()[0].model, autogemm.Problem(m, 1024, 4096)).is_finished
