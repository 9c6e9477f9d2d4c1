"""What serves the calls of one layout: the ranges of its table that it has met, and its last launch."""

import bisect
import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from autogemm import families, settings
from autogemm.cache import binaries, lookup
from autogemm.cache.lookup import Range
from autogemm.cache.results import Result, Trial
from autogemm.device import Device
from autogemm.errors import LaunchError, MissingBinaryError, NotTunedError, UnsupportedError
from autogemm.log import logger, or_torch, warn_once
from autogemm.problem.problem import MAX_SIZE, Problem
from autogemm.problem.span import Size, cells
from autogemm.runtime import host, invariance, journal, launchers
from autogemm.runtime.operands import Placement

Tuner = Callable[[Problem, Device], None]

retired: set[str] = set()  # the symbols of kernels that this process cannot load or launch


class Bound(NamedTuple):
    size: int
    launch: launchers.Launch | None  # None: torch's call is the fastest, or the only one
    kernel: Trial | None = None
    is_lasting: bool = True  # False where a capture has put off the tuning


@dataclass(slots=True)
class _Known:
    first: int
    last: int
    result: Result | None
    kernels: tuple[Trial, ...]
    is_noted: bool = False


class Route:
    """`problem`, at any value of the size `varies`, on tensors that lie as `placement` says. With no such
    size, the calls' size is 1.

    A range that has served a call is never replaced, whatever is tuned later. So a checkpoint's recompute,
    like any other call, gets the bits that the first one got.

    `tuner` is offered each problem that no finished search serves, unless a capture is under way.
    """

    def __init__(
        self, problem: Problem, varies: Size | None, placement: Placement, device: Device, tuner: Tuner | None
    ) -> None:
        self._problem, self._varies, self._placement = problem, varies, placement
        self._device, self._tuner = device, tuner
        self._ranges: list[_Known] = []  # in order
        self._adding = threading.Lock()
        self._last = Bound(0, None)

    def at(self, size: int) -> Bound:
        """The launch for a size, which takes the place of the last."""
        last = self._last
        if last.size == size and not (last.kernel and last.kernel.candidate.kernel.symbol in retired):
            return last
        known, is_lasting = self._known(size), True
        if known is None:
            known, is_lasting = self._look_up(size)
        if known.kernels or not known.is_noted:
            with self._on_device():
                bound = self._bind_fastest(known, size)
        else:
            bound = Bound(size, None)
        if not is_lasting:
            return bound._replace(is_lasting=False)
        self._last = bound
        return bound

    def _known(self, size: int) -> _Known | None:
        ranges = self._ranges
        index = bisect.bisect_left(ranges, size, key=_last)
        return ranges[index] if index < len(ranges) and ranges[index].first <= size else None

    def _look_up(self, size: int) -> tuple[_Known, bool]:
        """The range of a size that is new, and whether it is kept. A capture leaves tuning to later calls."""
        problem, device = self._at(size), self._device
        with self._on_device():
            found = stored_range(problem, device, self._varies)
            may_tune = self._tuner is not None and not _is_finished(found) and settings.tunes_or_records()
            is_postponed = may_tune and host.is_capturing(device)
            if self._tuner and may_tune and not is_postponed:
                self._tuner(problem, device)
                found = stored_range(problem, device, self._varies)
        first, last = (found.first, found.last) if self._varies else (size, size)
        if not _is_finished(found):  # the tuner hears of a second size, and then of each further cell
            low, high = next(cells(size, size)) if self._ranges or not may_tune else (size, size)
            first, last = max(first, low), min(last, high)
        if problem.batch_invariant and not found.kernels:
            found = replace(found, result=lookup.any_size(device.model, problem))
        if not found.kernels and settings.batch_invariant():
            raise invariance.untuned(problem, device)
        if found.result is None and settings.mode() == "strict":
            raise NotTunedError(f"{problem} is not tuned for {device.name}, and AUTOGEMM_MODE is strict")
        known = _Known(first, last, found.result, found.kernels)
        return (known, False) if is_postponed else (self._add(known, size), True)

    def _add(self, new: _Known, size: int) -> _Known:
        """Keeps as much of a range around `size` as no earlier one has."""
        with self._adding:
            if raced := self._known(size):
                return raced
            before = [each for each in self._ranges if each.last < size]
            after = self._ranges[len(before) :]
            new.first = max([new.first, *(each.last + 1 for each in before[-1:])])
            new.last = min([new.last, *(each.first - 1 for each in after[:1])])
            self._ranges = [*before, new, *after]
        return new

    def _bind_fastest(self, known: _Known, size: int) -> Bound:
        """Binds the first finalist that takes the call."""
        problem, bound = self._at(size), Bound(size, None)
        placement = self._placement.with_rows(problem.m)
        for trial in known.kernels:
            if trial.candidate.kernel.symbol in retired:
                continue
            try:
                bound = Bound(size, launchers.bind(trial, problem, placement), trial)
                break
            except (UnsupportedError, MissingBinaryError):
                continue
            except Exception as error:
                retire(trial, error)
        if bound.kernel is None and settings.batch_invariant():
            raise invariance.untuned(problem, self._device)
        if bound.kernel is None and known.result and known.result.is_torch_wrong:
            raise LaunchError(f"no kernel takes {problem}, and torch's own call gave wrong values for it")
        if not known.is_noted or bound.kernel is not (known.kernels or (None,))[0]:
            known.is_noted = True
            _note(problem, known.result, bound.kernel)
        return bound

    def _at(self, size: int) -> Problem:
        return self._problem.resized(**{self._varies: size}) if self._varies else self._problem

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        index = self._placement.device.index
        return (
            contextlib.nullcontext()
            if index is None or index == host.current_device()
            else torch.cuda.device(index)
        )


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


def retire(trial: Trial, error: Exception) -> None:
    """Stops using a kernel in this process."""
    if settings.mode() == "strict":
        raise error
    warn_once(f"cannot run a tuned kernel, so another or torch's own code runs: {error}")
    retired.add(trial.candidate.kernel.symbol)


def _last(known: _Known) -> int:
    return known.last


def _is_finished(found: Range) -> bool:
    return found.result is not None and found.result.is_finished


def _note(problem: Problem, result: Result | None, kernel: Trial | None) -> None:
    if kernel is None or result is None:
        logger().info("%s runs on torch" if result else "%s is not tuned: torch runs it", problem)
        journal.note(journal.Entry(problem, "torch", reason=journal.why_torch(result)))
        return
    logger().info(
        "%s runs on %s %s, tuned at M=%d", problem, kernel.family, kernel.candidate, result.problem.m
    )
    speedup = result.baseline_us / kernel.time_us if result.baseline_us and kernel.time_us else None
    journal.note(journal.Entry(problem, f"{kernel.family} {kernel.candidate}", speedup))
