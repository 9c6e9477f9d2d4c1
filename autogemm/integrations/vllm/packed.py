"""Linear layers with quantized weights and 16-bit activations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autogemm import dtypes
from autogemm.device import Device
from autogemm.integrations.vllm import repacking, rivals, schemes
from autogemm.integrations.vllm.plain import bias_of
from autogemm.ops.dense import linear_gemm
from autogemm.ops.quantized.encoding import HALF, Encoded, converted
from autogemm.problem import Problem


class Format(NamedTuple):
    read: Callable[[Any, dict[str, Tensor]], Encoded]  # from a layer and its parameters
    words: str
    scales: str


def _gptq(layer: Any, given: dict[str, Tensor]) -> Encoded:
    """vLLM takes only the symmetric sort, and never reads its zero points."""
    tensors = {"weight_packed": given["qweight"].mT, "weight_scale": given["scales"].mT}
    if getattr(layer.quant_method.quant_config, "desc_act", False):
        tensors["weight_g_idx"] = given["g_idx"]
    return _compressed(layer, tensors)


def _awq(layer: Any, given: dict[str, Tensor]) -> Encoded:
    return schemes.awq(given["qweight"], given["qzeros"], given["scales"])


def _compressed(layer: Any, given: dict[str, Tensor]) -> Encoded:
    """A layer may be several of the checkpoint's side by side, or one rank's part of one."""
    widths, tensors = torch.tensor(layer.output_partition_sizes), dict(given)
    tensors["weight_shape"] = torch.tensor([int(widths.sum()), layer.input_size_per_partition])
    if "weight_global_scale" in given:
        tensors["weight_global_scale"] = given["weight_global_scale"].max()  # as vLLM has it
    if (scales := given["weight_scale"]).dim() == 1:
        tensors["weight_scale"] = scales.repeat_interleave(widths.to(scales.device))[:, None]
    return schemes.compressed(tensors, getattr(layer, "weight_block_size", None))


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
            _Linear(layer, name)


class _Linear(repacking.Repacking):
    def read(self, layer: Any, given: dict[str, Tensor]) -> list[Encoded]:
        return [converted(_FORMATS[self.name].read(layer, given), layer.params_dtype)]

    def compare(self, layer: Any, weights: list[Encoded], device: Device) -> rivals.Speedups:
        (encoded,) = weights
        twins = functools.cache(lambda _copy: self.twins(layer, [encoded.map(Tensor.clone)]))

        def pair(tokens: int, copy: int, random: torch.Generator) -> Any:
            x = rivals.random_rows(tokens, encoded.k, encoded.dtype, random)
            return [
                functools.partial(each.quant_method.apply, each, x, bias_of(each)) for each in twins(copy)
            ]

        shape = len(encoded.row_scales), encoded.k
        bias = "" if bias_of(layer) is None else "bias"
        dtype = dtypes.parse(encoded.dtype)
        problem = Problem(1, *shape, dtype=dtype, epilogue=bias, **encoded.packing.keywords)
        kernel = getattr(getattr(layer, "scheme", self.theirs), "kernel", None)
        rival = (type(kernel).__name__ if kernel else self.name) + " reordered" * (encoded.order is not None)
        return rivals.compare(rival, problem, pair, device, is_for_good=True)

    def rehearse(self, layer: Any, tokens: int) -> None:
        words = getattr(layer, _FORMATS[self.name].words)
        x = words.data.new_zeros(tokens, layer.input_size_per_partition, dtype=layer.params_dtype)
        layer.quant_method.apply(layer, x, bias_of(layer))

    def install(self, layer: Any, weights: list[Encoded]) -> None:
        (encoded,), (_, words, scales) = weights, _FORMATS[self.name]
        ours = {words: encoded.words, scales: encoded.row_scales, "autogemm_order": encoded.order}
        repacking.register(layer, ours)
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
