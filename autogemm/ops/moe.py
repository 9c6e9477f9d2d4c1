"""experts: a whole layer, as two routed GEMMs and a sum.

Between them there is a row for each choice of each token, in the order of the router's indices. So nothing is
sorted or copied outside the kernels, and no sum's order depends on the routing.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from autogemm import settings
from autogemm.epilogue import ACC, ACTIVATIONS, UP, Epilogue, Input, call
from autogemm.errors import InputError
from autogemm.ops import checks, operator
from autogemm.ops.eligibility import autocast, is_ours
from autogemm.ops.gemms import gemm_of
from autogemm.ops.operator import opaque_to_dynamo
from autogemm.ops.overrides import hand_over, is_proxy
from autogemm.ops.quantized import PackedTensor, Weight, as_tensor, stacked
from autogemm.problem.formats import SLAB_ROWS
from autogemm.runtime.evaluate import evaluate

GATINGS = (*ACTIVATIONS, "gpt_oss")
_GPT_OSS_LIMIT, _GPT_OSS_SLOPE = 7, 1.702


def experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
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
    gate_up, down = as_tensor(x, "gate_up", gate_up), as_tensor(x, "down", down)
    x, gate_up, down, gate_up_bias, down_bias = autocast((x, gate_up, down, gate_up_bias, down_bias))
    _check_projection(x, "gate_up", gate_up, gate_up_bias)
    _check_projection(x, "down", down, down_bias)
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
    return _layer(x, gate_up, down, indices, weights, activation, gate_up_bias, down_bias)


def _check_projection(x: Tensor, name: str, weight: Any, bias: Tensor | None) -> None:
    checks.tensors(x=x, **{name: weight})
    checks.same_dtype(x=x, **{name: weight})
    if weight.dim() != 3:
        raise InputError(f"{name} is {checks.shape_of(weight)}, and must have a matrix for each expert")
    if bias is not None:
        checks.tensors(x=x, bias=bias)
        checks.same_dtype(x=x, bias=bias)
        if bias.shape != weight.shape[:2]:
            raise InputError(f"{name}_bias is {checks.shape_of(bias)}, and must be {tuple(weight.shape[:2])}")


@opaque_to_dynamo
def _layer(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    indices: Tensor,
    weights: Tensor,
    activation: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> Tensor:
    chosen, top = chosen_experts(indices, down.shape[0]), int(indices.shape[1])
    b, row_scales, keywords = _operands(x, gate_up)
    tensors = (b, *_present(gate_up_bias), *row_scales)
    can_halve = (
        not row_scales or gate_up.shape[1] % (2 * SLAB_ROWS) == 0
    )  # packed rows part only between slabs
    if can_halve and not operator.is_training((x, *tensors)):
        epilogue = _text(_gating(activation, gate_up_bias is not None))
        halves = (half for each in tensors for half in each.chunk(2, 1 if row_scales else -1))
        gemm = gemm_of(op="grouped_mm", epilogue=epilogue, b_count=2, top=top, **keywords)
        hidden = operator.call(gemm, (x, *halves, chosen))
    else:  # one GEMM for both halves, which also makes one of each gradient
        gate, up = project(x, gate_up, gate_up_bias, chosen, top).chunk(2, 1)
        (hidden,) = evaluate(_gating(activation, False), {ACC: gate, UP: up}, (), ())
    return combine(hidden, down, down_bias, chosen, weights)


@opaque_to_dynamo
def chosen_experts(indices: Tensor, count: int) -> Tensor:
    """The indices in one row of int32. Once an int64 is clamped, its low half can be read in place."""
    flat = indices.reshape(-1)
    if flat.dtype == torch.int32:
        return flat
    clamped = flat.clamp(-1, count)
    return clamped.view(torch.int32)[::2] if is_ours((flat,)) and clamped.stride() == (1,) else clamped.int()


@opaque_to_dynamo
def project(x: Tensor, weight: Tensor, bias: Tensor | None, chosen: Tensor, top: int) -> Tensor:
    """The first half of a layer, before any gating: a row for each choice of each token."""
    top, (b, row_scales, keywords) = int(top), _operands(x, weight)
    gemm = gemm_of(op="grouped_mm", epilogue="" if bias is None else "acc + row0", top=top, **keywords)
    return operator.call(gemm, (x, b, *_present(bias), *row_scales, chosen))


@opaque_to_dynamo
def combine(hidden: Tensor, down: Tensor, bias: Tensor | None, chosen: Tensor, weights: Tensor) -> Tensor:
    """The second half: each row's product, weighted, and summed for each token."""
    b, row_scales, keywords = _operands(hidden, down)
    epilogue = "acc * col0" if bias is None else "(acc + row0) * col1"
    gemm = gemm_of(op="grouped_mm", epilogue=epilogue, top=1, **keywords)
    rows = operator.call(gemm, (hidden, b, *_present(bias), weights.reshape(-1, 1), *row_scales, chosen))
    each: Tensor = rows.unflatten(0, weights.shape)
    if settings.batch_invariant():  # torch chooses the order of a sum by the number of tokens
        return functools.reduce(torch.add, each.unbind(1)[1:], each[:, 0].float()).to(rows.dtype)
    return each.sum(1, dtype=rows.dtype)


def _operands(x: Tensor, weight: Tensor) -> tuple[Tensor, tuple[Tensor, ...], dict[str, Any]]:
    """Of (experts, N, K): the B, any row scales, and the keywords of their signature."""
    return stacked(x, weight, False) if isinstance(weight, PackedTensor) else (weight.mT, (), {})


def _present(tensor: Tensor | None) -> tuple[Tensor, ...]:
    return () if tensor is None else (tensor,)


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
