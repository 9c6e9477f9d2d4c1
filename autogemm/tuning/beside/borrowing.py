"""Finds a fusion a kernel for a cell that is not tuned, among those that have won at its other sizes.

A kernel is right at any M, or declines. So the only question is whether it beats torch's steps there.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from autogemm import families
from autogemm.cache import binaries, store
from autogemm.cache.results import Result, Trial
from autogemm.device import Device
from autogemm.kernel import Kernel, Tiling
from autogemm.problem import Problem
from autogemm.problem.span import Span
from autogemm.tuning.cost import estimate_us, floor_us


class Loan(NamedTuple):
    trial: Trial  # without a time, since none was measured here
    expected_us: float  # at the cell's last size


def borrow(cell: Span, device: Device) -> Loan | None:
    """None for a cell that has had a race of its own, and where no kernel would lead at both ends.

    It is the best of the whole table. So more results never raise a cell's stake, and a second run of a
    program finds nothing to tune that the first did not.
    """
    if cell.exact or cell.varies != "m":
        return None
    table, here = store.table(device.model, cell.problem), store.Extent.of(cell)
    extents = [x for x in table.extents if x.varies in (None, "m") and x.meets(here, ignoring="m")]
    if any(extent.varies and extent.meets(here) for extent in extents):
        return None
    loans = (
        loan for lender in filter(None, map(table.get, extents)) for loan in _loans(lender, cell, device)
    )
    ranked = sorted(loans, key=lambda loan: loan.expected_us)
    return next((loan for loan in ranked if binaries.is_present(loan.trial.binary)), None)


def _loans(lender: Result, cell: Span, device: Device) -> Iterator[Loan]:
    """The cost model says how each kernel's measured time changes with the size."""
    ends, searched = (cell.at(cell.first), cell.at(cell.last)), families.to_search(device)
    torchs = [_torch_us(lender, end, device) for end in ends]
    for trial in lender.kernels:
        family = searched.get(trial.family)
        if not (trial.binary and trial.time_us and family) or family.builds_slowly:  # and lists slowly
            continue
        if tiling := _tiling(family, trial.candidate.kernel, lender.problem, device):
            candidate = replace(trial.candidate, tiling=tiling)
            scale = trial.time_us / estimate_us(lender.problem, device, candidate)
            times = [scale * estimate_us(end, device, candidate) for end in ends]
            if all(ours <= torch for ours, torch in zip(times, torchs, strict=True)):
                yield Loan(replace(trial, time_us=None), times[-1])


@functools.lru_cache(1024)
def _tiling(family: families.BaseFamily, kernel: Kernel, problem: Problem, device: Device) -> Tiling | None:
    """The store does not keep it. Names go first, since comparing kernels takes a digest of each."""
    offered = (x for x in family.candidates(problem, device) if x.kernel.name == kernel.name)
    return next((x.tiling for x in offered if x.kernel == kernel), None)


def _torch_us(lender: Result, problem: Problem, device: Device) -> float:
    """A low guess. What torch takes beyond the floor shrinks with fewer rows, and does not grow with more."""
    here, there = floor_us(problem, device), floor_us(lender.problem, device)
    return here + ((lender.baseline_us or there) - there) * min(1, here / there)
