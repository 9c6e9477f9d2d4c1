"""Chains with sums over their rows, or with more or unlike outputs."""

import pytest
import torch
import torch.nn.functional as F
from fusing import epilogues, fuse_all, operands

aten = torch.ops.aten


def extended(function, dtype=torch.float32):
    return epilogues(function, *operands(dtype), extended=True)


def test_a_gated_pair_keeps_both_products_for_its_backward_pass():
    def function(x, gate, up, *_):
        gate, up = F.linear(x, gate), F.linear(x, up)
        return F.silu(gate) * up, gate, up

    assert extended(function) == ["silu(acc) * up, up, acc"]
    assert all(len(x.call.problem.expression.outputs) <= 2 for x in fuse_all(function, *operands()))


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
