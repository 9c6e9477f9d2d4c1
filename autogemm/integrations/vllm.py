"""The vLLM plugin. vLLM loads every plugin that is installed, so this one waits to be asked for."""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from autogemm import families, settings
from autogemm.errors import InputError
from autogemm.imports import when_imported
from autogemm.log import or_torch, warn_once
from autogemm.problem.signature import Signature
from autogemm.problem.span import Span

_SLOT = "post_grad_custom_post_pass"
_SHARED_OPTIONS = (_SLOT, "max_autotune_gemm_backends", "coordinate_descent_tuning")
_PLAIN_METHODS = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")


@functools.cache
def register() -> None:
    """Runs in each of vLLM's processes."""
    when_imported("vllm.model_executor.model_loader.base_loader", _wrap_loader)


def _wrap_loader(module: ModuleType) -> None:
    """Loading is the step of a worker that precedes compiling, sizing the KV cache and capturing."""
    theirs = module.BaseModelLoader.load_model

    @functools.wraps(theirs)
    def load_model(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_wanted(vllm_config):
            return theirs(self, vllm_config, *args, **kwargs)
        _add_pass(vllm_config.compilation_config.inductor_compile_config)
        model = theirs(self, vllm_config, *args, **kwargs)
        _take_layers(model, vllm_config.scheduler_config)
        return model

    module.BaseModelLoader.load_model = load_model


def _is_wanted(config: Any) -> bool:
    from vllm import envs

    extra = config.additional_config
    wanted = extra.get("autogemm", False) if isinstance(extra, dict) else False
    if not isinstance(wanted, bool):
        raise InputError(f'"autogemm" in additional_config must be true or false, not {wanted!r}')
    if wanted and envs.VLLM_BATCH_INVARIANT:
        warn_once("vLLM runs without autogemm: VLLM_BATCH_INVARIANT needs vLLM's own kernels")
        return False
    return wanted


def _add_pass(inductor_options: dict[str, Any]) -> None:
    """vLLM takes one pass, of its own class. The user's runs before ours."""
    from vllm.compilation.passes.inductor_pass import CallableInductorPass

    from autogemm.inductor import tuning
    from autogemm.inductor.backend import options

    tuning.is_a_server = True
    if isinstance(getattr(inductor_options.get(_SLOT), "callable", None), _Passes):
        return  # a draft model shares the config
    ours = options(**{name: inductor_options[name] for name in _SHARED_OPTIONS if name in inductor_options})
    if passes := ours.get(_SLOT):
        listed = _Passes(passes if isinstance(passes, list) else [passes])
        ours[_SLOT] = CallableInductorPass(listed, "-".join(str(each.uuid()) for each in listed))
    inductor_options.update(ours)


class _Passes(list[Any]):
    def __call__(self, graph: torch.fx.Graph) -> None:
        for each in self:
            each(graph)


def _take_layers(model: nn.Module, scheduler: Any) -> None:
    from autogemm.runtime import host
    from autogemm.tuning import awaited

    layers = [(layer, getattr(scheduler, limit)) for layer, limit in _plain_layers(model)]
    for where in {layer.weight.device for layer, _ in layers}:
        device = host.device_of(where)
        if device is None or not families.any_serves(device.kind):
            continue
        here = [(layer, most) for layer, most in layers if layer.weight.device == where]
        with or_torch("tune"):
            spans = [span for layer, most in here if (span := _span(layer, most))]
            awaited.tune_missing(spans, device, settings.budget())
        for layer, _ in here:
            layer.quant_method.__class__ = _method(layer.quant_method.__class__)


def _plain_layers(model: nn.Module) -> Iterator[tuple[Any, str]]:
    """Each with the scheduler's limit on its M. Those for which vLLM has tuned a kernel keep it."""
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for layer in model.modules():
        is_plain = type(getattr(layer, "quant_method", None)).__name__ in _PLAIN_METHODS
        if not (is_plain and isinstance(layer, LinearBase | ParallelLMHead)):
            continue
        weight = getattr(layer, "weight", None)
        if isinstance(weight, Tensor) and weight.dim() == 2 and not getattr(layer, "use_skinny_gemm", False):
            yield layer, "max_num_seqs" if isinstance(layer, ParallelLMHead) else "max_num_batched_tokens"


def _span(layer: Any, most: int) -> Span | None:
    from autogemm.runtime.operands import arrange, new_outputs

    most = min(most, settings.max_m() or most)
    has_bias = getattr(layer, "bias", None) is not None and not getattr(layer, "skip_bias_add", False)
    if hasattr(layer, "reduce_results") and layer.tp_rank > 0:  # of a layer that is split along K
        has_bias = False
    signature = Signature(epilogue="acc + row0" if has_bias else "")
    weight = layer.weight.data
    tensors = [weight.new_empty(most, weight.shape[1]), weight.mT, *([layer.bias.data] if has_bias else [])]
    problem = arrange(signature, tensors, new_outputs(signature, tensors)).problem()
    return Span(problem, "m", 1, most) if problem else None


@functools.cache
def _method(base: Any) -> type:
    """In a graph, a plain GEMM for our pass to find. Outside one, a kernel; a request never tunes."""
    from autogemm.ops import checks
    from autogemm.ops.eligibility import is_ours
    from autogemm.runtime.dispatch import Gemm

    plain, biased = (
        Gemm(Signature(epilogue=x), None, checks.linear, weights=True) for x in ("", "acc + row0")
    )

    def apply(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        if torch.compiler.is_compiling():
            return torch.nn.functional.linear(x, layer.weight, bias)
        tensors = (x, layer.weight.data) if bias is None else (x, layer.weight.data, bias.data)
        if is_ours(tensors) and x.dim() > 1:
            return (plain if bias is None else biased).run(tensors)[0]
        return base.apply(self, layer, x, bias)

    return type(f"Autogemm{base.__name__}", (base,), {"apply": apply})
