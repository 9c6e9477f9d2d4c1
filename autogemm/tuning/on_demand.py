"""What becomes of a call that no finished search serves. `for_call` is a `ranges.Tuner`."""

import functools

from autogemm import settings
from autogemm.cache import lookup, store
from autogemm.device import Device
from autogemm.log import or_torch
from autogemm.problem import Problem
from autogemm.problem.span import Size, Span, cells, varying_sizes
from autogemm.runtime import host, serving
from autogemm.runtime.ranges import Pending, Tuner
from autogemm.tuning import awaited
from autogemm.tuning.beside.cells import Caller, Cell, cell_for
from autogemm.tuning.cost import can_repay

_met: dict[object, Span] = {}  # for each GEMM and each size that may vary: what calls have asked for


def for_call(problem: Problem, varies: Size | None, device: Device) -> Pending | None:
    """A tensor function's very first call of a GEMM waits for a search at its sizes. No layer's call does."""
    with or_torch("tune"):
        if serving.server:
            return _for_server(problem, varies, device)
        if settings.mode() == "record":
            awaited.tune_missing([_to_record(problem)], device, None)
        elif _waits(problem, varies, device):
            awaited.tune_missing([Span.exactly(problem)], device, settings.budget())
        else:
            return _cell(problem, varies, device, "eager")
    return None


@functools.cache
def for_graph(is_fusion: bool, is_static: bool) -> Tuner:
    """For a call in a compiled graph. A static one has no use for the other sizes of its cell."""

    def tuner(problem: Problem, varies: Size | None, device: Device) -> Pending | None:
        with or_torch("tune"):
            if serving.server:
                return _for_server(problem, varies, device)
            return _cell(problem, None if is_static else varies, device, "fusion" if is_fusion else "graph")
        return None

    return tuner


def _for_server(problem: Problem, varies: Size | None, device: Device) -> Pending | None:
    if (server := serving.server) and server.is_starting:
        span = Span.open_ended(problem, varies, settings.max_m()) if varies else Span.exactly(problem)
        if server.heard is not None:
            server.heard.append(serving.Wanted(server.table(span), device))
            return serving.Heard(span, server.heard)
        server.is_tuned &= awaited.tune_missing([server.table(span)], device, settings.budget())
    return None


def _waits(problem: Problem, varies: Size | None, device: Device) -> bool:
    exact, key = Span.exactly(problem), (device, store.series(problem, varies or "m"))
    if _met.setdefault(key, exact) is not exact or host.in_a_layer.get() or host.backward_pass() >= 0:
        return False
    return awaited.is_new(problem, varies or "m", device)


def _cell(problem: Problem, varies: Size | None, device: Device, caller: Caller) -> Cell | None:
    span = Span.exactly(problem)
    if problem.batch_invariant and not lookup.any_size(device.model, problem):  # torch's bits would differ
        awaited.tune_missing([span], device, settings.budget())
        return None
    if varies:
        first, last = next(cells(size := getattr(problem, varies), size))
        if varies != "batch" and first > (settings.max_m() or first):
            return None
        span = Span(problem.resized(**{varies: last}), varies, first, last)
    is_wanted = awaited.may_tune(device) and can_repay(span.problem, device)
    return cell_for(span, device, caller) if is_wanted else None


def _to_record(problem: Problem) -> Span:
    """The first size by itself. A second shows which size varies, and stands for its whole range."""
    span = exact = Span.exactly(problem)
    for varies in varying_sizes(problem):
        key = settings.cache_dir(), varies, store.series(problem, varies)
        before = _met.setdefault(key, exact)
        if not before.exact and getattr(problem, varies) <= before.last:
            span = before
        elif before != exact:
            span = _met[key] = Span.open_ended(problem, varies, settings.max_m())
    return span
