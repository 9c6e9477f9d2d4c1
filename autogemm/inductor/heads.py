"""Our work on Dynamo's graph: races each head with its loss, forward and backward, and fuses the winners."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as aot_config
from torch._guards import tracing
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from autogemm import settings
from autogemm.cache import store
from autogemm.cache.races import FUSED, UNFUSED
from autogemm.device import Device
from autogemm.inductor import tuning
from autogemm.inductor.caching import or_stock
from autogemm.inductor.graph import heads
from autogemm.inductor.graph.heads import Head, example
from autogemm.inductor.hooks import support
from autogemm.inductor.select import contest, race, report
from autogemm.inductor.values import is_static
from autogemm.kernel import digest
from autogemm.ops.head import chunks, gradient, is_one_chunk
from autogemm.problem import Problem
from autogemm.problem.span import Span
from autogemm.runtime.dispatch import Gemm
from autogemm.runtime.operands import arrange
from autogemm.tuning.cost import can_repay
from autogemm.tuning.timer import Contender

_VERIFIED_ROWS = 8


def optimize(module: GraphModule, options: Mapping[str, Any]) -> None:
    """`options` are Inductor's, for the compile that follows."""
    with config.patch(dict(options)):
        if not contest.may_fuse(module.graph) or settings.batch_invariant() or support.steps_aside():
            return
    with or_stock("fuse a head with its loss"), _disable_current_modes():
        for head in list(heads.find(module.graph)):
            if (device := tuning.served_device(example(head.target).device)) and _wins(head, device, options):
                head.fuse()
                module.recompile()


def _wins(head: Head, device: Device, options: Mapping[str, Any]) -> bool:
    """Where the rows are dynamic, the first verdict at any size stands."""
    first, is_trained = head.chain[0], example(head.chain[-1]).requires_grad
    operands = [heads.meta_of(node).to(example(first).dtype) for node in head.operands]
    needs = [is_trained and example(node).requires_grad for node in head.operands]
    metas = [*operands, heads.meta_of(head.target)]
    if is_one_chunk(len(metas[-1]), len(operands[1])):
        return False
    problems = _problems(head, needs, metas)
    if not can_repay(problem := problems[0], device):
        return False
    key = needs, head.loss, [str(example(node).dtype) for node in head.chain], options.get("max_autotune")
    at_any_size = digest(store.series(problem, "m"), key)
    times = None if is_static(example(head.target).shape[0]) else race.recall(device, at_any_size)
    if not times:
        tuning.tune_missing(jobs := [Span.exactly(x) for x in problems if can_repay(x, device)], device)
        if settings.mode() == "tune" and any(tuning.is_missing(job, device) for job in jobs):
            return False
        enter = functools.partial(_enter, head, needs, metas, options)
        if not (times := race.race(problem, device, (key, len(metas[-1])), enter)):
            return False
        race.remember(problem, device, at_any_size, times)
    best = contest.fused_or_not(times)
    report.log(first, problem, f"{best} loss", {f"{name} loss": time for name, time in times.items()})
    return best == FUSED


def _fused(head: Head, needs: Sequence[bool], tensors: Sequence[Tensor], multiply: Any) -> object:
    """The work of `linear_cross_entropy` and of its backward pass."""
    x, weight, *bias, target = tensors
    operands, wanted = (head.rows(x), weight, bias[0] if bias else None), [*needs, False][:3]
    scales = torch.ones_like(target, dtype=torch.float32) if any(needs) else None
    losses, *sums = chunks.run(*operands, target, scales, wanted, *head.loss, multiply=multiply)
    return gradient.rounded(sums, losses.sum(), operands, wanted)


def _problems(head: Head, needs: Sequence[bool], metas: Sequence[Tensor]) -> list[Problem]:
    """The GEMMs of the fused head, first that of its logits."""
    found = []

    def note(gemm: Gemm, tensors: Sequence[Tensor], scalars: Any = (), outs: Any = ()) -> Sequence[Tensor]:
        operands = arrange(gemm.signature, gemm.oriented(tensors), outs)
        found.append(operands.problem())
        return [out[0] for out in operands.having("out")]

    _fused(head, needs, metas, note)
    return [problem for problem in found if problem]


def _verify(head: Head, weight: Tensor, target: Tensor) -> None:
    """The tuner has verified the GEMMs, but not the kernel between them. The random weight gives logits."""
    target = target[:_VERIFIED_ROWS]
    logits = (4 * len(weight[0]) ** 0.5 * weight[:, : len(target)].mT).contiguous()
    exact, target = logits.double().requires_grad_(), target[: len(logits)]
    with torch.enable_grad():
        (expected := head.loss.in_torch(exact, target)).sum().backward()
    losses = head.loss.of_rows(logits, target, torch.ones_like(target, dtype=torch.float32), logits)
    torch.testing.assert_close(
        (losses, logits), (expected, exact.grad), rtol=0.01, atol=1e-4, check_dtype=False
    )


def _enter(
    head: Head,
    needs: Sequence[bool],
    metas: Sequence[Tensor],
    options: Mapping[str, Any],
    random: race.RandomTensors,
) -> dict[str, Contender]:
    """The rival is compiled in full, since Inductor's passes over both directions make a loss fast."""
    copies = random.like(metas)
    for _, weight, *_, target in copies:
        weight *= weight.shape[1] ** -0.5
        target %= len(weight)
    _verify(head, copies[0][1], copies[0][-1])

    def leaves(copy: int) -> list[Tensor]:
        return [
            x.detach().requires_grad_(need) for x, need in zip(copies[copy], (*needs, False), strict=True)
        ]

    both_now = aot_config.patch(force_non_lazy_backward_lowering=True)  # a lazy one fails within a compile
    with tracing(None), torch.set_grad_enabled(any(needs)), both_now:
        patches = {**options, "triton.cudagraphs": False}
        compiled: Any = compile_fx(head.unfused(), leaves(0), config_patches=patches)

    def unfused(copy: int) -> object:
        tensors = leaves(copy)
        with (
            tracing(None),
            torch.set_grad_enabled(any(needs)),
            torch.autograd.set_multithreading_enabled(False),
        ):
            (loss,) = compiled(*tensors)
            return any(needs) and torch.autograd.grad(loss, [x for x in tensors if x.requires_grad])

    # With no tuner: one that was asked while the timer holds the GPU would wait for ever.
    untuned = functools.cache(lambda gemm: Gemm(gemm.signature, None, weights=gemm.weights))

    def fused(copy: int) -> object:
        return _fused(head, needs, copies[copy], lambda gemm, *call: untuned(gemm).run(*call))

    return {FUSED: fused, UNFUSED: unfused}
