"""experts: a whole layer, as two routed GEMMs and a sum.

Between them there is a row for each choice of each token, in the order of the router's indices. So nothing is
sorted or copied outside the kernels, and no sum's order depends on the routing.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autogemm import settings
from autogemm.epilogue import ACC, ACTIVATIONS, UP, Epilogue, Input, call
from autogemm.errors import InputError
from autogemm.ops import checks, products
from autogemm.ops.overrides import hand_over, is_proxy
from autogemm.ops.products import How
from autogemm.ops.quantized import QuantizedWeight
from autogemm.ops.routing import autocast, is_ours, needs_grad
from autogemm.problem.formats import SLAB_ROWS
from autogemm.runtime import groups
from autogemm.runtime.evaluate import evaluate

GATINGS = (*ACTIVATIONS, "gpt_oss")
_GPT_OSS_LIMIT, _GPT_OSS_SLOPE = 7, 1.702


class Projection(NamedTuple):
    """One matrix for each expert, as a routed GEMM takes them."""

    b: Tensor  # (experts, K, N), or packed words
    row_scales: Tensor | None
    how: How | None
    bias: Tensor | None

    def __call__(self, x: Tensor, chosen: Tensor, top: int) -> Tensor:
        """With gradients."""
        y = products.grouped(x, self.b, self.row_scales, chosen, top, self.how)
        return y if self.bias is None else y + groups.for_each_row(self.bias, chosen)

    def tensors(self, *inputs: Tensor) -> list[Tensor]:
        return [x for x in (self.b, self.bias, *inputs, self.row_scales) if x is not None]

    def halves(self) -> list[Tensor] | None:
        """The tensors of a gated GEMM. Packed rows part only between slabs."""
        if self.row_scales is not None and self.row_scales.shape[1] % (2 * SLAB_ROWS):
            return None
        return [half for x in self.tensors() for half in x.chunk(2, 1 if self.how else -1)]


def experts(
    x: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    indices: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """For each token, the sum over its chosen experts of `weight * down(activation(gate(x)) * up(x))`.

    x is (T, H); gate_up is (E, 2I, H), gate first; down is (E, H, I); indices and weights are (T, top).
    The biases are (E, 2I) and (E, H). An index outside 0 to E - 1 chooses no expert, and adds nothing.
    activation: "silu", "gelu", "gelu_tanh", "relu", or "gpt_oss" for that model's clamped gating.
    """
    if is_proxy(x):
        options = {"activation": activation, "gate_up_bias": gate_up_bias, "down_bias": down_bias}
        return hand_over(experts, x, gate_up, down, indices, weights, **options)
    if activation not in GATINGS:
        raise InputError(f"activation must be one of {', '.join(GATINGS)}, not {activation!r}")
    x, gate_up, down, gate_up_bias, down_bias = autocast((x, gate_up, down, gate_up_bias, down_bias))
    first, second = projection(x, "gate_up", gate_up, gate_up_bias), projection(x, "down", down, down_bias)
    checks.tensors(x=x, indices=indices, weights=weights)
    (count, hidden, inner) = down.shape
    if x.dim() != 2 or x.shape[1] != hidden or gate_up.shape != (count, 2 * inner, hidden):
        shapes = ", ".join(map(checks.shape_of, (x, gate_up, down)))
        raise InputError(f"x, gate_up and down are {shapes}; they must be (T, H), (E, 2I, H) and (E, H, I)")
    if (
        indices.dim() != 2
        or indices.shape != weights.shape
        or indices.shape[0] != x.shape[0]
        or not indices.shape[1]
    ):
        raise InputError(
            f"indices are {checks.shape_of(indices)} and weights {checks.shape_of(weights)}; "
            f"both must be ({x.shape[0]}, top)"
        )
    if indices.dtype not in (torch.int32, torch.int64) or not weights.is_floating_point():
        raise InputError(
            f"indices must be int32 or int64 and weights floats, not {indices.dtype} and {weights.dtype}"
        )
    return _layer(x, indices, weights, activation, *first, *second)


def projection(x: Tensor, name: str, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> Projection:
    """For (experts, N, K). The row scales are still as a QuantizedWeight holds them."""
    checks.tensors(x=x, **{name: weight.words if isinstance(weight, QuantizedWeight) else weight})
    checks.same_dtype(x=x, **{name: weight})  # type: ignore[arg-type]
    if len(weight.shape) != 3:
        raise InputError(f"{name} is {checks.shape_of(weight)}, and must have a matrix for each expert")
    if bias is not None:
        checks.tensors(x=x, bias=bias)
        checks.same_dtype(x=x, bias=bias)
        if bias.shape != weight.shape[:2]:
            raise InputError(f"{name}_bias is {checks.shape_of(bias)}, and must be {tuple(weight.shape[:2])}")
    if isinstance(weight, QuantizedWeight):
        return Projection(weight.words, weight.row_scales, weight.how, bias)
    return Projection(weight.mT, None, None, bias)


@products.whole
def _layer(x: Tensor, indices: Tensor, weights: Tensor, activation: str, *fields: Any) -> Tensor:
    first, second = _projections(fields)
    chosen, top, halves = _flat(indices), int(indices.shape[1]), first.halves()
    if halves is None or needs_grad((x, *first.tensors())):
        gate, up = first(x, chosen, top).chunk(2, 1)
        (hidden,) = evaluate(_gating(activation, False), {ACC: gate, UP: up}, (), ())
    else:
        epilogue = _text(_gating(activation, first.bias is not None))
        hidden = products.run(
            (x, *halves, chosen), op="grouped_mm", epilogue=epilogue, b_count=2, top=top, how=first.how
        )
    return _combined(hidden, second, chosen, weights)


@products.whole
def project(x: Tensor, indices: Tensor, *fields: Any) -> Tensor:
    """The first half of a layer whose gating is its own: a row for each choice of each token."""
    return _projections(fields)[0](x, _flat(indices), int(indices.shape[1]))


@products.whole
def combine(hidden: Tensor, indices: Tensor, weights: Tensor, *fields: Any) -> Tensor:
    """The second half."""
    return _combined(hidden, _projections(fields)[0], _flat(indices), weights)


def _combined(hidden: Tensor, down: Projection, chosen: Tensor, weights: Tensor) -> Tensor:
    column = weights.reshape(-1, 1)
    if needs_grad((hidden, column, *down.tensors())):
        routed = groups.is_routed(chosen, down.b.shape[0])
        rows = (down(hidden, chosen, 1) * column.where(routed, 0)).to(hidden.dtype)
    else:
        epilogue = "acc * col0" if down.bias is None else "(acc + row0) * col1"
        rows = products.run(
            (hidden, *down.tensors(column), chosen), op="grouped_mm", epilogue=epilogue, top=1, how=down.how
        )
    each: Tensor = rows.unflatten(0, weights.shape)
    if settings.batch_invariant():  # torch chooses the order of a sum by the number of tokens
        return functools.reduce(torch.add, each.unbind(1)[1:], each[:, 0].float()).to(rows.dtype)
    return each.sum(1, dtype=rows.dtype)


def _projections(fields: tuple[Any, ...]) -> list[Projection]:
    each = (Projection(*fields[start : start + 4]) for start in range(0, len(fields), 4))
    return [
        x if x.row_scales is None else x._replace(row_scales=x.row_scales.view(torch.float32)) for x in each
    ]


def _flat(indices: Tensor) -> Tensor:
    """In int32. The low half of an int64 is read in place, which saves a launch."""
    flat = indices.reshape(-1)
    is_readable = flat.dtype == torch.int64 and is_ours((flat,)) and flat.stride() == (1,)
    return flat.view(torch.int32)[::2] if is_readable else flat.int()


@functools.cache
def _gating(activation: str, has_bias: bool) -> Epilogue:
    gate, up = (ACC + Input("row", 0), UP + Input("row", 1)) if has_bias else (ACC, UP)
    if activation != "gpt_oss":
        return Epilogue((call(activation, gate) * up,))
    gate = call("minimum", gate, _GPT_OSS_LIMIT)
    return Epilogue(
        (
            gate
            * call("sigmoid", gate * _GPT_OSS_SLOPE)
            * (call("clamp", up, -_GPT_OSS_LIMIT, _GPT_OSS_LIMIT) + 1),
        )
    )


_text = functools.cache(str)
