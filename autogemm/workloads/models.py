"""Chooses who reads a config: the library that builds the model, or else the table of architectures."""

import importlib.util
import re
from collections.abc import Mapping
from typing import Any

from autogemm.errors import InputError
from autogemm.workloads import config_keys
from autogemm.workloads.architectures import ARCHITECTURES
from autogemm.workloads.folders import INSTALL
from autogemm.workloads.layer import Model
from autogemm.workloads.reading import shown

_NESTED = ("text_config", "llm_config", "language_config")
_SIZES = {"hidden_size", "n_embd", "d_model", "n_embed", "dim"}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_DEPTH = re.compile(r"(n|num|encoder|decoder)_(\w+_)?layers?")
_TRACE = "record a profiler trace of the model and tune that"


def nested(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's config within a multimodal one; empty if there is none."""
    return next((config[key] for key in _NESTED if isinstance(config.get(key), dict)), {})


def check(config: Mapping[str, Any]) -> None:
    inner = nested(config)
    if not (config.get("model_type") or config.get("_class_name") or inner.get("model_type")):
        if inner or config.keys() & _SIZES:
            raise InputError(f"the config has no model_type, so its layers are unknown; add it, or {_TRACE}")
        raise InputError(
            "this JSON has neither the traceEvents of a trace nor the model_type of a model's config"
        )
    if str(config.get("_class_name")).endswith("Pipeline"):
        raise InputError(
            "this is the index of a pipeline; name its folder, or the config of one of its models"
        )
    for key, value in (*config.items(), *inner.items()):
        if _DEPTH.fullmatch(key) and isinstance(value, int) and value > config_keys.MAX_LAYERS:
            raise InputError(f"{key} must be at most {config_keys.MAX_LAYERS}, not {value}")


def read(config: Mapping[str, Any]) -> Model:
    """The whole model if it can be read, and otherwise the language model within it."""
    inner = nested(config)
    try:
        model = _read(config)
    except InputError:
        if not inner.get("model_type"):
            raise
        model = _read(inner)
        model.notes.insert(0, f"only the language model, {shown(inner['model_type'])}, is read")
    stated = {**config, **inner}
    keys = [key for key in _EXPERTS if isinstance(stated.get(key), int) and stated[key] > 1]
    if keys and not any(layer.experts or "expert" in layer.name for layer in model.layers):
        model.notes.append(f"the model has no experts, though its config has {keys[0]}; check model_type")
    return model


def _read(config: Mapping[str, Any]) -> Model:
    library = "diffusers" if config.get("_class_name") and not config.get("model_type") else "transformers"
    name = str(config.get("model_type") or config.get("_class_name"))
    try:
        if importlib.util.find_spec(library):
            return _built(library, config, name in ARCHITECTURES)
        if name not in ARCHITECTURES:
            raise InputError(f"reading it needs {library}; {INSTALL}")
        return config_keys.read(config)
    except InputError as error:
        raise InputError(f"the architecture {shown(name)}: {error}") from None


def _built(library: str, config: Mapping[str, Any], has_known_keys: bool) -> Model:
    try:
        model: Model = importlib.import_module(f"autogemm.workloads.built.{library}").read(config)
    except (InputError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        if not has_known_keys:
            raise InputError(f"{cause}; try a newer {library}, or {_TRACE}") from None
        model = config_keys.read(config)
        model.notes.insert(0, f"{cause}, so the layers are read from the config's keys")
    return model
