"""Unquantized linear layers. vLLM's kernel for them is torch's, which is in every race of the tuner."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autogemm import families, settings
from autogemm.errors import NotTunedError
from autogemm.log import warn_once
from autogemm.ops.dense import linear
from autogemm.runtime import host, serving

_METHODS = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")


def take(model: nn.Module) -> None:
    for _, layer in _layers(model):
        layer.quant_method.apply = _apply


def is_ours(layer: Any) -> bool:
    return getattr(getattr(layer, "quant_method", None), "apply", None) is _apply


def rehearse(layer: Any, tokens: int) -> None:
    layer.quant_method.apply(
        layer, layer.weight.data.new_zeros(tokens, layer.weight.shape[1]), bias_of(layer)
    )


def take_invariant(model: nn.Module) -> list[str]:
    """Gives the names of those taken. Each runs now: no call may fall back, and a start leaves some out."""
    assert serving.server
    taken = []
    for name, layer in _layers(model):
        n, k = layer.weight.shape
        try:
            _apply_invariant(layer, layer.weight.data.new_zeros(serving.server.captured, k), bias_of(layer))
        except NotTunedError:
            if settings.mode() == "strict":
                raise
            warn_once(
                f"vLLM keeps its layers of {n}x{k}: no batch-invariant kernel of ours is tuned for them"
            )
        else:
            layer.quant_method = copy.copy(layer.quant_method)  # one method may serve several layers
            layer.quant_method.apply = _apply_invariant
            taken.append(name)
    return taken


def _layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Those for which vLLM has tuned a kernel of its own keep it."""
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for name, layer in model.named_modules():
        method, weight = getattr(layer, "quant_method", None), getattr(layer, "weight", None)
        is_plain = type(method).__name__ in _METHODS and isinstance(layer, LinearBase | ParallelLMHead)
        if is_plain and isinstance(weight, Tensor) and weight.dim() == 2:
            device = host.device_of(weight.device)
            if device and families.any_serves(device.kind) and not getattr(layer, "use_skinny_gemm", False):
                yield name, layer


def _apply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """In a graph, a plain GEMM for our pass to find. vLLM's parameters are of subclasses of its own."""
    if torch.compiler.is_compiling():
        return nn.functional.linear(x, layer.weight, bias)
    return linear(x, layer.weight.data, None if bias is None else bias.data)


def _apply_invariant(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """In a graph, our operator, which Inductor cannot turn into a reduction or part from its bias."""
    if torch.compiler.is_compiling():
        return torch.ops.autogemm.linear(x, layer.weight, bias)  # type: ignore[no-any-return]
    return _apply(layer, x, bias)


def bias_of(layer: Any) -> Tensor | None:
    """As the layer passes it to its method. Of one that is split along K, only the first rank adds it."""
    is_left_out = getattr(layer, "skip_bias_add", False) or (
        hasattr(layer, "reduce_results") and layer.tp_rank
    )
    return None if is_left_out else getattr(layer, "bias", None)
