"""`linear_cross_entropy`: a model's output head with its loss.

chunks    the loop over chunks of rows, with its three GEMMs
loss      the work between them, of which `kernel` is the GPU's
gradient  autograd for both
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling

from autogemm.errors import InputError
from autogemm.ops import checks, dense
from autogemm.ops.eligibility import PLAIN, autocast, hand_over, is_claimed, is_ours
from autogemm.ops.head import chunks, gradient
from autogemm.ops.head.loss import Loss
from autogemm.runtime import host, invariance, stock


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias).float(), target)`, with one chunk of logits at a time.

    x is (..., K), and target has a class for each of its rows.
    softcap: the logits z become `softcap * tanh(z / softcap)` first.
    """
    options = {"reduction": reduction, **Loss(ignore_index, label_smoothing, softcap)._asdict()}
    if is_claimed(x, weight, target, bias):
        return hand_over(linear_cross_entropy, x, weight, target, bias, **options)
    function = torch.ops.autogemm.linear_cross_entropy if is_compiling() else compute
    return function(x, weight, target, bias, **options)


def compute(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    """The function's body, and its operator's. torch gets what is not ours, and words the errors."""
    checks.tensors(x=x, weight=weight, target=target, **({} if bias is None else {"bias": bias}))
    shape, loss = target.shape, Loss(**options)
    if (softcap := loss.softcap) is not None and not (
        isinstance(softcap, int | float) and 0 < softcap < math.inf
    ):
        raise InputError(f"softcap must be a positive number or None, not {softcap!r}")
    if x.dim() and shape == x.shape[:-1]:
        x, target = x.reshape(target.numel(), x.shape[-1]), target.flatten()
    elif x.dim() > 2:
        raise InputError(
            f"x is {checks.shape_of(x)}, but target is {checks.shape_of(target)}: one for each row"
        )
    else:
        shape = x.shape[:-1]
    x, weight, bias = autocast((x, weight, bias))
    value = _of_rows(x, weight, bias, target, loss, reduction)
    return value.view(shape) if reduction == "none" else value


def _of_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, loss: Loss, reduction: str
) -> Tensor:
    operands = (x, weight) if bias is None else (x, weight, bias)
    if not (_are_plain(*operands, target) and _fit(x, weight, bias, target) and _is_usual(loss, reduction)):
        invariance.forbid_torch(x, "only torch takes this call of linear_cross_entropy", "pass plain tensors")
        return loss.in_torch(stock.linear(*operands), target, reduction)
    if not is_one_chunk(x.shape[0], weight.shape[0]):
        value = gradient.in_chunks(x, weight, bias, target, loss, reduction != "none")
    elif is_ours(operands):
        value = gradient.of_logits(dense.linear(x, weight, bias), target, loss)
    else:  # a compiler fuses this itself
        value = loss.in_torch(dense.linear(x, weight, bias), target)
    if reduction == "none":
        return value
    return value.sum() if reduction == "sum" else value.sum() / (target != loss.ignore_index).sum()


def is_one_chunk(rows: int | torch.SymInt, classes: int | torch.SymInt) -> bool:
    """Not so for a dynamic size, whose graph must serve any."""
    return isinstance(rows, int) and isinstance(classes, int) and rows <= chunks.rows_at_once(classes)


def _are_plain(*tensors: Tensor) -> bool:
    """Or a tracer's stand-ins for such."""
    kinds = (*PLAIN, FakeTensor, FunctionalTensor)
    return not host.is_transformed() and all(type(x) in kinds and x.layout is torch.strided for x in tensors)


def _fit(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> bool:
    return (
        x.dim() == weight.dim() == 2
        and x.shape[1] == weight.shape[1]
        and weight.numel() > 0
        and target.shape == x.shape[:1]
        and target.dtype is torch.int64
        and x.dtype is weight.dtype in checks.FLOATS
        and (bias is None or (bias.dtype is x.dtype and bias.shape == weight.shape[:1]))
    )


def _is_usual(loss: Loss, reduction: str) -> bool:
    are_numbers = isinstance(loss.ignore_index, int) and isinstance(loss.label_smoothing, int | float)
    return are_numbers and 0 <= loss.label_smoothing <= 1 and reduction in ("mean", "sum", "none")
