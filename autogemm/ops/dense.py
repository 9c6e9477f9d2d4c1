"""matmul, addmm, linear and gated_linear.

Each takes its commonest form straight to `Gemm.launch`, which checks the tensors only when it has not
seen their like.
"""

import functools

import torch
from torch import Tensor

from autogemm.ops import checks, composite
from autogemm.ops.affine import Terms, affine, epilogue_of, prepare
from autogemm.ops.overrides import defer, hand_over, is_proxy
from autogemm.ops.quantized import QuantizedWeight, layers
from autogemm.ops.routing import autocast, gemm, is_ours, kind_of, needs_grad
from autogemm.problem.signature import Signature
from autogemm.runtime import stock
from autogemm.runtime.dispatch import Gemm
from autogemm.runtime.host import any_autocast

_REAL = (int, float)
_MATMUL = gemm(Signature(), checks.matmul)


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As torch.matmul. int8 operands give the exact product in int32."""
    if not is_ours((a, b) if out is None else (a, b, out)):
        return defer(matmul, composite.matmul, a, b, out=out)
    if out is None and any_autocast():
        a, b = autocast((a, b))
    if out is None and a.dim() > 1 and b.dim() > 1 and not needs_grad((a, b)):
        if outs := _MATMUL.launch((a, b)):
            return outs[0]
        if a.dtype != torch.int8:
            return stock.matmul(a, b)
    if a.dtype not in (*checks.FLOATS, torch.int8):
        return defer(matmul, composite.matmul, a, b, out=out)
    checks.matmul(a, b)
    if out is not None:
        _fit(out, torch.int32 if a.dtype == torch.int8 else a.dtype, a, b)
    if a.dim() > 1 and b.dim() > 1:
        return affine(a, b) if out is None else _into(out, a, b, None, Terms())
    matrices = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    product = affine(*matrices).view(checks.product_shape(a, b))
    return product if out is None else out.copy_(product)


def addmm(
    c: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1, beta: float = 1, out: Tensor | None = None
) -> Tensor:
    """`beta * c + alpha * a @ b`, as torch.addmm; or as torch.baddbmm, for 3-D a and b."""
    are_real = isinstance(alpha, _REAL) and isinstance(beta, _REAL)
    if not (is_ours((a, b, c) if out is None else (a, b, c, out)) and are_real and alpha != 0):
        return defer(addmm, composite.addmm, c, a, b, alpha=alpha, beta=beta, out=out)
    if out is None and any_autocast():
        c, a, b = autocast((c, a, b))
    if a.dtype not in checks.FLOATS:
        return defer(addmm, composite.addmm, c, a, b, alpha=alpha, beta=beta, out=out)
    if out is None and beta and not needs_grad((a, b, c)):
        scalars = () if alpha == beta == 1 else (alpha, beta)
        if outs := _addmm(kind_of(c), bool(scalars)).launch((a, b, c), scalars):
            return outs[0]
        return (stock.addmm if a.dim() == 2 else stock.baddbmm)(c, a, b, alpha=alpha, beta=beta)
    checks.addmm(a, b, c)
    if out is None:
        return affine(a, b, c, None, Terms(alpha, beta))
    _fit(out, a.dtype, a, b, c)
    return _into(out, a, b, c, Terms(alpha, beta))


def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`, in one kernel.

    activation: "relu", "gelu", "gelu_tanh", "silu" or None.
    """
    if isinstance(weight, QuantizedWeight):
        if is_proxy(x):
            return hand_over(linear, x, weight, bias, activation=activation, residual=residual)
        return layers.linear(x, weight, bias, activation, residual)
    factors = (x, weight) if bias is None else (x, weight, bias)
    tensors = factors if residual is None else (*factors, residual)
    if not is_ours(tensors):
        return defer(linear, composite.linear, x, weight, bias, activation=activation, residual=residual)
    if activation is not None:
        checks.activation(activation)
    if any_autocast():
        x, weight, bias = autocast((x, weight, bias))
        tensors = tuple(each for each in (x, weight, bias, residual) if each is not None)
    if residual is not None and not _is_fusable(residual, x, weight):
        return composite.add_residual(linear(x, weight, bias, activation=activation), residual)
    if weight.dim() != 2 or x.dtype not in checks.FLOATS:
        return defer(linear, composite.linear, x, weight, bias, activation=activation, residual=residual)
    if needs_grad(tensors) or x.dim() < 2 or (bias is not None and bias.dim() != 1):
        checks.linear(x, weight, bias)
        y = affine(x if x.dim() > 1 else x[None], weight.mT, bias, residual, Terms(activation=activation))
        return y if x.dim() > 1 else y[0]
    if outs := _linear(bias is not None, activation, residual is not None).launch(tensors):
        return outs[0]
    y = stock.linear(x, weight, bias)
    y = composite.ACTIVATIONS[activation](y) if activation else y
    return y if residual is None else y + residual


def gated_linear(
    x: Tensor, gate: Tensor | QuantizedWeight, up: Tensor | QuantizedWeight, *, activation: str = "silu"
) -> Tensor:
    """`activation(x @ gate.T) * (x @ up.T)`, in one kernel. The weights may be the halves of a merged one."""
    if isinstance(gate, QuantizedWeight) or isinstance(up, QuantizedWeight):
        if is_proxy(x):
            return hand_over(gated_linear, x, gate, up, activation=activation)
        return layers.gated_linear(x, gate, up, activation)
    if not is_ours((x, gate, up)):
        return defer(gated_linear, composite.gated_linear, x, gate, up, activation=activation)
    checks.activation(activation)
    if any_autocast():
        x, gate, up = autocast((x, gate, up))
    if needs_grad((x, gate, up)):
        # The backward pass needs both products, so there is nothing to save by fusing them.
        checks.gated_linear(x, gate, up)
        return linear(x, gate, activation=activation) * linear(x, up)
    if outs := _gated_linear(activation).launch((x, gate, up)):
        return outs[0]
    return composite.ACTIVATIONS[activation](stock.linear(x, gate)) * stock.linear(x, up)


@functools.cache
def _addmm(c_kind: str, is_scaled: bool) -> Gemm:
    return gemm(Signature(epilogue=epilogue_of(c_kind, is_scaled, None, None, False)), checks.addmm)


@functools.cache
def _linear(has_bias: bool, activation: str | None, has_residual: bool) -> Gemm:
    bias, residual = "row" if has_bias else None, "full" if has_residual else None
    fused = epilogue_of(bias, False, activation, residual, False)
    return gemm(
        Signature(epilogue=fused), lambda *tensors: checks.linear(*tensors[: 2 + has_bias]), weights=True
    )


@functools.cache
def _gated_linear(activation: str) -> Gemm:
    return gemm(Signature(epilogue=f"{activation}(acc) * up", b_count=2), checks.gated_linear, weights=True)


def _is_fusable(residual: Tensor, x: Tensor, weight: Tensor) -> bool:
    """One of another dtype or shape would promote or broadcast the output."""
    return (
        residual.dtype is x.dtype
        and residual.device == x.device
        and residual.shape == (*x.shape[:-1], *weight.shape[:-1])
    )


def _fit(out: Tensor, dtype: torch.dtype, a: Tensor, b: Tensor, *addends: Tensor) -> None:
    checks.out(out, dtype, a, b, *addends)
    if out.shape != (shape := checks.product_shape(a, b)):
        out.resize_(shape)


def _into(out: Tensor, a: Tensor, b: Tensor, c: Tensor | None, terms: Terms) -> Tensor:
    kernel, inputs, scalars = prepare(c, None, terms)
    tensors = (a, b, *inputs)
    if any(x.untyped_storage().data_ptr() == out.untyped_storage().data_ptr() for x in tensors):
        # A kernel would read what it has already overwritten.
        return out.copy_(kernel.run(tensors, scalars)[0])
    kernel.run(tensors, scalars, (out,))
    torch.autograd.graph.increment_version(out)
    return out
