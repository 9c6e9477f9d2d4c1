"""The layers of the model that transformers builds from a config."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import transformers

from autogemm.errors import InputError
from autogemm.workloads.built import building, modules
from autogemm.workloads.layer import Layer, Model

# For a config that names no class. BART and BERT have causal forms too, but those are the rare ones.
_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM")
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
_NAMING_CODE = ("auto_map", "custom_pipelines", "_implementation", "_implementation_internal")


def read(settings: Mapping[str, Any]) -> Model:
    model = build(settings)
    found = _language_model(model)
    with building.on_meta("transformers"):
        layers = list(_with_stored_names(model, found.layers))
    return Model(layers, [*_assumptions(settings, model), *found.notes])


def _with_stored_names(model: Any, layers: Iterable[Layer]) -> Iterator[Layer]:
    """Names each layer as `save_pretrained` would, by undoing the renaming that loading does."""
    from transformers import conversion_mapping
    from transformers.core_model_loading import WeightConverter

    loading = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    saving = [transform.reverse_transform() for transform in reversed(loading)]
    saving.sort(key=lambda transform: not isinstance(transform, WeightConverter))  # splits come first
    parts = dict(model.named_modules())
    for layer in layers:
        key = f"{layer.name}.weight" if layer.name in parts else layer.name
        for transform in saving:
            key, _ = transform.rename_source_key(key)
        yield replace(layer, stored_name=key.removesuffix(".weight").replace("*", "0"))


def _assumptions(settings: Mapping[str, Any], model: Any) -> Iterator[str]:
    built = type(model).__name__
    if settings.get("auto_map"):
        yield f"the code that the config names is not run; it is read as transformers' {built}"
    elif built not in (model.config.architectures or [built]):
        yield f"transformers has no {model.config.architectures[0]!r} for this config; it is read as {built}"
    given = {*settings, *(model.config.attribute_map.get(key) for key in settings)}
    unsaid = [key for key in _SIZES if key in vars(model.config) and key not in given]
    if unsaid := [f"{key} {vars(model.config)[key]}" for key in unsaid if vars(model.config)[key]]:
        yield f"transformers fills in what the config leaves out: {', '.join(unsaid)}"


def _language_model(model: Any) -> Model:
    head = model.get_output_embeddings()
    text = getattr(model.config, "text_config", None)
    models = {name: x for name, x in model.named_modules() if isinstance(x, transformers.PreTrainedModel)}
    parts = [name for name, part in models.items() if type(part.config) is type(text)]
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
        raise InputError(f"transformers {version} is too old to build it")
    if name not in transformers.CONFIG_MAPPING:
        raise InputError(f"transformers {version} does not know it")
    with building.on_meta("transformers"), tempfile.NamedTemporaryFile("w") as file:
        # Only from a file does it decode its own spelling of infinity.
        print(json.dumps(_inert(settings) | {"attn_implementation": "eager"}), file=file, flush=True)
        config = transformers.CONFIG_MAPPING[name].from_json_file(file.name)
        if "timm_backbone" in config.to_json_string(use_diff=False):
            raise InputError("building it would download the weights of its timm backbone")
        return _model_class(config)(config)


def _inert(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The config without the keys that can name code on the Hub, or the quantization."""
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
