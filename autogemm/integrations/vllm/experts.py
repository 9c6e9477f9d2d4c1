"""Experts, within vLLM's modular kernel. Routing, and all traffic between ranks, stay vLLM's.

Both sides read the same weights, so each size goes to the faster.
"""

import functools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.device import Device
from autogemm.imports import when_imported
from autogemm.integrations.vllm import rivals, routed
from autogemm.ops.quantized.encoding import HALF
from autogemm.problem import Problem

Arguments = dict[str, Any]  # of the `apply` of vLLM's experts

# By their modules. Other backends shuffle the weights, or round between the GEMMs in their own way.
_KERNELS = {"triton_moe": "TritonExperts", "triton_cutlass_moe": "TritonOrCutlassExperts"}
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")  # that gate, by the names that vLLM and we share
# Values need not show these: a trainer's engine starts on tiny random weights, and gets the real ones later.
_LACKED = operator.attrgetter(
    "quant_config.w1_bias",
    "quant_config.w2_bias",
    "quant_config.gemm1_clamp_limit",
    "moe_config.swiglu_limit",
)
_UNSUMMED = ("defer_finalize", "post_gemm2_hook")  # after 0.26, a model may ask for each choice's row
# Of a whole output, relative. Where two right kernels differ in the last bit between the GEMMs, rounding to
# fp8 may widen that to a whole step. Roundings that are independent differ by half of this.
_MOST_FP8_ERROR = 0.08


@functools.cache
def install() -> None:
    for module, name in _KERNELS.items():
        when_imported(f"vllm.model_executor.layers.fused_moe.experts.{module}", functools.partial(wrap, name))


def wrap(name: str, module: ModuleType) -> None:
    """Each layer has an instance, and is checked by itself. What a subclass adds is unknown to us."""
    kind = getattr(module, name)
    theirs = kind.apply

    @functools.wraps(theirs)
    def apply(self: Any, *args: Any, **given: Any) -> Any:
        if args or type(self) is not kind or any(getattr(self, each, None) for each in _UNSUMMED):
            return theirs(self, *args, **given)
        known = vars(self).setdefault("_autogemm_known", rivals.Known())
        wins = known.wins(None, given["hidden_states"], functools.partial(_compare, self, theirs, given))
        return _ours(self, **given) if wins else theirs(self, **given)

    kind.apply = apply


def rehearse(layer: Any, tokens: int, device: Device) -> None:
    """For a server that is listening, with the arguments that vLLM will give the layer's kernel."""
    kernel, weight = layer.quant_method.moe_kernel.fused_experts, layer.w13_weight.data
    if type(kernel).__name__ not in _KERNELS.values():
        return
    random = torch.Generator(weight.device).manual_seed(0)
    weights, ids = random_routing(tokens, layer.global_num_experts, layer.top_k, random)
    rows = weight.new_empty(tokens, weight.shape[2])
    given = {
        "output": torch.empty_like(rows, dtype=layer.params_dtype),
        "hidden_states": rows,
        "w1": weight,
        "w2": layer.w2_weight,
        "topk_weights": weights,
        "topk_ids": ids,
        "activation": layer.moe_config.activation,
        "a2_scale": kernel.quant_config.a2_scale,
        **{
            x: getattr(layer, x) for x in ("global_num_experts", "expert_map", "apply_router_weight_on_input")
        },
    }
    _compare(kernel, kernel.apply, given, device)


def _compare(kernel: Any, theirs: Callable[..., Any], given: Arguments, device: Device) -> rivals.Speedups:
    if not (problem := _problem(kernel, given)):
        return rivals.Speedups()
    pair, tokens = functools.partial(_pair, kernel, theirs, given), len(given["hidden_states"])
    rival = f"{type(kernel).__name__} with {given['global_num_experts']} experts"
    if not problem.scaling:
        return rivals.compare(rival, problem, pair, device, tokens)
    rival += f", rounding {routed.rounding_of(kernel.quant_config)}"
    return rivals.compare(rival, problem, pair, device, tokens, _MOST_FP8_ERROR)


def _problem(kernel: Any, given: Arguments) -> Problem | None:
    """The first GEMM of one token. None for a layer that we lack."""
    x, weight, top = given["hidden_states"], given["w1"], given["topk_ids"].shape[1]
    if given["activation"].value not in ACTIVATIONS or given["apply_router_weight_on_input"]:
        return None
    if any(each is not None for each in _LACKED(kernel)):
        return None
    scaling, out = routed.scaling_of(kernel.quant_config, weight, given["w2"]), given["output"].dtype
    if out not in HALF or not x.dtype == weight.dtype == (routed.FP8 if scaling else out):
        return None
    count, n, k = weight.shape
    sort: dict[str, Any] = {
        "dtype": dtypes.parse(x.dtype),
        "out_dtype": dtypes.parse(out),
        "scaling": scaling,
    }
    return Problem(top, n, k, op="grouped_mm", batch=count, top=top, **sort)


def local_ids(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """`expert_map` gives this rank's index of each expert, or -1, which also marks padding."""
    ids = ids if ids.dtype.is_signed else ids.view(torch.int32)
    return ids if expert_map is None else torch.where(ids < 0, -1, expert_map[ids])


def random_routing(tokens: int, count: int, top: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Each token's weights and experts, as a router gives them. A load has changed the default dtype."""
    scores = torch.rand(tokens, count, generator=random, device=random.device, dtype=torch.float32)
    weights, ids = scores.topk(top)
    return weights, ids.int()


def _ours(kernel: Any, *, topk_ids: Tensor, expert_map: Tensor | None, **given: Any) -> None:
    routed.run(kernel, local_ids(topk_ids, expert_map), **given)


def _pair(
    kernel: Any, theirs: Callable[..., Any], given: Arguments, tokens: int, _: int, random: torch.Generator
) -> Any:
    """Each copy is routed anew, and so reads other experts' weights. A start's own routing is all alike."""
    dtype, ids, declared = given["output"].dtype, given["topk_ids"], kernel.quant_config
    weights, chosen = random_routing(tokens, given["global_num_experts"], ids.shape[1], random)
    routing = {"topk_weights": weights.to(given["topk_weights"].dtype), "topk_ids": chosen.to(ids.dtype)}
    x = rivals.random_rows(tokens, given["hidden_states"].shape[1], dtype, random)
    inputs = given | routing | {"hidden_states": x, "expert_tokens_meta": None}
    if given["hidden_states"].dtype == routed.FP8:
        inputs["hidden_states"], inputs["a1q_scale"] = routed.rounded(declared, x, declared.a1_scale)

    def call(apply: Callable[..., Any], output: Tensor) -> Tensor:
        apply(kernel, **inputs | {"output": output})
        return output

    return [functools.partial(call, each, torch.empty_like(x)) for each in (_ours, theirs)]
