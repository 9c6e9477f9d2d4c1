"""Products by a weight that asks for 8-bit activations: the rows are rounded, and then it is one GEMM."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.epilogue import ACC, UP, Expr
from autogemm.ops import gradient
from autogemm.ops.gemms import gemm_of
from autogemm.ops.operator import call, is_training
from autogemm.ops.quantized import activations
from autogemm.ops.quantized.encoding import Encoded
from autogemm.problem.formats import Packing
from autogemm.problem.signature import keywords_for
from autogemm.runtime import host
from autogemm.runtime.dispatch import Gemm


def product(
    x: Tensor,
    weights: Sequence[Encoded],
    inputs: Sequence[Tensor] = (),
    epilogue: str = "",
    groups: Tensor | None = None,
    top: int = 0,
) -> Tensor:
    """Of x by one weight, or by a gate and its up. `groups` are offsets, or with `top` indices."""
    first, chosen = weights[0], () if groups is None else (groups,)
    if x.dim() != 2:
        inputs = [each.flatten(0, -2) if each.dim() > 1 else each for each in inputs]
        return product(x.flatten(0, -2), weights, inputs, epilogue).view(*x.shape[:-1], first.rows[-1])
    packing, op = first.packing, "grouped_mm" if chosen else "matmul"
    rows, of_a = activations.rounded(first.gathered(x), packing, top or 1)

    def multiply(weights: Sequence[Encoded], inputs: Sequence[Tensor], epilogue: str) -> Tensor:
        bs = [each.words.mT if packing.is_bytewise else each.words for each in weights]
        of_b = [each.row_scales.mT if packing.has_blocks else each.row_scales for each in weights]
        further = (of_a, *of_b, *inputs) if packing.name == "int8" else (*inputs, of_a, *of_b)
        return call(_gemm(packing, x.dtype, op, epilogue, len(bs), top), (rows, *bs, *further, *chosen))

    is_followed = is_training((x, *inputs)) or (chosen and host.is_transformed())
    if not (is_followed or (packing.has_blocks and len(weights) > 1)):  # no kernel gates block scales
        return multiply(weights, inputs, epilogue)
    join: Callable[..., Tensor] = _StraightThrough.apply
    products: dict[Expr, Tensor] = {
        node: join((multiply((each,), (), ""), each, groups, top), x)
        for node, each in zip((ACC, UP), weights, strict=False)
    }
    plain = gemm_of(op=op, epilogue=epilogue, b_count=len(weights), top=top)
    given = zip(plain.signature.slots, (x, *(each.words for each in weights), *inputs, *chosen), strict=False)
    with torch._C._DisableAutocast():
        return plain.fallback.finish(products, dict(given), ())[0]


@functools.cache
def _gemm(packing: Packing, dtype: torch.dtype, op: str, epilogue: str, b_count: int, top: int) -> Gemm:
    return gemm_of(op=op, b_count=b_count, top=top, **keywords_for(packing, dtypes.parse(dtype), epilogue))


class _StraightThrough(torch.autograd.Function):
    """Joins a product that has been computed to its rows, whose gradient is as if they were not rounded."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Tensor, Encoded, Tensor | None, int], x: Tensor) -> Tensor:
        y, ctx.weight, groups, ctx.top = done
        ctx.save_for_backward(groups)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        (groups,), grad, plain = ctx.saved_tensors, grad.contiguous(), ctx.weight.dequantize(grad.dtype)
        if groups is None:
            return None, call(gemm_of(), (grad, plain))
        return None, gradient.of_grouped_a(ctx.top, grad, plain, groups, call)
