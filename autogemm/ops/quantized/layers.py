"""linear and gated_linear, on quantized weights."""

import functools
import math

import torch
from torch import Tensor

from autogemm.errors import InputError
from autogemm.ops import checks, composite, products
from autogemm.ops.affine import epilogue_of
from autogemm.ops.products import How
from autogemm.ops.quantized.weight import QuantizedWeight
from autogemm.ops.routing import autocast, is_ours, needs_grad


def linear(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> Tensor:
    if activation is not None:
        checks.activation(activation)
    x, bias = autocast((x, bias))
    check(x, "weight", weight, 2)
    shape = (*x.shape[:-1], weight.row_scales.shape[0])
    if bias is not None:
        checks.tensors(x=x, bias=bias)
        checks.same_dtype(x=x, bias=bias)
        checks.addend("bias", bias, shape)
    if residual is not None:
        checks.tensors(x=x, residual=residual)
        if checks.broadcast(shape, residual.shape) is None:
            checks.addend("residual", residual, shape)
    x = x if weight.order is None else x.index_select(-1, weight.order)
    return packed_linear(x, weight.words, weight.row_scales, weight.how, bias, activation, residual)


def gated_linear(
    x: Tensor, gate: Tensor | QuantizedWeight, up: Tensor | QuantizedWeight, activation: str
) -> Tensor:
    checks.activation(activation)
    if not (isinstance(gate, QuantizedWeight) and isinstance(up, QuantizedWeight)) or gate.shape != up.shape:
        raise InputError("gate and up must have one shape, and both be quantized or neither")
    if gate.how != up.how or gate.order is not None or up.order is not None:
        return linear(x, gate, None, activation, None) * linear(x, up, None, None, None)
    (x,) = autocast((x,))
    check(x, "gate", gate, 2)
    check(x, "up", up, 2)
    return _packed_gated(x, gate.words, up.words, gate.row_scales, up.row_scales, gate.how, activation)


def check(x: Tensor, name: str, weight: QuantizedWeight, dims: int) -> None:
    checks.tensors(x=x, **{name: weight.words})
    if x.dtype != weight.dtype:
        raise InputError(
            f"x is {x.dtype}, but {name} is packed for {weight.dtype}; cast x, or call .to() on {name}"
        )
    if not x.dim() or x.shape[-1] != weight.k or weight.words.dim() != dims:
        wanted = "(N, K)" if dims == 2 else "(groups, N, K)"
        raise InputError(
            f"x is {checks.shape_of(x)} and {name} is {checks.shape_of(weight)}; "
            f"they must be (..., K) and {wanted}"
        )


@products.whole
def packed_linear(
    x: Tensor,
    words: Tensor,
    row_scales: Tensor,
    how: How,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    """A tracer sees the bare product, which the backend can then fuse with more than these."""
    scales, addends = row_scales.view(torch.float32), [each for each in (bias, residual) if each is not None]
    shape = (*x.shape[:-1], scales.shape[0])
    fits = bias is None or bias.shape == shape[-1:]
    fits = fits and (residual is None or (residual.shape, residual.dtype) == (shape, x.dtype))
    if is_ours((x, *addends)) and fits and not needs_grad((x, *addends)):
        epilogue = _epilogue(bias is not None, activation, residual is not None)
        return products.run((x, words, *addends, scales), epilogue=epilogue, how=how)
    y = _product(x, words, scales, how)
    y = y if bias is None else y + bias
    y = composite.ACTIVATIONS[activation](y) if activation else y
    return y if residual is None else composite.add_residual(y, residual)


@products.whole
def _packed_gated(
    x: Tensor, gate: Tensor, up: Tensor, of_gate: Tensor, of_up: Tensor, how: How, activation: str
) -> Tensor:
    scales = of_gate.view(torch.float32), of_up.view(torch.float32)
    if is_ours((x,)) and not needs_grad((x,)):
        return products.run((x, gate, up, *scales), epilogue=f"{activation}(acc) * up", b_count=2, how=how)
    return composite.ACTIVATIONS[activation](_product(x, gate, scales[0], how)) * _product(
        x, up, scales[1], how
    )


def _product(x: Tensor, words: Tensor, row_scales: Tensor, how: How) -> Tensor:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y: Tensor = products.Packed.apply(rows, words, row_scales, how)  # type: ignore[no-untyped-call]
    return y.view(*x.shape[:-1], y.shape[1])


@functools.cache
def _epilogue(has_bias: bool, activation: str | None, has_residual: bool) -> str:
    return epilogue_of(
        "row" if has_bias else None, False, activation, "full" if has_residual else None, False
    )
