"""A head's loss under autograd. Its forward runs outside the Functions, where it looks like no checkpoint."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autogemm.ops.head.loss import Loss
from autogemm.runtime import host, stock

# The logits' gradient is rounded before the loss's own is known, which has any GradScaler's factor. It is
# at most 1, and this lifts it to the top of fp16's range. Without it, 1 / classes would be subnormal.
_LIFT = 2.0**15

Gradients = tuple[Tensor | None, ...]


def in_chunks(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, loss: Loss, is_summed: bool
) -> Tensor:
    """Each row's loss, or their sum. A sum's gradients are made at once, while each chunk is there."""
    needs = [each is not None and host.needs_grad((each,)) for each in (x, weight, bias)]
    is_early = is_summed and any(needs)
    with torch.no_grad():
        scales = torch.full_like(target, _LIFT, dtype=torch.float32) if is_early else None
        early = needs if is_early else [False] * 3
        losses, *sums = torch.ops.autogemm.head(x, weight, bias, target, scales, early, *loss)
        value: Tensor = losses.sum() if is_summed else losses
    join: Callable[..., Tensor] = _Chunked.apply
    return join(x, weight, bias, target, loss, (value, *sums)) if any(needs) else value


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        loss: Loss,
        done: Sequence[Tensor],
    ) -> Tensor:
        ctx.loss = loss
        ctx.save_for_backward(x, weight, bias, target, *done[1:])
        return done[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x, weight, bias, target, *sums), needs = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if _is_followed(grad):
            found = _by_autograd(stock.linear, (x, weight, bias), needs, target, ctx.loss, grad)
            return *found, None, None, None
        if grad.dim():  # each row has a weight of its own, so the logits are computed again
            _, *sums = torch.ops.autogemm.head(x, weight, bias, target, grad, needs, *ctx.loss)
            factor = grad.new_ones(())
        else:  # a mean of no rows sends infinity
            factor = (grad / _LIFT).where((target != ctx.loss.ignore_index).any(), 0)
        return *rounded(sums, factor, (x, weight, bias), needs), None, None, None


def rounded(
    sums: Sequence[Tensor], factor: Tensor, inputs: Sequence[Any], needs: Sequence[bool]
) -> Gradients:
    """Scales the sums of `chunks.run`, and rounds them once. They stay as they are, for a second backward."""

    def joined(parts: Sequence[Tensor], like: Tensor) -> Tensor:
        whole, first = like.new_empty(like.shape), 0
        for part in parts:
            torch.mul(part, factor, out=whole.narrow(0, first, part.shape[0]))
            first += part.shape[0]
        return whole

    of_x, of_bias, *slabs = sums
    each = zip(([of_x], slabs, [of_bias]), inputs, needs, strict=True)
    return tuple(joined(parts, like) if need else None for parts, like, need in each)


class OfLogits(torch.autograd.Function):
    """Each row's loss, for rows that make one chunk. Their logits take less memory than sums would."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, loss: Loss) -> Tensor:
        ctx.loss = loss
        ctx.save_for_backward(logits, target)
        return loss.of_rows(logits, target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        logits, target = ctx.saved_tensors
        if _is_followed(grad):
            return *_by_autograd(torch.positive, (logits,), (True,), target, ctx.loss, grad), None, None
        ctx.loss.of_rows(logits, target, grad, out := torch.empty_like(logits))
        return out, None, None


of_logits: Callable[[Tensor, Tensor, Loss], Tensor] = OfLogits.apply


def _is_followed(grad: Tensor) -> bool:
    """Whether the backward pass is itself differentiated or batched, which takes torch's own operations."""
    return torch.is_grad_enabled() or host.is_transformed() or not torch._C._has_storage(grad)


def _by_autograd(
    logits_of: Callable[..., Tensor],
    inputs: Sequence[Any],
    needs: Sequence[bool],
    target: Tensor,
    loss: Loss,
    grad: Tensor,
) -> Gradients:
    with torch.enable_grad(), torch._C._DisableAutocast():
        # Views, since one input may be computed from another, as x is from a tied embedding.
        inputs = [x.view_as(x) if need else x for x, need in zip(inputs, needs, strict=True)]
        value = loss.in_torch(logits_of(*inputs), target, "none" if grad.dim() else "sum")
    wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
    found = iter(torch.autograd.grad(value, wanted, grad, create_graph=torch.is_grad_enabled()))
    return tuple(next(found) if need else None for need in needs)
