"""A Hugging Face config.json: its layers, times the token counts, in the dtype that the model runs in."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from autogemm import dtypes
from autogemm.problem import Problem
from autogemm.workloads import calls, engines, folders, jsontext, models, quantization
from autogemm.workloads.reading import Reading, Row, UnservedError, shown, unserved
from autogemm.workloads.schemes import Scheme

_HINT = "--dtype bf16 tunes the model unquantized"


def is_config(text: str) -> bool:
    return jsontext.opens_with(text, "{")


def read_config(text: str, reading: Reading) -> Iterator[Row]:
    config = jsontext.document(text)
    models.check(config)
    tokens = reading.take_tokens("a model's config gives only N and K")
    model = models.read(config)
    for note in model.notes:
        reading.note(note)
    stored = config | {key: value for key, value in models.nested(config).items() if value is not None}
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
