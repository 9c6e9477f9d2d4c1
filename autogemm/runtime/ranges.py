"""The ranges of a table that this process has met, and what runs each."""

import bisect
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from autogemm import families, settings
from autogemm.cache import binaries, lookup
from autogemm.cache.lookup import Range
from autogemm.cache.results import Result, Trial
from autogemm.device import Device
from autogemm.errors import NotTunedError
from autogemm.log import or_torch
from autogemm.problem.problem import MAX_SIZE, Problem
from autogemm.problem.span import Size, cells
from autogemm.runtime import host, invariance

# The kernels that cost the host more than torch's call does, and so must lead it clearly. Any kernel does
# where it puts a layer's autograd into Python, and a library's does in a backward pass.
Dear = Literal["none", "libraries", "all"]
_CLEAR_SPEEDUP, _CLEAR_US = 1.15, 5

Tuner = Callable[[Problem, Device], None]


@dataclass(slots=True)
class Met:
    first: int
    last: int
    result: Result | None
    kernels: tuple[Trial, ...]  # to try before torch's call, fastest first
    is_lasting: bool = True  # False where a capture has put off the tuning
    is_noted: bool = False


class Ranges:
    """Of `problem`, along the size `varies`. With no such size, the calls' size is 1.

    A range that has served a call stays, whatever is stored later.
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
        problem, device = self.problem_at(size), self.device
        found = stored_range(problem, device, self._varies)
        is_offered = self._tuner is not None and not found.is_finished and settings.tunes_or_records()
        is_postponed = is_offered and host.is_capturing(device)
        if self._tuner and is_offered and not is_postponed:
            self._tuner(problem, device)
            found = stored_range(problem, device, self._varies)
        first, last = (found.first, found.last) if self._varies else (size, size)
        if not found.is_finished:  # the tuner hears of a second size, and then of each further cell
            low, high = next(cells(size, size)) if self._met or not is_offered else (size, size)
            first, last = max(first, low), min(last, high)
        if problem.batch_invariant and not found.kernels:
            found = replace(found, result=lookup.any_size(device.model, problem))
        if not found.kernels and settings.batch_invariant():
            raise invariance.untuned(problem, device)
        if found.result is None and settings.mode() == "strict":
            raise NotTunedError(f"{problem} is not tuned for {device.name}, and AUTOGEMM_MODE is strict")
        kernels = found.kernels
        if self._dear != "none" and not problem.batch_invariant:
            kernels = tuple(
                x for x in kernels if (self._dear == "libraries" and x.binary) or _leads(x, found)
            )
        met = Met(first, last, found.result, kernels, is_lasting=not is_postponed)
        return met if is_postponed else self._add(met, size)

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
    """With no tuner, a later caller may as well see what is stored by then."""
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
    return not (ours and torch) or torch > min(_CLEAR_SPEEDUP * ours, ours + _CLEAR_US)


def _last(met: Met) -> int:
    return met.last
