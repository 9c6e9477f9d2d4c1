"""Saving a model with packed weights.

Its state_dict has the plain model's keys, and a packed weight gives its plain values to whoever writes it.
Only a model from a quantized checkpoint needs more, since its config describes that checkpoint's tensors.
"""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from autogemm.errors import InputError
from autogemm.integrations.accelerated import adopting, layers
from autogemm.ops import PackedTensor
from autogemm.ops.quantized import stored

_LOADERS = ("auto_round", "auto_round_extension", "auto_gptq", "gptqmodel", "awq")


def packed_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """A model's state_dict, with each packed weight as plain tensors that keep it packed, for safetensors.

    `load_state_dict` takes it, on a model that was accelerated in the same way.
    """
    state: dict[str, Tensor] = {}
    for key, value in model.state_dict().items():
        state |= stored.write(value.encoded, f"{key}.") if isinstance(value, PackedTensor) else {key: value}
    return state


class Dequantizing(layers.Mixin):
    """A model from a quantized checkpoint, whose layers we repack."""

    def __init_subclass__(cls) -> None:
        """The method keeps the model's own signature, since diffusers passes only the keywords in it."""

        @functools.wraps(super().save_pretrained)  # type: ignore[misc]
        def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
            saves_adapters = getattr(self, "_hf_peft_config_loaded", False)
            if not saves_adapters and any(map(adopting.was_changed, self.modules())):
                _declare_plain(self)
            return super().save_pretrained(*args, **kwargs)  # type: ignore[misc]

        cls.save_pretrained = save_pretrained  # type: ignore[attr-defined]


def _declare_plain(model: Any) -> None:
    if any(map(adopting.is_foreign, model.modules())):
        raise InputError(
            "save_pretrained has no format for both our weights and another library's; "
            "save the state_dict instead"
        )
    if vars(model).pop("hf_quantizer", None):  # transformers would also undo how that read the tensors
        vars(model).pop("_weight_conversions", None)
    if isinstance(config := model.config, Mapping):  # diffusers' is frozen
        kept = {name: value for name, value in config.items() if name != "quantization_config"}
        model._internal_dict = type(config)(kept)  # type: ignore[call-arg]
    else:
        _drop_quantization(config)


def _drop_quantization(config: Any) -> None:
    """transformers also looks for it in the configs of a model's parts."""
    vars(config).pop("quantization_config", None)
    for part in vars(config).values():
        if hasattr(part, "sub_configs"):
            _drop_quantization(part)


def prepare(model: nn.Module) -> set[nn.Module]:
    """Readies each model of a quantized checkpoint for saving, before any of its layers changes.

    Gives the modules whose checkpoint's own model is out of reach. That one would save them wrongly.
    """
    declaring = [x for x in model.modules() if _is_of_a_checkpoint(x)]
    owned = {part for owner in model.modules() if "hf_quantizer" in vars(owner) for part in owner.modules()}
    for module in model.modules():
        is_saver = all(hasattr(type(module), name) for name in ("save_pretrained", "dtype"))  # PEFT's is none
        if is_saver and any(map(adopting.is_quantized, module.modules())):
            layers.become(module, Dequantizing)
    return {part for module in declaring if module not in owned for part in module.modules()}


def _is_of_a_checkpoint(module: nn.Module) -> bool:
    """Whether its config declares a quantized checkpoint, or it is a quantized layer that was loaded so.

    A layer cannot see the config, but transformers marks what it loads. GPTQ's and AWQ's tensors are buffers,
    which lose their marks when they move, so there the layer's own counts. diffusers marks nothing, and its
    loader's layers are known by their package.
    """
    if not adopting.is_quantized(module):
        return bool(getattr(getattr(module, "config", None), "quantization_config", None))
    if type(module).__module__.partition(".")[0] in _LOADERS:
        return True
    weights: list[object] = [x for name, x in module.named_parameters(recurse=False) if name != "bias"]
    return any(hasattr(x, "_is_hf_initialized") for x in weights or [module])
