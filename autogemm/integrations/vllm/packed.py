"""Linear layers with quantized weights and 16-bit activations.

A weight is held once, so it is packed for our kernels or for vLLM's, whichever are faster over the sizes that
the engine captures. It is read before vLLM repacks it, while its tensors still have the checkpoint's form.
"""

import copy
import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.integrations.vllm import rivals
from autogemm.integrations.vllm.plain import bias_of
from autogemm.log import warn_once
from autogemm.ops.dense import linear_gemm
from autogemm.ops.quantized import checkpoints
from autogemm.ops.quantized.encoding import HALF, Encoded, converted
from autogemm.problem import Problem


class Format(NamedTuple):
    read: Callable[[Any, dict[str, Tensor]], Encoded]  # from a layer and its parameters
    words: str  # the parameters that hold our packing afterwards. vLLM looks for these names.
    scales: str


def _gptq(layer: Any, given: dict[str, Tensor]) -> Encoded:
    """vLLM takes only the symmetric sort, and never reads its zero points."""
    tensors = {"weight_packed": given["qweight"].mT, "weight_scale": given["scales"].mT}
    if getattr(layer.quant_method.quant_config, "desc_act", False):
        tensors["weight_g_idx"] = given["g_idx"]
    return _compressed(layer, tensors)


def _awq(layer: Any, given: dict[str, Tensor]) -> Encoded:
    size = _group_size(layer, len(given["scales"]))
    return checkpoints.awq(given["qweight"], given["qzeros"], given["scales"], group_size=size)


def _compressed(layer: Any, given: dict[str, Tensor]) -> Encoded:
    """A layer may be several of the checkpoint's side by side, or one rank's part of one."""
    widths, tensors = torch.tensor(layer.output_partition_sizes), dict(given)
    tensors["weight_shape"] = torch.tensor([int(widths.sum()), layer.input_size_per_partition])
    if "weight_global_scale" in given:
        tensors["weight_global_scale"] = given["weight_global_scale"].max()  # as vLLM has it
    if (scales := given["weight_scale"]).dim() == 1:
        scales = tensors["weight_scale"] = scales.repeat_interleave(widths.to(scales.device))[:, None]
    blocks = getattr(layer, "weight_block_size", None)
    size = _group_size(layer, scales.shape[1])
    return checkpoints.compressed_tensors(tensors, group_size=size, block_structure=blocks)


def _group_size(layer: Any, count: int) -> int | None:
    """vLLM refuses a group that does not divide K."""
    return layer.input_size_per_partition // count if count > 1 else None


_PACKED = Format(_compressed, "weight_packed", "weight_scale")

# By the class of a layer's scheme, or else of its method.
_FORMATS = {
    "AutoGPTQLinearMethod": Format(_gptq, "qweight", "scales"),
    "AutoAWQMarlinLinearMethod": Format(_awq, "qweight", "scales"),
    "AutoAWQLinearMethod": Format(_awq, "qweight", "scales"),
    "CompressedTensorsWNA16": _PACKED,
    "CompressedTensorsW4A4Fp4": _PACKED,  # where vLLM quantizes the activations too, the values differ
    "CompressedTensorsW4A4Mxfp4": _PACKED,
    "CompressedTensorsW8A16Fp8": Format(_compressed, "weight", "weight_scale"),
}


def offer(model: nn.Module) -> None:
    """Before vLLM processes the weights that it has loaded."""
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        name = type(getattr(layer, "scheme", method)).__name__
        if name in _FORMATS and getattr(layer, "params_dtype", None) in HALF:
            ours = copy.copy(method)  # one method may serve several layers
            ours.process_weights_after_loading = _Processing(method, name)  # type: ignore[union-attr]
            layer.quant_method = ours  # type: ignore[assignment]


def taken(model: nn.Module) -> list[str]:
    """The layers that have our packing, each with what a graph assumes of it."""
    return [f"{name} {x.autogemm_packing}" for name, x in model.named_modules() if _is_ours(x)]


def _is_ours(layer: nn.Module) -> bool:
    return hasattr(layer, "autogemm_packing")


class _Processing:
    """vLLM calls it again for each later load into the layer, whose graphs then stay as they are."""

    def __init__(self, theirs: Any, name: str) -> None:
        self._theirs, self._name, self._format, self._is_decided = theirs, name, _FORMATS[name], False

    def __call__(self, layer: Any) -> None:
        is_decided, self._is_decided = self._is_decided, True
        encoded = (self._read(layer) if _is_ours(layer) else None) if is_decided else self._if_faster(layer)
        if encoded:
            self._pack(layer, encoded)
        else:
            type(self._theirs).process_weights_after_loading(layer.quant_method, layer)

    def _read(self, layer: Any) -> Encoded:
        given = {name: each.data for name, each in layer.named_parameters(recurse=False)}
        return converted(self._format.read(layer, given), layer.params_dtype)

    def _if_faster(self, layer: Any) -> Encoded | None:
        if not (device := rivals.device_for(getattr(layer, self._format.words))):
            return None
        try:
            encoded = self._read(layer)
        except (InputError, LookupError, AttributeError) as error:
            warn_once(f"vLLM keeps some layers of {self._name}: {error}")
            return None

        @functools.cache
        def twins(_copy: int) -> tuple[Any, Any]:
            ours, theirs = _twin(layer, layer.quant_method), _twin(layer, self._theirs)
            self._pack(ours, encoded.map(Tensor.clone))
            theirs.quant_method.process_weights_after_loading(theirs)
            return ours, theirs

        def pair(tokens: int, copy: int, random: torch.Generator) -> Any:
            x = rivals.random_rows(tokens, encoded.k, encoded.words.new_empty(0, dtype=encoded.dtype), random)
            return [
                functools.partial(each.quant_method.apply, each, x, bias_of(each)) for each in twins(copy)
            ]

        shape = len(encoded.row_scales), encoded.k
        bias = "" if bias_of(layer) is None else "bias"
        dtype = dtypes.parse(encoded.dtype)
        problem = Problem(1, *shape, dtype=dtype, epilogue=bias, **encoded.packing.keywords)
        kernel = getattr(getattr(layer, "scheme", self._theirs), "kernel", None)
        rival = (type(kernel).__name__ if kernel else self._name) + " reordered" * (encoded.order is not None)
        speedups = rivals.compare(rival, problem, pair, device).raced.values()
        return encoded if speedups and statistics.geometric_mean(speedups) > rivals.MARGIN else None

    def _pack(self, layer: Any, encoded: Encoded) -> None:
        """vLLM's other parameters stay, and are small."""
        words, scales = self._format.words, self._format.scales
        if (before := vars(layer).setdefault("autogemm_packing", str(encoded))) != str(encoded):
            raise InputError(f"a layer that has {before} cannot load {encoded}; start vLLM on these weights")
        for name, x in (
            (words, encoded.words),
            (scales, encoded.row_scales),
            ("autogemm_order", encoded.order),
        ):
            layer.register_parameter(name, None if x is None else nn.Parameter(x, requires_grad=False))
        gemms = [linear_gemm(has_bias, None, False, encoded.packing) for has_bias in (False, True)]
        texts = tuple(gemm.signature.text for gemm in gemms)

        def apply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
            x = x if layer.autogemm_order is None else x.index_select(-1, layer.autogemm_order)
            biases = [] if bias is None else [bias]
            tensors = [x, getattr(layer, words), *biases, getattr(layer, scales)]
            if torch.compiler.is_compiling():
                return torch.ops.autogemm.gemm(tensors, texts[len(biases)])  # type: ignore[no-any-return]
            return gemms[len(biases)].run([each.data for each in tensors])[0]

        layer.quant_method.apply = apply


def _twin(layer: Any, method: Any) -> Any:
    """With tensors of its own, and its own copy of what vLLM's kernel notes as it repacks them."""
    twin = copy.copy(layer)
    twin._buffers, twin._modules = dict(layer._buffers), dict(layer._modules)
    twin._parameters = {name: x if x is None else _clone(x) for name, x in layer._parameters.items()}
    twin.quant_method = _with_own_kernel(method)
    if hasattr(layer, "scheme"):
        twin.scheme = _with_own_kernel(layer.scheme)
    return twin


def _with_own_kernel(holder: Any) -> Any:
    holder = copy.copy(holder)
    vars(holder).update({name: copy.copy(x) for name, x in vars(holder).items() if name.endswith("kernel")})
    return holder


def _clone(parameter: Tensor) -> Tensor:
    clone = Tensor._make_subclass(type(parameter), parameter.data.clone(), False)
    vars(clone).update(vars(parameter))
    return clone
