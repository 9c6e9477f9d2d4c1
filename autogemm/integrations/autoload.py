"""Joins torch and transformers when they are imported. What it registers imports ours only when called."""

from types import ModuleType
from typing import Any

from autogemm.imports import when_imported
from autogemm.integrations import operators


def install() -> None:
    when_imported("torch", operators.define)
    when_imported("transformers.integrations.moe", _register_experts)


def _register_experts(moe: ModuleType) -> None:
    if interface := getattr(moe, "ExpertsInterface", None):
        interface.register("autogemm", _experts)


def _experts(*args: Any, **kwargs: Any) -> Any:
    from autogemm.integrations import experts

    return experts.forward(*args, **kwargs)
