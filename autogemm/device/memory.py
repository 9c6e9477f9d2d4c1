"""How much of the host's memory is ours to take."""

import contextlib
from pathlib import Path

import psutil


def available_gigabytes() -> float:
    """psutil sees the host's memory, which in a container is not all ours."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or its limit is "max"
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        available = min(available, int((group / "memory.max").read_text()) - int(usage.get("anon", 0)))
    return float(available) / 2**30


def require_memory(size: int) -> None:
    """Raises MemoryError beforehand, since a process that passes a container's limit is just killed."""
    if size > available_gigabytes() * 2**30:
        raise MemoryError
