"""Where kernels are built and timed, on this machine or on a cluster, and how work is shared among GPUs."""

import functools
import math
import queue
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field

from autogemm import device as devices
from autogemm.compiler.builder import Builder
from autogemm.device import Device
from autogemm.errors import CardLostError
from autogemm.tuning import client
from autogemm.tuning.search import Evaluator

Task = Callable[[Evaluator], None]

_TASKS_AHEAD = 32
_RACE_RESERVE_SECONDS = 1.0


class _OutOfTime(Exception):
    """The budget is spent while a task waits."""


class Deadline:
    """When work must end. Once any thread has set `is_cancelled`, both methods raise CancelledError."""

    def __init__(self, seconds: float | None = None) -> None:
        self._end = time.monotonic() + (math.inf if seconds is None else seconds)
        self.is_cancelled = False

    def has_time(self) -> bool:
        """Whether to start more work. What is left is for the last race."""
        if self.is_cancelled:
            raise CancelledError
        return time.monotonic() < self._end - _RACE_RESERVE_SECONDS

    def interrupt(self) -> None:
        """For a task to call while it waits. It ends the task once all the time is spent."""
        if not self.has_time() and time.monotonic() > self._end:
            raise _OutOfTime


@dataclass
class Node:
    """One machine of a cluster, and what it has done so far."""

    name: str
    cores: int  # that build
    gpus: list[str] = field(default_factory=list)  # the names of those that time
    built: int = 0
    timed: int = 0
    left_out: str | None = None  # why it takes no more work

    @property
    def is_working(self) -> bool:
        return not self.left_out and bool(self.cores or self.gpus)


class Machines:
    """This machine alone."""

    nodes: Sequence[Node] = ()

    def targets(self, arch: str | None = None) -> list[Device]:
        """One GPU of each model to tune for; or else a typical card, which has no index."""
        return [devices.target(arch)]

    def cards(self, device: Device) -> list[Device]:
        """The GPUs of its model."""
        return [device, *(gpu for gpu in devices.gpus() if gpu.model == device.model and gpu != device)]

    def builder(self, device: Device) -> Builder:
        return Builder(device)

    def evaluator(self, device: Device, interrupt: Callable[[], None]) -> AbstractContextManager[Evaluator]:
        """It calls `interrupt` while it waits. On a cluster it may raise CardLostError."""
        return client.borrow(device, interrupt)

    def share(
        self, tasks: Iterable[Task], cards: Sequence[Device], at_once: int, deadline: Deadline
    ) -> list[Device]:
        """Runs each task whole on one card, and again on another if that is lost. Gives the cards left.

        At most `at_once` cards work, and the others stand by. The calling thread draws on `tasks`, some way
        ahead of them. An error, or Ctrl-C, cancels `deadline`.
        """
        left, idle, unfinished = list(cards), queue.LifoQueue[Device](), set[Future[None]]()
        for card in reversed(cards):
            idle.put(card)

        @functools.cache
        def evaluator_on(card: Device) -> Evaluator:
            return opened.enter_context(self.evaluator(card, deadline.interrupt))

        def run(task: Task) -> None:
            while left and deadline.has_time():
                with suppress(queue.Empty, _OutOfTime):
                    card = idle.get(timeout=0.1)
                    try:
                        task(evaluator_on(card))
                    except CardLostError:
                        left.remove(card)
                    else:
                        idle.put(card)
                        return

        with ExitStack() as opened, ThreadPoolExecutor(min(at_once, len(cards)), "autogemm-gpu") as pool:
            try:
                for task in tasks:
                    unfinished.add(pool.submit(run, task))
                    _wait_for(unfinished, all_but=at_once + _TASKS_AHEAD)
                    if not left:
                        break
                _wait_for(unfinished, all_but=0)
            except BaseException:
                deadline.is_cancelled = True
                raise
        return left


def _wait_for(unfinished: set[Future[None]], all_but: int) -> None:
    """Takes out those that have ended, and raises what they have raised."""
    while True:
        for future in [each for each in unfinished if each.done()]:
            unfinished.remove(future)
            future.result()
        if len(unfinished) <= all_but:
            return
        wait(unfinished, timeout=0.1, return_when=FIRST_COMPLETED)


HERE = Machines()
