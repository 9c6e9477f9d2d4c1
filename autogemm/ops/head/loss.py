"""The cross-entropy of each row of logits, with its gradient. A GPU has one kernel for both."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from autogemm.log import or_torch


class Loss(NamedTuple):
    ignore_index: int = -100
    label_smoothing: float = 0.0
    softcap: float | None = None

    def in_torch(self, logits: Tensor, target: Tensor, reduction: str = "none") -> Tensor:
        """The definition, which autograd can follow."""
        return cross_entropy(
            self._capped(logits),
            target,
            ignore_index=self.ignore_index,
            reduction=reduction,
            label_smoothing=self.label_smoothing,
        )

    def of_rows(
        self, logits: Tensor, target: Tensor, scales: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Each row's loss. Its gradient, times the row's scale, goes to `out`, which may be the logits."""
        if _has_kernel(logits):
            with or_torch("run the loss's Triton kernel"):
                return self._launch(logits, target, scales, out)
        losses = self.in_torch(logits, target)
        if scales is not None and out is not None:
            out.copy_(self._gradient(logits, target, scales))
        return losses

    def _capped(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def _gradient(self, logits: Tensor, target: Tensor, scales: Tensor) -> Tensor:
        z, is_ignored = self._capped(logits), target[:, None] == self.ignore_index
        grad = z.softmax(1).sub_(self.label_smoothing / z.shape[1])
        places = target[:, None].masked_fill(is_ignored, 0)
        grad.scatter_(1, places, grad.gather(1, places) - (1 - self.label_smoothing))
        if self.softcap is not None:
            grad *= 1 - (z / self.softcap).square_()
        return grad.mul_(scales[:, None]).masked_fill_(is_ignored, 0)

    def _launch(self, logits: Tensor, target: Tensor, scales: Tensor | None, out: Tensor | None) -> Tensor:
        from autogemm.ops.head import kernel  # not at the top: it imports Triton

        (rows, classes), losses = logits.shape, torch.empty_like(target, dtype=torch.float32)
        is_valid = (target == self.ignore_index) | ((target >= 0) & (target < classes))
        torch._assert_async(is_valid.all(), "a target is out of bounds")  # on the device, as torch's own is
        block = min(kernel.BLOCK, 1 << classes.bit_length())
        with torch.cuda.device_of(logits):
            kernel.cross_entropy[(rows,)](
                *(logits, target.contiguous(), losses, None if scales is None else scales.contiguous(), out),
                *(logits.stride(0), self.ignore_index, classes, self.label_smoothing, self.softcap, block),
                num_warps=max(1, kernel.WARPS * block // kernel.BLOCK),
            )
        return losses


def _has_kernel(logits: Tensor) -> bool:
    return logits.is_cuda
