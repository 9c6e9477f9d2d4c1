"""`activation(alpha * a @ b + beta * c) + residual`, with its gradient: all of matmul, addmm and linear."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autogemm.epilogue import ACC, OPERATIONS, Epilogue, Expr, Input, Scalar, call
from autogemm.ops import routing
from autogemm.problem.signature import Signature
from autogemm.runtime import stock
from autogemm.runtime.dispatch import Gemm
from autogemm.runtime.evaluate import evaluate


@dataclass(frozen=True)
class Terms:
    alpha: float = 1
    beta: float = 1
    activation: str | None = None


def epilogue_of(
    c: str | None, is_scaled: bool, activation: str | None, residual: str | None, keep: bool
) -> str:
    """`c` and `residual` are kinds of input. `keep` adds the activation's argument as a second output."""
    value: Expr = Scalar(0) * ACC if is_scaled else ACC
    if c:
        value += Scalar(1) * Input(c, 0) if is_scaled else Input(c, 0)
    result = call(activation, value) if activation else value
    if residual:
        result += Input(residual, 1 if c else 0)
    return "" if result == ACC else str(Epilogue((result, value) if keep else (result,)))


def prepare(
    c: Tensor | None, residual: Tensor | None, terms: Terms, keep: bool = False
) -> tuple[Gemm, list[Tensor], list[float]]:
    """The Gemm, its epilogue's inputs and its scalars. As in BLAS, a beta of 0 hides a NaN in c."""
    c = c if terms.beta else None
    scalars = [terms.alpha] if c is None else [terms.alpha, terms.beta]
    scalars = scalars if any(scalar != 1 for scalar in scalars) else []
    c_kind, residual_kind = (None if x is None else routing.kind_of(x) for x in (c, residual))
    gemm = _gemm(c_kind, bool(scalars), terms.activation, residual_kind, keep)
    return gemm, [x for x in (c, residual) if x is not None], scalars


@functools.cache
def _gemm(c: str | None, is_scaled: bool, activation: str | None, residual: str | None, keep: bool) -> Gemm:
    return routing.gemm(Signature(epilogue=epilogue_of(c, is_scaled, activation, residual, keep)))


def affine(
    a: Tensor, b: Tensor, c: Tensor | None = None, residual: Tensor | None = None, terms: Terms | None = None
) -> Tensor:
    """For checked tensors of at least two dimensions."""
    terms = terms or Terms()
    if routing.needs_grad([x for x in (a, b, c, residual) if x is not None]):
        result: Tensor = _Affine.apply(a, b, c, residual, terms)[0]  # type: ignore[no-untyped-call]
        return result
    gemm, inputs, scalars = prepare(c, residual, terms)
    return gemm.run([a, b, *inputs], scalars)[0]


_PRODUCT = routing.gemm(Signature())


def _product(a: Tensor, b: Tensor) -> Tensor:
    """A gradient may be wrapped by vmap, or by `is_grads_batched`, whose wrappers pass for plain tensors."""
    if not (routing.is_ours((a, b)) and torch._C._has_storage(a) and torch._C._has_storage(b)):
        return stock.matmul(a, b)
    return affine(a, b) if torch.is_grad_enabled() else _PRODUCT.run((a, b))[0]


def _rows(x: Tensor) -> Tensor:
    """`is_grads_batched` cannot flatten."""
    return x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _through(activation: str, grad: Tensor, argument: Tensor) -> Tensor:
    """The gradient of an activation's argument."""
    name, operands = f"{activation}_grad", (ACC, Input("full", 0))
    # torch's fused silu_backward has no derivative of its own, which a double backward needs.
    definition = OPERATIONS[name].definition if activation == "silu" and torch.is_grad_enabled() else None
    formula = definition(*operands) if definition else call(name, *operands)
    return evaluate(Epilogue((formula,)), {ACC: grad}, [argument], ())[0]


class _Affine(torch.autograd.Function):
    """The activation's argument is an output too, so that the backward pass can itself be differentiated."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, c: Tensor | None, residual: Tensor | None, terms: Terms
    ) -> tuple[Tensor, ...]:
        gemm, inputs, scalars = prepare(c, residual, terms, keep=terms.activation is not None)
        # Detached, since autograd forbids changing a view that a Function gave.
        outputs = tuple(out.detach() for out in gemm.run([a, b, *inputs], scalars))
        needs_a, needs_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None, *outputs[1:])
        ctx.terms, ctx.b_is_matrix, ctx.b_is_column_major = terms, b.dim() == 2, b.stride(-2) == 1
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """Autograd itself sums each gradient over the dimensions that were broadcast."""
        a, b, *kept = ctx.saved_tensors
        terms, (needs_a, needs_b, needs_c, needs_residual, _) = ctx.terms, ctx.needs_input_grad
        grad = grads[0]
        if kept and grad is not None:
            grad = _through(terms.activation, grad, kept[0])
        if kept and grads[1] is not None:
            grad = grads[1] if grad is None else grad + grads[1]
        if grad is None:
            return (None,) * 5
        scaled = (grad if terms.alpha == 1 else grad * terms.alpha).contiguous()
        grad_a = _product(scaled, b.mT) if needs_a else None
        grad_b = None
        if needs_b:
            x, g = (_rows(each) if ctx.b_is_matrix else each for each in (a, scaled))
            grad_b = _product(g.mT, x).mT if ctx.b_is_column_major else _product(x.mT, g)
        grad_c = (grad if terms.beta == 1 else grad * terms.beta) if needs_c else None
        return grad_a, grad_b, grad_c, grads[0] if needs_residual else None, None
