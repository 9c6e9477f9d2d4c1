"""A head with its loss: operands, the same in torch's own operations, and a comparison with float64."""

import torch
import torch.nn.functional as F
from closeness import error, randn

import autogemm


def operands(rows=40, classes=75, depth=16, dtype=torch.float32, where="cpu"):
    """x, the weight, the target and the bias. Every fifth row is ignored."""
    x = randn(rows, depth, dtype=dtype, where=where)
    weight = randn(classes, depth, dtype=dtype, where=where, scale=depth**-0.5)
    target = torch.randint(classes, (rows,), generator=torch.Generator().manual_seed(0))
    target[2::5] = -100
    bias = randn(classes, dtype=dtype, where=where)
    return x.requires_grad_(), weight.requires_grad_(), target.to(where), bias.requires_grad_()


def stock(x, weight, target, bias=None, *, softcap=None, **options):
    logits = F.linear(x, weight, bias)
    logits = logits if logits.dtype == torch.float64 else logits.float()
    logits = torch.tanh(logits / softcap) * softcap if softcap else logits
    return F.cross_entropy(logits, target, **options)


def step(function, *tensors, factor=0.37, **options):
    """The loss and its gradients. Rows that are not reduced each get a factor of their own."""
    loss = function(*tensors, **options)
    grad = torch.linspace(factor, -factor, loss.numel(), dtype=loss.dtype, device=loss.device).view_as(loss)
    return loss.detach(), *torch.autograd.grad(loss, [x for x in tensors if x.requires_grad], grad)


def assert_as_close_as_stock(*tensors, function=autogemm.linear_cross_entropy, within=1.1, **options):
    wide = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in tensors
    ]
    exact = step(stock, *wide, **options)
    ours, theirs = (step(each, *tensors, **options) for each in (function, stock))
    for actual, rival, expected in zip(ours, theirs, exact, strict=True):
        assert actual.dtype == rival.dtype
        assert error(actual, expected) <= within * error(rival, expected) + 5e-6
