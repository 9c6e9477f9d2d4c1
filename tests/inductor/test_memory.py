"""Mutation, aliasing and strides, through the real Inductor. Every fusion is made, and torch runs it."""

import pytest
import torch
import torch.nn.functional as F
from compiling import run_and_get_code
from torch._inductor import config

from autogemm.cache.results import Result, Trial
from autogemm.inductor.backend import compile_graph
from autogemm.inductor.select import choices, contest
from autogemm.kernel import Candidate, Kernel


@pytest.fixture(autouse=True)
def we_always_win(planted, empty_cache, monkeypatch, tmp_path_factory):
    ours = Trial(Candidate(Kernel("planted", "none")), "key", 1.0)
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    monkeypatch.setattr(choices, "stored_result", lambda problem, _: Result(problem, "CPU", "cpu", (ours,)))
    monkeypatch.setattr(contest, "is_promising", lambda *_, **__: True)
    monkeypatch.setattr(contest, "winner", lambda *_: contest.FUSED)
    torch._dynamo.reset()
    with config.patch({"fx_graph_cache": False, "compile_threads": 1, "cpp.vec_isa_ok": False}):
        yield


def operands(rows):
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows, 8), (16, 8), (16, 8), (16,), (rows, 16)
    return [torch.randn(shape, generator=generator) / 2 for shape in shapes]


def inputs_are_written(x, w, v, b, r):
    q = F.linear(x, w)
    x.mul_(2)
    r.add_(q.relu())
    w.add_(1)
    return (q * F.linear(x, v)).sum(0), F.linear(x, w).relu() + r


def outputs_that_lie_side_by_side_are_written(x, w, v, b, r):
    q, k = F.linear(x, w), F.linear(x, v)
    k[:, 2:5] = q[:, :3]
    q.index_put_((torch.tensor([0, 2]),), b)
    return (q.softmax(0) @ k.T,)


def a_second_output_is_written(x, w, v, b, r):
    y = F.linear(x, w, b)
    z, before = F.gelu(y), y @ v
    y[0] = 3
    return y, z, before


def operands_have_offsets_and_gaps(x, w, v, b, r):
    shifted = F.linear(r[1:, 3:11], w[1:], b[1:]).relu() + r[1:, 1:]
    return shifted, F.linear(r[:, ::2], v).sigmoid() * r[:, 2:3] * b[5]


def outputs_are_views_of_each_other(x, w, v, b, r):
    y = F.linear(x, w)
    z = y.relu()
    return z, z.view(-1, 2, 16), z[1:], z.T, y


@pytest.mark.parametrize(
    "function",
    [
        inputs_are_written,
        outputs_that_lie_side_by_side_are_written,
        a_second_output_is_written,
        operands_have_offsets_and_gaps,
        outputs_are_views_of_each_other,
    ],
)
def test_values_strides_and_inputs_end_as_in_eager(function):
    compiled = torch.compile(function, backend=compile_graph)
    for rows in (6, 10):
        ours, theirs = operands(rows), operands(rows)
        for tensor in (ours[0], ours[-1]):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        found, code = run_and_get_code(compiled, *ours) if rows == 6 else (compiled(*ours), None)
        assert code is None or "extern_kernels.autogemm(" in code[-1]
        expected = function(*theirs)
        torch.testing.assert_close((found, ours), (expected, theirs), rtol=1e-4, atol=1e-4, check_stride=True)
