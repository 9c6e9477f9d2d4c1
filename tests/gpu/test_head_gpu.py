"""`linear_cross_entropy` on a GPU. A kernel that fails gives way to torch, so each test reads the log."""

import logging
import subprocess
import sys

import pytest
import torch
from closeness import error
from heads import assert_as_close_as_stock, operands, step, stock
from tiny_models import build, gradients

import autogemm
from autogemm import linear_cross_entropy
from autogemm.cache.races import FUSED
from autogemm.inductor.select import race
from autogemm.ops.head import chunks

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def no_warnings(caplog, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_FAMILIES", "hopper,triton,cublaslt")
    torch.compiler.reset()
    yield
    records = [record for record in caplog.get_records("call") if record.name == "autogemm"]
    assert not [record.getMessage() for record in records if record.levelno >= logging.WARNING]


@pytest.fixture
def untuned(monkeypatch, empty_cache):
    """torch runs the GEMMs."""
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")


def large(rows=4500, dtype=BF16):
    """Three chunks and four slabs, with an odd number of classes."""
    return operands(rows, 50257, 256, dtype, "cuda")


@pytest.mark.parametrize("rows", [1, 300, 4500])
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "label_smoothing": 0.1, "softcap": 3.0}])
def test_it_is_as_close_to_float64_as_stock_is(options, dtype, rows, untuned):
    assert_as_close_as_stock(*large(rows, dtype), within=1.25, factor=1000.3, **options)


def test_its_gemms_run_on_our_kernels(torch_never_wins, launches):
    assert_as_close_as_stock(*large(4096), within=1.25)
    assert {problem.epilogue for problem in launches} == {"", "acc + row0", "acc + full0"}


@pytest.mark.parametrize("rows", [300, 4500])
def test_a_captured_step_follows_its_inputs(rows, untuned):
    x, weight, target, bias = tensors = large(rows)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(linear_cross_entropy, *tensors)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(linear_cross_entropy, *tensors)
    with torch.no_grad():
        x.neg_()
        target[: rows // 2] = -100
    graph.replay()
    for actual, expected in zip(captured, step(stock, x, weight, target, bias), strict=True):
        assert error(actual, expected) < 8e-3


def test_a_large_head_takes_under_a_third_of_stocks_memory(untuned):
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB")
    tensors = operands(8192, 128256, 4096, BF16, "cuda")[:3]

    def peak(function):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(function, *tensors)
        return torch.cuda.max_memory_allocated() - before

    assert peak(linear_cross_entropy) <= peak(stock) / 3


def test_a_bad_target_asserts_on_the_device(untuned):
    program = """
import autogemm, torch
x = torch.ones(8, 8, device="cuda")
autogemm.linear_cross_entropy(x, x, torch.full((8,), 8, device="cuda")).item()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode and "device-side assert" in done.stderr


def test_a_model_keeps_its_gradients(untuned, monkeypatch):
    monkeypatch.setattr(chunks, "rows_at_once", lambda _: 8)
    ours, theirs = (build("gemma2", device="cuda").train() for _ in range(2))
    torch.testing.assert_close(gradients(autogemm.fuse_loss(ours)), gradients(theirs), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_the_backend_races_a_head_and_runs_it_fused(mode, empty_cache, monkeypatch, caplog):
    measure = race.measure

    def rigged(*args):
        print(times := measure(*args))
        return times | {FUSED: 1.0} if FUSED in times else times

    monkeypatch.setattr(race, "measure", rigged)
    caplog.set_level(logging.INFO, "autogemm")
    compiled, tensors = torch.compile(stock, backend="autogemm", mode=mode), large(4096)[:3]
    for _ in range(3):  # the third is a replay
        torch.compiler.cudagraph_mark_step_begin()
        assert_as_close_as_stock(*tensors, function=compiled, within=1.25)
    assert ": fused loss" in caplog.text
