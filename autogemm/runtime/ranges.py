"""The ranges of a table that this process has met, and what runs each."""

import bisect
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from autogemm import families, settings
from autogemm.cache import binaries, lookup
from autogemm.cache.lookup import Range
from autogemm.cache.results import Result, Trial
from autogemm.device import Device
from autogemm.errors import NotTunedError
from autogemm.log import or_torch
from autogemm.problem.problem import MAX_SIZE, Problem
from autogemm.problem.span import Size, Span, cells
from autogemm.runtime import invariance, journal, serving

# The kernels that cost the host more than torch's call does, and so must save the GPU as much. Any kernel
# does where it puts a layer's autograd into Python, and a library's does in a backward pass. A large ratio
# is not enough: where GEMMs are short, the host sets the pace.
Dear = Literal["none", "libraries", "all"]
_HOST_US = 12


class Pending(Protocol):
    """Sizes that may be tuned while the program runs."""

    span: Span
    pick: Trial | None  # a verified kernel that serves meanwhile
    version: int  # rises each time that something better is to take over

    def note(self, size: int, version: int, is_final: bool = False, calls: int = 1) -> bool:
        """Hears of calls that would use this version. False if a later one is to serve them.

        `is_final` says that no checkpoint or CUDA graph will repeat the call, where the caller knows that.
        """


# Is told of a size that no finished search serves, and which size varies. It may tune that before it returns.
Tuner = Callable[[Problem, Size | None, Device], Pending | None]


@dataclass(slots=True)
class Met:
    first: int
    last: int
    result: Result | None
    kernels: tuple[Trial, ...]  # to try before torch's call, fastest first
    pending: Pending | None = None
    version: int = 0  # of `pending`, when the range was read
    entry: journal.Entry | None = None


class Ranges:
    """Of `problem`, along the size `varies`. With no such size, the calls' size is 1.

    A range that has served a call stays, whatever is stored later, until its `pending` says otherwise.
    All layouts share it, so a checkpoint's recompute gets the kernel that its forward got.
    """

    def __init__(
        self, problem: Problem, varies: Size | None, device: Device, tuner: Tuner | None, dear: Dear
    ) -> None:
        self._problem, self._varies, self.device = problem, varies, device
        self._tuner, self._dear = tuner, dear
        self._met: list[Met] = []  # in order
        self._changing = threading.Lock()

    def problem_at(self, size: int) -> Problem:
        return self._problem.resized(**{self._varies: size}) if self._varies else self._problem

    def known(self, size: int) -> Met | None:
        met = self._met
        index = bisect.bisect_left(met, size, key=_last)
        return met[index] if index < len(met) and met[index].first <= size else None

    def look_up(self, size: int) -> Met:
        """Adds the range of a size that is new."""
        problem, device, pending = self.problem_at(size), self.device, None
        found = stored_range(problem, device, self._varies)
        is_enough = found.result and found.is_finished and not serving.wants_more_than(found.result)
        if is_offered := self._tuner is not None and not is_enough and settings.tunes_or_records():
            # An unfinished search at just this size would go on serving it, whatever its cell got.
            is_begun = found.kernels and found.first == found.last and not serving.server
            pending = self._tuner(problem, None if is_begun else self._varies, device)
            found = found if pending else stored_range(problem, device, self._varies)
        first, last = (found.first, found.last) if self._varies else (size, size)
        if not found.is_finished:  # the tuner hears of a second size, and then of each further cell
            is_wide = not pending.span.exact if pending else self._met or not is_offered
            low, high = next(cells(size, size)) if is_wide else (size, size)
            first, last = max(first, low), min(last, high)
        if problem.batch_invariant and not found.kernels:
            found = replace(found, result=lookup.any_size(device.model, problem))
        if not found.kernels and settings.batch_invariant():
            raise invariance.untuned(problem, device)
        if found.result is None and serving.must_be_tuned(problem):
            raise NotTunedError(f"{problem} is not tuned for {device.name}, and AUTOGEMM_MODE is strict")
        kernels = found.kernels or ((pending.pick,) if pending and pending.pick else ())
        if self._dear != "none" and not problem.batch_invariant:
            kernels = tuple(
                x for x in kernels if (self._dear == "libraries" and x.binary) or _leads(x, found)
            )
        met = Met(first, last, found.result, kernels, pending, pending.version if pending else 0)
        return self._add(met, size)

    def drop(self, met: Met) -> None:
        with self._changing:
            self._met = [each for each in self._met if each is not met]
        journal.strike(met.entry)

    def _add(self, new: Met, size: int) -> Met:
        """Keeps as much of a range around `size` as no earlier one has."""
        with self._changing:
            if raced := self.known(size):
                return raced
            before = [each for each in self._met if each.last < size]
            after = self._met[len(before) :]
            new.first = max([new.first, *(each.last + 1 for each in before[-1:])])
            new.last = min([new.last, *(each.first - 1 for each in after[:1])])
            self._met = [*before, new, *after]
        return new


_shared = functools.lru_cache(1 << 12)(Ranges)
forget = _shared.cache_clear


def ranges_of(
    problem: Problem, varies: Size | None, device: Device, tuner: Tuner | None, dear: Dear
) -> Ranges:
    """With no tuner, no kernel ever changes, and a later caller may as well see what is stored by then."""
    make = _shared if tuner else Ranges
    return make(problem.resized(**{varies: 1}) if varies else problem, varies, device, tuner, dear)


def stored_range(problem: Problem, device: Device, along: Size | None = None) -> Range:
    """What would serve `problem` now, among the families that the settings allow."""
    allowed = families.allowed(device.kind)
    found = Range(along or "m", 1, MAX_SIZE, None)
    with or_torch("use the cache"):
        found = lookup.lookup(device.model, problem, along)
        if (result := found.result) and allowed is not None:
            is_unsearched = settings.mode() == "tune" and not set(allowed) & set(result.searched)
            result = None if is_unsearched else result.among(allowed)
        if result and binaries.can_run(result):
            return replace(found, result=result)
    return replace(found, result=None)


def stored_result(problem: Problem, device: Device) -> Result | None:
    return stored_range(problem, device).result


def _leads(kernel: Trial, found: Range) -> bool:
    ours, torch = kernel.time_us, found.result and found.result.baseline_us
    return not (ours and torch) or torch > ours + _HOST_US


def _last(met: Met) -> int:
    return met.last
