"""The layers of a graph share one look-up of their GEMM."""

import functools

import pytest
import torch
import torch.nn.functional as F
from compiling import LARGE, OURS, K, M, check, check_gradients, tensors
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

import autogemm
from autogemm import Problem
from autogemm.device import CPU
from autogemm.errors import LaunchError
from autogemm.inductor.backend import compile_graph
from autogemm.inductor.codegen import call
from autogemm.inductor.select import contest
from autogemm.runtime import journal, launchers
from autogemm.tuning.beside import cells

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler", "fixed_times", "planted")

LAYERS = 4


def stack(x, *weights):
    for weight in weights:
        x = F.linear(x, weight).cumsum(1) / 8  # which no epilogue takes
    return x


def operands(m=M, **more):
    return tensors((m, K), *[(K, K)] * LAYERS, **more)


@pytest.fixture
def dynamic():
    compiled, first = torch.compile(stack, backend=compile_graph), operands()
    torch._dynamo.mark_dynamic(first[0], 0)
    compiled(*first)
    return lambda m: torch.testing.assert_close(compiled(*operands(m)), stack(*operands(m)))


@pytest.mark.parametrize(("m", "launched"), [(20, LAYERS), (LARGE + 9, 0)], ids=["a kernel", "torch"])
def test_no_layer_goes_the_long_way_at_a_new_size(m, launched, dynamic, launches, monkeypatch):
    dynamic(m)
    assert autogemm.wait()
    long_ways, long_way = [], call.Runner.__call__
    monkeypatch.setattr(call.Runner, "__call__", lambda *args: long_ways.append(long_way(*args)))
    monkeypatch.setattr(journal, "totals", journal.Totals())
    launches.clear()
    dynamic(m + 1)
    assert (len(long_ways), len(launches), journal.totals.saved_us) == (0, launched, launched)


def test_a_first_layer_whose_input_needs_a_gradient_does_not_hold_up_the_rest(launches, monkeypatch):
    compiled, given = torch.compile(stack, backend=compile_graph), operands(requires_grad=True)
    compiled(*given)
    long_ways, long_way = [], call.Runner.__call__
    monkeypatch.setattr(call.Runner, "__call__", lambda *args: long_ways.append(long_way(*args)))
    launches.clear()
    torch.testing.assert_close(compiled(*given), stack(*given))
    assert (len(long_ways), len(launches)) == (0, LAYERS)


@pytest.mark.parametrize("has_bias", [False, True])
def test_where_torch_serves_a_repeat_is_torchs_own_call(has_bias, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    text = str(call.Call(Problem(M, K, K, dtype="fp32", epilogue="acc + row0" * has_bias)))
    (x, other, weight, *bias), out = tensors((M, K), (M, K), (K, K), *[(K,)] * has_bias), torch.empty(M, K)
    for _ in range(2):  # the layout is new, and then known
        repeat = call.run(x, weight.T, *bias, gemm=text, out=out, repeats=1)
        torch.testing.assert_close(out, F.linear(x, weight, *bias))
        repeat(other, weight.T, *bias, out=out)
        torch.testing.assert_close(out, F.linear(other, weight, *bias))
    assert has_bias or repeat is torch.mm


def test_the_tuner_hears_of_every_layer(dynamic):
    for m in (20, 21, 20):
        dynamic(m)
    assert [x.calls for x in cells._queues[CPU].cells.values() if x.span.first == 17] == [3 * LAYERS]


def test_gemms_with_another_stride_or_size_share_nothing():
    def function(x, y, first, second, wide):
        return F.linear(x, first), F.linear(x + 1, wide[:, :K]), F.linear(y, second)

    x, y, *weights = tensors((M, K), (M, K), (K, K), (K, K), (K, 2 * K))
    for each in (x, y):
        torch._dynamo.mark_dynamic(each, 0)
    code = check(function, x, y, *weights)
    assert code.count(OURS) == 3 and "repeats=" not in code


@pytest.mark.skipif(not hasattr(config.trace, "provenance_tracking_to_timeline"), reason="a later torch's")
def test_a_timeline_that_wraps_each_call_gets_no_repeats():
    with config.patch({"trace.provenance_tracking_to_timeline": True}):
        assert "repeats=" not in check(stack, *operands())


def test_fusions_with_two_outputs_repeat_in_both_passes(fastest, launches):
    def function(x, *weights):
        for weight in weights:
            x = F.gelu(F.linear(x, weight))
        return x

    fastest(contest.FUSED)
    forward, backward = check_gradients(function, *operands(requires_grad=True))
    assert "repeats=" in forward and "repeats=" in backward
    assert [problem.epilogue for problem in launches].count("gelu(acc), acc") >= LAYERS


def test_a_winner_waits_for_the_recompute_of_every_layer(launches):
    compiled = torch.compile(stack, backend=compile_graph)
    first, later = operands(requires_grad=True), operands(20, requires_grad=True)
    torch._dynamo.mark_dynamic(first[0], 0)
    compiled(*first).sum().backward()

    def forward():
        return checkpoint(compiled, *later, use_reentrant=False).sum()

    def forwards_launched(work):
        launches.clear()
        work()
        return sum(problem.layout == "rcr" for problem in launches)

    forward().backward()
    losses = forward(), forward()
    assert autogemm.wait()
    assert [forwards_launched(loss.backward) for loss in losses] == [0, 0]
    assert forwards_launched(lambda: forward().backward()) == 2 * LAYERS


@pytest.mark.parametrize("trouble", ["misaligned", "a failed launch"])
def test_a_repeat_that_the_kernel_cannot_take_goes_the_long_way(trouble, monkeypatch):
    autogemm.tune(problem := Problem(M, K, K, dtype="fp32"), effort="quick")
    bind, launched = launchers.bind, []

    def fail_later(launch, *arguments):
        if launched and trouble == "a failed launch":
            raise LaunchError("planted")
        launched.append(launch(*arguments))

    monkeypatch.setattr(launchers, "bind", lambda *x: functools.partial(fail_later, bind(*x)))
    x, weight, spare = tensors((M, K), (K, K), (2 * M * K,))
    odd = spare[1 : 1 + M * K].view(M, K) if trouble == "misaligned" else x
    repeat = call.run(x, weight.T, gemm=str(call.Call(problem)), out=(out := torch.empty(M, K)), repeats=1)
    assert launched
    repeat(odd, weight.T, out=out.zero_())
    torch.testing.assert_close(out, odd @ weight.T)
