"""Finds the tables that a start will want, so that the tuner makes them while vLLM compiles.

One layer of each sort runs our side of its call, on zeros. A wrong guess only wastes the tuner's time,
and a table that is missed is tuned when its call comes.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from autogemm import settings
from autogemm.device import Device
from autogemm.inductor.select import race
from autogemm.integrations.vllm import experts, plain, repacking, scaled
from autogemm.log import logger
from autogemm.runtime import host, serving
from autogemm.tuning import awaited


@contextlib.contextmanager
def tuning_ahead(model: nn.Module, config: Any) -> Iterator[None]:
    """For a model's first run. Only a compile leaves the GPU idle, and an encoder would run before that."""
    device, server = host.device_of(next(model.parameters()).device), serving.server
    if not (device and server and awaited.may_tune(device)) or server.is_invariant:
        yield
        return
    awaited.start_if_idle([each.table for each in _wanted(model, config, device)], device, settings.budget())
    if not config.compilation_config.mode or config.model_config.is_multimodal_model:
        awaited.finish(device)
    with race.taking_turns(device):
        yield


def _wanted(model: nn.Module, config: Any, device: Device) -> list[serving.Wanted]:
    assert serving.server
    with race.really_running(device), serving.server.listening() as heard:
        for name, layer in repacking.one_of_each_sort(model):
            try:
                _rehearse(name, layer, config, device)
            except Exception:
                logger().debug("cannot tell what %s will want:", name, exc_info=True)
    return heard


def _rehearse(name: str, layer: Any, config: Any, device: Device) -> None:
    assert serving.server
    is_head = hasattr(layer, "num_embeddings")  # which gets a row for each sequence
    most = config.scheduler_config.max_num_seqs if is_head else config.scheduler_config.max_num_batched_tokens
    may_be_fused = name.endswith("gate_up_proj") and config.compilation_config.mode
    if offer := repacking.offer_of(layer):
        if repacking.is_ours(layer) and not may_be_fused:
            offer.rehearse(layer, most)
    elif plain.is_ours(layer) and not may_be_fused:
        plain.rehearse(layer, min(most, serving.server.captured))
    elif hasattr(layer, "w13_weight") and not config.lora_config:
        experts.rehearse(layer, most, device)
    else:
        scaled.rehearse(layer, most)
