"""Seeded random calls on every route. ROUTE_CASES sets how many; pytest-xdist shares them out."""

import os

import children
import pytest
import torch
from routes import faults

import autogemm
from autogemm import Problem, device
from autogemm.cache import store
from autogemm.runtime import eight_bit, fallback
from autogemm.tuning import samples
from autogemm.tuning.verify import Verifier

pytestmark = pytest.mark.gpu
needs_hopper = pytest.mark.skipif(device.target().capability != 90, reason="needs a Hopper GPU")

CASES, TOGETHER = int(os.environ.get("ROUTE_CASES", 200)), 25


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("first", range(0, CASES, TOGETHER))
def test_every_route_gives_the_same_values_or_the_same_refusal(first, launches):
    found = [fault for seed in range(first, first + TOGETHER) for fault in faults(seed, "cuda", "autogemm")]
    assert not found, "\n".join(found)
    assert launches


@needs_hopper
@pytest.mark.parametrize("k", [128, 768, 1024, 1408, 11008])
@pytest.mark.parametrize("m", [2, 9, 256])
def test_cublas_is_right_with_block_scales_at_any_size(m, k, monkeypatch):
    monkeypatch.delattr(eight_bit, "_unblocked")
    problem = Problem(m, 512, k, dtype="e4m3", scaling="block")
    operands = samples.sample(problem, torch.device("cuda"))
    assert Verifier(problem, operands).torch_fault(fallback.run(operands)) is None


@needs_hopper
@pytest.mark.parametrize("k", [768, 1024])
def test_torchs_recipe_with_blocks_of_a_is_right_at_any_k(k):
    a, weight = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (256, 512))
    scale_a, scale_b = (
        torch.rand(2, k // 128, device="cuda") + 0.5,
        torch.rand(k // 128, 512, device="cuda") + 0.5,
    )
    wide_a = a.double() * scale_a.repeat_interleave(128, 0).repeat_interleave(128, 1)
    expected = wide_a @ (weight.T.double() * scale_b.repeat_interleave(128, 0))
    assert (autogemm.scaled_mm(a, weight.T, scale_a, scale_b) - expected).norm() < 0.01 * expected.norm()


@needs_hopper
def test_the_backend_mends_a_direct_call_of_torch_with_such_scales(monkeypatch):
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    problem = Problem(256, 512, 768, dtype="e4m3", scaling="block")
    operands = samples.sample(problem, torch.device("cuda"))
    model = torch.compile(lambda *x: torch._scaled_mm(*x, out_dtype=torch.bfloat16), backend="autogemm")
    out = model(*(tensor[0] for tensor in list(operands.tensors.values())[:4]))
    assert Verifier(problem, operands).torch_fault([out[None]]) is None


def test_torch_serves_ragged_groups_of_a_column_major_a(monkeypatch):
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    a, b = (torch.ones(shape, device="cuda", dtype=torch.bfloat16).mT for shape in ((64, 8), (2, 16, 64)))
    assert (autogemm.grouped_mm(a, b, torch.tensor([3, 8], device="cuda").int()) == 64).all()


def test_int8_by_a_row_major_b_compiles():
    a, b = (torch.ones(shape, device="cuda", dtype=torch.int8) for shape in ((130, 16), (16, 48)))
    assert (torch.compile(autogemm.matmul, fullgraph=True)(a, b) == 16).all()


def test_a_first_call_tunes_where_the_callers_allocator_cannot_capture(empty_cache):
    code = """
import torch, autogemm
x = torch.ones(768, 16384).cuda().half()
print(autogemm.linear(x, x).max().item())
"""
    process = children.start(code, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert children.output_of(process) == "16384.0"
    ((_, result),) = store.everything()
    assert result.best_generated and set(result.failures) <= {"unsupported"}
