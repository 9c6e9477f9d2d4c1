"""Unquantized linear layers. vLLM's kernel for them is torch's, which is in every race of the tuner."""

from typing import Any

import torch
from torch import Tensor, nn

from autogemm import families
from autogemm.ops.dense import linear
from autogemm.runtime import host

_METHODS = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")


def take(model: nn.Module) -> None:
    """Those for which vLLM has tuned a kernel of its own keep it."""
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for layer in model.modules():
        method, weight = getattr(layer, "quant_method", None), getattr(layer, "weight", None)
        is_plain = type(method).__name__ in _METHODS and isinstance(layer, LinearBase | ParallelLMHead)
        if is_plain and isinstance(weight, Tensor) and weight.dim() == 2:
            device = host.device_of(weight.device)
            if device and families.any_serves(device.kind) and not getattr(layer, "use_skinny_gemm", False):
                layer.quant_method.apply = _apply  # type: ignore[union-attr, method-assign]


def _apply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """In a graph, a plain GEMM for our pass to find. vLLM's parameters are of subclasses of its own."""
    if torch.compiler.is_compiling():
        return nn.functional.linear(x, layer.weight, bias)
    return linear(x, layer.weight.data, None if bias is None else bias.data)
