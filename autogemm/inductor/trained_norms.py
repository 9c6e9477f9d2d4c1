"""Races both passes of each MLP that is trained after an RMSNorm, with its scale put off and without."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch._inductor import config
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from autogemm import dtypes, families, settings
from autogemm.cache import store
from autogemm.cache.races import FUSED, UNFUSED
from autogemm.device import Device
from autogemm.inductor import tuning
from autogemm.inductor.caching import or_stock
from autogemm.inductor.graph import trained_norms
from autogemm.inductor.graph.dynamo import example, meta_of
from autogemm.inductor.graph.trained_norms import Block
from autogemm.inductor.hooks import support
from autogemm.inductor.select import contest, race, report, standalone
from autogemm.inductor.values import is_static
from autogemm.kernel import digest
from autogemm.problem import Problem
from autogemm.tuning.cost import can_repay, is_near_torch
from autogemm.tuning.timer import Contender


def optimize(module: GraphModule, options: Mapping[str, Any]) -> None:
    """`options` are Inductor's, for the compile that follows. The race tunes both sides, so none hurries."""
    with config.patch(dict(options)):
        if tuning.hurries() or not contest.may_fuse(module.graph):
            return
        if settings.batch_invariant() or support.steps_aside():
            return
    with or_stock("put off the scale of a norm"), _disable_current_modes():
        for block in trained_norms.find(module.graph):
            if (device := tuning.served_device(example(block.x).device)) and _wins(block, device, options):
                block.put_off()
                module.recompile()


def _wins(block: Block, device: Device, options: Mapping[str, Any]) -> bool:
    """Where the rows are dynamic, the first verdict at any size stands."""
    x, product = meta_of(block.x), meta_of(block.readers[0])
    rows, dtype = x.shape[:-1].numel(), dtypes.parse(product.dtype)
    problem = Problem(max(rows, 1), product.shape[-1], x.shape[-1], dtype=dtype)
    has_sums = families.any_supports(problem.replace(epilogue="acc, row_sum(acc)").signature, device.kind)
    if not (is_near_torch(problem) and can_repay(problem, device) and has_sums):
        return False
    metas, needs = [*map(meta_of, block.inputs)], [example(node).requires_grad for node in block.inputs]
    sorts = [(str(each.dtype), each.shape[-1:]) for each in metas]
    key = block.alone(is_put_off=False).code, needs, sorts, options.get("max_autotune")
    at_any_size = digest(store.series(problem, "m"), key)
    times = None if all(map(is_static, example(block.x).shape)) else race.recall(device, at_any_size)
    if not times:
        enter = functools.partial(_enter, block, metas, needs, options)
        if not (times := race.race(problem, device, key, enter)):
            return False
        race.remember(problem, device, at_any_size, times)
    best = contest.fused_or_not(times)
    report.log(block.readers[0], problem, f"{best} norm", {f"{x} norm": time for x, time in times.items()})
    return best == FUSED


def _enter(
    block: Block,
    metas: Sequence[Tensor],
    needs: Sequence[bool],
    options: Mapping[str, Any],
    random: race.RandomTensors,
) -> dict[str, Contender]:
    copies = random.like(metas)
    return {
        name: standalone.training_step(block.alone(name == FUSED), copies, needs, options)
        for name in (FUSED, UNFUSED)
    }
