"""Shares work among the GPUs of one model, until it is done, cancelled or out of time."""

import contextlib
import math
import queue
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager

from autogemm.device import Device
from autogemm.errors import CardLostError
from autogemm.tuning.search import Evaluator

Task = Callable[[Evaluator], None]
# Is given a function to call while the evaluator waits, which raises when the work must end.
OpenEvaluator = Callable[[Device, Callable[[], None]], AbstractContextManager[Evaluator]]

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


def share(
    tasks: Iterable[Task], cards: Sequence[Device], at_once: int, evaluator: OpenEvaluator, deadline: Deadline
) -> list[Device]:
    """Runs each task whole on one card, and again on another if that is lost. Gives the cards that are left.

    `at_once` cards work, and the others stand by. The calling thread draws on `tasks`, some way ahead of
    them. An error, or Ctrl-C, cancels `deadline`.
    """
    waiting, unused, left = queue.Queue[Task | None](), iter(cards), list(cards)

    def serve() -> None:
        for card in unused:
            try:
                with contextlib.suppress(_OutOfTime), evaluator(card, deadline.interrupt) as opened:
                    _work_off(waiting, opened, deadline)
                return
            except CardLostError:
                left.remove(card)

    def is_running() -> bool:
        """Raises what a card's thread has raised."""
        ended = [server.result() for server in servers if server.done()]
        return len(ended) < at_once

    with ThreadPoolExecutor(len(cards), "autogemm-gpu") as pool:
        try:
            servers = [pool.submit(serve) for _ in range(at_once)]
            for task in tasks:
                waiting.put(task)
                while is_running() and waiting.qsize() > _TASKS_AHEAD:
                    time.sleep(0.1)
                if not is_running():
                    break
            while is_running() and waiting.unfinished_tasks:  # an idle card may yet take up a lost one's
                time.sleep(0.01)
            waiting.put(None)
            while is_running():
                wait(servers, timeout=0.1)
        except BaseException:
            deadline.is_cancelled = True
            waiting.put(None)
            raise
    return left


def _work_off(waiting: queue.Queue[Task | None], evaluator: Evaluator, deadline: Deadline) -> None:
    """Runs tasks until it takes a None, which it leaves there for the other cards."""
    while task := waiting.get():
        try:
            with contextlib.suppress(_OutOfTime):  # the evaluator is sound, and may stay
                if deadline.has_time():
                    task(evaluator)
        except CardLostError:
            waiting.put(task)
            raise
        finally:
            waiting.task_done()
    waiting.put(None)
