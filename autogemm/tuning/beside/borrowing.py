"""Finds a fusion a kernel for a cell that is not tuned, among those that have won at its other sizes.

A kernel is right at any M, or declines. So the only question is whether it beats torch's steps there.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from autogemm import families
from autogemm.cache import lookup, store
from autogemm.cache.results import Result, Trial
from autogemm.device import Device
from autogemm.problem import Problem
from autogemm.problem.span import Span
from autogemm.tuning.cost import estimate_us, floor_us


class Loan(NamedTuple):
    trial: Trial  # without a time, since none was measured here
    expected_us: float  # at the cell's last size


def borrow(cell: Span, device: Device) -> Loan | None:
    """None for a cell that has had a race of its own, and where no kernel would lead at both ends."""
    if cell.exact or cell.varies != "m" or store.within(cell, store.ranges(device.model, cell)):
        return None
    lender = lookup.any_size(device.model, cell.at(cell.last))
    if lender is None or lender.problem.resized(m=1) != cell.at(1):
        return None
    return min(_loans(lender, cell, device), key=lambda loan: loan.expected_us, default=None)


def _loans(lender: Result, cell: Span, device: Device) -> Iterator[Loan]:
    """The cost model says how each kernel's measured time changes with the size."""
    ends, searched = (cell.at(cell.first), cell.at(cell.last)), families.to_search(device)
    for trial in lender.kernels:
        family = searched.get(trial.family)
        if not (trial.binary and trial.time_us and family) or family.builds_slowly:  # and lists slowly
            continue
        offered = (x for x in family.offers(lender.problem, device) if x.kernel == trial.candidate.kernel)
        if tiling := next((x.tiling for x in offered), None):
            candidate = replace(trial.candidate, tiling=tiling)
            scale = trial.time_us / estimate_us(lender.problem, device, candidate)
            times = [scale * estimate_us(end, device, candidate) for end in ends]
            if all(us <= _torch_us(lender, end, device) for us, end in zip(times, ends, strict=True)):
                yield Loan(replace(trial, time_us=None), times[-1])


def _torch_us(lender: Result, problem: Problem, device: Device) -> float:
    """A low guess. What torch takes beyond the floor shrinks with fewer rows, and does not grow with more."""
    here, there = floor_us(problem, device), floor_us(lender.problem, device)
    return here + ((lender.baseline_us or there) - there) * min(1, here / there)
