"""Tunes a graph's problems together, behind one line of progress."""

import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from autogemm import settings
from autogemm.device import Device
from autogemm.inductor import support
from autogemm.log import logger
from autogemm.problem import Problem
from autogemm.runtime.dispatch import stored_result

if TYPE_CHECKING:
    from autogemm.tuning.session import Progress

# A model has the same GEMM in every layer, and one that cannot be tuned should fail only once.
_given_up: set[tuple[object, ...]] = set()


def tune_missing(problems: Iterable[Problem], device: Device) -> None:
    """Tunes those that no stored result serves, if the mode allows. Where it cannot, torch runs them."""
    if settings.mode() != "tune":
        return
    scope = settings.cache_dir(), settings.families(), device
    wanted = [problem for problem in dict.fromkeys(problems) if (scope, problem) not in _given_up]
    with support.or_stock("tune"):
        if wanted := [problem for problem in wanted if stored_result(problem, device) is None]:
            _tune(wanted, device)
            wanted = [problem for problem in wanted if stored_result(problem, device) is None]
    _given_up.update((scope, problem) for problem in wanted)


def _tune(problems: list[Problem], device: Device) -> None:
    from autogemm.tuning import api  # not at the top: serving never needs the tuner

    if device.kind == "cuda":
        torch.cuda.synchronize(device.index)  # the caller's own work would disturb the timings
    start, is_watched = time.monotonic(), sys.stderr.isatty()
    try:
        observer = _show if is_watched else lambda _: None
        api.run(problems, device, effort=settings.effort() or "quick", every_gpu=False, observer=observer)
    finally:
        if is_watched:
            _overwrite("")
    logger().info("tuned %d problems in %.1f s", len(problems), time.monotonic() - start)


def _show(progress: "Progress") -> None:
    _overwrite(
        f"autogemm: tuned {progress.searched}/{progress.searches} GEMMs, "
        f"built {progress.built}/{progress.kernels} kernels, timed {progress.timed}"
    )


def _overwrite(line: str) -> None:
    print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
