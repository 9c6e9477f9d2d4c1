"""Decides how each layer of a model is quantized."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.problem.formats import WHOLE_ROW, Packing
from autogemm.workloads import methods
from autogemm.workloads.layer import Layer
from autogemm.workloads.methods import Scheme, section
from autogemm.workloads.reading import Reading, shown
from autogemm.workloads.roles import Role, role_of

Test = Callable[[Layer], bool]

_SPARED = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "llm_int8_skip_modules")
# Checkpoints and versions of transformers nest the language model in different ways.
_NESTING = re.compile(r"^((model|language_model|thinker)(\.|$))+")
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.")


def schemes(layers: Sequence[Layer], settings: object, reading: Reading) -> list[Scheme | None]:
    """For each layer, by the config's `quantization_config`; None for a plain one.

    A config tells how the checkpoint is stored, not how it is run, so the flags come first.
    """
    if settings and not isinstance(settings, dict):
        raise InputError(f"quantization_config must be a JSON object, not {shown(settings)}")
    flag, scaling = reading.defaults.get("dtype"), reading.defaults.get("scaling")
    is_wide = flag and dtypes.size(flag) > 1
    if reading.packing and (scaling or (flag and not is_wide)):
        raise InputError("--weights is for 16-bit activations; leave out --scaling and an 8-bit --dtype")
    if is_wide and not reading.packing:
        if settings:
            reading.note(f"with --dtype {flag} and no --weights, the model is tuned unquantized")
        return [None] * len(layers)
    settings = section(settings)
    groups = list(_groups(settings, layers))
    stored = next((scheme for _, scheme in reversed(groups) if scheme), Scheme(""))
    if reading.packing:
        groups = [(_every, Scheme("", packing=_asked(reading.packing, stored.packing, reading)))]
    elif flag or scaling:
        dtype = flag or stored.dtype or "e4m3"
        groups = [(_every, Scheme(dtype, dtype, scaling or stored.scaling))]
    for is_target, scheme in groups:
        if scheme and not any(map(is_target, layers)):
            reading.note(f"a part of the {shown(scheme.name)} quantization is for no layer that was read")
    is_spared = _matcher([name for key in _SPARED for name in _names(key, settings.get(key))])
    # compressed-tensors takes the head as any layer, unless it is among those ignored.
    has_head = settings.get("lm_head") is True or ("config_groups" in settings and "ignore" in settings)

    def decide(layer: Layer) -> Scheme | None:
        role = role_of(layer)
        if role is Role.ROUTER or (role is Role.HEAD and not has_head) or is_spared(layer):
            return None
        if reading.packing and (cause := _unpackable(layer, groups[0][1])):
            reading.note(f"--weights leaves {layer.leaf} as it is: {cause}")
            return None
        return next((scheme for is_target, scheme in groups if is_target(layer)), None)

    return list(map(decide, layers))


def _asked(flags: Packing, stored: Packing | None, reading: Reading) -> Packing:
    """The checkpoint's own format keeps what the flags do not say."""
    if not stored or stored.name != flags.name:
        return flags
    return replace(stored, group_size=flags.group_size) if reading.has_group_size else stored


def _unpackable(layer: Layer, scheme: Scheme | None) -> str:
    size = scheme.packing.group_size if scheme and scheme.packing else WHOLE_ROW
    if layer.k % size:
        return f"the group size {size} does not divide K = {layer.k}"
    return "it is a batch of weights" if layer.batch > 1 else ""


def _groups(settings: Mapping[str, Any], layers: Sequence[Layer]) -> Iterator[tuple[Test, Scheme | None]]:
    """Each scheme with a test of the layers that it is for, the narrower first."""
    method = methods.method_of(settings)
    if method == "compressed-tensors":
        groups = [section(group) for group in section(settings.get("config_groups")).values()]
        targets = [_names("targets", group.get("targets")) or ["Linear"] for group in groups]
        for names, group in sorted(zip(targets, groups, strict=True), key=lambda pair: "Linear" in pair[0]):
            yield _every if "Linear" in names else _matcher(names), methods.compressed(group)
    elif method == "mxfp4" and any(layer.experts for layer in layers):
        yield lambda layer: layer.experts > 0, methods.scheme_of(settings)
    elif settings:
        # GPTQModel's exceptions: "-:" spares what a pattern matches, and "+:" changes its settings.
        for pattern, changes in section(settings.get("dynamic")).items():
            scheme = None if pattern.startswith("-:") else methods.scheme_of({**settings, **section(changes)})
            yield _matcher([f"re:{re.sub('^[-+]:', '', pattern)}"]), scheme
        yield _gptq_targets(settings), methods.scheme_of(settings)


def _gptq_targets(settings: Mapping[str, Any]) -> Test:
    key = "modules_in_block_to_quantize"
    if not (steps := settings.get(key)):
        return _every
    return _matcher(
        [name for step in (steps if isinstance(steps, list) else [steps]) for name in _names(key, step)]
    )


def _every(layer: Layer) -> bool:
    return True


def _matcher(names: Sequence[str]) -> Test:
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
