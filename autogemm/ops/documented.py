"""`torch.ops.autogemm.linear` and its like: the tensor functions, which a tracer sees as `autogemm::gemm`."""

from typing import Any

from torch import Tensor

from autogemm.ops import checks, composite, dense, grouped, moe, scaled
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


def scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    return scaled.scaled_mm(a, b, scale_a, scale_b, bias=bias, **_given(options))


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor, bias: Tensor | None = None) -> Tensor:
    return grouped.grouped_mm(a, b, offs, bias=bias)


def scaled_grouped_mm(*tensors: Tensor, **options: Any) -> Tensor:
    return grouped.scaled_grouped_mm(*tensors, **_given(options))


def experts(x: Tensor, gate_up: Tensor, down: Tensor, *rest: Any, activation: str = "silu") -> Tensor:
    (indices, weights), (first, second) = rest[:2], (*rest[2:], None, None)[:2]
    return moe.experts(
        x, gate_up, down, indices, weights, activation=activation, gate_up_bias=first, down_bias=second
    )


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """A schema has None where a function has a default."""
    return {name: value for name, value in options.items() if value is not None}
