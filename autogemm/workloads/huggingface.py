"""A Hugging Face config.json: its layers, times the token counts, in the dtype that the model runs in.

The layers come from the library that builds the model, or else from the table of architectures.

Every layer is read at each token count, so for an encoder and a decoder the user lists the lengths of both.
Convolutions are not read, and the head is that of the class in `architectures`.
"""

import importlib.util
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.problem import Problem
from autogemm.workloads import calls, config_keys, engines, folders, jsontext, quantization
from autogemm.workloads.architectures import ARCHITECTURES
from autogemm.workloads.layer import Model
from autogemm.workloads.reading import Reading, Row, UnservedError, shown, unserved
from autogemm.workloads.schemes import Scheme

_HINT = "--dtype bf16 tunes the model unquantized"

_NESTED = ("text_config", "llm_config", "language_config")
_SIZES = {"hidden_size", "n_embd", "d_model", "n_embed", "dim"}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_DEPTH = re.compile(r"(n|num|encoder|decoder)_(\w+_)?layers?")
_TRACE = "record a profiler trace of the model and tune that"


def read_config(text: str, reading: Reading) -> Iterator[Row]:
    config = jsontext.document(text)
    _check(config)
    tokens = reading.take_tokens("a model's config gives only N and K")
    model = _model(config)
    for note in model.notes:
        reading.note(note)
    stored = config | {key: value for key, value in _nested(config).items() if value is not None}
    dtype = _dtype(stored, reading)
    settings = stored.get("quantization_config") or folders.quantization_beside(reading.file, reading)
    if settings and isinstance(settings, dict) and "expert_dtype" in stored:  # where DeepSeek-V4 has it
        settings = {"expert_dtype": stored["expert_dtype"]} | settings
    layers = engines.shards(model.layers, reading)
    blocks = defaultdict(list)
    for layer, scheme in zip(layers, quantization.layer_schemes(layers, settings, reading), strict=True):
        blocks[layer.block, scheme].append(layer)
    counts = Counter(
        (tuple(form.items()), scheme)
        for (_, scheme), block in blocks.items()
        for form in engines.forms(block)
    )
    for (items, scheme), count in counts.items():
        if scheme and scheme.packing and scheme.remark:
            reading.note(scheme.remark)
        if not scheme or scheme.packing or _has_8_bit_form(dict(items)):
            for ends in tokens:
                with reading.row():
                    yield Row.between([_problem(dict(items), m, dtype, scheme) for m in ends], count)


def _dtype(config: Mapping[str, Any], reading: Reading) -> str:
    flag: str | None = reading.defaults.get("dtype")
    if flag and dtypes.size(flag) > 1:
        return flag
    stored = config.get("dtype") or config.get("torch_dtype")
    if not stored:
        reading.note("the config names no dtype, so bf16 is assumed; --dtype sets another")
    return reading.operand_dtype(dtypes.parse(stored or "bf16", dtypes.FLOATS, "the config's dtype"))


def _has_8_bit_form(form: engines.Form) -> bool:
    """A model with 8-bit activations fuses only a bias, and into its experts nothing."""
    return "top" not in form and form["epilogue"] in ("", "bias" if form["op"] == "matmul" else "")


def _problem(form: engines.Form, tokens: int, dtype: str, scheme: Scheme | None) -> Problem:
    form, of_experts = form | {"m": tokens * form["m"], "dtype": dtype}, form["op"] == "grouped_mm"
    if not scheme:
        if of_experts and dtype not in dtypes.HALF:
            raise UnservedError("experts in fp32 are not supported; --dtype bf16 tunes the model in bf16")
        return calls.problem_for(**form)
    if scheme.packing:
        if dtype not in dtypes.HALF:
            raise UnservedError("quantized weights need 16-bit activations; add --dtype bf16 and --weights")
        with unserved(f"these {scheme.packing} weights are not supported ({{}}); {_HINT}"):
            return calls.packed(calls.problem_for(**form), scheme.packing)
    if not scheme.dtype:
        cause = f" ({scheme.remark})" if scheme.remark else ""
        raise UnservedError(
            f"this form of {shown(scheme.name)} quantization is not supported{cause}; {_HINT}"
        )
    form |= {"op": "grouped_mm" if of_experts else "scaled_mm", "layout": "rcr", "dtype": scheme.dtype}
    what = "experts" if of_experts else "layers"
    with unserved(f"these {what} in {scheme.dtype} are not supported ({{}}); {_HINT}"):
        return calls.problem_for(**form, scaling=scheme.scaling, out_dtype=dtypes.outputs(dtype)[0])


def _nested(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's config within a multimodal one; empty if there is none."""
    return next((config[key] for key in _NESTED if isinstance(config.get(key), dict)), {})


def _check(config: Mapping[str, Any]) -> None:
    inner = _nested(config)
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


def _model(config: Mapping[str, Any]) -> Model:
    """The whole model if it can be read, and otherwise the language model within it."""
    inner = _nested(config)
    try:
        model = _by_architecture(config)
    except InputError:
        if not inner.get("model_type"):
            raise
        model = _by_architecture(inner)
        model.notes.insert(0, f"only the language model, {shown(inner['model_type'])}, is read")
    stated = {**config, **inner}
    keys = [key for key in _EXPERTS if isinstance(stated.get(key), int) and stated[key] > 1]
    if keys and not any(layer.experts or "expert" in layer.name for layer in model.layers):
        model.notes.append(f"the model has no experts, though its config has {keys[0]}; check model_type")
    return model


def _by_architecture(config: Mapping[str, Any]) -> Model:
    library = "diffusers" if config.get("_class_name") and not config.get("model_type") else "transformers"
    name = str(config.get("model_type") or config.get("_class_name"))
    try:
        if importlib.util.find_spec(library):
            return _built(library, config, name in ARCHITECTURES)
        if name not in ARCHITECTURES:
            raise InputError(f"reading it needs {library}; {folders.INSTALL}")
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
