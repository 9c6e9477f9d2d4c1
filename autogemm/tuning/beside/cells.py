"""The cells that a program runs untuned. Each is tuned once that would have paid for itself.

A cell's stake is its calls so far, times the most that a kernel could save on each. Until torch's call has
been timed, that is taken to be as much again as the roofline. At a stake of `PRICE_US` a cell gets its next
step: first that timing, and then a search. So tuning costs a program about what it could have saved, and a
second run of the same program finds nothing left to do.

A compiled fusion is another matter: torch runs it step by step, more slowly than the code that it replaced.
So it borrows a kernel from another size, and its stake is that kernel's distance from the roofline. Its
first step is a glance, which comes much sooner where no kernel suits.
"""

import atexit
import functools
import math
import os
import sys
import time
from collections.abc import Sequence
from typing import Literal

import torch

from autogemm import settings
from autogemm.cache import store
from autogemm.cache.results import Trial
from autogemm.device import Device, driver
from autogemm.log import or_torch
from autogemm.problem.span import Span
from autogemm.runtime import host, journal
from autogemm.tuning import awaited
from autogemm.tuning.beside import link
from autogemm.tuning.beside.borrowing import borrow
from autogemm.tuning.beside.messages import Done, Picked, Request, Work
from autogemm.tuning.beside.recompute import Recomputes
from autogemm.tuning.client import SPARED_MEMORY, worker_bytes
from autogemm.tuning.cost import floor_us, needs_slow_builds

PRICE_US = 2e5
_GLANCE_PRICE_US = 5e3  # on torch, once all such fusions together have paid for the tuner's start
_AFTER_A_GLANCE = 0.16  # of its kernel's time is the most that a search is expected to save
_HOST_US = 10  # that an eager call takes longer to queue while it goes through us to torch
_ATTEND_EVERY_SECONDS = 0.005
# In the order of their urgency. Few, so that the order can change, and a wait need not sit through many.
_TOGETHER: dict[Work, int | None] = {"pick": None, "glance": 12, "survey": None, "search": 4}

Caller = Literal["eager", "graph", "fusion"]  # the last is a graph's too


class Cell:
    """A `ranges.Pending`."""

    def __init__(self, span: Span, queue: "Queue", caller: Caller) -> None:
        self.span, self._queue, self._recomputes = span, queue, Recomputes(caller != "eager")
        self.is_fusion = caller == "fusion" and not span.problem.weights
        self.pick: Trial | None = None
        self.version = self.latest = self.calls = self.size = 0
        self._link = queue.link
        self.work: Work | None = "pick" if span.problem.weights else "glance" if self.is_fusion else "survey"
        self._is_read = self._has_glanced = False
        self._host_us = _HOST_US if caller == "eager" else 0
        # torch unpacks a packed weight for each call, which no one should have to wait out.
        self._room_us = PRICE_US if span.problem.weights else self._floor_us() + self._host_us
        if self.is_fusion and (loan := borrow(span, self._link.device)):
            self.pick = loan.trial
            self._room_us = max(loan.expected_us - self._floor_us(), _AFTER_A_GLANCE * loan.expected_us)
        self.due_at = self._calls_to_pay()
        journal.totals.pending.add(self)

    def note(self, size: int, version: int, is_final: bool = False, calls: int = 1) -> bool:
        self.size = size
        if not is_final and host.is_capturing(self._link.device):
            self._queue.tune_for_capture(self)
        elif self.calls >= self.due_at or self._link.listener:
            self._queue.attend()
        if self.latest != self.version and self._recomputes.are_done():
            self.version = self.latest
        if version != self.version:
            return False
        self.calls += calls
        if not is_final and host.may_be_recomputed():
            self._recomputes.count(calls)
        return True

    @property
    def stake_us(self) -> float:
        return self.calls * self._room_us

    @property
    def spent_us(self) -> float:
        """The least that its calls have taken."""
        return self.calls * self._floor_us()

    @property
    def is_urgent(self) -> bool:
        """Whether it is a fusion that torch runs for want of a glance."""
        return self.work == "glance" and not self.pick

    def is_due(self, is_exiting: bool) -> bool:
        """Only then is the store read, which takes as long as a hundred calls."""
        if self.calls >= self.due_at and not self._is_read:
            self._read_store()
        return self.calls >= self.due_at or (is_exiting and self.calls >= self._calls_to_pay())

    def _read_store(self) -> None:
        """Works out its next step, and the count of calls at which that is due."""
        span, device, self._is_read = self.span, self._link.device, True
        if not awaited.is_missing(span, device):
            self.work, self.latest = None, self.latest + 1
            journal.totals.pending.discard(self)
        elif not span.problem.weights and (surveyed := store.within(span, store.ranges(device.model, span))):
            self.work, time_us = "search", surveyed[-1].time_us or math.inf
            self._room_us = time_us - self._floor_us() + self._host_us
            if self.is_fusion and surveyed[-1].kernels:
                self._room_us = min(self._room_us, _AFTER_A_GLANCE * time_us)
            if self.is_fusion and (surveyed[-1].kernels or self.pick) and not self._has_glanced:
                self.pick, self._has_glanced, self.latest = None, True, self.latest + 1
        self.due_at = self._calls_to_pay()

    def _calls_to_pay(self) -> float:
        price_us = _GLANCE_PRICE_US if self.is_urgent else PRICE_US
        return price_us / self._room_us if self.work and self._room_us > 0 else math.inf

    def _floor_us(self) -> float:
        """Not kept, since a survey may have measured the card meanwhile."""
        return floor_us(self.span.at(self.span.last), self._link.device)

    def conclude(self, work: Work) -> None:
        """After a request. One that came to nothing is repeated after many more calls, or at the exit."""
        self._read_store()
        if self.work == "pick":
            self.work = "search"
        elif self.work in (work, "survey", "glance"):
            is_put_off = work == "search" and needs_slow_builds(self.span.problem, self._link.device)
            self.due_at = max(self.due_at, (1.5 if is_put_off else 8) * self.calls)


class Queue:
    """The cells of one device."""

    def __init__(self, device: Device) -> None:
        self.device, self.link = device, link.to(device)
        self.cells: dict[tuple[Span, Caller], Cell] = {}
        self._attend_at = 0.0

    def attend(self) -> None:
        """Hears the tuner, and gives it the cells that are due. It waits only for a pause."""
        if time.monotonic() < self._attend_at or not self.link.lock.acquire(blocking=False):
            return
        try:
            with or_torch("tune"), awaited.noting_trouble(self.device):
                self.link.attend()
                is_idle = self.link.listener is None
                if is_idle and (cells := self._next()) and self._has_memory_for(cells):
                    work = cells[0].work or "search"
                    self._send(work, cells, is_awaited=False, may_put_off=work == "search")
        finally:
            self._attend_at = time.monotonic() + (_ATTEND_EVERY_SECONDS if self.link.listener else 0.5)
            self.link.lock.release()

    def finish(self, deadline: float, is_exiting: bool) -> None:
        """Searches all cells; or at an exit, takes each step that is due."""
        finish = functools.partial(self.link.finish, deadline, _AT_EXIT if is_exiting else link.ONCE)
        steps: tuple[Work, ...] = ("glance", "survey", "search") if is_exiting else ("search",)
        with or_torch("tune"), awaited.noting_trouble(self.device), self.link.lock:
            for work in steps:
                if not finish():
                    return
                cells = self._due(is_exiting, all_of_them=not is_exiting)
                if is_exiting:  # a pick is of no use to a program that is ending
                    cells = [x for x in cells if work == ("search" if x.work == "pick" else x.work)]
                if cells:
                    self._send(work, cells, is_awaited=deadline == math.inf)
            finish()

    def tune_for_capture(self, cell: Cell) -> None:
        """A capture keeps its kernels for good. Its other GEMMs were last called at the same size."""
        Recomputes.end_step()
        alike = (each for each in list(self.cells.values()) if each.work and each.size == cell.size)
        jobs = {x: x.span if x.span.exact else Span.exactly(x.span.at(x.size)) for x in alike}
        awaited.tune_missing(jobs.values(), self.device, settings.budget())
        for each, job in jobs.items():
            each.latest += not awaited.is_missing(job, self.device)

    def _due(self, is_exiting: bool = False, all_of_them: bool = False) -> list[Cell]:
        """The highest stakes first."""
        waiting = [cell for cell in list(self.cells.values()) if cell.work]
        due = [cell for cell in waiting if all_of_them or cell.is_due(is_exiting)]
        if not all_of_them and any(cell.is_urgent for cell in due) and not self._fusions_have_paid():
            due = [cell for cell in due if not cell.is_urgent]
        return sorted(due, key=lambda cell: -cell.stake_us) if awaited.may_tune(self.device) else []

    def _fusions_have_paid(self) -> bool:
        """For the start of a tuner. Those with a kernel do not count, or a second run would find more due."""
        return sum(cell.spent_us for cell in list(self.cells.values()) if cell.is_urgent) >= PRICE_US

    def _next(self) -> list[Cell]:
        due = self._due()
        for work, most in _TOGETHER.items():
            if cells := [cell for cell in due if cell.work == work]:
                return cells[:most]
        return []

    def _has_memory_for(self, cells: Sequence[Cell]) -> bool:
        if self.device.kind != "cuda":
            return True
        with driver.sparing_captures():
            free, total = torch.cuda.mem_get_info(self.device.index)
        return free > SPARED_MEMORY * total + max(worker_bytes(x.span.at(x.span.last)) for x in cells)

    def _send(self, work: Work, cells: Sequence[Cell], is_awaited: bool, may_put_off: bool = False) -> None:
        def hear(message: Picked | Done) -> None:
            if isinstance(message, Picked):
                for cell in (cell for cell in cells if cell.span == message.span):
                    cell.pick, cell.latest = message.trial, cell.latest + 1
            else:
                for cell in cells:
                    cell.conclude(work)

        self.link.send(
            Request(work, [cell.span for cell in cells], is_awaited, may_put_off=may_put_off), hear
        )


_AT_EXIT = "for the next run; Ctrl-C skips this"
_queues: dict[Device, Queue] = {}
os.register_at_fork(after_in_child=_queues.clear)


def cell_for(span: Span, device: Device, caller: Caller) -> Cell:
    _finish_at_exit()
    queue = _queues.get(device) or _queues.setdefault(device, Queue(device))
    key = span, caller
    return queue.cells.get(key) or queue.cells.setdefault(key, Cell(span, queue, caller))


def wait(timeout: float | None = None) -> bool:
    """Tunes all the sizes that have run untuned so far, so that the next calls use their winners.

    Call it after a benchmark's warm-up, and before an export of the cache. It tells whether all are done.
    After `timeout` seconds it returns, and the tuning goes on beside the program.
    """
    deadline = time.monotonic() + (math.inf if timeout is None else settings.seconds("timeout", timeout))
    for queue in list(_queues.values()):
        queue.finish(deadline, is_exiting=False)
    Recomputes.end_step()
    return not journal.totals.pending


def forget() -> None:
    """Ends the tuners. The next calls find their cells anew."""
    link.close_all()
    _queues.clear()
    journal.totals.pending.clear()


@functools.cache
def _finish_at_exit() -> None:
    @atexit.register
    def finish() -> None:
        """Not after an error or Ctrl-C."""
        try:
            deadline = time.monotonic() + (settings.budget() or math.inf)
            for queue in () if hasattr(sys, "last_value") else list(_queues.values()):
                queue.finish(deadline, is_exiting=True)
        except KeyboardInterrupt:
            pass
