"""Chains with sums over their rows, or with more or unlike outputs."""

import pytest
import torch
import torch.nn.functional as F
from fusing import epilogues, fuse_all, fused, operands, randn

from autogemm.ops import grouped

aten = torch.ops.aten


def extended(function, dtype=torch.float32):
    return epilogues(function, *operands(dtype), extended=True)


def test_a_gated_pair_keeps_both_products_for_its_backward_pass():
    def function(x, gate, up, *_):
        gate, up = F.linear(x, gate), F.linear(x, up)
        return F.silu(gate) * up, gate, up

    assert extended(function) == ["silu(acc) * up, up, acc"]
    assert all(len(x.call.problem.expression.outputs) <= 2 for x in fuse_all(function, *operands()))


@pytest.mark.parametrize("kept", ["whole", "flat", "halves", "gate"])
@pytest.mark.parametrize("gate_first", [True, False])
def test_a_merged_gate_and_up_is_kept_as_the_one_tensor_that_it_was(kept, gate_first):
    def function(x, weight, _, bias, __):
        flat = torch.addmm(bias, x.flatten(0, 1), weight.T)
        halves = (whole := flat.view(2, 3, 16)).chunk(2, -1)
        gate, up = halves[:: 1 if gate_first else -1]
        return F.silu(gate) * up, *{"whole": [whole], "flat": [flat], "halves": halves, "gate": [gate]}[kept]

    module, (fusion,) = fused(function, *(given := operands()), extended=True)
    assert fusion.call.is_joined and fusion.call.problem.epilogue.startswith(
        "silu(acc + row0) * (up + row1), "
    )
    torch.testing.assert_close(module(*given), function(*given), check_stride=True)


def merged_gradient(grad, product):
    gate, up = product.chunk(2, -1)
    return [aten.silu_backward(grad * up, gate), grad * F.silu(gate)]


@pytest.mark.parametrize(
    ("use", "is_joined"),
    [
        (lambda x: torch.cat(x, -1), True),
        (lambda x: torch.cat(x[::-1], 2).flatten(0, 1), True),
        (lambda x: torch.cat(x, 1), False),
        (lambda x: torch.cat([x[0], x[0]], -1) + x[1].sum(), False),
        (lambda x: torch.cat([*x, x[0]], -1), False),
        (lambda x: (torch.cat(x, -1), x[0]), False),
    ],
)
def test_the_gradients_of_a_merged_gate_and_up_are_written_side_by_side(use, is_joined):
    def function(x, weight, product):
        return use(merged_gradient(F.linear(x, weight), product))

    fusions = fuse_all(function, *operands()[:2], randn(2, 3, 32), extended=True)
    assert any(fusion.call.is_joined for fusion in fusions) == is_joined


def routed(x, weight, indices):
    return grouped.product(x, weight, indices, None, top=2)


@pytest.mark.parametrize(
    ("steps", "is_fused"),
    [
        (lambda y, other: F.silu(y) * other, True),
        (lambda y, other: y.tanh() - y * other, True),
        (lambda y, other: y + other, False),
        (lambda y, other: y.sigmoid() * other, False),
        (lambda y, other: (y.relu(), y.exp()), False),
    ],
)
def test_a_routed_gemm_takes_only_steps_that_leave_its_stray_rows_zeros(steps, is_fused):
    def function(x, weight, other, indices):
        return steps(routed(x, weight, indices), other)

    indices = torch.tensor([0, 1, -1, 1, 7, 0], dtype=torch.int32)
    given = [randn(*shape, dtype=torch.bfloat16) / 2 for shape in ((3, 8), (2, 16, 8), (6, 16))]
    assert bool(fuse_all(function, *given, indices, extended=True)) == is_fused


def test_routed_gemms_with_other_indices_are_no_gated_pair():
    def function(x, gate, up, first, second):
        return F.silu(routed(x, gate, first)) * routed(x, up, second)

    x, gate, indices = (
        randn(3, 8, dtype=torch.bfloat16),
        randn(2, 16, 8, dtype=torch.bfloat16) / 4,
        torch.arange(6),
    )
    fusions = fuse_all(function, x, gate, -gate, indices.int() % 2, indices.int() // 3, extended=True)
    assert not any(fusion.call.problem.signature.gated for fusion in fusions)


def test_an_fp32_residual_stands_beside_its_cast():
    def function(x, weight, _, __, residual):
        total = residual.float() + F.linear(x, weight)
        return total, total.bfloat16()

    assert extended(function, torch.bfloat16) == ["acc + full0, fp32(acc + full0)"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "summed",
    [
        lambda x: x.sum((0, 1)),
        lambda x: x.flatten(0, 1).sum(0, keepdim=True),
        lambda x: x.float().sum((-2, 0)),
    ],
)
def test_the_gradient_of_a_bias_is_a_sum_in_the_gemm_that_gives_its_terms(summed, dtype):
    def function(x, weight, _, __, kept):
        grad = aten.gelu_backward(F.linear(x, weight), kept)
        return grad, summed(grad)

    assert extended(function, dtype) == ["gelu_grad(acc, full0), col_sum(gelu_grad(acc, full0))"]


def test_a_layer_norms_two_gradients_are_sums_beside_the_bare_product():
    def function(x, weight, _, gain, normed):
        grad = F.linear(x, weight)
        scaled = grad * gain
        centred = scaled - scaled.mean(-1, keepdim=True) - normed * (scaled * normed).mean(-1, keepdim=True)
        return centred, (grad * normed).sum((0, 1)), grad.sum((0, 1))

    (epilogue,) = extended(function)
    assert epilogue.count("col_sum") == 2


@pytest.mark.parametrize(
    "summed",
    [
        lambda y: y.sum(0),
        lambda y: y.sum(-1),
        lambda y: y.sum(),
        lambda y: y.sum((0, 1), dtype=torch.float64),
        lambda y: y.long().sum((0, 1)),
        lambda y: y.transpose(0, 2).sum((0, 1)),
        lambda y: (y * y.amax(-1, keepdim=True)).sum((0, 1)),
    ],
)
def test_no_other_sum_is_taken(summed):
    def function(x, weight, *_):
        y = F.linear(x, weight).relu()
        return y, summed(y)

    assert not any("sum" in epilogue for epilogue in extended(function))


def test_no_more_sums_are_taken_than_a_kernel_has_outputs():
    def function(x, weight, *_):
        y = F.linear(x, weight)
        return y, *((y * factor).sum((0, 1)) for factor in range(2, 8))

    assert [
        len(x.call.problem.expression.outputs) for x in fuse_all(function, *operands(), extended=True)
    ] == [4]
