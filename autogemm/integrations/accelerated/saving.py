"""`save_pretrained` for a model with quantized weights of ours.

`from_pretrained` knows nothing of the packed form, and would start those layers at random. So it is given
the plain weights that they stand for.
"""

from typing import Any

from torch import Tensor, nn

from autogemm.errors import InputError
from autogemm.integrations.accelerated import layers, quantizing
from autogemm.ops import QuantizedWeight


class Dequantizing(layers.Mixin):
    def save_pretrained(
        self: Any, *args: Any, state_dict: dict[str, Tensor] | None = None, **kwargs: Any
    ) -> Any:
        save = super().save_pretrained  # type: ignore[misc]
        if getattr(self, "_hf_peft_config_loaded", False):  # only the adapters are saved
            return save(*args, state_dict=state_dict, **kwargs)
        if any(map(quantizing.is_foreign, self.modules())):
            raise InputError(
                "save_pretrained has no format for both our quantized weights and another library's; "
                "save the state_dict instead"
            )
        state = dict(self.state_dict() if state_dict is None else state_dict)
        for name, module in self.named_modules(remove_duplicate=False):
            if isinstance(module, QuantizedWeight) and f"{name}.header" in state:
                plain = QuantizedWeight.from_state_dict(state, f"{name}.").dequantize()
                is_transposed = quantizing.is_transposed(self.get_submodule(name.rpartition(".")[0]))
                state[name] = (plain.mT if is_transposed else plain).contiguous().cpu()
                for part in module.state_dict():
                    del state[f"{name}.{part}"]
        # These describe a checkpoint's tensors, which the model no longer has.
        vars(self).pop("hf_quantizer", None)
        vars(self.config).pop("quantization_config", None)
        return save(*args, state_dict=state, **kwargs)


def prepare(model: nn.Module) -> None:
    for module in model.modules():
        is_transformers = any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
        if is_transformers and any(isinstance(part, QuantizedWeight) for part in module.modules()):
            layers.become(module, Dequantizing)
