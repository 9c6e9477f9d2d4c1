"""The process that tunes for a program. It imports no torch, and ends once the program leaves it idle."""

import contextlib
import logging
import math
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from autogemm import families, settings
from autogemm.cache import store
from autogemm.cache.results import TORCH, Probe, Result, Trial
from autogemm.compiler.admission import Admission
from autogemm.compiler.builder import Builder
from autogemm.device import Device
from autogemm.device.memory import available_gigabytes
from autogemm.kernel import Failure
from autogemm.log import logger
from autogemm.problem.span import Span
from autogemm.tuning import api, client, toolchain
from autogemm.tuning.beside.messages import Done, Logged, Pause, Picked, Request
from autogemm.tuning.beside.paused import Paused
from autogemm.tuning.beside.slow_builds import SlowBuilds
from autogemm.tuning.calibration import calibrate
from autogemm.tuning.machines import Deadline, Machines
from autogemm.tuning.planner import Planner, untimed
from autogemm.tuning.session import Progress
from autogemm.tuning.shortlist import GLANCE, Effort

_SLOW_SECONDS = 1800  # that it stays for slow builds, and for the search that wants them
_FIRST_FEW = Effort(fast_kernels=2, splits_per_kernel=1)


class Tuner(Machines, logging.Handler):
    def __init__(self, connection: Connection, device: Device) -> None:
        super().__init__()
        self._connection, self._device, self._sending = connection, device, threading.Lock()
        self._is_awaited, self._told_at, self._quiet_until = False, 0.0, 0.0
        self._slow_builds = SlowBuilds(device)

    def serve(self) -> None:
        while True:
            if self._slow_builds.are_awaited:
                self._connection.poll(_SLOW_SECONDS)
            if not isinstance(request := self._receive(), Request):
                continue  # a pause that was granted ahead, and never needed
            self._is_awaited, self._quiet_until = request.is_awaited, 0
            if request.work == "build":
                with contextlib.suppress(Exception):  # the search that follows says why
                    self._search(request)
                continue
            try:
                {"survey": self._survey, "pick": self._pick}.get(request.work, self._search)(request)
            except Exception as error:
                logger().debug("the tuner failed:", exc_info=True)
                self._send(Done(error))
            else:
                self._send(Done(None))

    def _search(self, request: Request) -> None:
        device, only_builds = self._device, request.work == "build"
        deadline = time.monotonic() + request.budget

        def run(spans: Sequence[Span], **how: Any) -> None:
            if spans and (seconds := deadline - time.monotonic()) > 0:
                # A build's progress would be read as that of the search after it.
                how |= {"compile_only": True} if only_builds else {"observer": self._tell}
                api.run_each({device: spans}, self, budget=seconds, every_gpu=False, **how)

        def has_a_kernel(span: Span) -> bool:
            return any(result.kernels for result in store.ranges(device.model, span))

        # A library's kernel leads at lone sizes, and so is no use to a cell's one race, or to an octave.
        sort = families.Family if request.work == "glance" or request.is_brief else families.BaseFamily
        fast = [
            n for n, x in families.to_search(device).items() if isinstance(x, sort) and not x.builds_slowly
        ]
        left = self._slow_builds.ready(request.spans) if request.may_put_off else request.spans
        if fast and request.is_brief:
            run(left, own_effort=settings.BRIEF, families=fast)
            return
        if fast and (request.hurries or request.work == "glance"):
            run(left, own_effort=GLANCE, families=fast)
            left = [x for x in left if request.work == "search" and not has_a_kernel(x)]
        run(left, effort=settings.effort() or "quick")

    def _tell(self, _device: Device, now: Progress) -> None:
        """A program that is busy elsewhere reads nothing. Its socket seems full with room still left."""
        (room := select.poll()).register(self._connection, select.POLLOUT)
        if time.monotonic() > self._told_at + 0.2 and room.poll(0):
            self._told_at = time.monotonic()
            self._send(replace(now, problem=None))

    def _survey(self, request: Request) -> None:
        """Stores each cell as a range that no search has finished, with torch's time."""
        device, tools = self._device, toolchain.current(self._device)
        calibrate([device], self, Deadline())
        with self.evaluator(device, lambda: None) as paused:
            for span in request.spans:
                problem = span.at(span.last)
                paused.worker.screen(problem, [Trial(TORCH)])  # makes the operands before the pause
                timed = paused.screen(problem, [Trial(TORCH)])
                if isinstance(timed, Failure) or store.within(span, store.ranges(device.model, span)):
                    continue  # another rank may have searched it meanwhile
                result = Result(problem, device.name, device.arch, (*timed,), toolchain=tools)
                probes = tuple(
                    Probe(size, None, timed[0].time_us) for size in sorted({span.first, span.last})
                )
                store.save(
                    device.model, result if span.exact else replace(result, varies=span.varies, probes=probes)
                )

    def _pick(self, request: Request) -> None:
        device = self._device
        with self.builder(device) as builder, self.evaluator(device, lambda: None) as paused:
            planner = Planner(device, families.to_search(device), builder)
            plans = planner.plan([[Span.exactly(x.at(x.last))] for x in request.spans], _FIRST_FEW)
            for span, plan in zip(request.spans, plans, strict=True):
                ends = span.at(span.last), span.at(span.first)
                for trial in (untimed(candidate, plan.builds) for candidate in plan.at(ends[0])):
                    if not (trial.failure or any(paused.worker.trial(end, trial).failure for end in ends)):
                        self._send(Picked(span, trial))
                        break

    def builder(self, device: Device) -> Builder:
        jobs = settings.max_jobs() if self._is_awaited else max(1, settings.max_jobs() // 2)
        return Builder(device, Admission(jobs, (0.9 if self._is_awaited else 0.5) * available_gigabytes()))

    @contextlib.contextmanager
    def evaluator(self, device: Device, interrupt: Callable[[], None]) -> Iterator[Paused]:
        with client.borrow(device, interrupt) as worker:
            worker.gives_way = not self._is_awaited
            yield Paused(worker, self._pause)

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Logged(record.levelno, self.format(record)))

    @contextlib.contextmanager
    def _pause(self, seconds: float) -> Iterator[float]:
        if self._quiet_until == math.inf:
            yield math.inf
            return
        self._send(Pause(seconds))
        try:
            self._quiet_until = self._receive()  # type: ignore[assignment]
            yield self._quiet_until
        finally:
            self._send(Pause(0))

    def _send(self, message: object) -> None:
        with self._sending, contextlib.suppress(ConnectionError):  # the next `_receive` ends it all
            self._connection.send(message)

    def _receive(self) -> object:
        """It must not wait for ever: another rank may be waiting for a lock that it holds."""
        with contextlib.suppress(EOFError, ConnectionError):
            if self._connection.poll(client.IDLE_SECONDS):
                return self._connection.recv()
        raise SystemExit


def main() -> None:
    """The argument is the descriptor of a connection to the program."""
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    sys.path[:], device, level = connection.recv()  # a family may be anywhere on the program's path
    tuner, log = Tuner(connection, device), logger()
    log.handlers, log.propagate = [tuner], False
    log.setLevel(level)
    with contextlib.suppress(Exception), client.borrow(device):
        pass  # the worker imports torch meanwhile. If it cannot start, the first request says why.
    tuner.serve()
