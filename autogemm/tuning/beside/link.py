"""The program's end of the connection to its tuner. It has no thread: the program's calls attend to it."""

import contextlib
import logging
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe

import torch

from autogemm.compiler.processes import Child, python_module
from autogemm.device import Device, driver
from autogemm.errors import ToolchainError
from autogemm.log import logger, warn_once
from autogemm.problem.span import Span
from autogemm.runtime import host, journal
from autogemm.tuning.beside import notice
from autogemm.tuning.beside.messages import Done, Logged, Pause, Picked, Request

SHARE = 0.1  # of the wall time, at most, goes to pauses. A job's ranks wait for each other, so they split it.
ONCE = "once for this cache"
_DRAIN_SECONDS = 0.5

Listener = Callable[[Picked | Done], None]


class Link:
    """For one device. Its user holds `lock`."""

    def __init__(self, device: Device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.listener: Listener | None = None  # of the request that is under way
        self._request = Request("search", (), is_awaited=False)  # the last that was sent
        self._process: tuple[Child, Connection] | None = None
        self._settings: object = None
        self._asked_seconds = self._next_pause_at = 0.0

    def start(self) -> Connection:
        """Starts a tuner, unless one runs that has the present settings."""
        settings = {name: text for name, text in os.environ.items() if name.startswith("AUTOGEMM_")}
        if self._process and (settings != self._settings or self._process[0].process.poll() is not None):
            self.close()
        if self._process is None:
            ours, theirs = Pipe()
            with theirs:
                command = python_module("autogemm.tuning.beside.tuner", str(theirs.fileno()))
                child = Child(command, stdout=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
            self._process, self._settings = (child, ours), settings
            ours.send((sys.path, self.device, logger().getEffectiveLevel()))
        return self._process[1]

    def send(self, request: Request, listener: Listener = lambda _: None) -> None:
        logger().debug("the tuner's next %s: %s", request.work, "; ".join(map(str, request.spans)))
        with self._closing_if_interrupted():
            self.start().send(request)
            self._request, self.listener = request, listener

    def build_ahead(self, spans: Sequence[Span], hurries: bool) -> None:
        """For a search that is about to be asked for. A tuner that is at work has no cores to spare."""
        if self.listener is None:
            with self._closing_if_interrupted():
                self.start().send(Request("build", spans, is_awaited=True, hurries=hurries))

    def is_idle(self) -> bool:
        with self._closing_if_interrupted():
            while self._read(0):
                pass
        return self.listener is None

    def attend(self) -> None:
        """Reads what the tuner has said, and pauses if it has asked and the program can afford to."""
        with self._closing_if_interrupted():
            while self._read(0):
                pass
            if self._asked_seconds > 0 and (start := time.monotonic()) >= self._next_pause_at:
                is_drained, drained_at = self._drain(_DRAIN_SECONDS), time.monotonic()
                until = self._grant(drained_at + self._asked_seconds) if is_drained else 0
                while self._asked_seconds < 0 and self._read(until - time.monotonic()):
                    pass
                # The GPU does the program's own work during a drain, so only one that fails is a loss.
                lost = time.monotonic() - (drained_at if is_drained else start)
                journal.totals.tuning_seconds += lost
                self._next_pause_at = time.monotonic() + lost * (place()[1] / SHARE - 1)

    def pause_ahead(self) -> None:
        """Grants all the pauses of the request under way, for a program that has work only for the host."""
        if self._drain(_DRAIN_SECONDS):
            self._grant(math.inf)

    def finish(self, deadline: float = math.inf, why: str = ONCE) -> bool:
        """Stands still until any request under way is done. False if the deadline comes first."""
        if self.listener is None:
            return True
        start = time.monotonic()
        with self._closing_if_interrupted(), notice.announced(self._request.spans, why) as show:
            while self.listener is not None and time.monotonic() < deadline:
                # A capture starts on an idle card, and queues nothing.
                if self._asked_seconds > 0 and (host.is_capturing(self.device) or self._drain(0.05)):
                    self._grant(deadline)
                self._read(0.05, show)
        journal.totals.tuning_seconds += time.monotonic() - start
        return self.listener is None

    def close(self, error: Exception | None = None) -> None:
        """Ends the tuner, its worker and its builds. What they have finished is stored."""
        process, self._process, self._asked_seconds = self._process, None, 0
        if process:
            process[0].kill()
            process[1].close()
        self._end(Done(error))

    def disown(self) -> None:
        """In a forked child, whose copies of the pipes would keep the tuner alive after its program."""
        if self._process and (lifeline := self._process[0].process.stdin):
            lifeline.close()
            self._process[1].close()
        self._process = self.listener = None

    def _read(self, seconds: float, show: Callable[[object], None] = lambda _: None) -> bool:
        """Acts on one message, if one comes in time."""
        if not (self._process and self.listener):
            return False
        child, connection = self._process
        try:
            if not connection.poll(max(0, min(seconds, 1))):
                if child.process.poll() is None:  # its watchdog keeps the connection open
                    return seconds > 1
                raise EOFError
            message = connection.recv()
        except (EOFError, ConnectionError):
            if status := child.process.wait():
                self.close(ToolchainError(f"the tuner's process ended with status {status}"))
            elif self._request.is_awaited:  # it came just as the tuner had been idle for too long
                listener, self.listener = self.listener, None
                self.close()
                self.send(self._request, listener)
                self._request = self._request._replace(is_awaited=False)  # so that it goes again only once
            else:
                self.close()
            return False
        if isinstance(message, Pause):
            self._asked_seconds = message.seconds
        elif isinstance(message, Logged) and message.level == logging.WARNING:
            warn_once(message.text)
        elif isinstance(message, Logged):
            logger().log(message.level, "%s", message.text)
        elif isinstance(message, Done):
            self._end(message)
        else:
            self.listener(message) if isinstance(message, Picked) else show(message)
        return True

    def _end(self, done: Done) -> None:
        listener, self.listener = self.listener, None
        if listener:
            listener(done)
        if done.error:
            raise done.error

    def _grant(self, until: float) -> float:
        assert self._process
        self._asked_seconds = -1  # until the tuner gives the pause back
        with contextlib.suppress(ConnectionError):  # the next read finds out why
            self._process[1].send(until)
        return until

    def _drain(self, seconds: float) -> bool:
        """Waits for this thread's stream, but not for ever: a peer that it waits for may wait for us."""
        if self.device.kind != "cuda":
            return True
        deadline, stream = time.monotonic() + seconds, torch.cuda.current_stream(self.device.index)
        with driver.sparing_captures():
            while not (is_idle := stream.query()) and time.monotonic() < deadline:
                time.sleep(1e-4)
        return is_idle

    @contextlib.contextmanager
    def _closing_if_interrupted(self) -> Iterator[None]:
        """Ctrl-C, or what another signal's handler raises, may have cut a message in two."""
        try:
            yield
        except BaseException:
            self.close()
            raise


def place() -> tuple[int, int]:
    """This process's rank in its job, and the number of ranks."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if is_distributed else (0, 1)


_links: dict[Device, Link] = {}


def to(device: Device) -> Link:
    return _links.get(device) or _links.setdefault(device, Link(device))


def close_all() -> bool:
    """Tells whether any had a tuner."""
    had_one = any(link._process for link in list(_links.values()))
    for link in list(_links.values()):
        with link.lock:
            link.close()
    return had_one


def _disown_all() -> None:
    while _links:
        _links.popitem()[1].disown()


os.register_at_fork(after_in_child=_disown_all)
