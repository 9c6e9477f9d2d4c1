"""PEFT's LoRA layers. PEFT writes an adapter's product, scales it and adds it, in three passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from autogemm.integrations.accelerated import layers
from autogemm.integrations.accelerated.layers import is_watched
from autogemm.ops import PackedTensor, checks
from autogemm.ops.eligibility import PLAIN, is_ours
from autogemm.ops.shortcut import as_rows
from autogemm.runtime import stock

# All that PEFT's forward reads, from 0.17 on. One that reads more may do something that ours would leave out.
_KNOWN = {
    *("_check_forward_args", "_mixed_batch_forward", "VARIANT_KWARG_KEYS", "pop", "keys"),
    *("disable_adapters", "merged", "unmerge", "active_adapters", "lora_variant", "forward"),
    *("base_layer", "lora_A", "lora_B", "lora_dropout", "scaling"),
    *("_cast_input_dtype", "weight", "dtype", "to"),
}
_unsafe_view: Callable[..., Tensor] = torch.ops.aten._unsafe_view.default


class Adapted(layers.Mixin):
    """The adapter's second GEMM adds into the base layer's output, unless something could tell."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_plain = not (args or kwargs or is_compiling())
        if is_plain and super().forward.__func__ is type(self)._their_forward:  # type: ignore[attr-defined]
            y = _adapt(self, x)
            if y is not None:
                return y
        return super().forward(x, *args, **kwargs)


def fuse(module: nn.Module) -> bool:
    """Tells whether it is a LoRA layer over one of ours, and so is `Adapted` now."""
    if (
        layers.forward_name(module) == "peft.tuners.lora.layer.Linear.forward"
        and _KNOWN.issuperset(type(module).forward.__code__.co_names)
        and isinstance(module.base_layer, layers.Linear)
        and not layers.has_replaced_forward(module)
    ):
        layers.become(module, Adapted)
    return isinstance(module, Adapted)


def matrices(model: nn.Module) -> set[nn.Module]:
    """Those of any of PEFT's methods. They are too thin to gain, and are what is trained."""
    return {
        part
        for module in model.modules()
        for name in vars(module).get("adapter_layer_names")
        or getattr(type(module), "adapter_layer_names", ())
        if isinstance(holder := getattr(module, name, None), nn.Module)
        for part in holder.modules()
        if isinstance(part, nn.Linear)
    }


def _adapt(layer: Any, x: Tensor) -> Tensor | None:
    """None for all but one plain adapter that is at work."""
    children, active = layer._modules, layer.active_adapters
    if len(active) != 1 or layer.disable_adapters or layer.merged:
        return None
    (name,), base = active, children["base_layer"]
    down, up = _matrix(children["lora_A"], name), _matrix(children["lora_B"], name)
    if down is None or up is None or name in layer.lora_variant or not is_ours((x, down, up)):
        return None
    scale, dropout = layer.scaling[name], children["lora_dropout"]._modules[name]
    if (
        x.dim() < 2
        or x.dtype not in checks.FLOATS
        or isinstance(scale, Tensor)
        or not _makes_its_output(base)
    ):
        return None

    rows = as_rows(x)
    y: Tensor = base.forward(rows)
    if type(dropout) is not nn.Identity or is_watched(dropout):
        rows = as_rows(dropout(layer._cast_input_dtype(x, down.dtype)))
    elif x.dtype is not down.dtype and not torch.is_autocast_enabled(
        x.device.type
    ):  # which would cast it back
        rows = layer._cast_input_dtype(rows, down.dtype)
    hidden = stock.linear(rows, down)
    if hidden.dtype is y.dtype:
        y.addmm_(hidden, (up if up.dtype is y.dtype else up.to(y.dtype)).t(), alpha=scale)
    else:  # fp32 adapters on a 16-bit model
        y.add_(stock.linear(hidden, up), alpha=scale)
    return _unsafe_view(y, (*x.shape[:-1], y.shape[1]))  # FSDP2 and checkpoints refuse writes to a true view


def _matrix(holder: nn.Module, name: str) -> Tensor | None:
    """The weight of an adapter's layer, if a call of it would only multiply by that."""
    layer = holder._modules.get(name)
    is_bare = type(layer) is nn.Linear and not is_watched(layer) and layer._parameters.get("bias", 0) is None
    return layer._parameters.get("weight") if layer and is_bare else None


def _makes_its_output(base: nn.Module) -> bool:
    """Whether nothing else sees its input's shape, or keeps what it returns."""
    if not isinstance(base, layers.Linear) or is_watched(base):
        return False
    weight = base._parameters.get("weight")
    return type(weight) in PLAIN or isinstance(weight, PackedTensor)
