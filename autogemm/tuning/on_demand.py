"""Tuning that a first call or a compile sets off. Where it cannot be done, the program goes on with torch."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch

from autogemm import settings
from autogemm.cache import store
from autogemm.gemm.problem import Problem
from autogemm.hardware.device import Device
from autogemm.log import logger, or_torch
from autogemm.runtime.dispatch import stored_result

if TYPE_CHECKING:
    from autogemm.tuning.session import Progress

# Neither is tried again in this process: a model would pay for it in every layer and at every step.
_troubled: set[object] = set()  # the scopes in which the tuner itself has failed
_unfinished: defaultdict[object, set[int]] = defaultdict(set)  # the M of each search that did not end


def tune_missing(
    problems: Iterable[Problem], device: Device, observer: Callable[["Progress"], None] = lambda _: None
) -> None:
    """Tunes those that no finished search serves, if the mode allows."""
    if settings.mode() != "tune":
        return
    with or_torch("tune"):
        scope = settings.cache_dir(), settings.families(), device

        def given_up(problem: Problem) -> set[int]:
            return _unfinished[scope, store.series(problem)]

        wanted = [
            problem
            for problem in dict.fromkeys(problems)
            if not store.by_nearness(given_up(problem), problem.m) and _is_missing(problem, device)
        ]
        if scope in _troubled or not wanted:
            return
        try:
            _tune(wanted, device, observer)
        except Exception:
            _troubled.add(scope)
            raise
        for problem in wanted:
            if _is_missing(problem, device):
                given_up(problem).add(problem.m)


def _is_missing(problem: Problem, device: Device) -> bool:
    result = stored_result(problem, device)
    return result is None or not result.is_finished


def _tune(problems: list[Problem], device: Device, observer: Callable[["Progress"], None]) -> None:
    from autogemm.tuning import api  # not at the top: serving never needs the tuner

    if device.kind == "cuda":
        torch.cuda.synchronize(device.index)  # the caller's own work would disturb the timings
    logger().info("tuning %s", "; ".join(map(str, problems)))
    start = time.monotonic()
    api.run(problems, device, effort=settings.effort() or "quick", every_gpu=False, observer=observer)
    logger().info("tuned %d problems in %.1f s", len(problems), time.monotonic() - start)
