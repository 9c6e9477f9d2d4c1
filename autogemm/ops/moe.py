"""experts: a whole layer, as two routed GEMMs and a sum.

Between them there is a row for each choice of each token, in the order of the router's indices. So nothing is
sorted or copied outside the kernels, and no sum's order depends on the routing.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from autogemm import settings
from autogemm.epilogue import ACC, ACTIVATIONS, UP, parse
from autogemm.errors import InputError
from autogemm.ops import checks, grouped
from autogemm.ops.eligibility import autocast, hand_over, is_ours, is_proxy
from autogemm.ops.operator import is_training, opaque_to_dynamo
from autogemm.ops.quantized import PackedTensor, Weight, as_tensor
from autogemm.problem.formats import SLAB_ROWS
from autogemm.runtime.evaluate import evaluate
from autogemm.runtime.host import needs_grad

_GATINGS = {
    **{name: f"{name}({{gate}}) * {{up}}" for name in ACTIVATIONS},
    "gpt_oss": "minimum({gate}, 7) * sigmoid(minimum({gate}, 7) * 1.702) * (clamp({up}, -7, 7) + 1)",
}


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
    if activation not in tuple(_GATINGS):
        raise InputError(f"activation must be one of {', '.join(_GATINGS)}, not {activation!r}")
    gate_up, down = as_tensor(x, "gate_up", gate_up), as_tensor(x, "down", down)
    x, gate_up, down, gate_up_bias, down_bias = autocast((x, gate_up, down, gate_up_bias, down_bias))
    _check_projection(x, "gate_up", gate_up, gate_up_bias)
    _check_projection(x, "down", down, down_bias)
    checks.tensors(x=x, indices=indices, weights=weights)
    (count, hidden, inner) = down.shape
    if x.dim() != 2 or x.shape[1] != hidden or gate_up.shape != (count, 2 * inner, hidden):
        shapes = ", ".join(map(checks.shape_of, (x, gate_up, down)))
        raise InputError(f"x, gate_up and down are {shapes}; they must be (T, H), (E, 2I, H) and (E, H, I)")
    if indices.shape != weights.shape or indices.shape[:-1] != x.shape[:1] or not indices.shape[1]:
        raise InputError(
            f"indices are {checks.shape_of(indices)} and weights {checks.shape_of(weights)}; "
            f"both must be ({x.shape[0]}, top)"
        )
    if indices.dtype not in (torch.int32, torch.int64) or not weights.is_floating_point():
        raise InputError(
            f"indices must be int32 or int64 and weights floats, not {indices.dtype} and {weights.dtype}"
        )
    chosen = chosen_experts(indices, count)
    hidden_rows = gated(x, gate_up, gate_up_bias, chosen, indices.shape[1], activation)
    return combine(hidden_rows, down, down_bias, chosen, weights)


def _check_projection(x: Tensor, name: str, weight: Any, bias: Tensor | None) -> None:
    checks.alike(x=x, **{name: weight})
    if weight.dim() != 3:
        raise InputError(f"{name} is {checks.shape_of(weight)}, and must have a matrix for each expert")
    checks.bias_of_groups(x, f"{name}_bias", bias, weight.shape[0], weight.shape[1])


@opaque_to_dynamo
def gated(x: Tensor, weight: Tensor, bias: Tensor | None, chosen: Tensor, top: int, gating: str) -> Tensor:
    """The first half of a layer: a row for each choice of each token. Packed rows part only between slabs."""
    can_halve = not isinstance(weight, PackedTensor) or (
        weight.shape[1] % (2 * SLAB_ROWS) == 0 and not weight.encoded.packing.has_blocks
    )
    if not can_halve or is_training((x,)) or needs_grad((weight,) if bias is None else (weight, bias)):
        # One GEMM for both halves, which also makes one of each gradient.
        gate, up = grouped.product(x, weight, chosen, bias, top=top).chunk(2, 1)
        return evaluate(parse(_epilogue(gating, False)), {ACC: gate, UP: up}, (), ())[0]
    epilogue = _epilogue(gating, bias is not None)
    return grouped.product(x, weight, chosen, bias, epilogue=epilogue, top=top, is_gated=True)


@opaque_to_dynamo
def chosen_experts(indices: Tensor, count: int) -> Tensor:
    """The indices in one row of int32. Once an int64 is clamped, its low half can be read in place."""
    flat = indices.reshape(-1)
    if flat.dtype == torch.int32:
        return flat
    clamped = flat.clamp(-1, count)
    return clamped.view(torch.int32)[::2] if is_ours((flat,)) and clamped.stride() == (1,) else clamped.int()


@opaque_to_dynamo
def combine(hidden: Tensor, down: Tensor, bias: Tensor | None, chosen: Tensor, weights: Tensor) -> Tensor:
    """The second half: each row's product times its weight, and their sum for each token."""
    epilogue = "acc * col0" if bias is None else "(acc + row0) * col1"
    rows = grouped.product(hidden, down, chosen, bias, weights.reshape(-1, 1), epilogue=epilogue, top=1)
    each: Tensor = rows.unflatten(0, weights.shape)
    if settings.batch_invariant():  # torch chooses the order of a sum by the number of tokens
        return functools.reduce(torch.add, each.unbind(1)[1:], each[:, 0].float()).to(each.dtype)
    return each.sum(1, dtype=each.dtype)


@functools.cache
def _epilogue(gating: str, has_bias: bool) -> str:
    gate, up = ("(acc + row0)", "(up + row1)") if has_bias else ("acc", "up")
    return str(parse(_GATINGS[gating].format(gate=gate, up=up)))
