"""Liger, as a contender of models.py: its norms, RoPE and SwiGLU, under torch.compile."""

import copy
import sys
from collections.abc import Callable

import torch
from model_cases import Case
from torch import Tensor
from torch._functorch import config

from autogemm import patching


def with_liger(case: Case) -> Callable[[], Tensor]:
    """On a twin with the same tensors. Its fused loss is left out, since these heads are small."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    twin = copy.deepcopy(case, {id(x): x for x in (*case.parameters(), *case.buffers())})
    model = twin.model.get_base_model() if hasattr(twin.model, "peft_config") else twin.model
    module = sys.modules[type(model).__module__]
    # Liger also changes transformers' own module, which the other contenders run.
    before = dict(vars(module))
    _apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=False)
    # With no option of its own, plain torch.compile would share its graphs, and their breaks.
    rope, compiled = module.apply_rotary_pos_emb, torch.compile(twin, options={"triton.cudagraphs": False})
    vars(module).update(before)

    def forward() -> Tensor:
        # torch 2.11 garbles a view that a cached graph returns, and Liger's breaks make such graphs.
        with (
            patching.attribute(module, "apply_rotary_pos_emb", rope),
            config.patch(enable_autograd_cache=False),
        ):
            return compiled()

    return forward
