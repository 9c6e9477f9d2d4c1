"""Calls whose sizes differ share a route. Each must get the right values, whichever of them came first."""

import random

import pytest
import torch
from routes import torch_has_won

import autogemm
from autogemm import families
from autogemm.cache import lookup
from autogemm.cache.results import TORCH, Result, Trial
from autogemm.compiler.builder import Builder
from autogemm.device import CPU
from autogemm.errors import InputError
from autogemm.ops.checks import broadcast
from autogemm.problem.problem import MAX_SIZE
from autogemm.problem.signature import Signature
from autogemm.runtime.layouts import LayoutReader

STORAGES = (
    torch.randn,
    torch.randn,
    lambda shape: torch.randn(shape[::-1]).permute(tuple(range(len(shape)))[::-1]),
    lambda shape: torch.randn(shape[:-2] + shape[:-3:-1]).transpose(-1, -min(2, len(shape))),
    lambda shape: torch.randn([8] * len(shape))[tuple(map(slice, shape))],
    lambda shape: torch.randn([8] * len(shape)).transpose(0, -1)[tuple(map(slice, shape))],
    lambda shape: torch.randn(*shape, 2)[..., 0],
    lambda shape: torch.randn(1 + shape.numel())[1:].view(shape),
    lambda shape: torch.randn(shape[1:]).expand(shape),
    lambda shape: torch.randn(*shape[:-1], 1).expand(shape),
)

# Ours, torch's, and for each argument the shapes that it may have.
CALLS = {
    "matmul": (autogemm.matmul, torch.matmul, "MK BMK BHMK 1MK B1MK", "KN KN BKN BHKN 1KN"),
    "addmm": (autogemm.addmm, torch.addmm, "MN N 1N M1 1", "MK", "KN"),
    "baddbmm": (autogemm.addmm, torch.baddbmm, "BMN MN N B1N BM1 B11 1MN", "BMK", "BKN"),
    "linear": (
        lambda x, weight, bias, residual: autogemm.linear(x, weight, bias, residual=residual),
        lambda x, weight, bias, residual: x @ weight.T + bias + residual,
        *("BMK", "NK", "N 1", "BMN"),
    ),
}


@pytest.fixture
def everywhere(planted, launches, monkeypatch):
    """`launches`, where one kernel has won at every size."""
    family, keys = families.registry()["planted"], {}

    def has_won(_model, problem, along=None):
        candidate = family.offers(problem, CPU)[0]
        if (symbol := candidate.kernel.symbol) not in keys:
            with Builder(CPU) as builder:
                keys[symbol] = builder.submit([family.source(candidate.kernel)])[0].result().key
        finalists = Trial(candidate, keys[symbol], 1.0), Trial(TORCH, None, 2.0)
        result = Result(problem, "", "", finalists, searched={"planted": "quick"})
        return lookup.Range(along or "m", 1, MAX_SIZE, result)

    monkeypatch.setattr(lookup, "lookup", has_won)
    return launches


def check(name, sizes, choices):
    ours, theirs, *shapes = CALLS[name]
    shapes = [torch.Size(map(sizes.get, choices.choice(each.split()))) for each in shapes]
    tensors, storage = [choices.choice(STORAGES)(shape) for shape in shapes], choices.choice(STORAGES[:-2])
    if name == "matmul" and not broadcast(*((1, *x[:-2]) for x in shapes)):
        return
    expected = theirs(*tensors)
    if name != "linear":
        ours(*tensors, out=(out := storage(expected.shape)))
        torch.testing.assert_close(out, expected)
    leaves, grad = [x.requires_grad_() for x in tensors], torch.randn_like(expected)
    found, wanted = ((y := each(*leaves), *torch.autograd.grad(y, leaves, grad)) for each in (ours, theirs))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("has_torch_won", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_the_same_storage_at_other_sizes(name, has_torch_won, everywhere, monkeypatch):
    if has_torch_won:
        monkeypatch.setattr(lookup, "lookup", torch_has_won)
    torch.manual_seed(0)
    for seed in range(80):
        draw = random.Random(-seed - 1).choice
        sizes = {"1": 1} | {letter: draw((1, 2, 4, 4, 8)) for letter in "BHMKN"}
        varying = draw(("M", "K", "B", "BM", "BH"))
        for _ in range(3):
            check(name, sizes | {letter: draw((1, 2, 3, 4, 8)) for letter in varying}, random.Random(seed))
    assert bool(everywhere) != has_torch_won


def test_an_input_that_is_broadcast_in_part_folds_only_for_some_batches(everywhere):
    b, c, signature = torch.randn(8, 8), torch.randn(4, 8), Signature(epilogue="acc + full0")
    for a in (torch.randn(batch, 4, 8) for batch in (1, 2, 3)):
        torch.testing.assert_close(torch.ops.autogemm.gemm([a, b, c], signature.text), a @ b + c)
    assert len(everywhere) == 3


@pytest.mark.parametrize(("c_shape", "a_shape"), [((8,), (2, 4, 8)), ((4, 8), (6, 8))])
def test_bad_shapes_are_refused_after_a_good_call_too(c_shape, a_shape, everywhere):
    c, b = torch.randn(8).expand(c_shape), torch.randn(8, 8)
    autogemm.addmm(c, torch.randn(4, 8), b)
    with pytest.raises(InputError):
        autogemm.addmm(c, torch.randn(a_shape), b)


def test_torch_leaves_a_strided_out_in_its_shape(everywhere, monkeypatch):
    monkeypatch.setattr(lookup, "lookup", torch_has_won)
    a, b, out = torch.randn(2, 3, 8), torch.randn(8, 4), torch.empty(2, 8, 4)[:, :3]
    torch.testing.assert_close(autogemm.matmul(a, b, out=out), a @ b)


def test_a_size_that_no_kernel_takes_has_a_layout_of_its_own():
    read, row, b = LayoutReader(Signature(), False).read, torch.randn(8), torch.randn(8, 8)
    small, most, past = (read((row.expand(m, 8), b)).key for m in (2, MAX_SIZE, MAX_SIZE + 1))
    assert small == most != past


def test_a_lone_token_has_a_layout_of_its_own_though_it_has_several_rows():
    read = LayoutReader(Signature(grouped=True, top=2), False).read
    x, b, indices = torch.randn(3, 16)[:, ::2], torch.randn(2, 8, 8), torch.zeros(6, dtype=torch.int32)
    one, two, three = (read((x[:count], b, indices[: 2 * count])).key for count in (1, 2, 3))
    assert one != two == three
