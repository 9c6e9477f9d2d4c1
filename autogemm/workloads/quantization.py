"""Decides how each layer of a model is quantized, by the names that its checkpoint gives them.

The config's `quantization_config` is read, or else hf_quant_config.json, quantization_config.json,
quantize_config.json or quant_config.json beside it.

fp8 or int8, with 8-bit activations   scaled_mm, with its tensor, row or block scales
GPTQ, AWQ and weight-only formats     quantized weights; mxfp4 and nvfp4 always by 16-bit activations
compressed-tensors' W4A8              int4 weights by e4m3 or int8 rows
ModelOpt's MIXED_PRECISION            each of its `quantized_layers` in its own format
fp8 with `expert_dtype`, `store_dtype` or `moe_quant_algo`: routed experts in that format

Any other, such as bitsandbytes, is skipped with the reason. Routers and ignored layers stay unquantized, and
so does the head unless the checkpoint quantizes it. A stack of experts takes the format of its first.
"""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.problem.signature import SCALE_BLOCK
from autogemm.workloads import calls, schemes
from autogemm.workloads.layer import Layer, Role
from autogemm.workloads.reading import Reading, shown
from autogemm.workloads.schemes import Scheme, Settings, section

_SPARED_BY_MODELOPT = ("ignore", "exclude_modules")
_SPARED = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules", *_SPARED_BY_MODELOPT)
_NAMES_SHOWN = 3

_Rule = tuple[set[Layer], Scheme | None]  # None leaves them plain

# Checkpoints and versions of transformers nest the language model in different ways.
_NESTING = re.compile(r"^((model|language_model|thinker)(\.|$))+")
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.")
_EXPRESSION = re.compile(r"^re:|^(?=\.\*|.*[\\^$|(])")  # transformers needs no "re:"
# Parts that checkpoints list, and that are never read as layers. A stack of experts goes by its first.
_NO_LAYER = re.compile(
    r"norm|embed|conv|vis(ual|ion)|audio|projector|mtp|bias|experts\.([1-9]|0\.(up|w3))", re.I
)


class LayerIndex:
    """A model's layers, under the names of both the model and its checkpoint."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._spellings = {layer: set(_spellings(layer)) for layer in layers}
        self._by_part: dict[str, set[Layer]] = defaultdict(set)
        for layer, names in self._spellings.items():
            for words in (name.split(".") for name in names):
                for start, end in combinations(range(len(words) + 1), 2):
                    self._by_part[".".join(words[start:end])].add(layer)
        self.unmatched: dict[str, None] = {}  # the names asked for that might have been layers, in order

    def find(self, names: Iterable[str]) -> set[Layer]:
        """The layers that any name stands for: a layer's or a block's, a glob, or a regular expression."""
        found: set[Layer] = set()
        for name in names:
            found |= (matches := self._matches(name))
            if not matches and not _NO_LAYER.search(name):
                self.unmatched[name] = None
        return found

    def _matches(self, name: str) -> set[Layer]:
        if marked := _EXPRESSION.search(name):
            return self._matching(name[marked.end() :], _PREFIXES)
        glob = _NESTING.sub("", name.removesuffix(".weight")) or "*"
        if not set(glob) & set("*?["):
            return self._by_part.get(glob, set())
        either = (fnmatch.translate(f"*.{glob}{end}") for end in ("", ".*"))
        return self._matching("|".join(either), ["."])

    def _matching(self, pattern: str, prefixes: Sequence[str]) -> set[Layer]:
        try:
            expression = re.compile(pattern)
        except re.error as error:
            raise InputError(f"the quantization's pattern {shown(pattern)} is faulty: {error}") from None
        return {
            layer
            for layer, names in self._spellings.items()
            if any(expression.match(prefix + name) for name in names for prefix in prefixes)
        }


def _spellings(layer: Layer) -> Iterator[str]:
    for name in filter(None, (layer.name, layer.stored_name)):
        yield (name := _NESTING.sub("", name))
        if layer.experts:  # a checkpoint may name each expert, and its gate apart
            yield re.sub(r"\.experts\.(?![0-9])", ".experts.0.", name).replace("gate_up_proj", "gate_proj")


def layer_schemes(layers: Sequence[Layer], settings: object, reading: Reading) -> list[Scheme | None]:
    """How each layer is quantized, by the config's `quantization_config`; None for a plain one.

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
    settings, index = section(settings), LayerIndex(layers)
    spared = _spared(settings, index)
    stored: dict[Layer, Scheme | None] = {}
    for named, scheme in _rules(settings, set(layers), index):
        stored |= {layer: scheme for layer in named if layer not in stored}
    if names := list(map(shown, index.unmatched)):
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        reading.note(
            f"the quantization names what is no layer that was read: {', '.join(names[:_NAMES_SHOWN])}{more}"
        )
    if not (reading.packing or flag or scaling):
        return [stored.get(layer) for layer in layers]
    used = [scheme for scheme, _ in Counter(map(stored.get, layers)).most_common() if scheme]
    asked = _asked(used, reading)

    def decide(layer: Layer) -> Scheme | None:
        if not stored.get(layer) and (layer in spared or layer.role in (Role.ROUTER, Role.HEAD)):
            return None
        try:
            if asked.packing:
                asked.packing.groups_in(layer.k)
                if layer.batch > 1:
                    raise InputError("it is a batch of weights")
        except InputError as cause:
            reading.note(f"--weights leaves {layer.leaf} as it is: {cause}")
            return None
        return asked

    return list(map(decide, layers))


def _asked(used: Sequence[Scheme], reading: Reading) -> Scheme:
    """The scheme that the flags ask for. What they do not say is as in the first of `used` that fits."""
    if flags := reading.packing:
        own = next((x.packing for x in used if x.packing and x.packing.name == flags.name), flags)
        if flags.is_bytewise:
            has_blocks = any((x.dtype, x.scaling) == (flags.name, "block") for x in used)
            own = replace(flags, group_size=SCALE_BLOCK) if has_blocks else flags
        own = replace(own, activations=flags.activations or own.activations)
        return Scheme(
            "", packing=replace(own, group_size=flags.group_size) if reading.has_group_size else own
        )
    scaled = next((scheme for scheme in used if scheme.dtype), Scheme("", "e4m3"))
    scaling = reading.defaults.get("scaling", scaled.scaling)
    dtype = reading.defaults.get("dtype", calls.usual_dtype(scaling, scaled.dtype))
    return Scheme(dtype, dtype, scaling)


def _rules(settings: Settings, layers: set[Layer], index: LayerIndex) -> Iterator[_Rule]:
    """What the checkpoint says of its layers. The first rule that has a layer holds."""
    yield {layer for layer in layers if layer.role is Role.ROUTER}, None
    if schemes.method_of(settings) == "mixed_precision" and "quantized_layers" in settings:
        # ModelOpt's list of layers. The others are plain, or as another method had quantized them before.
        listed = settings["quantized_layers"]
        if not isinstance(listed, dict) or not all(section(own).get("quant_algo") for own in listed.values()):
            raise InputError("the quantization's quantized_layers must give a quant_algo for each name")
        for name in sorted(listed, key=len)[::-1]:  # a layer's own entry before its block's
            yield index.find([name]), schemes.scheme_of(listed[name])
        if str(settings.get("quant_method") or "modelopt").startswith("modelopt"):
            return
        settings = {key: settings[key] for key in settings.keys() - {"quant_algo", *_SPARED_BY_MODELOPT}}
    yield _spared(settings, index), None
    # compressed-tensors takes the head as any layer, unless it is among those ignored.
    if not (settings.get("lm_head") is True or ("config_groups" in settings and "ignore" in settings)):
        yield {layer for layer in layers if layer.is_head}, None
    yield from _groups(settings, layers, index)


def _groups(settings: Settings, layers: set[Layer], index: LayerIndex) -> Iterator[_Rule]:
    """Each of a method's schemes with the layers that it is for, the narrower first."""
    method, experts = schemes.method_of(settings), {layer for layer in layers if layer.is_expert}
    if method == "compressed-tensors":
        groups = [section(group) for group in section(settings.get("config_groups")).values()]
        targets = [_names("targets", group.get("targets")) or ["Linear"] for group in groups]
        for names, group in sorted(zip(targets, groups, strict=True), key=lambda pair: "Linear" in pair[0]):
            yield layers if "Linear" in names else index.find(names), schemes.compressed(group)
    elif method == "mxfp4" and experts:
        yield experts, schemes.scheme_of(settings)
    elif settings:
        # GPTQModel's exceptions: "-:" spares what a pattern matches, and "+:" changes its settings.
        for pattern, changes in section(settings.get("dynamic")).items():
            scheme = None if pattern.startswith("-:") else schemes.scheme_of({**settings, **section(changes)})
            yield index.find([f"re:{re.sub('^[-+]:', '', pattern)}"]), scheme
        if steps := settings.get(key := "modules_in_block_to_quantize"):
            names = [
                name for step in (steps if isinstance(steps, list) else [steps]) for name in _names(key, step)
            ]
            yield index.find(names), schemes.scheme_of(settings)
        else:
            yield experts, schemes.experts_scheme_of(settings)
            yield layers, schemes.scheme_of(settings)


def _spared(settings: Settings, index: LayerIndex) -> set[Layer]:
    return index.find(name for key in _SPARED for name in _names(key, settings.get(key)))


def _names(key: str, value: object) -> list[str]:
    if isinstance(value, list) and all(isinstance(name, str) and name for name in value):
        return value
    if value:
        raise InputError(f"the quantization's {key} must be a list of names, not {shown(value)}")
    return []
