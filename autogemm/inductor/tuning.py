"""Tunes a graph's problems together, behind one line of progress."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from autogemm import families
from autogemm.gemm.problem import Problem
from autogemm.hardware.device import Device
from autogemm.log import warn_once
from autogemm.runtime import host
from autogemm.tuning import on_demand

if TYPE_CHECKING:
    from autogemm.tuning.session import Progress


def served_device(where: torch.device) -> Device | None:
    device = host.device_of(where)
    if device and families.any_serves(device.kind):
        return device
    warn_once(f"torch.compile runs without autogemm: no kernel family serves tensors on {where}")
    return None


def tune_missing(problems: Iterable[Problem], device: Device) -> None:
    is_shown = False

    def show(progress: "Progress") -> None:
        nonlocal is_shown
        if is_shown := sys.stderr.isatty():
            _overwrite(
                f"autogemm: tuned {progress.searched}/{progress.searches} GEMMs, "
                f"built {progress.built}/{progress.kernels} kernels, timed {progress.timed}"
            )

    try:
        on_demand.tune_missing(problems, device, show)
    finally:
        if is_shown:
            _overwrite("")


def _overwrite(line: str) -> None:
    print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
