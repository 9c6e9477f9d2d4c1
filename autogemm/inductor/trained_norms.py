"""Races both passes of each MLP that is trained after an RMSNorm, with its scale put off and without."""

import functools
from collections.abc import Mapping
from typing import Any

from torch._inductor import config
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from autogemm import dtypes, families
from autogemm.cache.races import FUSED, UNFUSED
from autogemm.device import Device
from autogemm.inductor import tuning
from autogemm.inductor.caching import or_stock
from autogemm.inductor.graph import trained_norms
from autogemm.inductor.graph.dynamo import example, meta_of
from autogemm.inductor.graph.trained_norms import Block
from autogemm.inductor.select import race, steps
from autogemm.inductor.values import is_static
from autogemm.problem import Problem
from autogemm.tuning.cost import can_repay, is_near_torch
from autogemm.tuning.timer import Contender


def optimize(module: GraphModule, options: Mapping[str, Any]) -> None:
    """The race tunes both sides, so a compile that hurries has none."""
    with config.patch(dict(options)):
        if tuning.hurries():
            return
    with or_stock("put off the scale of a norm"), _disable_current_modes():
        for block in trained_norms.find(module.graph):
            if (device := tuning.served_device(example(block.x).device)) and _wins(block, device, options):
                block.put_off()
                module.recompile()


def _wins(block: Block, device: Device, options: Mapping[str, Any]) -> bool:
    x, product = meta_of(block.x), meta_of(block.readers[0])
    rows, dtype = x.shape[:-1].numel(), dtypes.parse(product.dtype)
    problem = Problem(max(rows, 1), product.shape[-1], x.shape[-1], dtype=dtype)
    has_sums = families.any_supports(problem.replace(epilogue="acc, row_sum(acc)").signature, device.kind)
    if not (is_near_torch(problem) and can_repay(problem, device) and has_sums):
        return False
    metas, needs = [*map(meta_of, block.inputs)], [example(node).requires_grad for node in block.inputs]
    sorts = [(str(each.dtype), each.shape[-1:]) for each in metas]
    key = block.alone(is_put_off=False).code, needs, sorts, options.get("max_autotune")

    def enter(random: race.RandomTensors) -> dict[str, Contender]:
        copies = random.like(metas)
        return {x: steps.compiled(block.alone(x == FUSED), copies, needs, options) for x in (FUSED, UNFUSED)}

    raced = functools.partial(race.race, problem, device, key, enter)
    is_fixed = all(map(is_static, example(block.x).shape))
    return steps.wins("norm", block.readers[0], problem, device, key, is_fixed, raced)
