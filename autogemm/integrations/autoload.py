"""Joins torch and transformers when they are imported. What it registers imports ours only when called."""

from types import ModuleType
from typing import Any

from autogemm.imports import when_imported
from autogemm.integrations import operators


def install() -> None:
    when_imported("torch", operators.define)
    when_imported("torch", _trust_packed_tensors)
    when_imported("transformers.integrations.moe", _register_experts)


def _trust_packed_tensors(torch: ModuleType) -> None:
    """Lets `torch.load` take a quantized model's state_dict."""
    torch.serialization.add_safe_globals([(_packed_tensor, "autogemm.PackedTensor")])


def _packed_tensor(*args: Any) -> Any:
    from autogemm.ops import PackedTensor

    return PackedTensor(*args)


def _register_experts(moe: ModuleType) -> None:
    if interface := getattr(moe, "ExpertsInterface", None):
        interface.register("autogemm", _experts)


def _experts(*args: Any, **kwargs: Any) -> Any:
    from autogemm.integrations import experts

    return experts.forward(*args, **kwargs)
