"""Tunes a graph's problems together, behind one line of progress."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from autogemm.device import Device
from autogemm.problem import Problem
from autogemm.tuning import on_demand

if TYPE_CHECKING:
    from autogemm.tuning.session import Progress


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
