"""The vLLM plugin. vLLM loads every plugin that is installed, so this one waits to be asked for.

engine    a worker's start, within which all tuning happens
foresight sets the tuner to work before a call waits for it
compiling our pass, among vLLM's
rivals    checks and races a call of ours against vLLM's own kernel
plain     unquantized linear layers
repacking chooses whose kernels a quantized weight is packed for, in packed and packed_experts
schemes   reads such a weight
scaled    fp8 products
experts   experts in 16 bits and in fp8, whose GEMMs are in routed
ahead     a start that serves nothing, for `autogemm tune --vllm`

No class of vLLM's is swapped, since it checks exact types.

VLLM_BATCH_INVARIANT promises the same output in any batch, and at each start. So a layer has one kernel at
all sizes, which no timing chooses: our invariant one for a linear layer, and vLLM's for fp8 and for experts.
"""

import functools
from types import ModuleType
from typing import Any

from autogemm import patching
from autogemm.errors import InputError
from autogemm.imports import when_imported
from autogemm.log import warn_once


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
        from vllm import envs

        from autogemm.integrations.vllm import (
            compiling,
            engine,
            experts,
            packed,
            packed_experts,
            plain,
            repacking,
            scaled,
        )

        def process(model: Any, *rest: Any, theirs: Any = module.process_weights_after_loading) -> None:
            if getattr(envs, "VLLM_RELOAD_MODE", None) != "direct":
                packed.offer(model)
                if takes_experts:
                    packed_experts.offer(model)
            with repacking.racing(model):
                theirs(model, *rest)
            repacking.forbid_direct_reloads(model)

        engine.begin(vllm_config, is_invariant := envs.VLLM_BATCH_INVARIANT)
        takes_experts = not (is_invariant or vllm_config.lora_config)  # vLLM's kernels apply the adapters
        if not is_invariant:  # nothing is fused in that mode, and vLLM's other GEMMs keep its promise
            compiling.add_pass(vllm_config.compilation_config.inductor_compile_config)
        with patching.attribute(module, "process_weights_after_loading", process):
            model = theirs(self, vllm_config, *args, **kwargs)
        if is_invariant:
            compiling.add_to_key(vllm_config, repacking.taken(model) + plain.take_invariant(model))
            warn_once("VLLM_BATCH_INVARIANT leaves fp8 and experts to vLLM: ours serve only some sizes")
            return model
        compiling.add_to_key(vllm_config, repacking.taken(model))
        plain.take(model)
        scaled.install()
        if takes_experts:
            experts.install()
        return model

    module.BaseModelLoader.load_model = load_model


def _is_wanted(config: Any) -> bool:
    extra = config.additional_config
    wanted = extra.get("autogemm", False) if isinstance(extra, dict) else False
    if not isinstance(wanted, bool):
        raise InputError(f'"autogemm" in additional_config must be true or false, not {wanted!r}')
    return wanted
