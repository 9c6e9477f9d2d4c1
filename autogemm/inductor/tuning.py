"""Tunes a graph's problems together, within the budget of its compile."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from weakref import WeakKeyDictionary

import torch
from torch._guards import CompileContext
from torch._inductor import config
from torch._inductor.virtualized import V

from autogemm import families, settings
from autogemm.cache import store
from autogemm.device import Device
from autogemm.inductor import caching
from autogemm.log import or_torch, warn_once
from autogemm.problem.span import Span
from autogemm.runtime import host, serving
from autogemm.tuning import awaited
from autogemm.tuning.beside import link

# In the meta of each GEMM of our graphs: whether the user has max-autotune on. We also lend it to some.
ASKED = "autogemm_asked_for_max_autotune"

_spent = WeakKeyDictionary[CompileContext, float]()  # seconds. A compile's id recurs after Dynamo's reset.


def served_device(where: torch.device) -> Device | None:
    device = host.device_of(where)
    if device and families.any_serves(device.kind):
        return device
    warn_once(f"torch.compile runs without autogemm: no kernel family serves tensors on {where}")
    return None


def expect(_compile: object = None) -> None:
    """Starts the tuner where a compile is sure to need it, so that its worker imports torch meanwhile."""
    with or_torch("tune"):
        device = torch.cuda.is_initialized() and host.device_of(torch.device("cuda", host.current_device()))
        if device and awaited.may_tune(device) and not any(store.files(device.model)):
            with (tuner := link.to(device)).lock:
                tuner.start()


def wants_whole_ranges() -> bool:
    """Whether a dynamic size is tuned over all its values ahead, and not as they are met."""
    return bool(serving.server) or settings.mode() == "record"


def defers_tables(device: Device) -> bool:
    """Whether a graph's first run waits for those ranges, so that its compile need not."""
    return bool(serving.server) and awaited.may_tune(device)


def asked() -> bool | None:
    """`ASKED`, of the node that is being lowered."""
    node = getattr(V.graph, "current_node", None)
    return node.meta.get(ASKED) if node else None


def is_thorough() -> bool:
    """Whether the user has asked for tuning, which a compile then does in full."""
    has_max_autotune = (config.max_autotune or config.max_autotune_gemm) and asked() is not False
    is_directed = has_max_autotune or settings.effort() or settings.families() or settings.batch_invariant()
    return settings.tunes_or_records() and bool(is_directed or settings.mode() == "record")


def hurries() -> bool:
    """Whether a compile may skip long shots, and leave the rest of its searches for later."""
    return settings.mode() == "tune" and not is_thorough()


def is_missing(job: Span, device: Device) -> bool:
    return awaited.is_missing(job, device, hurries())


def tune_missing(jobs: Iterable[Span], device: Device, meanwhile: Callable[[], None] | None = None) -> None:
    with spending():
        is_done = awaited.tune_missing(jobs, device, seconds_left(), meanwhile, hurries())
    if not is_done and settings.mode() == "tune":
        caching.leave_uncached()


def start(jobs: Iterable[Span], device: Device, meanwhile: Callable[[], None]) -> bool:
    """As `awaited.start`. A server's compile times kernels of its own, and so cannot keep off the GPU."""
    return not serving.server and awaited.start(jobs, device, seconds_left(), meanwhile, hurries())


def finish(device: Device) -> None:
    with spending():
        awaited.finish(device)


def seconds_left() -> float | None:
    budget, context = settings.budget(), CompileContext.try_get()
    return budget if budget is None or context is None else max(0, budget - _spent.get(context, 0))


@contextlib.contextmanager
def spending() -> Iterator[None]:
    """Outside a compile, each first call has the whole budget."""
    start = time.monotonic()
    yield
    if context := CompileContext.try_get():
        _spent[context] = _spent.get(context, 0) + time.monotonic() - start
