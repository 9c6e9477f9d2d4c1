"""Which of our epilogues' activations a model's own is."""

import torch.nn.functional as F
from torch import nn

_FUNCTIONS = ((F.silu, "silu"), (F.gelu, "gelu"), (F.relu, "relu"))
_CLASSES = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
}
_HOMES = ("torch.nn.modules.activation", "transformers.activations")


def name_of(activation: object) -> str | None:
    """Of a module or a function. torch.compile traces this."""
    kind = type(activation)
    if kind is nn.GELU:
        return "gelu" if getattr(activation, "approximate", None) == "none" else "gelu_tanh"
    if kind.__module__ in _HOMES:
        return _CLASSES.get(kind.__name__)
    for function, name in _FUNCTIONS:
        if activation is function:
            return name
    return None
