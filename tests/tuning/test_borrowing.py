"""A fusion's untuned cells run the kernel of another size, where it would beat torch's steps."""

from dataclasses import replace

import pytest

from autogemm import Problem, families
from autogemm.cache import binaries, store
from autogemm.cache.results import TORCH, Probe, Result, Trial
from autogemm.device import Device
from autogemm.problem.span import Span, cells
from autogemm.tuning.beside.borrowing import borrow

GPU = Device("NVIDIA H200", "sm_90a", 132, 227 << 10, 60 << 20, 4814, 1.98)
GELU = Problem(3306, 3072, 768, epilogue="gelu(acc + row0)")


@pytest.fixture(autouse=True)
def built(empty_cache, monkeypatch):
    monkeypatch.setattr(binaries, "is_present", lambda _: True)


def won(problem, name, ours_us, torch_us):
    offered = families.registry()["hopper"].offers(problem, GPU)
    candidate = next(x for x in offered if x.kernel.name.startswith(name) and x.knobs.splits == 1)
    finalists = Trial(candidate, "0" * 32, ours_us), Trial(TORCH, time_us=torch_us)
    store.save(GPU.model, result := Result(problem, GPU.name, GPU.arch, finalists))
    return result


@pytest.fixture
def lender():
    """As it was measured on that card."""
    return won(GELU, "pingpong_128x128x64_2x1", 29.5, 38.9)


def cell_of(m, problem=GELU):
    first, last = next(cells(m, m))
    return Span(problem.resized(m=last), "m", first, last)


def test_a_loan_is_expected_to_take_what_the_kernel_took_there(lender):
    loan = borrow(cell_of(2048), GPU)
    assert loan.trial.candidate == lender.winner.candidate and loan.trial.time_us is None
    assert loan.expected_us == pytest.approx(19.7, rel=0.05)


@pytest.mark.parametrize(("m", "is_lent"), [(16, False), (600, False), (1024, True), (8192, True)])
def test_a_large_tile_is_not_lent_to_rows_that_leave_the_gpu_half_empty(lender, m, is_lent):
    assert (borrow(cell_of(m), GPU) is not None) == is_lent


def test_a_further_result_never_makes_a_loan_worse(lender):
    before = borrow(cell_of(2048), GPU)
    won(GELU.resized(m=1700), "pingpong_128x128x64_1x1", 22, 40)
    assert borrow(cell_of(2048), GPU) == before
    faster = won(GELU.resized(m=8000), "pingpong_128x128x64_1x2", 50, 95)
    assert borrow(cell_of(2048), GPU).trial.candidate == faster.winner.candidate


def test_a_kernel_that_has_left_the_cache_is_not_lent(lender, monkeypatch):
    monkeypatch.setattr(binaries, "is_present", lambda _: False)
    assert borrow(cell_of(2048), GPU) is None


def test_a_kernel_for_decoding_is_not_lent_to_prefill():
    won(GELU.resized(m=16), "skinny_16x", 5.0, 8.0)
    assert borrow(cell_of(8), GPU) and not borrow(cell_of(2048), GPU)


def test_a_cell_in_which_torch_has_won_borrows_nothing(lender):
    cell = cell_of(2048)
    probes = Probe(cell.first, 24, 23), Probe(cell.last, 27, 26)
    lost = replace(lender, problem=cell.problem, finalists=(lender.baseline,), varies="m", probes=probes)
    store.save(GPU.model, lost)
    assert borrow(cell, GPU) is None


def test_another_gemm_or_a_family_that_is_left_out_lends_nothing(lender, monkeypatch):
    assert borrow(cell_of(2048, GELU.resized(k=1024)), GPU) is None
    monkeypatch.setenv("AUTOGEMM_FAMILIES", "triton")
    assert borrow(cell_of(2048), GPU) is None
