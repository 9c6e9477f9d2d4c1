"""Shows a tuning session's progress on stderr: a live line in a terminal, and a few plain lines in a log."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Task, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Display
from rich.table import Column

from autogemm.cli import output
from autogemm.device import Device
from autogemm.report import wording
from autogemm.tuning.machines import Node
from autogemm.tuning.session import Progress

LOG_EVERY_SECONDS = 10.0


@contextlib.contextmanager
def observer(nodes: Sequence[Node] = ()) -> Iterator[Callable[[Device, Progress], None]]:
    """Sessions only drop their latest numbers here, so that a slow terminal never holds up a GPU."""
    bar = BarColumn(16, table_column=Column(min_width=16))
    columns = (bar, TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    display = Display(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    line = display.add_task("starting", total=None)
    sessions: dict[Device, tuple[int, ...]] = {}

    def update(device: Device, now: Progress) -> None:
        sessions[device] = (now.searches, now.searched, now.kernels, now.built, now.timed)
        searches, searched, kernels, built, timed = map(sum, zip(*sessions.values(), strict=True))
        counts = (
            f"{searched}/{searches} searches" if searches else "starting",
            f"{built}/{kernels} kernels built" if kernels else "",
            f"{timed} candidates tried" if timed else "",
            f"on {wording.count(sum(node.is_working for node in nodes), 'node')}" if nodes else "",
            f"at {now.problem}" if now.problem else "",
        )
        words = ", ".join(filter(None, counts))
        display.update(line, total=searches + kernels or None, completed=searched + built, description=words)

    with display if display.console.is_interactive else _logging(display.tasks[0]):
        yield update


@contextlib.contextmanager
def _logging(task: Task) -> Iterator[None]:
    finished = threading.Event()

    def log() -> None:
        while not finished.wait(LOG_EVERY_SECONDS):
            output.note(f"{timedelta(seconds=int(task.elapsed or 0))}  {task.description}")

    thread = threading.Thread(target=log, name="autogemm-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
