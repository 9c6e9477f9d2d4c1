"""Products that torch has no operation for, with their gradients. Tracers see them as `autogemm::gemm`.

Every function here takes only tensors and constants, so that torch.compile can take it whole.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from autogemm.ops import routing
from autogemm.problem.formats import Packing
from autogemm.problem.signature import Signature
from autogemm.runtime import groups, packing, stock
from autogemm.runtime.dispatch import Gemm

How = tuple[str, int, bool]  # the fields of a Packing
F = TypeVar("F", bound=Callable[..., Tensor])

WHOLE: list[Callable[..., Tensor]] = []  # ops/traced.py tells Dynamo of these


def whole(function: F) -> F:
    """Keeps Dynamo out of a function, which is then traced as it runs."""
    WHOLE.append(function)

    @functools.wraps(function)
    def call(*args: Any) -> Tensor:
        if is_compiling():
            from autogemm.ops import traced  # noqa: F401  (not at the top: it imports Dynamo)
        return function(*args)

    return call  # type: ignore[return-value]


def run(tensors: Sequence[Tensor], **flat: Any) -> Tensor:
    """With no gradient. `flat` are the words of `Signature.of`, but for `how` in place of its packing."""
    text, gemm = _prepared(**flat)
    if routing.is_ours(tensors):
        return gemm.run(tensors)[0]
    result: Tensor = torch.ops.autogemm.gemm.default(list(tensors), text)
    return result


@functools.cache
def _prepared(**flat: Any) -> tuple[str, Gemm]:
    text = json.dumps({name: value for name, value in sorted(flat.items()) if value})
    return text, from_text(text)


@functools.cache
def from_text(text: str) -> Gemm:
    """The text is part of exported programs."""
    flat = json.loads(text)
    how = flat.pop("how", None)
    return routing.gemm(Signature.of(**flat, packing=how and Packing(*how)))


class Packed(torch.autograd.Function):
    """`x @ weight.T`. The weight has no gradient, and is dequantized only for that of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, words: Tensor, row_scales: Tensor, how: How) -> Tensor:
        ctx.save_for_backward(words, row_scales)
        ctx.how, ctx.k = how, x.shape[-1]
        return run((x, words, row_scales), how=how)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight = packing.dequantize(*ctx.saved_tensors, Packing(*ctx.how), ctx.k, grad.dtype)  # type: ignore[call-arg]
        return stock.matmul(grad, weight), None, None, None


def grouped(
    a: Tensor, b: Tensor, row_scales: Tensor | None, chosen: Tensor, top: int, how: How | None
) -> Tensor:
    """By offsets; or with a `top`, by indices. A packed b is its words, and has row scales."""
    if routing.needs_grad((a, b)):
        result: Tensor = _Grouped.apply(a, b, row_scales, chosen, top, how)  # type: ignore[no-untyped-call]
        return result
    tensors = (a, b, chosen) if row_scales is None else (a, b, row_scales, chosen)
    return run(tensors, op="grouped_mm", top=top, how=how)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, row_scales: Tensor | None, chosen: Tensor, top: int, how: How | None
    ) -> Tensor:
        ctx.save_for_backward(a, b, row_scales, chosen)
        ctx.top, ctx.how = top, how
        return grouped(a, b, row_scales, chosen, top, how)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, row_scales, chosen), top, grad = ctx.saved_tensors, ctx.top, grad.contiguous()
        grad_a = grad_b = None
        if ctx.needs_input_grad[0]:
            how = ctx.how and Packing(*ctx.how)
            weights = packing.dequantize(b, row_scales, how, a.shape[1], a.dtype) if how else b.mT
            grad_a = grouped(grad, weights, None, chosen, min(top, 1), None)
            if top > 1:
                grad_a = grad_a.unflatten(0, (-1, top)).sum(1)
            elif not top:  # rows past the last offset are not written
                grad_a = grad_a.where((torch.arange(a.shape[0], device=a.device) < chosen.max())[:, None], 0)
        if ctx.needs_input_grad[1]:
            if top:
                order, chosen = groups.sort(chosen, b.shape[0])
                a, grad = a[order // top], grad[order]
            else:  # offsets that fall make empty groups, as they did on the way forward
                chosen = chosen.cummax(0).values
            left, right = (grad, a.contiguous()) if b.stride(1) == 1 else (a.contiguous(), grad)
            product = run((left.mT, right, chosen), op="grouped_mm", along_k=True)
            grad_b = product.mT if b.stride(1) == 1 else product  # as b itself lies
        return grad_a, grad_b, None, None, None, None
