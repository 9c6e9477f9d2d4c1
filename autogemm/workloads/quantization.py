"""Decides how each layer of a model is quantized."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autogemm.errors import InputError
from autogemm.gemm import dtypes
from autogemm.gemm.layer import Layer
from autogemm.gemm.signature import SCALE_BLOCK
from autogemm.workloads import jsontext
from autogemm.workloads.reading import Reading, shown
from autogemm.workloads.roles import Role, role_of

_FP8_METHODS = {"fp8": "tensor", "fbgemm_fp8": "row", "fp8_per_channel_per_token": "row"}
_STRATEGIES = {"tensor": "tensor", "channel": "row", "block": "block"}
_SPARED = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "llm_int8_skip_modules")
# Checkpoints and versions of transformers nest the language model in different ways.
_NESTING = re.compile(r"^((model|language_model|thinker)(\.|$))+")
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.")


@dataclass(frozen=True)
class Scheme:
    """With no `dtype`, one that we have no kernel for, as when only the weights are quantized."""

    name: str
    dtype: str = ""
    scaling: str = "tensor"


def schemes(layers: Sequence[Layer], settings: object, reading: Reading) -> list[Scheme | None]:
    """For each layer, by the config's `quantization_config`; None for a plain one.

    A config tells how the checkpoint is stored, not how it is run, so the flags come first.
    """
    settings = _section(settings)
    flag, scaling = reading.defaults.get("dtype"), reading.defaults.get("scaling")
    if flag and dtypes.size(flag) > 1:
        return [None] * len(layers)
    groups = list(_groups(settings))
    for is_target, scheme in groups:
        if not any(map(is_target, layers)):
            reading.note(f"a part of the {shown(scheme.name)} quantization is for no layer that was read")
    if flag or scaling:
        stored = groups[0][1] if groups else Scheme("")
        dtype = flag or stored.dtype or "e4m3"
        groups = [(lambda _: True, Scheme(dtype, dtype, scaling or stored.scaling))]
    is_spared = _matcher([name for key in _SPARED for name in _names(key, settings.get(key))])

    def decide(layer: Layer) -> Scheme | None:
        if role_of(layer) in (Role.HEAD, Role.ROUTER) or is_spared(layer):
            return None
        return next((scheme for is_target, scheme in groups if is_target(layer)), None)

    return list(map(decide, layers))


def _groups(settings: Mapping[str, Any]) -> Iterator[tuple[Callable[[Layer], bool], Scheme]]:
    """Each scheme with a test of the layers that it is for, the narrower first."""
    method = str(settings.get("quant_algo") or settings.get("quant_method") or "an unnamed method").lower()
    if method == "compressed-tensors":
        groups = [_section(group) for group in _section(settings.get("config_groups")).values()]
        targets = [_names("targets", group.get("targets")) or ["Linear"] for group in groups]
        for names, group in sorted(zip(targets, groups, strict=True), key=lambda pair: "Linear" in pair[0]):
            yield _matcher(["*"] if "Linear" in names else names), _compressed(group)
    elif method == "mxfp4":
        yield lambda layer: layer.experts > 0, Scheme(method)
    elif settings:
        dtype = dtypes.lookup(settings.get("fmt", "e4m3")) if method in _FP8_METHODS else None
        block = settings.get("weight_block_size")
        yield lambda _: True, _scheme(method, dtype, _FP8_METHODS.get(method, ""), block)


def _compressed(group: Mapping[str, Any]) -> Scheme:
    weights, inputs = _section(group.get("weights")), _section(group.get("input_activations"))
    strategy = _STRATEGIES.get(str(weights.get("strategy")))
    if not strategy or not weights.get("num_bits") == inputs.get("num_bits") == 8:
        return Scheme("compressed-tensors")
    dtype = "e4m3" if weights.get("type") == "float" else "int8"
    scaling = "row" if inputs.get("strategy") == "token" else strategy
    return _scheme("compressed-tensors", dtype, scaling, weights.get("block_structure"))


def _scheme(method: str, dtype: str | None, scaling: str, block: object) -> Scheme:
    if isinstance(block, list):
        block = [jsontext.integer("a side of the quantization's block", side) for side in block]
    if dtype not in (*dtypes.FP8, "int8") or block not in (None, [SCALE_BLOCK, SCALE_BLOCK]):
        return Scheme(method)
    return Scheme(method, str(dtype), "block" if block else scaling)


def _matcher(names: Sequence[str]) -> Callable[[Layer], bool]:
    """Each is a regular expression after "re:", or else a layer or block's name, perhaps with wildcards."""
    globs = [_NESTING.sub("", name) or "*" for name in names if not name.startswith("re:")]
    by_glob = re.compile("|".join(fnmatch.translate(f"*.{glob}.*") for glob in globs) or "(?!)")
    try:
        expressions = [re.compile(name[3:]) for name in names if name.startswith("re:")]
    except re.error as error:
        raise InputError(f"the quantization's pattern {shown(error.pattern)} is faulty: {error}") from None

    def matches(layer: Layer) -> bool:
        own = _NESTING.sub("", layer.name)
        # A checkpoint names each expert, and its gate apart.
        apart = own.replace(".experts.", ".experts.0.").replace("gate_up_proj", "gate_proj")
        spellings = [prefix + name for name in {own, apart} for prefix in _PREFIXES]
        return any(by_glob.match(f".{name}.") for name in {own, apart}) or any(
            expression.match(name) for expression in expressions for name in spellings
        )

    return matches


def _names(key: str, value: object) -> list[str]:
    if isinstance(value, list) and all(isinstance(name, str) and name for name in value):
        return value
    if value:
        raise InputError(f"the quantization's {key} must be a list of names, not {shown(value)}")
    return []


def _section(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
