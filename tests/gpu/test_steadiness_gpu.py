"""What only a GPU shows of new threads, captures, tables in fp8, and torch's own kernels as the winners."""

import copy
import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from closeness import assert_close, randn
from routes import torch_has_won
from torch import nn

import autogemm
from autogemm import Problem, device
from autogemm.cache import lookup
from autogemm.errors import NotTunedError
from autogemm.families import cublaslt
from autogemm.runtime.dispatch import Gemm
from autogemm.tuning import on_demand

pytestmark = pytest.mark.gpu

E4M3 = torch.float8_e4m3fn


def test_every_finalist_can_be_the_first_cuda_work_of_a_thread(launches, monkeypatch):
    x, weight = randn(16, 8192, where="cuda"), randn(512, 8192, where="cuda", scale=0.01)
    (result,) = autogemm.tune([Problem(16, 512, 8192)], effort="quick")
    kernels = [trial for trial in result.finalists if not trial.is_torch]
    assert "cublaslt" in {trial.family for trial in kernels}
    for trial in kernels:
        found = lookup.Range("m", 16, 16, replace(result, finalists=(trial,)))
        monkeypatch.setattr(lookup, "lookup", lambda *_, found=found: found)
        Gemm.forget_routes()
        for _ in range(2):  # one thread binds it, and another only launches it
            with ThreadPoolExecutor(1) as pool:
                assert_close(pool.submit(autogemm.linear, x, weight).result(), x.double() @ weight.double().T)
    assert len(launches) == 2 * len(kernels)


def test_cublaslt_has_the_version_of_the_library_that_is_loaded():
    torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")
    with open("/proc/self/maps") as maps:
        (path,) = {line.split()[-1] for line in maps if "libcublasLt" in line}
    number = ctypes.CDLL(path).cublasLtGetVersion()
    assert [int(part) for part in cublaslt.version().split(".")] == [
        number // 10000,
        number // 100 % 100,
        number % 100,
    ]


@pytest.mark.skipif(not device.gpus() or device.gpus()[0].arch != "sm_90a", reason="needs a Hopper GPU")
@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_table_for_block_scales_is_finished(is_grouped, launches, monkeypatch, caplog):
    monkeypatch.setattr(on_demand, "_waits", lambda *_: False)
    weights, of_b = randn(2, 256, 512, where="cuda").to(E4M3), torch.ones(2, 4, 2, device="cuda")
    for m in (3, 16, 9) * 2:
        a, of_a = randn(m, 512, where="cuda").to(E4M3), torch.ones(4, m, device="cuda").T
        if is_grouped:
            offs = torch.tensor([m, m], dtype=torch.int32, device="cuda")
            y = autogemm.scaled_grouped_mm(a, weights.mT, of_a, of_b, offs)
        else:
            y = autogemm.scaled_mm(a, weights[0].T, of_a, of_b[0])
        assert_close(y, a.double() @ weights[0].double().T)
        assert autogemm.wait()
    assert "left for the next run" not in caplog.text
    problem = next(
        entry.problem for entry in reversed(autogemm.summary()) if entry.problem.scaling == "block"
    )
    assert all(
        lookup.lookup(device.gpus()[0].model, problem.resized(m=m)).result.is_finished for m in range(2, 17)
    )


@pytest.mark.parametrize("ends", [(10, 20, 104, 300), (40, 20, 50, 45), (-5, 96, 0, 96)])
def test_offsets_out_of_range_where_torch_wins(ends, monkeypatch):
    monkeypatch.setattr(lookup, "lookup", torch_has_won)
    a, b = randn(96, 256, where="cuda").requires_grad_(), randn(4, 128, 256, where="cuda").requires_grad_()
    offs, starts = torch.tensor(ends, dtype=torch.int32, device="cuda"), [0]
    starts += [min(max(0, *ends[: group + 1]), 96) for group in range(4)]
    narrow = a.detach().to(E4M3), b.detach().to(E4M3).mT, a.new_ones(96).float(), a.new_ones(4, 128).float()

    def expected(a, b):
        return torch.cat(
            [a[i:j].double() @ w.double() for i, j, w in zip(starts, starts[1:], b, strict=False)]
        )

    ours, theirs = autogemm.grouped_mm(a, b.mT, offs)[: starts[-1]], expected(a, b.mT)
    assert_close(ours.detach(), theirs.detach())
    for pair in zip(*(torch.autograd.grad(y.sum(), (a, b)) for y in (ours, theirs)), strict=True):
        assert_close(*pair)
    if device.gpus()[0].facts.has_fp8:
        assert_close(autogemm.scaled_grouped_mm(*narrow, offs)[: starts[-1]], expected(*narrow[:2]))


def layers(seed, library):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(2))).to("cuda", torch.bfloat16)
    if library == "torchao":
        from torchao import quantization as ao

        ao.quantize_(model, ao.Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    else:
        autogemm.accelerate(model, weights=library)
    return model


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("library", ["int4", "torchao"])
@torch.no_grad()
def test_a_captured_graph_follows_a_reload(library, is_compiled):
    model, newer, x = layers(0, library), layers(1, library), randn(16, 1024, where="cuda")
    torch._dynamo.reset()
    run = (
        torch.compile(model, backend="autogemm", options={"max_autotune_gemm_backends": "ATEN"})
        if is_compiled
        else model
    )
    run(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run(x)
    if library == "int4":
        with pytest.raises(RuntimeError, match="assign=True"):
            model.load_state_dict(layers(1, "int8").state_dict())
    model.load_state_dict(newer.state_dict())
    graph.replay()
    assert_close(y, newer(x), 0.02)


@torch.no_grad()
def test_a_model_that_is_moved_to_the_cpu_leaves_nothing_on_the_gpu():
    model, x = layers(0, "int4"), randn(16, 1024, where="cuda")
    model(x)
    gc.collect()
    before = torch.cuda.memory_allocated()
    (other := copy.deepcopy(model))(x)
    other.cpu()
    assert torch.cuda.memory_allocated() == before


def test_batch_invariance_refuses_a_transform_that_only_torch_takes(monkeypatch):
    monkeypatch.setenv("AUTOGEMM_BATCH_INVARIANT", "1")
    x, weight = torch.randn(2, 8, 64, device="cuda"), torch.randn(64, 64, device="cuda")
    with pytest.raises(NotTunedError, match="only torch takes"):
        torch.func.grad(lambda x: torch.ops.autogemm.linear(x, weight).sum())(x)
