"""Times whole processes on a host whose speed drifts, as a shared one's does by a third within a minute."""

import contextlib
import os
import signal
import subprocess
import time
import timeit
from collections.abc import Mapping, Sequence
from statistics import mean
from typing import NamedTuple

_TURN_SECONDS = 0.25


class Command(NamedTuple):
    words: Sequence[str]
    environment: Mapping[str, str]


def alone(command: Command) -> tuple[float, float]:
    """Its seconds, and the microseconds that a fixed loop of Python took meanwhile on another core."""
    start, loops = time.perf_counter(), []
    with subprocess.Popen(command.words, env=command.environment) as process:
        while not (loops and _has_ended(process)):
            loops.append(timeit.timeit("sorted(map(str, range(1000)))", number=10) * 1e5)
    return time.perf_counter() - start, mean(loops)


def in_turns(commands: Sequence[Command]) -> list[float]:
    """The seconds for which each ran. One runs while the others are stopped, so all meet the same drift.

    Their own clocks run on meanwhile. So their output is dropped, and none of them may be tuning. Work that
    one has queued on a GPU runs on into the next turn, so this suits jobs that the host limits.
    """
    seconds, processes = [0.0] * len(commands), {}
    try:
        while len(processes) < len(commands) or any(x.returncode is None for x in processes.values()):
            for place, (words, environment) in enumerate(commands):
                start = time.perf_counter()
                if place not in processes:
                    # In our session, so that the kernel ends a stopped one if we are killed
                    processes[place] = subprocess.Popen(
                        words, env=environment, stdout=subprocess.DEVNULL, process_group=0
                    )
                elif processes[place].returncode is not None:
                    continue
                _signal(processes[place], signal.SIGCONT)
                if not _has_ended(processes[place]):
                    _signal(processes[place], signal.SIGSTOP)
                seconds[place] += time.perf_counter() - start
    finally:
        for process in processes.values():
            _signal(process, signal.SIGKILL)
    return seconds


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    """Waits for one turn at most. Raises if it has failed."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        if status := process.wait(_TURN_SECONDS):
            raise subprocess.CalledProcessError(status, process.args)
    return process.returncode is not None


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
