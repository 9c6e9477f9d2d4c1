"""transformers' `experts_implementation="autogemm"`."""

import inspect
from typing import Any

from torch import Tensor
from transformers.integrations import moe as theirs

from autogemm.integrations import activations
from autogemm.ops import PackedTensor, experts, grouped, moe
from autogemm.ops.eligibility import autocast

_KNOWN = ("experts_class", "experts_interface", "is_concatenated", "is_transposed", "has_bias", "has_gate")
# What else this version of transformers lets experts declare, each with its default.
_UNKNOWN = tuple(
    (name, parameter.default)
    for name, parameter in inspect.signature(theirs.use_experts_implementation).parameters.items()
    if name not in _KNOWN
)


def unknown_option(module: Any) -> str | None:
    """An option that these experts declare and that we do not implement, such as a norm after `down`."""
    for name, default in _UNKNOWN:
        if getattr(module, name, default) != default:
            return name
    return None


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The arguments have transformers' names, since a model may pass them by keyword."""
    names = weight_names(module)
    first, second = getattr(module, names[0]), getattr(module, names[1])
    if _is_foreign(first) or _is_foreign(second) or unknown_option(module):
        y: Tensor = theirs.grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
        return y
    if module.is_transposed:
        first, second = first.mT, second.mT
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
    x = hidden_states.to(first.dtype)
    if activation := _fused_activation(module):
        options = {"activation": activation, "gate_up_bias": biases[0], "down_bias": biases[1]}
        y = experts(x, first, second, top_k_index, top_k_weights, **options)  # type: ignore[arg-type]
    else:
        x, first, second, *biases = autocast((x, first, second, *biases))
        chosen = moe.chosen_experts(top_k_index, first.shape[0])
        rows = grouped.product(x, first, chosen, biases[0], top=top_k_index.shape[1])
        hidden = (module._apply_gate(rows) if module.has_gate else module.act_fn(rows)).to(x.dtype)
        y = moe.combine(hidden, second, biases[1], chosen, top_k_weights)
    return y.to(hidden_states.dtype)


def _is_foreign(weight: Tensor) -> bool:
    """Whether only its own library can multiply by it, as by torchao's or a sharded one."""
    return hasattr(type(weight), "__tensor_flatten__") and not isinstance(weight, PackedTensor)


def _fused_activation(module: Any) -> str | None:
    is_usual = module.has_gate and type(module)._apply_gate is theirs._default_apply_gate
    return activations.name_of(module.act_fn) if is_usual else None
