"""A Hugging Face config.json: its layers, times the token counts, in the dtype that the model runs in."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.problem import Problem
from autogemm.workloads import calls, engines, folders, jsontext, models, quantization
from autogemm.workloads.layer import Layer
from autogemm.workloads.reading import Reading, Row, UnservedError, shown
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
        (replace(form, name="", stored_name=""), scheme)
        for (_, scheme), block in blocks.items()
        for form in engines.forms(block)
    )
    for (form, scheme), count in counts.items():
        if scheme and scheme.packing and scheme.remark:
            reading.note(scheme.remark)
        for m in tokens:
            with reading.row():
                yield from (Row(problem, count) for problem in _problems(form, m, dtype, scheme))


def _dtype(config: Mapping[str, Any], reading: Reading) -> str:
    flag: str | None = reading.defaults.get("dtype")
    if flag and dtypes.size(flag) > 1:
        return flag
    stored = config.get("dtype") or config.get("torch_dtype")
    if not stored:
        reading.note("the config names no dtype, so bf16 is assumed; --dtype sets another")
    return reading.operand_dtype(dtypes.parse(stored or "bf16", dtypes.FLOATS, "the config's dtype"))


def _plain(form: Layer, dtype: str) -> Iterator[dict[str, Any]]:
    """Problem's keywords for each unquantized GEMM of a form."""
    bias = "bias" if form.has_bias else ""
    fields = {"dtype": dtype, "layout": "rrr" if form.is_transposed else "rcr"}
    if not form.experts:
        op = "gated_linear" if form.gating else "matmul"
        yield fields | {"op": op, "batch": form.batch, "epilogue": f"{bias},{form.activation}"}
    elif dtype not in dtypes.HALF:
        raise UnservedError("experts in fp32 are not supported; --dtype bf16 tunes the model in bf16")
    elif form.top:
        grouping = {"op": "grouped_mm", "batch": form.experts, "top": form.top}
        yield from (fields | grouping | {"epilogue": epilogue} for epilogue in _routed_epilogues(form))
    else:
        for epilogue in dict.fromkeys(("", bias)):  # torch's grouped_mm leaves the bias to the model
            yield fields | {"op": "grouped_mm", "batch": form.experts, "epilogue": epilogue}


def _routed_epilogues(form: Layer) -> list[str]:
    """The epilogues of a routed GEMM. Some routers give their weights in fp32."""
    if not form.is_weighted:
        return [f"{form.activation}(acc) * up" if form.gating else ""]
    weighted = "(acc + row0) * col1" if form.has_bias else "acc * col0"
    return [weighted, f"{weighted}_fp32"]


def _problems(form: Layer, tokens: int, dtype: str, scheme: Scheme | None) -> Iterator[Problem]:
    sizes = (tokens * form.rows_per_token, form.n, form.k)
    if not scheme:
        yield from (calls.problem_for(*sizes, **fields) for fields in _plain(form, dtype))
    elif scheme.packing:
        if dtype not in dtypes.HALF:
            raise UnservedError("quantized weights need 16-bit activations; add --dtype bf16 and --weights")
        with _served(f"{scheme.packing} weights"):
            for fields in _plain(form, dtype):
                yield calls.packed(calls.problem_for(*sizes, **fields), scheme.packing)
    elif form.activation or form.top:  # such a model has no fused form
        return
    elif not scheme.dtype:
        cause = f" ({scheme.remark})" if scheme.remark else ""
        raise UnservedError(
            f"this form of {shown(scheme.name)} quantization is not supported{cause}; {_HINT}"
        )
    else:
        with _served(f"{'experts' if form.experts else 'layers'} in {scheme.dtype}"):
            yield calls.problem_for(
                *sizes,
                op="grouped_mm" if form.experts else "scaled_mm",
                batch=form.experts or form.batch,
                dtype=scheme.dtype,
                scaling=scheme.scaling,
                out_dtype=dtypes.outputs(dtype)[0],
                epilogue="bias" if form.has_bias and not form.experts else "",
            )


@contextlib.contextmanager
def _served(what: str) -> Iterator[None]:
    """Skips a problem that Problem refuses, since that is not the config's fault."""
    try:
        yield
    except InputError as error:
        raise UnservedError(f"these {what} are not supported ({error}); {_HINT}") from None
