"""Races a change to Dynamo's graph over a whole training step, since it reaches both passes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as aot_config
from torch._guards import tracing
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule, Node

from autogemm.cache import store
from autogemm.cache.races import FUSED, Times
from autogemm.device import Device
from autogemm.inductor.select import contest, race, report
from autogemm.kernel import digest
from autogemm.problem import Problem
from autogemm.tuning.timer import Contender


def wins(
    what: str,
    node: Node,
    problem: Problem,
    device: Device,
    key: object,
    is_static: bool,
    raced: Callable[[], Times | None],
) -> bool:
    """Where the rows are dynamic, the first verdict at any size stands. Otherwise `raced` gives the times."""
    at_any_size = digest(store.series(problem, "m"), key)
    times = None if is_static else race.recall(device, at_any_size)
    if not times:
        if not (times := raced()):
            return False
        race.remember(problem, device, at_any_size, times)
    best = contest.fused_or_not(times)
    report.log(node, problem, f"{best} {what}", {f"{name} {what}": time for name, time in times.items()})
    return best == FUSED


def compiled(
    module: GraphModule, copies: Sequence[Sequence[Tensor]], needs: Sequence[bool], options: Mapping[str, Any]
) -> Contender:
    """A piece of Dynamo's graph, compiled in full, with the gradients of the inputs that `needs` marks."""

    def leaves(copy: int) -> list[Tensor]:
        return [x.detach().requires_grad_(need) for x, need in zip(copies[copy], needs, strict=True)]

    both_now = aot_config.patch(force_non_lazy_backward_lowering=True)  # a lazy one fails within a compile
    with tracing(None), torch.set_grad_enabled(any(needs)), both_now:
        function: Any = compile_fx(module, leaves(0), config_patches={**options, "triton.cudagraphs": False})

    def step(copy: int) -> object:
        with (
            tracing(None),
            torch.set_grad_enabled(any(needs)),
            torch.autograd.set_multithreading_enabled(False),
        ):
            tensors = leaves(copy)
            results = [x for x in function(*tensors) if x.requires_grad]
            wanted = [x for x in tensors if x.requires_grad]
            return results and torch.autograd.grad(results, wanted, [x.detach() for x in results])

    return step
