"""Our part in vLLM's compiles."""

from typing import Any

import torch

from autogemm.inductor import caching
from autogemm.inductor.backend import options
from autogemm.kernel import digest

_SLOT = "post_grad_custom_post_pass"
_SHARED_OPTIONS = (_SLOT, "max_autotune_gemm_backends", "coordinate_descent_tuning")
_KEY = "autogemm_packed_layers"


def add_pass(inductor_options: dict[str, Any]) -> None:
    """vLLM takes one pass, of its own class, and runs it after its fusions. The user's runs before ours."""
    from vllm.compilation.passes.inductor_pass import CallableInductorPass

    if isinstance(getattr(inductor_options.get(_SLOT), "callable", None), _Passes):
        return  # a draft model shares the config
    ours = options(**{name: inductor_options[name] for name in _SHARED_OPTIONS if name in inductor_options})
    if passes := ours.get(_SLOT):
        listed = _Passes(passes if isinstance(passes, list) else [passes])
        ours[_SLOT] = CallableInductorPass(listed, "-".join(str(each.uuid()) for each in listed))
    inductor_options.update(ours)
    caching.listeners.add(_stop_caching)


def _stop_caching() -> None:
    """Otherwise vLLM keeps a graph that lacks our work, or ends its start because Inductor has not."""
    from vllm import envs

    envs.VLLM_DISABLE_COMPILE_CACHE = True


def add_to_key(config: Any, layers: list[str]) -> None:
    """vLLM runs a cached graph with no guards, and it holds only while the same layers are ours."""
    if layers:
        config.additional_config[_KEY] = digest(config.additional_config.get(_KEY), layers)


class _Passes(list[Any]):
    def __call__(self, graph: torch.fx.Graph) -> None:
        for each in self:
            each(graph)
