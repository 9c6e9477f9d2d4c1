"""Shows a tuning session's progress on stderr: a live line in a terminal, and a few plain lines in a log."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from autogemm.cli import output
from autogemm.device import Device
from autogemm.problem import Problem
from autogemm.report import wording
from autogemm.tuning.machines import Node
from autogemm.tuning.session import Progress

LOG_EVERY_SECONDS = 10.0


class _Status:
    """The session only drops its latest numbers here, so that a slow terminal never holds up a GPU."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes, self._started = nodes, time.monotonic()
        self._sessions: dict[Device, Progress] = {}
        self._problem: Problem | None = None

    def update(self, device: Device, progress: Progress) -> None:
        self._sessions[device], self._problem = progress, progress.problem

    @property
    def latest(self) -> Progress:
        """Of all models of GPU together."""
        sessions = list(self._sessions.values())
        counts = ("searches", "searched", "kernels", "built", "timed")
        totals = {name: sum(getattr(each, name) for each in sessions) for name in counts}
        return Progress(**totals, problem=self._problem)

    def __str__(self) -> str:
        now = self.latest
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        working = sum(node.is_working for node in self._nodes)
        counts = (
            f"{now.searched}/{now.searches} searches" if now.searches else "starting",
            f"{now.built}/{now.kernels} kernels built" if now.kernels else "",
            f"{now.timed} candidates tried" if now.timed else "",
            f"on {wording.count(working, 'node')}" if self._nodes else "",
            f"at {now.problem}" if now.problem else "",
        )
        return f"{minutes}:{seconds:02}  " + ", ".join(filter(None, counts))

    def __rich__(self) -> RenderableType:
        now = self.latest
        bar = ProgressBar(now.searches + now.kernels or None, now.searched + now.built, width=16)
        row = Table.grid("bar", "text", padding=(0, 1))
        row.columns[0].min_width = 16
        row.add_row(bar, Text(str(self), no_wrap=True, overflow="ellipsis"))
        return row


@contextlib.contextmanager
def observer(nodes: Sequence[Node] = ()) -> Iterator[Callable[[Device, Progress], None]]:
    status, console = _Status(nodes), Console(stderr=True)
    if console.is_interactive:
        with Live(status, console=console, transient=True, redirect_stdout=False):
            yield status.update
        return
    finished = threading.Event()

    def log() -> None:
        while not finished.wait(LOG_EVERY_SECONDS):
            output.note(str(status))

    thread = threading.Thread(target=log, name="autogemm-progress", daemon=True)
    thread.start()
    try:
        yield status.update
    finally:
        finished.set()
        thread.join()
