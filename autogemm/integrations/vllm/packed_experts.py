"""Experts with weights in int4, int8 or mxfp4, and 16-bit activations.

Ours stand for the whole of the method's `apply`. Routing, shared experts and the sum over ranks stay vLLM's.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autogemm import dtypes
from autogemm.device import Device
from autogemm.integrations.vllm import repacking, rivals, schemes
from autogemm.integrations.vllm.experts import ACTIVATIONS, local_ids, random_routing
from autogemm.ops.moe import experts
from autogemm.ops.quantized import PackedTensor
from autogemm.ops.quantized.encoding import HALF, Encoded, converted
from autogemm.problem import Problem

_PROJECTIONS = ("w13_", "w2_")  # how the names start, of the gate and up's parameters and of the down's
_GPT_OSS = "GptOssMxfp4MoEMethod"
_PIECE_BYTES = 1 << 25  # of a checkpoint's words, read at once. Their temporaries take 30 times as much.


class Format(NamedTuple):
    read: Callable[[dict[str, Tensor], int], Encoded]  # some experts of one projection, and its K
    words: str
    scales: str


def _gptq(given: dict[str, Tensor], k: int) -> Encoded:
    return _compressed({"weight_packed": given["qweight"], "weight_scale": given["scales"]}, k)


def _awq(given: dict[str, Tensor], k: int) -> Encoded:
    return schemes.awq(*(given[name].mT for name in ("qweight", "qzeros", "scales")))


def _mxfp4(given: dict[str, Tensor], k: int) -> Encoded:
    return _compressed({"weight_packed": given["weight"], "weight_scale": given["weight_scale"]}, k)


def _compressed(given: dict[str, Tensor], k: int) -> Encoded:
    return schemes.compressed(given | {"weight_shape": torch.tensor([given["weight_scale"].shape[1], k])})


_PACKED = Format(_compressed, "weight_packed", "weight_scale")
_MXFP4 = Format(_mxfp4, "weight", "weight_scale")

# By the class of a layer's method.
_FORMATS = {
    "AutoGPTQMoEMethod": Format(_gptq, "qweight", "scales"),
    "AutoAWQMoEMethod": Format(_awq, "qweight", "scales"),
    "CompressedTensorsWNA16MoEMethod": _PACKED,
    "CompressedTensorsWNA16MarlinMoEMethod": _PACKED,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _PACKED,  # unless vLLM quantizes the activations too
    "PackedMxfp4MoEMethod": _PACKED,
    "Mxfp4MoEMethod": _MXFP4,
    _GPT_OSS: _MXFP4,
}


def offer(model: nn.Module) -> None:
    """Before vLLM processes the weights that it has loaded."""
    if any(type(module).__module__.startswith("vllm.models.") for module in model.modules()):
        return  # these are written for certain kernels of vLLM's, and reach into them
    for runner in model.modules():
        layer = getattr(runner, "routed_experts", None)
        name = type(getattr(layer, "quant_method", None)).__name__
        if name in _FORMATS and hasattr(runner, "router") and _is_plain(layer, name):
            _Experts(layer, name, runner.router)


def _is_plain(layer: Any, name: str) -> bool:
    """Whether it declares nothing that we lack. An engine's first weights may be too small to show that."""
    moe, method = layer.moe_config, layer.quant_method
    ranks, scheme = moe.moe_parallel_config, getattr(method, "quant_config", None)
    gating = moe.activation.value, getattr(moe, "swiglu_limit", None)
    lacked = (
        gating not in ([("swigluoai", None)] if name == _GPT_OSS else [(x, None) for x in ACTIVATIONS]),
        layer.apply_router_weight_on_input,
        # Each rank chooses by itself, so none may trade tokens or weights in a form that its kernel sets.
        max(ranks.dp_size, ranks.pcp_size, ranks.sp_size) > 1 or ranks.enable_eplb,
        method.skip_forward_padding or method.has_unpadded_output,
        getattr(scheme, "desc_act", False) or getattr(method, "actorder", None) in ("group", "dynamic"),
        not getattr(scheme, "is_sym", True),  # GPTQ's zero points, whose writers disagree
    )
    return layer.params_dtype in HALF and not any(lacked)


class _Experts(repacking.Repacking):
    def __init__(self, layer: Any, name: str, router: Any) -> None:
        super().__init__(layer, name)
        self._format, self._router = _FORMATS[name], router

    def read(self, layer: Any, given: dict[str, Tensor]) -> list[Encoded]:
        depths = layer.moe_config.hidden_dim, layer.moe_config.intermediate_size_per_partition
        return [self._stack(layer, given, *each) for each in zip(_PROJECTIONS, depths, strict=True)]

    def _stack(self, layer: Any, given: dict[str, Tensor], prefix: str, k: int) -> Encoded:
        """One projection of all the rank's experts."""
        is_transposed = getattr(getattr(layer, prefix + self._format.words), "is_transposed", False)
        tensors = {
            name.removeprefix(prefix): x.mT if is_transposed else x
            for name, x in given.items()
            if name.startswith(prefix) and x.dim() == 3
        }
        words = tensors[self._format.words]
        step = max(1, _PIECE_BYTES // words[0].nbytes)

        def piece(start: int) -> Encoded:
            some = {name: self._gate_first(prefix, x[start : start + step]) for name, x in tensors.items()}
            return converted(self._format.read(some, k), layer.params_dtype)

        first, *_ = pieces = [piece(start) for start in range(0, len(words), step)]
        words, scales = map(torch.cat, zip(*(each.tensors for each in pieces), strict=True))
        return first._replace(words=words, row_scales=scales)

    def _gate_first(self, prefix: str, x: Tensor) -> Tensor:
        """gpt-oss alternates the gate's rows with the up's."""
        is_interleaved = self.name == _GPT_OSS and prefix == _PROJECTIONS[0]
        return torch.cat([x[:, 0::2], x[:, 1::2]], 1) if is_interleaved else x

    def compare(self, layer: Any, weights: list[Encoded], device: Device) -> rivals.Speedups:
        from vllm.config import get_current_vllm_config
        from vllm.forward_context import set_forward_context

        first, count, top = weights[0], layer.global_num_experts, layer.top_k
        twins = functools.cache(lambda: self.twins(layer, weights))

        def pair(tokens: int, _: int, random: torch.Generator) -> Any:
            """Each copy is routed anew, and so reads other experts' weights."""
            x = rivals.random_rows(tokens, first.k, first.dtype, random)
            ours, theirs = twins()
            if not theirs.quant_method.is_monolithic:
                routing = random_routing(tokens, count, top, random)
                return [functools.partial(_apply, each, x, *routing) for each in (ours, theirs)]
            # That kernel routes too, so the router counts in our time. No logits tie, even in 16 bits.
            places = torch.rand(tokens, count, generator=random, device=x.device).argsort()
            logits = (places / -8).to(layer.moe_config.router_logits_dtype)
            return (
                lambda: _apply(ours, x, *self._router.select_experts(x, logits)),
                lambda: theirs.quant_method.apply_monolithic(theirs, x, logits),
            )

        (here, n), sort = first.rows, {"dtype": dtypes.parse(first.dtype), **first.packing.keywords}
        problem = Problem(top, n, first.k, op="grouped_mm", batch=here, top=top, **sort)
        kernel = getattr(self.theirs, "experts_cls", None) or type(self.theirs)
        with set_forward_context(None, get_current_vllm_config()):
            rival = f"{kernel.__name__} with {count} experts"
            return rivals.compare(rival, problem, pair, device, is_for_good=True)

    def rehearse(self, layer: Any, tokens: int) -> None:
        words = getattr(layer, _PROJECTIONS[0] + self._format.words)
        x = words.data.new_zeros(tokens, layer.moe_config.hidden_dim, dtype=layer.params_dtype)
        random = torch.Generator(x.device).manual_seed(0)
        _apply(layer, x, *random_routing(tokens, layer.global_num_experts, layer.top_k, random))

    def install(self, layer: Any, weights: list[Encoded]) -> None:
        from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
        from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExpertsModular

        words, scales, activation = self._format.words, self._format.scales, layer.moe_config.activation.value
        for prefix, weight in zip(_PROJECTIONS, weights, strict=True):
            bias = _bias(layer, f"{prefix}bias")
            bias = None if bias is None else self._gate_first(prefix, bias).to(weight.dtype)
            ours = {words: weight.words, scales: weight.row_scales, "bias": bias}
            repacking.register(layer, {prefix + name: x for name, x in ours.items()})
        facts = [(weight.packing, weight.k, weight.dtype) for weight in weights]

        def apply(
            layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
        ) -> Tensor:
            own = layer._parameters
            gate_up, down = (
                PackedTensor.of(Encoded(own[prefix + words].data, own[prefix + scales].data, *each))
                for prefix, each in zip(_PROJECTIONS, facts, strict=True)
            )
            return experts(
                *(x, gate_up, down, local_ids(topk_ids, layer.expert_map), topk_weights),
                activation="gpt_oss" if self.name == _GPT_OSS else activation,
                gate_up_bias=layer.w13_bias,
                down_bias=layer.w2_bias,
            )

        # By these vLLM knows that it has to route, and that it has no kernel to warm up.
        method = layer.quant_method
        method.apply, method.experts_cls = apply, FusedMoEExpertsModular
        method.get_fused_moe_quant_config = lambda _: FUSED_MOE_UNQUANTIZED_CONFIG


def _apply(layer: Any, x: Tensor, weights: Tensor, ids: Tensor) -> Any:
    return layer.quant_method.apply(layer, x, weights, ids, None, None)


def _bias(layer: Any, name: str) -> Tensor | None:
    """For GPTQ, vLLM makes biases that it uses only if the checkpoint has them."""
    bias = getattr(layer, name, None)
    is_used = layer.moe_config.has_bias or name in getattr(layer, "_loaded_expert_biases", ())
    return bias.data if is_used and bias is not None else None
