"""Child processes that cannot outlive this one, even when it is killed."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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
        self.process.wait()


def python_module(name: str, *args: str) -> list[str]:
    """A command that runs `main()` of one of our modules, from this very copy of autogemm."""
    package_parent = str(Path(__file__).parents[2])
    start = (
        "import sys; home = sys.argv.pop(1); sys.path.insert(0, home); import autogemm; "
        f"sys.path.remove(home); from {name} import main; main()"
    )
    return [sys.executable, "-P", "-c", start, package_parent, *args]
