"""Unquantized experts, within vLLM's modular kernel. Routing, and all traffic between ranks, stay vLLM's."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.imports import when_imported
from autogemm.integrations.vllm import rivals
from autogemm.ops.moe import experts
from autogemm.ops.quantized.encoding import HALF
from autogemm.problem import Problem

Arguments = dict[str, Any]  # of the `apply` of vLLM's experts

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")  # that gate, by the names that vLLM and we share
# Values need not show these: a trainer's engine starts on tiny random weights, and gets the real ones later.
_LACKED = ("w1_bias", "w2_bias", "gemm1_clamp_limit")
_CHOICE = "_autogemm_speedups"


@functools.cache
def install() -> None:
    when_imported("vllm.model_executor.layers.fused_moe.experts.triton_moe", wrap)


def wrap(module: ModuleType) -> None:
    """Each layer has an instance, and is checked by itself."""
    theirs = module.TritonExperts.apply

    @functools.wraps(theirs)
    def apply(self: Any, *args: Any, **given: Any) -> Any:
        if args:
            return theirs(self, *args, **given)
        if _CHOICE not in vars(self) and (device := rivals.device_for(x := given["hidden_states"])):
            problem = _problem(given, self.quant_config)
            pair = functools.partial(_pair, functools.partial(theirs, self), given)
            rival = f"TritonExperts with {given['global_num_experts']} experts"
            speedups = rivals.compare(rival, problem, pair, device, len(x)) if problem else rivals.Speedups()
            setattr(self, _CHOICE, speedups)
        wins = _CHOICE in vars(self) and getattr(self, _CHOICE).wins_at(len(given["hidden_states"]))
        return _ours(**given) if wins else theirs(self, **given)

    module.TritonExperts.apply = apply


def _problem(given: Arguments, declared: Any) -> Problem | None:
    """The first GEMM of one token. None for a layer that we lack."""
    x, weight, top = given["hidden_states"], given["w1"], given["topk_ids"].shape[1]
    is_plain = x.dtype == weight.dtype and x.dtype in HALF and not given["apply_router_weight_on_input"]
    if not is_plain or given["activation"].value not in _ACTIVATIONS:
        return None
    if any(getattr(declared, name) is not None for name in _LACKED):
        return None
    count, n, k = weight.shape
    return Problem(top, n, k, op="grouped_mm", dtype=dtypes.parse(x.dtype), batch=count, top=top)


def _ours(
    *,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    expert_map: Tensor | None,
    **_: object,
) -> None:
    """`expert_map` gives this rank's index of each expert, or -1, which also marks padding."""
    ids = topk_ids if topk_ids.dtype.is_signed else topk_ids.view(torch.int32)
    ids = ids if expert_map is None else torch.where(ids < 0, -1, expert_map[ids])
    output.copy_(experts(hidden_states, w1.data, w2.data, ids, topk_weights, activation=activation.value))


def _pair(theirs: Callable[..., Any], given: Arguments, tokens: int, _: int, random: torch.Generator) -> Any:
    """Each copy is routed anew, and so reads other experts' weights. A start's own routing is all alike."""
    x, ids = given["hidden_states"], given["topk_ids"]
    scores = torch.rand(tokens, given["global_num_experts"], generator=random, device=x.device)
    weights, chosen = scores.topk(ids.shape[1])
    routed = {"topk_weights": weights.to(given["topk_weights"].dtype), "topk_ids": chosen.to(ids.dtype)}
    inputs = given | routed | {"hidden_states": rivals.random_rows(tokens, x.shape[1], x, random)}

    def call(apply: Callable[..., Any], output: Tensor) -> Tensor:
        apply(**inputs | {"output": output, "expert_tokens_meta": None})
        return output

    return [functools.partial(call, each, x.new_empty(tokens, x.shape[1])) for each in (_ours, theirs)]
