"""A Hugging Face config.json: its weights, times the token counts, in the dtype that the model runs in."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from autogemm.errors import InputError
from autogemm.gemm import dtypes
from autogemm.gemm.signature import SCALE_BLOCK
from autogemm.workloads import calls, jsontext
from autogemm.workloads.architecture import HIDDEN, Architecture, Weight
from autogemm.workloads.reading import Reading, UnservedError, shown
from autogemm.workloads.values import Row

_NESTED = ("text_config", "llm_config", "language_config")
_STRATEGIES = {"tensor": "tensor", "channel": "row", "block": "block"}
_HINT = "--dtype bf16 tunes the model unquantized"


@dataclass(frozen=True)
class _Quantization:
    """With no `dtype`, one that we have no kernel for."""

    name: str
    dtype: str = ""
    scaling: str = "tensor"


def is_config(text: str) -> bool:
    return jsontext.opens_with(text, "{")


def read_config(text: str, reading: Reading) -> Iterator[Row]:
    config = _language_model(jsontext.document(text), reading)
    model = Architecture(config, reading.tp)
    weights = list(model.weights())
    tokens = reading.take_tokens("a model's config gives only N and K")
    dtype, quantization = _precision(config, reading)
    for doubt in model.doubts():
        reading.note(doubt)
    for weight in weights:
        for m in tokens:
            with reading.row():
                fields = _fields(weight, dtype, quantization)
                if fields is not None:
                    is_plain = weight.is_in_block and "scaling" not in fields
                    layout = "rrr" if model.is_transposed and is_plain else "rcr"
                    problem = calls.problem_for(
                        m * weight.rows_per_token, weight.n, weight.k, layout=layout, **fields
                    )
                    yield Row(problem, weight.count)


def _language_model(config: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """A multimodal model nests it, and may keep the dtype and quantization outside."""
    for key in _NESTED:
        if isinstance(inner := config.get(key), dict):
            reading.note(f"only the language model, in {key}, is read")
            outer = {name: config.get(name) for name in ("dtype", "torch_dtype", "quantization_config")}
            return outer | {name: value for name, value in inner.items() if value is not None}
    if not config.keys() & set(HIDDEN):
        raise InputError(
            "this JSON has neither the traceEvents of a trace nor the hidden_size of a model's config"
        )
    return config


def _precision(config: Mapping[str, Any], reading: Reading) -> tuple[str, _Quantization | None]:
    """A config tells how the checkpoint is stored, not how it is run, so here the flags come first."""
    flag, scaling = reading.defaults.get("dtype"), reading.defaults.get("scaling")
    if flag and dtypes.size(flag) > 1:
        return flag, None
    stored = config.get("dtype") or config.get("torch_dtype")
    if not stored:
        reading.note("the config names no dtype, so bf16 is assumed; --dtype sets another")
    dtype = reading.operand_dtype(dtypes.parse(stored or "bf16", dtypes.FLOATS, "the config's dtype"))
    found = _quantization(config.get("quantization_config"))
    if flag or scaling:
        eight_bits = flag or (found and found.dtype) or "e4m3"
        found = _Quantization(eight_bits, eight_bits, scaling or (found.scaling if found else "tensor"))
    return dtype, found


def _quantization(settings: object) -> _Quantization | None:
    if not settings or not isinstance(settings, dict):
        return None
    method = str(settings.get("quant_algo") or settings.get("quant_method") or "an unnamed method").lower()
    block, scaling = settings.get("weight_block_size"), "row" if method == "fbgemm_fp8" else "tensor"
    dtype = dtypes.lookup(settings.get("fmt", "e4m3")) if method in ("fp8", "fbgemm_fp8") else None
    if method == "compressed-tensors":
        group = _section(next(iter(_section(settings.get("config_groups")).values()), None))
        weights, inputs = _section(group.get("weights")), _section(group.get("input_activations"))
        block, strategy = weights.get("block_structure"), _STRATEGIES.get(str(weights.get("strategy")))
        if strategy and weights.get("num_bits") == inputs.get("num_bits") == 8:
            dtype = "e4m3" if weights.get("type") == "float" else "int8"
            scaling = "row" if inputs.get("strategy") == "token" else strategy
    if isinstance(block, list):
        block = [jsontext.integer("a side of the quantization's block", side) for side in block]
    if dtype not in (*dtypes.FP8, "int8") or block not in (None, [SCALE_BLOCK, SCALE_BLOCK]):
        return _Quantization(method)
    return _Quantization(method, str(dtype), "block" if block else scaling)


def _section(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _fields(weight: Weight, dtype: str, quantization: _Quantization | None) -> dict[str, Any] | None:
    """Problem's keywords; None for a fused form that a quantized model does not have."""
    bias = "bias" if weight.has_bias else ""
    is_spared = quantization and quantization.name == "mxfp4" and not weight.experts
    if quantization is None or is_spared or not weight.is_in_block:
        if not weight.experts:
            op = "gated_linear" if weight.is_gated else "matmul"
            return {"op": op, "dtype": dtype, "epilogue": f"{bias},{weight.activation}"}
        if dtype not in dtypes.HALF:
            raise UnservedError("experts in fp32 are not supported; --dtype bf16 tunes the model in bf16")
        return {"op": "grouped_mm", "dtype": dtype, "batch": weight.experts}
    if weight.activation:
        return None
    if not quantization.dtype:
        raise UnservedError(f"this form of {shown(quantization.name)} quantization is not supported; {_HINT}")
    if weight.experts:
        raise UnservedError(f"experts in {quantization.dtype} are not supported; {_HINT}")
    return {
        "op": "scaled_mm",
        "dtype": quantization.dtype,
        "scaling": quantization.scaling,
        "out_dtype": calls.default_output(dtype),
        "epilogue": bias,
    }
