"""transformers' `experts_implementation="autogemm"`."""

from typing import Any

from torch import Tensor
from transformers.integrations import moe

from autogemm.integrations import activations
from autogemm.ops import QuantizedWeight, experts, mixture
from autogemm.ops.routing import autocast


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The arguments have transformers' names, since a model may pass them by keyword."""
    names = weight_names(module)
    first, second = getattr(module, names[0]), getattr(module, names[1])
    if _is_foreign(first) or _is_foreign(second):
        theirs: Tensor = moe.grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
        return theirs
    if module.is_transposed and isinstance(first, Tensor):
        first, second = first.mT, second.mT
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
    x = hidden_states.to(first.dtype)
    if activation := _fused_activation(module):
        y = experts(
            x,
            first,
            second,
            top_k_index,
            top_k_weights,
            activation=activation,
            gate_up_bias=biases[0],
            down_bias=biases[1],
        )
    else:
        x, first, second, *biases = autocast((x, first, second, *biases))
        rows = mixture.project(x, top_k_index, *mixture.projection(x, names[0], first, biases[0]))
        hidden = (module._apply_gate(rows) if module.has_gate else module.act_fn(rows)).to(x.dtype)
        down = mixture.projection(x, names[1], second, biases[1])
        y = mixture.combine(hidden, top_k_index, top_k_weights, *down)
    return y.to(hidden_states.dtype)


def _is_foreign(weight: Tensor | QuantizedWeight) -> bool:
    """Whether only its own library can multiply by it, as by torchao's or a sharded one."""
    return hasattr(type(weight), "__tensor_flatten__")


def _fused_activation(module: Any) -> str | None:
    is_usual = module.has_gate and type(module)._apply_gate is moe._default_apply_gate
    return activations.name_of(module.act_fn) if is_usual else None
