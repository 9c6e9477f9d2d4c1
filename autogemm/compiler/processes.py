"""Child processes that cannot outlive this one, even when it is killed."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from autogemm.errors import ToolchainError

# The shell watches its standard input, a pipe whose other end only this process holds. When that
# closes, it kills its process group: the command, and all that the command has started.
_WATCHDOG = 'exec 3<&0; (read _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" 3<&- </dev/null'


class Child:
    """`options` are those of subprocess.Popen, less `stdin`."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self.process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "sh", *command],
            stdin=subprocess.PIPE,
            start_new_session=True,
            **options,
        )

    def kill(self) -> None:
        """Ends the command and all its descendants. Safe to repeat, and from any thread."""
        lifeline = self.process.stdin
        if lifeline and not lifeline.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            lifeline.close()
        # Ctrl-C within `poll` can leave Popen's lock held, for which a plain `wait` would wait for ever.
        with contextlib.suppress(ChildProcessError):
            if self.process.returncode is None:
                os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)


def execute(
    command: Sequence[str],
    seconds: float = 300,
    interrupt: Callable[[], None] = lambda: None,
    niceness: int = 0,
    **options: Any,
) -> tuple[int, str]:
    """A command's status, and all that it printed. It is killed after `seconds`, or if `interrupt` raises."""
    with tempfile.TemporaryFile("w+", errors="replace", dir=options.get("cwd")) as log:
        try:
            child = Child(command, stdout=log, stderr=log, **options)
        except OSError as error:
            raise ToolchainError(f"cannot start {command[0]}: {error}; check ulimit -a") from error
        try:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PGRP, child.process.pid, os.nice(0) + niceness)
            deadline = time.monotonic() + seconds
            while (status := child.process.poll()) is None:
                interrupt()
                if time.monotonic() > deadline:
                    return -signal.SIGKILL, f"no answer in {seconds} s"
                time.sleep(0.02)
        finally:
            child.kill()
        log.seek(0)
        return status, log.read()


def python_module(name: str, *args: str) -> list[str]:
    """A command that runs `main()` of one of our modules, from this very copy of autogemm."""
    package_parent = str(Path(__file__).parents[2])
    start = (
        "import sys; home = sys.argv.pop(1); sys.path.insert(0, home); import autogemm; "
        f"sys.path.remove(home); from {name} import main; main()"
    )
    return [sys.executable, "-P", "-c", start, package_parent, *args]
