"""This side of the worker process: it starts one, waits with a limit, and replaces one that fails."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from autogemm import cache
from autogemm.cache import locks
from autogemm.cache.results import Trial
from autogemm.cache.schema import encode_trial
from autogemm.compiler.diagnostics import last_line
from autogemm.compiler.processes import Child, python_module
from autogemm.device import Device
from autogemm.errors import CacheError, ToolchainError
from autogemm.kernel import Failure
from autogemm.problem import Problem
from autogemm.tuning.search import Evaluator

START_SECONDS = 300  # importing torch from a cold network disk
HANG_SECONDS = 10  # and more for a large problem
IDLE_SECONDS = 30  # a model's first calls come in a burst; after it, the GPU memory goes back
SPARED_MEMORY = 0.1  # of the card: room for a running program to grow into while the worker gives way
_OUT_OF_MEMORY = re.compile("out.of.memory|ALLOC_FAILED", re.I)
# The timer allocates during captures, and a problem itself says whether TF32 is allowed.
_NOT_INHERITED = (
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_KILLED = Failure("resources", "the worker was killed, perhaps for want of memory")


def worker_bytes(problem: Problem) -> float:
    """The most GPU memory that a worker takes: its context, its verifier, and the operands."""
    return 1.5e9 + 2 * problem.bytes_moved


class Worker(Evaluator):
    """`interrupt` is called while waiting, and may raise to give up."""

    def __init__(self, device: Device, interrupt: Callable[[], None] = lambda: None) -> None:
        self.device, self.interrupt = device, interrupt
        self._process: _Process | None = None
        self._loaded: Problem | None = None
        self.gives_way = False  # it ends where the GPU's memory runs short, as it always does when idle
        self.has_given_way = False  # a new process would take that memory again

    def start(self) -> None:
        """Returns at once, so that torch is imported while kernels build."""
        if self._process and not self._process.is_alive:  # it died while idle, which is no candidate's doing
            self.close()
        if self._process is None:
            try:
                self._process = _Process(self.device)
            except OSError as error:
                raise ToolchainError(f"cannot start the process that times kernels: {error}") from None

    def close(self) -> None:
        if process := self._process:
            self._process = self._loaded = None
            process.close()

    def trial(self, problem: Problem, trial: Trial) -> Trial:
        """Verifies a candidate, and screens it."""
        reply = self._ask(problem, {"trial": encode_trial(trial)}, 1)
        if isinstance(reply, Failure):
            return replace(trial, failure=reply)
        return replace(trial, time_us=reply["time_us"], bits=reply.get("bits"))

    def screen(self, problem: Problem, trials: Sequence[Trial]) -> list[Trial] | Failure:
        """Times verified candidates briefly, one after another."""
        return self._time(problem, trials, {}, len(trials))

    def race(self, problem: Problem, trials: Sequence[Trial], seconds: float = 0.25) -> list[Trial] | Failure:
        """Times verified candidates against each other, and gives them back in the same order."""
        return self._time(problem, trials, {"seconds": seconds}, len(trials) + seconds)

    def _time(
        self, problem: Problem, trials: Sequence[Trial], how: Mapping[str, float], weight: float
    ) -> list[Trial] | Failure:
        reply = self._ask(problem, {"time": [encode_trial(trial) for trial in trials], **how}, weight)
        if isinstance(reply, Failure):
            return reply
        return [replace(trial, **timing) for trial, timing in zip(trials, reply["timings"], strict=True)]

    def release_memory(self) -> None:
        if self._loaded:
            self._loaded = None
            self._exchange({"spares": SPARED_MEMORY}, START_SECONDS)

    def _ask(self, problem: Problem, request: Mapping[str, Any], weight: float) -> dict[str, Any] | Failure:
        if self.gives_way and (self.has_given_way or (self._process and not self._process.is_alive)):
            return _KILLED
        self.start()
        assert self._process
        if not self._process.is_ready and isinstance(failure := self._exchange(None, START_SECONDS), Failure):
            raise ToolchainError(f"cannot run torch on {self.device.name}: {failure.detail}")
        seconds = (HANG_SECONDS + problem.flops / 2e10 / self.device.sm_count * 10) * weight
        self.interrupt()
        common = {"problem": problem.to_json(), "spares": SPARED_MEMORY * self.gives_way}
        with locks.gpu(self.device, self.interrupt):
            if self._loaded != problem:
                loaded = self._exchange(common, START_SECONDS)
                if isinstance(loaded, Failure):
                    return Failure("resources", loaded.detail)  # whatever went wrong, no candidate did it
                self._loaded = problem
            return self._exchange({**common, **request}, seconds)

    def _exchange(self, request: Mapping[str, Any] | None, seconds: float) -> dict[str, Any] | Failure:
        assert self._process
        try:
            reply = self._process.exchange(request, seconds, self.interrupt)
        except BaseException:
            self.close()
            raise
        if isinstance(reply, Failure):
            self.close()
            self.has_given_way = reply is _KILLED
            return _attributed(reply)
        return _attributed(Failure(**reply["failure"])) if "failure" in reply else reply


def _attributed(failure: Failure) -> Failure:
    """A stored failure bars its candidate for good, so what the machine did must not count as one."""
    if failure.detail.startswith(prefix := f"{CacheError.__name__}: "):
        raise CacheError(failure.detail.removeprefix(prefix))
    return Failure("resources", failure.detail) if _OUT_OF_MEMORY.search(failure.detail) else failure


class _Process:
    def __init__(self, device: Device) -> None:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        with theirs:
            command = python_module("autogemm.tuning.worker", str(theirs.fileno()))
            self._child = Child(
                command, stdout=self._log, stderr=self._log, env=environment, pass_fds=[theirs.fileno()]
            )
            self._connection.send_bytes(json.dumps(asdict(device)).encode())
        self.is_ready = False

    @property
    def is_alive(self) -> bool:
        return self._child.process.poll() is None

    def exchange(
        self, request: Mapping[str, Any] | None, seconds: float, interrupt: Callable[[], None]
    ) -> dict[str, Any] | Failure:
        """With no request, waits for the answer to the first. After a Failure the process is of no use."""
        deadline = time.monotonic() + seconds
        try:
            if request is not None:
                self._connection.send_bytes(json.dumps(request).encode())
            while not self._connection.poll(0.05):
                if not self.is_alive:  # its watchdog keeps the connection open
                    return self._cause_of_death()
                interrupt()
                if time.monotonic() > deadline:
                    return Failure("hang", f"no answer in {seconds:.0f} s")
            reply: dict[str, Any] = json.loads(self._connection.recv_bytes())
        except (ConnectionError, EOFError):
            return self._cause_of_death()
        self.is_ready = True
        return Failure("crash", reply["fatal"]) if "fatal" in reply else reply

    def _cause_of_death(self) -> Failure:
        status = self._child.process.wait()
        if -status in _FROM_OUTSIDE:
            return _KILLED
        self._log.seek(0)
        return Failure("crash", signal.Signals(-status).name if status < 0 else last_line(self._log.read()))

    def close(self) -> None:
        self._child.kill()
        self._connection.close()
        self._log.close()


# A worker finds binaries in the cache that it was started with.
_idle: dict[tuple[Device, Path], tuple[Worker, threading.Timer]] = {}
_turns: dict[Device, threading.Lock] = {}  # each worker holds a CUDA context, so threads share one
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_turns.clear)


@contextlib.contextmanager
def borrow(device: Device, interrupt: Callable[[], None] = lambda: None) -> Iterator[Worker]:
    """A worker that stays for a little while afterwards, since starting one takes five seconds."""
    key, turn = (device, cache.root()), _turns.setdefault(device, threading.Lock())
    while not turn.acquire(timeout=0.1):
        interrupt()
    worker, expiry = _idle.pop(key, (Worker(device), None))
    try:
        if expiry:
            expiry.cancel()
        worker.interrupt, worker.gives_way, worker.has_given_way = interrupt, False, False
        worker.start()
        yield worker
        worker.interrupt = lambda: None
        worker.release_memory()
        expiry = threading.Timer(IDLE_SECONDS, _dismiss, [key])
        expiry.daemon = True
        _idle[key] = worker, expiry
        expiry.start()
    except BaseException:
        worker.close()
        raise
    finally:
        turn.release()


def _dismiss(key: tuple[Device, Path]) -> None:
    if idle := _idle.pop(key, None):
        idle[1].cancel()
        idle[0].close()
