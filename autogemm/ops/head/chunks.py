"""`autogemm::head`: a head's losses and gradients, a chunk of rows at a time, in one buffer of logits.

It is an operator so that a compiler keeps the loop. Unrolled, its chunks could all be alive at once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autogemm.ops import dense
from autogemm.ops.gemms import gemm_of
from autogemm.ops.head.loss import Loss
from autogemm.runtime.dispatch import Gemm

# Each chunk reads and writes the weight's gradient once. With so many rows, the tensor cores take longer.
ROWS = 2048
# That gradient is summed in fp32, a slab of classes at a time: no GEMM may write over its own input, and so
# only one slab exists twice, or three times while torch runs the GEMMs.
SLAB = 16384
_PITCH = 64  # of the logits, so that any vocabulary gets aligned GEMMs

_PRODUCT, _ADDED = gemm_of(out_dtype="fp32"), gemm_of(out_dtype="fp32", epilogue="acc + full0")


def rows_at_once(classes: int) -> int:
    return ROWS * max(1, SLAB // classes)


def run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    scales: Tensor | None,
    needs: Sequence[bool],
    *options: Any,
    multiply: Callable[..., Sequence[Tensor]] = Gemm.run,
) -> list[Tensor]:
    """Each row's loss, and then the gradients of `losses @ scales`, all in fp32.

    needs:   for x, the weight and the bias. The result has x's gradient, the bias's, and the weight's slabs.
    options: those of a Loss.
    """
    loss, classes, x = Loss(*options), len(weight), x.contiguous()
    step = rows_at_once(classes)
    buffer = x.new_empty(min(step, len(x)), classes + -classes % _PITCH)[:, :classes]
    losses, of_x, of_bias = _outputs(x, weight, needs)
    slabs: dict[int, Tensor] = {}
    for first in range(0, max(len(x), 1), step):
        rows = slice(first, first + step)
        chunk = x[rows]
        logits = buffer[: len(chunk)]
        gemm, tensors = (dense.BARE, ()) if bias is None else (dense.BIASED, (bias,))
        multiply(gemm, (chunk, weight, *tensors), (), (logits,))
        if scales is None:
            losses[rows] = loss.of_rows(logits, target[rows])
            continue
        losses[rows] = loss.of_rows(logits, target[rows], scales[rows], out=logits)
        if needs[0]:
            multiply(_PRODUCT, (logits, weight), (), (of_x[rows],))
        for index, part in enumerate(logits.split(SLAB, 1) if needs[1] else ()):
            gemm, tensors = (_ADDED, (slabs[index],)) if first else (_PRODUCT, ())
            (slabs[index],) = multiply(gemm, (part.mT, chunk, *tensors))
        if needs[2]:
            of_bias += logits.sum(0, dtype=torch.float32)
    return [losses, of_x, of_bias, *slabs.values()]


def fake(
    x: Tensor, weight: Tensor, bias: Any, target: Any, scales: Any, needs: Sequence[bool], *options: Any
) -> list[Tensor]:
    slabs = weight.split(SLAB) if needs[1] else ()
    return [*_outputs(x, weight, needs), *(x.new_empty(each.shape, dtype=torch.float32) for each in slabs)]


def _outputs(x: Tensor, weight: Tensor, needs: Sequence[bool]) -> tuple[Tensor, Tensor, Tensor]:
    """For the losses, and for the gradients of x and of the bias. One that is not needed is empty."""
    return (
        x.new_empty(x.shape[0], dtype=torch.float32),
        x.new_empty(x.shape if needs[0] else 0, dtype=torch.float32),
        x.new_zeros(weight.shape[0] if needs[2] else 0, dtype=torch.float32),
    )
