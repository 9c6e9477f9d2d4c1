"""The dense tensor functions in torch's own operations, with the same checks, for calls that are not ours.

torch.compile traces these, and the backend then finds the GEMMs in the graph.
"""

import torch
from torch import Tensor
from torch.overrides import has_torch_function_variadic

from autogemm.ops import checks
from autogemm.ops.eligibility import autocast
from autogemm.ops.operator import opaque_to_dynamo
from autogemm.runtime import eight_bit, stock
from autogemm.runtime.evaluate import FUNCTIONS

_int_matmul = opaque_to_dynamo(eight_bit.int_matmul)  # Dynamo cannot read a storage offset


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    if out is None:
        a, b = autocast((a, b))
    checks.matmul(a, b)
    is_int8 = a.dtype == torch.int8
    if out is not None:
        checks.out(out, torch.int32 if is_int8 else a.dtype, a, b)
    if is_int8:
        product = _int_matmul(a, b)
        return product if out is None else torch.add(product, 0, out=out)  # unlike copy_, it resizes
    # A traced matmul is decomposed in Python, by way of torch.mm, which may be this very function.
    is_mm = a.dim() == b.dim() == 2 and not (a.is_nested or has_torch_function_variadic(a, b))
    return (stock.mm if is_mm else stock.matmul)(a, b, out=out)


def addmm(
    c: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1, beta: float = 1, out: Tensor | None = None
) -> Tensor:
    if out is None:
        c, a, b = autocast((c, a, b))
    checks.scalars(alpha=alpha, beta=beta)
    checks.addmm(a, b, c)
    if out is not None:
        checks.out(out, a.dtype, a, b, c)
    return (stock.addmm if a.dim() == 2 else stock.baddbmm)(c, a, b, alpha=alpha, beta=beta, out=out)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    if activation is not None:
        checks.activation(activation)
    x, weight, bias = autocast((x, weight, bias))
    checks.linear(x, weight, bias)
    if bias is None or (weight.dim() == 2 and bias.dim() == 1):
        y = stock.linear(x, weight, bias)
    else:  # which of these torch's linear takes depends on the strides of x
        y = stock.linear(x, weight) + bias
    y = FUNCTIONS[activation](y) if activation else y
    return y if residual is None else add_residual(y, residual)


def add_residual(y: Tensor, residual: Tensor) -> Tensor:
    """It may broadcast or promote the output."""
    checks.tensors(x=y, residual=residual)
    if not y.is_nested and checks.broadcast(y.shape, residual.shape) is None:
        checks.addend("residual", residual, y.shape)
    return y + residual


def gated_linear(x: Tensor, gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    checks.activation(activation)
    x, gate, up = autocast((x, gate, up))
    checks.gated_linear(x, gate, up)
    return FUNCTIONS[activation](stock.linear(x, gate)) * stock.linear(x, up)
