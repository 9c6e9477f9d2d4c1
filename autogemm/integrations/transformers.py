"""The layers of the model that transformers builds from a config."""

from collections.abc import Mapping
from typing import Any

import transformers
from torch import nn

from autogemm.errors import InputError
from autogemm.gemm.layer import Model
from autogemm.integrations import building, modules

# For a config that names no class. BART and BERT have causal forms too, but those are the rare ones.
_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM")
_NAMING_CODE = ("auto_map", "custom_pipelines", "_implementation", "_implementation_internal")


def read(settings: Mapping[str, Any]) -> Model:
    model = build(settings)
    head = model.get_output_embeddings()
    text = getattr(model.config, "text_config", None)
    parts = {name: part for name, part in model.named_modules() if _is_built_from(part, text)}
    if not parts:
        return modules.read(model, head=head)
    # Of nested parts, the outermost holds the others.
    roots = [name for name in parts if not any(name.startswith(f"{other}.") for other in parts)]
    roots += [name for name, part in model.named_modules() if part is head]
    found = modules.read(model, roots, head)
    return Model(found.layers, ["only the language model, in text_config, is read", *found.notes])


def build(settings: Mapping[str, Any]) -> Any:
    name, version = str(settings.get("model_type")), transformers.__version__
    if int(version.partition(".")[0]) < 5:
        raise InputError(f"transformers {version} is too old to build {name!r}")
    if name not in transformers.CONFIG_MAPPING:
        raise InputError(f"transformers {version} does not know the architecture {name!r}")
    with building.on_meta("transformers", repr(name)):
        config = transformers.CONFIG_MAPPING[name].from_dict(_inert(settings), attn_implementation="eager")
        if "timm_backbone" in config.to_json_string(use_diff=False):
            raise InputError(f"building {name!r} would download the weights of its timm backbone")
        return _model_class(config)(config)


def _inert(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Less the keys that can name code on the Hub, and the quantization, which changes no shape."""
    return {
        key: _inert(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not key.endswith((*_NAMING_CODE, "quantization_config"))
    }


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if getattr(named, "config_class", None) is type(config):
            return named
    for task in _TASKS:
        if type(config) in (mapping := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
            return mapping[type(config)]
    base = transformers.MODEL_MAPPING[type(config)]
    return base[0] if isinstance(base, tuple) else base


def _is_built_from(part: nn.Module, config: object) -> bool:
    return isinstance(part, transformers.PreTrainedModel) and type(part.config) is type(config)
