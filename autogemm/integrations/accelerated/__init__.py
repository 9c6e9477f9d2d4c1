"""`accelerate`: tuned kernels under a model's layers, with no compiler.

layers      what the modules become
gating      finds the gated MLPs
adapters    fuses PEFT's LoRA layers
quantizing  rounds plain weights to a format
adopting    repacks those that another library has quantized
saving      what a model with packed weights needs to be saved
"""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from autogemm.errors import InputError
from autogemm.integrations.accelerated import adapters, adopting, gating, layers, quantizing, saving
from autogemm.log import logger
from autogemm.ops import QuantizedWeight
from autogemm.problem.formats import Packing


@dataclass(frozen=True)
class Report:
    """By the modules' names. It prints as a table."""

    changed: dict[str, str] = field(default_factory=dict)  # what each now is
    left: dict[str, str] = field(default_factory=dict)  # why each is left alone, or left unquantized

    def __repr__(self) -> str:
        names = defaultdict(list)
        for prefix, fates in (("", self.changed), ("left ", self.left)):
            for name, fate in fates.items():
                names[prefix + fate].append(name or "the model")
        rows = [
            f"{len(each):5}  {fate} ({each[0]}{', ...' * (len(each) > 1)})" for fate, each in names.items()
        ]
        return "\n".join(rows) or "the model has no linear layers"


def accelerate(model: nn.Module, *, weights: str | None = None, activations: str | None = None) -> Report:
    """Puts tuned kernels under a model's linear layers, gated MLPs, LoRA layers and experts, in place.

    weights:     a format of `quantize`, such as "int4", to quantize the layers too. Those that a checkpoint
                 has already quantized keep their own values, and the activations that it declares.
    activations: "e4m3" or "int8", to which the layers that `weights` quantizes round their rows.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    if weights is None and activations is not None:
        raise InputError(f"activations needs a format for the weights too, as in weights={activations!r}")
    usual = None if weights is None else Packing.of(weights, activations=activations)
    quantizer = usual and quantizing.Quantizer(model, usual)
    report, of_adapters, unsaveable = Report(), adapters.matrices(model), saving.prepare(model)
    dtype = adopting.dtype_of(model)
    try:
        for name, module in list(model.named_modules()):
            try:
                if module in of_adapters:
                    raise InputError("it is an adapter's")
                if module in unsaveable and adopting.is_quantized(module):
                    raise InputError(
                        "it is part of a quantized checkpoint; accelerate the whole model, before adapters"
                    )
                _take(module, dtype)
            except InputError as error:
                report.left[name] = f"alone: {error}"
                continue
            if isinstance(module, layers.Layer):
                try:
                    if quantizer:
                        quantizer.quantize(name, module)
                except InputError as error:
                    report.left[name] = f"unquantized: {error}"
                report.changed[name] = module.describe()
    finally:
        adopting.settle(model)
    for name, module in model.named_modules():
        if plan := _gate(module):
            report.changed[name] = f"gated MLP, {plan.activation}"
        elif adapters.fuse(module):
            report.changed[name] = "LoRA layer"
    logger().info("accelerate:\n%r", report)
    return report


def _gate(module: nn.Module) -> gating.Plan | None:
    """Fuses a module that is a gated MLP."""
    is_open = not (isinstance(module, layers.Gated) or layers.has_replaced_forward(module))
    if is_open and (plan := gating.find(module, type(module), layers.Linear)):
        vars(module)[layers.PLAN] = plan
        layers.become(module, layers.Gated)
    return vars(module).get(layers.PLAN)


def _take(module: nn.Module, dtype: torch.dtype | None) -> None:
    """Makes it a layer of ours, if it has a GEMM. For one that has but cannot be, the error says why."""
    if adopting.is_quantized(module):
        return adopting.adopt(module, dtype)
    if isinstance(module, layers.Layer):
        return None
    mixin = _mixin_for(module)
    if mixin is None:
        if _has_matrix(module):
            raise InputError(f"{type(module).__name__} uses its weights in its own way")
        return None
    if parametrize.is_parametrized(module):
        raise InputError("its weight is parametrized")
    if layers.has_replaced_forward(module):
        raise InputError("its forward has been replaced")
    for weight in module.parameters(recurse=False):
        if not weight.is_floating_point() or weight.element_size() not in (2, 4):
            raise InputError(f"no kernel takes a weight of {weight.dtype}")
    return layers.become(module, mixin)


def _mixin_for(module: nn.Module) -> type[nn.Module] | None:
    forward = getattr(type(module), "forward", None)
    if forward is nn.Linear.forward:
        return layers.Linear
    if layers.forward_name(module) == "transformers.pytorch_utils.Conv1D.forward":
        return layers.Transposed
    if getattr(forward, "__globals__", {}).get("__name__") != "transformers.integrations.moe":
        return None
    from autogemm.integrations import experts  # not at the top: it imports transformers

    if option := experts.unknown_option(module):
        raise InputError(f"these experts declare {option}, which only transformers' own code knows")
    return layers.Experts


def _has_matrix(module: nn.Module) -> bool:
    if isinstance(module, nn.Embedding | QuantizedWeight):
        return False
    weights: list[Tensor] = list(module.parameters(recurse=False))
    return any(sum(size > 1 for size in weight.shape) > 1 for weight in weights)
