"""What must not change under a running program: a call's bits, torch's settings, the host's memory."""

import contextlib
import math
import random
from dataclasses import replace

import pytest
import torch
from routes import choose_without_timing, torch_has_won, tune_at_once
from torch import nn
from torch.utils.checkpoint import checkpoint

import autogemm
from autogemm.cache import lookup, store
from autogemm.device import CPU
from autogemm.runtime import dispatch, launchers, ranges
from autogemm.runtime.operands import arrange


@pytest.fixture(autouse=True)
def kernels(planted, no_results, monkeypatch):
    torch.manual_seed(0)
    tune_at_once(monkeypatch)


@pytest.fixture
def called(monkeypatch):
    """The signature of each call that asks for a kernel."""
    seen, launch = [], dispatch.Gemm.launch

    def recorded(gemm, *arguments):
        if (outs := launch(gemm, *arguments)) is not None:
            seen.append(gemm.signature)
        return outs

    monkeypatch.setattr(dispatch.Gemm, "launch", recorded)
    return seen


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(8, 8, bias=False) for _ in range(3))

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def blocks():
    autogemm.accelerate(mlp := Mlp())
    w, frozen, stack = torch.randn(8, 8), torch.randn(4, 8), torch.randn(2, 16, 8)
    routing = torch.tensor([[0], [1], [1], [0]]), torch.ones(4, 1)
    return {
        "a gated MLP": mlp,
        "gated_linear": lambda x: autogemm.gated_linear(x, w, w),
        "an activation": lambda x: autogemm.linear(x, w, activation="gelu"),
        "a part with no gradient": lambda x: x * autogemm.gated_linear(frozen, w, w),
        "experts": lambda x: autogemm.experts(x, stack, stack[:, :8], *routing),
    }


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("name", blocks())
def test_a_recompute_runs_the_gemms_of_its_forward_and_gets_their_bits(name, is_reentrant, called):
    block, passes = blocks()[name], []

    def recorded(x):
        called.clear()
        y = block(x)
        passes.append((list(called), y.detach().clone()))
        return y.sin()

    checkpoint(recorded, torch.randn(4, 8, requires_grad=True), use_reentrant=is_reentrant).sum().backward()
    (first, y), (second, again) = passes
    assert first and first == second
    assert torch.equal(y, again)


@pytest.mark.parametrize("is_kernel_first", [False, True])
def test_a_checkpoints_gradients_are_right_if_a_tune_changes_the_winner_midway(
    is_kernel_first, launches, monkeypatch
):
    def crown(is_kernel):
        dispatch.Gemm.forget_routes()
        monkeypatch.setattr(lookup, "lookup", real if is_kernel else torch_has_won)

    real, leaves = lookup.lookup, [torch.randn(8, 8, requires_grad=True) for _ in range(2)]
    crown(is_kernel_first)
    loss = checkpoint(lambda x, w: autogemm.linear(x, w).sin(), *leaves, use_reentrant=False).sum()
    crown(not is_kernel_first)
    expected = torch.autograd.grad(nn.functional.linear(*leaves).sin().sum(), leaves)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected)
    assert launches


@pytest.mark.parametrize(("torch_us", "trains_on_it"), [(2, False), (12.9, False), (13.1, True)])
def test_autograd_goes_to_python_only_for_a_kernel_that_repays_the_host(
    torch_us, trains_on_it, launches, monkeypatch
):
    monkeypatch.setattr("autogemm.runtime.ranges._HOST_US", 12)
    x, weight = torch.randn(4, 8), torch.randn(8, 8, requires_grad=True)
    autogemm.linear(x, weight.detach())
    result = store.load(CPU.model, launches.pop())
    store.save(
        CPU.model, replace(result, finalists=(result.winner, replace(result.baseline, time_us=torch_us)))
    )
    dispatch.Gemm.forget_routes()
    for _ in range(3):
        assert ("Gradient" in autogemm.linear(x, weight).grad_fn.name()) == trains_on_it
        with torch.no_grad():
            autogemm.linear(x, weight)
    assert len(launches) == 3 + 3 * trains_on_it


@pytest.mark.parametrize("has_torch_won", [False, True])
@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(("rows", "has_bias"), [((4,), False), ((2, 3), True)])
def test_a_backward_pass_like_the_last_takes_a_shortcut_and_any_other_does_not(
    rows, has_bias, needs, has_torch_won, called, launches, monkeypatch
):
    def step(grad, x):
        leaves = x.requires_grad_(needs[0]), torch.randn(12, 8, requires_grad=needs[1])
        leaves += (torch.randn(12, requires_grad=True),) * has_bias
        ours, wanted = autogemm.linear(*leaves), [each for each in leaves if each.requires_grad]
        called.clear()
        with monkeypatch.context() as patch:
            patch.setattr(lookup, "lookup", torch_has_won if has_torch_won else lookup.lookup)
            found = torch.autograd.grad(ours, wanted, grad)
        torch.testing.assert_close(found, torch.autograd.grad(nn.functional.linear(*leaves), wanted, grad))
        return len(called)

    def usual():
        return step(torch.randn(*rows, 12), torch.randn(*rows, 8))

    assert [usual() for _ in range(3)] == [sum(needs), 0, 0]
    assert len(launches) == 3 + 3 * sum(needs) * (not has_torch_won)
    misaligned = torch.randn(1 + math.prod(rows) * 12)[1:].view(*rows, 12)
    for grad in (misaligned, torch.randn(12).expand(*rows, 12), torch.randn(*rows, 24)[..., ::2]):
        assert step(grad, torch.randn(*rows, 8)) == sum(needs)
    step(torch.randn(*rows, 12), torch.randn(*rows, 16)[..., :8])
    usual()
    with SETTINGS["deterministic"]():
        launches.clear(), usual()
        assert not launches


def test_inference_is_still_fused(called):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            blocks()["a gated MLP"](torch.randn(4, 8))
    assert [each.gated for each in called] == [True, False] * 2


def test_a_size_keeps_its_kernel_when_a_later_call_tunes(launches, monkeypatch):
    x, weight = torch.randn(100, 8), torch.randn(8, 8)
    for m in (64, 40):  # the second is served by the first one's search
        autogemm.linear(x[:m], weight)

    def torch_wins_everywhere(jobs, device, *_):
        choose_without_timing(jobs, device)
        for m in (3, 40, 64):
            result = store.load(CPU.model, jobs[0].at(3))
            store.save(CPU.model, replace(result, problem=jobs[0].at(m), finalists=(result.baseline,)))

    tune_at_once(monkeypatch, torch_wins_everywhere)
    for m in (3, 40, 64):
        autogemm.linear(x[:m], weight)
    assert lookup.lookup(CPU.model, launches[1]).result.winner.is_torch
    assert [problem.m for problem in launches] == [64, 40, 40, 64]


@contextlib.contextmanager
def changed(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def split_k(name):
    def write(value):
        setattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction", value)

    return changed(lambda: (True, True), write, (False, False))


SETTINGS = {
    "deterministic": lambda: changed(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
    "split of K": lambda: split_k("bf16"),
    "forbids a split": lambda: split_k("fp16"),
    "carved out": lambda: changed(
        torch._C._get_sm_carveout_experimental, torch._C._set_sm_carveout_experimental, 8
    ),
    "preferred_blas_library": lambda: changed(*[torch.backends.cuda.preferred_blas_library] * 2, "cublaslt"),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_of_torchs_leaves_the_call_to_torch_while_it_is_on(name, launches):
    if name == "preferred_blas_library" and not torch.backends.cuda.is_built():
        pytest.skip("this torch has no cuBLASLt to prefer")
    x, weight = torch.randn(4, 8), torch.randn(8, 8)
    autogemm.linear(x, weight)
    with SETTINGS[name]():
        assert torch.equal(autogemm.linear(x, weight), nn.functional.linear(x, weight))
        assert any(name in entry.reason for entry in autogemm.summary())
    autogemm.linear(x, weight)
    assert len(launches) == 2


@pytest.mark.parametrize("name", ["deterministic", "split of K"])
def test_packed_weights_then_get_kernels_whose_bits_depend_on_no_timing(name, monkeypatch):
    asked = []
    tune_at_once(monkeypatch, lambda jobs, *_: asked.extend(job.problem for job in jobs))
    x, weight = torch.randn(4, 128).bfloat16(), autogemm.quantize(torch.randn(64, 128), "int4")
    with SETTINGS[name]():
        assert torch.equal(autogemm.linear(x, weight), nn.functional.linear(x, weight.dequantize()))
    assert [problem.batch_invariant for problem in asked] == [True]


def test_nothing_is_kept_for_each_size(monkeypatch):
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    x, weight, before = torch.randn(3000, 8), torch.randn(8, 8, requires_grad=True), len(autogemm.summary())
    for m in range(2, len(x)):
        autogemm.linear(x[:m], weight)
        autogemm.matmul(x[:m].T, x[:m])
    assert sum(len(gemm._routes) for gemm in dispatch.Gemm._all) == 2
    assert len(autogemm.summary()) - before < 60


def matrix(rng, rows, cols):
    make = rng.choice(
        (
            lambda r, c: torch.randn(r, c),
            lambda r, c: torch.randn(c, r).T,
            lambda r, c: torch.randn(r, 40)[:, :c],
            lambda r, c: torch.randn(c, 40)[:, :r].T,
            lambda r, c: torch.randn(r * c + 1)[1:].view(r, c),
            lambda r, c: torch.randn(c).expand(r, c),
        )
    )
    return make(rows, cols)


def test_a_route_binds_each_size_as_a_first_call_would(monkeypatch):
    """Random sizes and layouts share routes. Each launch must see its own call's problem and strides."""
    bound, bind, rng = [], launchers.bind, random.Random(0)
    monkeypatch.setattr(launchers, "bind", lambda *x: bound.append(x[1:]) or bind(*x))
    autogemm.addmm(*[torch.ones(2, 2)] * 3)
    result = store.load(CPU.model, bound[0][0])
    monkeypatch.setattr(ranges, "stored_range", lambda _, __, along: lookup.Range(along, 1, 99, result))
    for _ in range(3000):
        m, n, k, batch = (rng.choice((1, 2, 4, 5)) for _ in range(4))
        a, b, c = matrix(rng, m, k), matrix(rng, k, n), torch.randn(m + 1, n)[:m]
        if rng.random() < 0.2:
            a, b, c = (x.expand(batch, -1, -1).contiguous() for x in (a, b, c))
        if m == 1 or n == 1:  # these make an addend a vector, and the kernel is for a full one
            continue
        bound.clear()
        torch.testing.assert_close(autogemm.addmm(c, a, b), c + a @ b)
        for problem, placement in bound:
            operands = arrange(placement.signature, (a, b, c))
            assert (problem, placement.strides) == (operands.problem(), operands.placement().strides)
