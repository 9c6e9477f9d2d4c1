# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The Triton kernel between a head's GEMMs: from a row of logits, its loss and its gradient."""

import triton
import triton.language as tl

BLOCK, WARPS = 8192, 16


@triton.jit
def _tanh(x):
    # Near 0 the exponential form cancels, so the series takes over.
    series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
    return tl.where(tl.abs(x) < 0.2, series, 1 - 2 / (1 + tl.exp(2 * x)))


@triton.jit
def _load(logits, mask, softcap: tl.constexpr):
    """Capped logits in fp32, and the cap's derivative."""
    z = tl.load(logits, mask, other=0).to(tl.float32)
    slope = 1.0
    if softcap is not None:
        t = _tanh(z * (1 / softcap))
        z, slope = t * softcap, 1 - t * t
    return z, slope


@triton.jit
def cross_entropy(
    logits,
    targets,
    losses,
    scales,
    grads,
    pitch,
    ignore_index,
    classes: tl.constexpr,
    smoothing: tl.constexpr,
    softcap: tl.constexpr,
    block: tl.constexpr,
):
    """A program reads its row twice: for the sum of exponentials, and for the gradient, if there are `grads`.

    Those may be the logits themselves, and have their pitch. It reads and writes the padding up to that,
    since a mask that ends at an odd class would forbid wide accesses.
    """
    row = tl.program_id(0).to(tl.int64)
    logits += row * pitch
    target = tl.load(targets + row)
    is_kept = target != ignore_index
    picked = _load(logits + target, (target >= 0) & (target < classes), softcap)[0]

    top, total, summed = -3.0e38, 0.0, 0.0  # a finite top, so that a block of -inf makes no NaN
    for first in range(0, classes, block):
        columns = first + tl.arange(0, block)
        z = _load(logits + columns, (columns < pitch) & is_kept, softcap)[0]
        if smoothing > 0:
            summed += tl.sum(tl.where(columns < classes, z, 0))
        z = tl.where(columns < classes, z, -float("inf"))
        higher = tl.maximum(top, tl.max(z))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(z - higher))
        top = higher
    loss = top - picked
    if smoothing > 0:
        loss = (1 - smoothing) * loss + smoothing * (top - summed / classes)
    tl.store(losses + row, tl.where(is_kept, loss + tl.log(total), 0))

    if grads is not None:
        tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
        grads += row * pitch
        scale, share, place = tl.load(scales + row), 1 / total, target.to(tl.int32)
        for first in range(0, classes, block):
            columns = first + tl.arange(0, block)
            z, slope = _load(logits + columns, (columns < pitch) & is_kept, softcap)
            wanted = tl.where(columns == place, 1.0 - smoothing, 0.0) + smoothing / classes
            grad = tl.where(is_kept, (tl.exp(z - top) * share - wanted) * slope * scale, 0)
            tl.store(grads + columns, grad.to(grads.dtype.element_ty), columns < pitch)
