"""Measures a card's tensor rate and bandwidth for the cost model, once for each model of GPU.

Cards of one architecture differ: an H20 has a quarter of an H100's rate for each SM, and an RTX 3090 half of
an A10's. Both figures are races of torch's call, so whatever times a kernel can time them, as quietly.
"""

import functools
from collections.abc import Sequence

from autogemm.cache import cards, locks
from autogemm.cache.results import TORCH, Trial
from autogemm.device import Device
from autogemm.kernel import Failure, digest
from autogemm.log import logger
from autogemm.problem import Problem
from autogemm.tuning.cost import needs_measuring
from autogemm.tuning.machines import Deadline, Machines
from autogemm.tuning.search import Evaluator

PRODUCT, STREAM = Problem(4096, 4096, 4096, dtype="fp16"), Problem(16, 8192, 8192, dtype="fp16")

_RACE_SECONDS = 0.02
_MOST_NOISE = 0.03

_tried: set[str] = set()  # a card that is never quiet must not hold up every search


def calibrate(devices: Sequence[Device], where: Machines, deadline: Deadline) -> None:
    """On one of these cards of one model, unless its rates are known. If it fails, the data sheet serves."""
    device = devices[0]
    if needs_measuring(device) and device.model not in _tried and not cards.load(device):
        where.share([functools.partial(_measure, device, deadline)], devices, 1, deadline)


def _measure(device: Device, deadline: Deadline, evaluator: Evaluator) -> None:
    with locks.entry(digest("card", device.model), deadline.interrupt):
        if cards.load(device):  # another rank has been quicker
            return
        if (product_us := _time(PRODUCT, evaluator)) and (stream_us := _time(STREAM, evaluator)):
            sustained = cards.Sustained(
                PRODUCT.flops / product_us / 1e6, STREAM.bytes_moved / stream_us / 1e3
            )
            logger().info(
                "%s sustains %.0f TFLOP/s and %.0f GB/s", device.name, sustained.tflops, sustained.gbps
            )
            cards.save(device, sustained)
        _tried.add(device.model)


def _time(problem: Problem, evaluator: Evaluator) -> float | None:
    """None where it fails or is disturbed. torch races itself, since noise shows only between contenders."""
    if evaluator.trial(problem, Trial(TORCH)).failure:  # this makes the operands, and needs no pause
        return None
    twins = evaluator.race(problem, [Trial(TORCH)] * 2, _RACE_SECONDS)
    if isinstance(twins, Failure):
        return None
    fast, slow = sorted(twin.time_us or 0 for twin in twins)
    is_quiet = slow < fast * (1 + _MOST_NOISE) and all(twin.noise < _MOST_NOISE for twin in twins)
    return fast if is_quiet else None
