"""A call that looks like a recent one must get that one's launch only if it lies the same way."""

import math
import weakref

import pytest
import torch
from routes import tune_at_once

import autogemm
from autogemm.ops.gemms import gemm_for, gemm_of
from autogemm.problem.signature import Signature
from autogemm.runtime import dispatch, layouts


@pytest.fixture(autouse=True)
def kernels(planted, no_results, launches, monkeypatch):
    torch.manual_seed(0)
    tune_at_once(monkeypatch)


@pytest.fixture
def reads(monkeypatch):
    """Gains the layout of each call that was not taken for a recent one."""
    seen, layout = [], layouts.Layout
    monkeypatch.setattr(layouts, "Layout", lambda *fields: seen.append(fields) or layout(*fields))
    return seen


def check(x, weight):
    torch.testing.assert_close(autogemm.linear(x, weight), x @ weight.mT, rtol=1e-4, atol=1e-4)


def test_the_layers_of_a_model_each_repeat_their_last_call(reads, launches):
    for _ in range(3):
        for n in (8, 16, 24):
            check(torch.randn(4, 8), torch.randn(n, 8))
    assert (len(reads), len(launches)) == (3, 9)


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.randn(33)[1:].view(4, 8),
        lambda x: torch._neg_view(x),
        lambda x: torch._efficientzerotensor(x.shape),
        lambda x: x[:1],
        lambda x: x[None],
    ],
    ids=["strides", "alignment", "negated", "no memory", "one row", "rank"],
)
def test_a_tensor_that_differs_is_read_anew(other, reads):
    x, weight = torch.randn(4, 8), torch.randn(16, 8)
    check(x, weight)
    check(other(x), weight)
    check(x, weight)
    assert len(reads) == 2


@pytest.mark.parametrize(
    "shape", [lambda size: (size, 8), lambda size: (2, size, 8), lambda size: (size, 3, 8)]
)
def test_another_size_is_known_with_no_look_at_its_layout(shape, reads, launches):
    weight = torch.randn(16, 8)
    for size in (4, 7, 2, 4):
        check(torch.randn(shape(size)), weight)
    assert len(reads) == 1
    assert [problem.m for problem in launches] == [math.prod(shape(size)) // 8 for size in (4, 7, 2, 4)]


def test_tensors_that_disagree_about_the_size_are_not_taken_for_a_recent_call():
    a, b = torch.randn(4, 8), torch.randn(8, 16)
    autogemm.addmm(torch.randn(4, 16), a, b)
    with pytest.raises(autogemm.AutogemmError):
        autogemm.addmm(torch.randn(5, 16), a, b)


def test_a_call_with_out_is_not_taken_for_one_without():
    a, b, out = torch.randn(4, 8), torch.randn(8, 16), torch.empty(16, 4).mT
    for _ in range(2):
        torch.testing.assert_close(autogemm.matmul(a, b), a @ b)
        torch.testing.assert_close(autogemm.matmul(a, b, out=out.zero_()), a @ b)


def test_few_calls_are_remembered_and_none_of_their_tensors():
    for pitch in range(8, 4 * 30, 4):
        check(x := torch.randn(4, pitch)[:, :8], weight := torch.randn(16, 8))
    assert max(len(gemm._recent) for gemm in dispatch.Gemm._all) == dispatch._MOST_RECENT
    held = [weakref.ref(x), weakref.ref(weight)]
    del x, weight
    assert [each() for each in held] == [None, None]


def test_a_call_that_passes_one_tensor_twice_pushes_out_no_other(reads):
    x, weight = torch.randn(8, 8), torch.randn(16, 8)
    check(x, weight)
    for _ in range(dispatch._MOST_RECENT):
        check(x, x)
    reads.clear()
    check(x, weight)
    assert not reads


def test_a_users_backward_pass_may_be_given_batched_gradients():
    class Layer(torch.autograd.Function):
        forward = staticmethod(lambda _, x: autogemm.linear(x, weight))
        backward = staticmethod(lambda _, grad: autogemm.matmul(grad, weight))

    x, weight, grads = torch.randn(4, 8, requires_grad=True), torch.randn(16, 8), torch.randn(3, 4, 16)
    (found,) = torch.autograd.grad(Layer.apply(x), x, grads, is_grads_batched=True)
    torch.testing.assert_close(found, grads @ weight)


def test_callers_share_a_gemm_however_they_ask_for_it():
    signature = Signature(grouped=True)
    assert gemm_for(signature) is gemm_for(signature, None, weights=False) is gemm_of(op="grouped_mm")
