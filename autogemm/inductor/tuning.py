"""Tunes a graph's problems together, within the budget of its compile."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch._guards import CompileContext

from autogemm import families, settings
from autogemm.cache import store
from autogemm.device import Device
from autogemm.inductor import caching
from autogemm.log import warn_once
from autogemm.problem.span import Span
from autogemm.runtime import host
from autogemm.tuning import on_demand

_spent: defaultdict[object, float] = defaultdict(float)  # seconds, by compile


def served_device(where: torch.device) -> Device | None:
    device = host.device_of(where)
    if device and families.any_serves(device.kind):
        return device
    warn_once(f"torch.compile runs without autogemm: no kernel family serves tensors on {where}")
    return None


def expect(inputs: Sequence[object]) -> None:
    """Starts the worker where this graph is sure to need it, so that it imports torch meanwhile."""
    for where in {x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda}:
        device = host.device_of(where)
        may_tune = settings.mode() == "tune" and settings.budget() != 0
        if device and may_tune and not any(store.files(device.model)):
            from autogemm.tuning import client  # not at the top: serving never needs the tuner

            with client.borrow(device):
                pass


def tune_missing(jobs: Iterable[Span], device: Device) -> None:
    with spending():
        is_done = on_demand.tune_missing(jobs, device, seconds_left())
    if not is_done and settings.mode() == "tune":
        caching.leave_uncached()


def seconds_left() -> float | None:
    budget = settings.budget()
    return None if budget is None else max(0, budget - _spent[CompileContext.current_compile_id()])


@contextlib.contextmanager
def spending() -> Iterator[None]:
    """Outside a compile, each first call has the whole budget."""
    start = time.monotonic()
    yield
    if (compile_id := CompileContext.current_compile_id()) is not None:
        _spent[compile_id] += time.monotonic() - start
