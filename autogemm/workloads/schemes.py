"""What the settings of each method of quantization mean to a GEMM."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.problem.formats import WHOLE_ROW, Packing
from autogemm.problem.signature import SCALE_BLOCK
from autogemm.workloads.cells import boolean, group_size, whole_number
from autogemm.workloads.reading import shown

Settings = Mapping[str, Any]

_FP8_METHODS = {"fp8": "tensor", "fbgemm_fp8": "row", "fp8_per_channel_per_token": "row"}
_EXPERTS_FORMAT = ("moe_quant_algo", "expert_dtype", "store_dtype")  # ModelOpt's, DeepSeek's and MiMo's
_STRATEGIES = {"tensor": "tensor", "channel": "row", "block": "block"}
# The format, and whether the checkpoint would quantize the activations too.
_FORMAT_METHODS = {
    "mxfp4": ("mxfp4", False),
    "nvfp4": ("nvfp4", True),
    "w4a16_nvfp4": ("nvfp4", False),
    "w8a16": ("int8", False),
}
# The format, its group size unless told, and whether it has zero points.
_TORCHAO = {
    "int4weightonly": ("int4", 128, True),
    "int8weightonly": ("int8", WHOLE_ROW, False),
    "float8weightonly": ("e4m3", WHOLE_ROW, False),
    "intxweightonly": ("int8", WHOLE_ROW, False),
    "nvfp4weightonly": ("nvfp4", 16, False),
}


@dataclass(frozen=True)
class Scheme:
    """How a layer is quantized: both operands by `dtype`, or its weights by `packing`. Neither: no kernel."""

    name: str
    dtype: str = ""
    scaling: str = "tensor"
    packing: Packing | None = None
    remark: str = ""  # why it is not served, or how ours differs


def method_of(settings: Settings) -> str:
    return str(settings.get("quant_algo") or settings.get("quant_method") or "an unnamed method").lower()


def scheme_of(settings: Settings) -> Scheme:
    """The scheme of a method that has one for every layer."""
    method = method_of(settings)
    if method in _FP8_METHODS:
        dtype = dtypes.lookup(settings.get("fmt", "e4m3"))
        return _scaled(method, dtype, _FP8_METHODS[method], settings.get("weight_block_size"))
    if method in _FORMAT_METHODS:
        format, has_inputs = _FORMAT_METHODS[method]
        return _packed(method, format, None, has_inputs=has_inputs)
    if method in ("gptq", "awq", "w4a16_awq"):
        return _integer(method, settings)
    return _torchao(settings) if method == "torchao" else Scheme(method)


def experts_scheme_of(settings: Settings) -> Scheme | None:
    """The scheme of routed experts, to which an fp8 checkpoint may give another format; None if plain."""
    key = next((key for key in _EXPERTS_FORMAT if settings.get(key) is not None), None)
    if not key or dtypes.lookup(name := str(settings[key]).lower()) == "e4m3":
        return scheme_of(settings)
    if dtypes.lookup(name) in dtypes.FLOATS:
        return None
    if name in ("fp4", "mxfp4", "nvfp4"):  # DeepSeek's "fp4" has a scale for each 32 values
        return _packed(method_of(settings), "mxfp4" if name == "fp4" else name, None, has_inputs=True)
    return Scheme(method_of(settings), remark=f"its {key} is {shown(settings[key])}")


def compressed(group: Settings) -> Scheme:
    """The scheme of one of compressed-tensors' config_groups."""
    method = "compressed-tensors"
    weights, inputs = section(group.get("weights")), section(group.get("input_activations"))
    bits, strategy = _read(whole_number, weights, "num_bits"), str(weights.get("strategy"))
    is_float = weights.get("type") == "float"
    if strategy in _STRATEGIES and bits == _read(whole_number, inputs, "num_bits") == 8:
        scaling = "row" if inputs.get("strategy") == "token" else _STRATEGIES[strategy]
        return _scaled(method, "e4m3" if is_float else "int8", scaling, weights.get("block_structure"))
    size = WHOLE_ROW if strategy in ("tensor", "channel") else _read(group_size, weights, "group_size")
    if is_float and bits == 4:
        return _packed(method, "mxfp4" if size == 32 else "nvfp4", size, has_inputs=bool(inputs))
    is_by_token = (inputs.get("strategy"), inputs.get("dynamic"), inputs.get("num_bits")) == (
        "token",
        True,
        8,
    )
    rows = ("e4m3" if inputs.get("type") == "float" else "int8") if is_by_token and bits == 4 else ""
    if (inputs and not rows) or size is None or (is_float and bits != 8):
        return Scheme(method)
    is_symmetric = _read(boolean, weights, "symmetric", usual=True)
    return _packed(method, "e4m3" if is_float else f"int{bits}", size, not is_symmetric, activations=rows)


def _integer(method: str, settings: Settings) -> Scheme:
    bits = _read(whole_number, settings, "bits", "w_bit") or (None if method == "gptq" else 4)
    if not bits:
        return Scheme(method, remark="it names no bits")
    if method == "gptq":
        has_zeros = not _read(boolean, settings, "sym", usual=True)
    else:
        has_zeros = _read(boolean, settings, "zero_point", "has_zero_point", usual=method == "awq")
    size = _read(group_size, settings, "group_size", "q_group_size") or 128
    return _packed(method, f"int{bits}", size, has_zeros)


def _torchao(settings: Settings) -> Scheme:
    kind, data = settings.get("quant_type"), section(settings.get("quant_type_kwargs"))
    if isinstance(kind, dict):
        config = section(kind.get("default"))
        kind, data = config.get("_type"), section(config.get("_data"))
    name = str(kind).lower().replace("_", "").removesuffix("config")
    if name not in _TORCHAO:
        return Scheme("torchao", remark=f"it is {shown(kind)}")
    format, size, has_zeros = _TORCHAO[name]
    if dtype := section(data.get("weight_dtype")).get("_data"):
        format = dtypes.lookup(dtype) or str(dtype)
    granularity = section(section(data.get("granularity")).get("_data"))
    size = _read(group_size, granularity, "group_size") or _read(group_size, data, "group_size") or size
    has_zeros |= section(data.get("mapping_type")).get("_data") == "ASYMMETRIC"
    return _packed("torchao", format, size, has_zeros)


def _scaled(method: str, dtype: str | None, scaling: str, block: object) -> Scheme:
    if isinstance(block, list):
        block = [whole_number("a side of the quantization's block", side) for side in block]
    if dtype not in (*dtypes.FP8, "int8") or block not in (None, [SCALE_BLOCK, SCALE_BLOCK]):
        return Scheme(method)
    return Scheme(method, str(dtype), "block" if block else scaling)


def _packed(
    method: str,
    format: str,
    size: int | None,
    has_zeros: bool = False,
    has_inputs: bool = False,
    activations: str = "",
) -> Scheme:
    try:
        scheme = Scheme(method, packing=Packing.of(format, size, has_zeros, activations))
    except InputError as error:
        return Scheme(method, remark=str(error))
    remark = f"the checkpoint quantizes activations too, but {format} weights are tuned with 16-bit ones"
    return replace(scheme, remark=remark) if has_inputs else scheme


def _read(reader: Callable[[str, Any], Any], settings: Settings, *keys: str, usual: Any = None) -> Any:
    """The value of the first of `keys` that has one."""
    key = next((key for key in keys if settings.get(key) is not None), None)
    return reader(f"the quantization's {key}", settings[key]) if key else usual


def section(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
