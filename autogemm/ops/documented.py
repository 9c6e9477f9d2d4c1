"""`torch.ops.autogemm.linear` and its like: the tensor functions, which a tracer sees as `autogemm::gemm`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autogemm.ops import checks, composite, dense, grouped, head, moe, scaled
from autogemm.ops.eligibility import autocast
from autogemm.ops.operator import call


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return dense.matmul_by(call, a, b) if a.dtype in checks.MULTIPLIED else composite.matmul(a, b)


def addmm(c: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1, beta: float = 1) -> Tensor:
    if a.dtype not in checks.FLOATS or alpha == 0:
        return composite.addmm(c, a, b, alpha=alpha, beta=beta)
    c, a, b = autocast((c, a, b))
    return dense.addmm_by(call, c, a, b, alpha, beta)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    if x.dtype not in checks.FLOATS or weight.dim() != 2:
        return composite.linear(x, weight, bias, activation=activation, residual=residual)
    return dense.linear_by(call, x, weight, bias, activation, residual)


def gated_linear(x: Tensor, gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    if x.dtype not in checks.FLOATS:
        return composite.gated_linear(x, gate, up, activation=activation)
    return dense.gated_linear_by(call, x, gate, up, activation)


def _by_name(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A schema passes by position some of what a function takes by keyword, and has None for a default."""
    names = [each.name for each in getattr(torch.ops.autogemm, function.__name__).default._schema.arguments]

    def operator(*args: Any, **options: Any) -> Tensor:
        given = dict(zip(names, args, strict=False)) | options
        return function(**{name: x for name, x in given.items() if x is not None})

    return operator


scaled_mm, experts = _by_name(scaled.scaled_mm), _by_name(moe.experts)
grouped_mm, scaled_grouped_mm = _by_name(grouped.grouped_mm), _by_name(grouped.scaled_grouped_mm)
linear_cross_entropy = head.compute
