"""What models.py asks of model_worker.py, and the processes that it asks."""

import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, dict[str, Any]]  # by contender

_SPARE_FOR_EACH_JOB = 2


@dataclass(frozen=True)
class Task:
    model: str
    layers: int
    contenders: Sequence[str]
    phase: str  # "cold" or "warm", for one contender, or "timed"
    folder: str
    tiny: bool
    seconds: float
    profile: bool
    use_store: bool

    @property
    def result(self) -> Path:
        name = "timed" if self.phase == "timed" else f"{self.phase}-{self.contenders[0]}"
        return Path(self.folder) / f"{name}.json"

    @property
    def log(self) -> Path:
        return self.result.with_suffix(".log")

    def figures(self) -> Figures:
        found = json.loads(self.result.read_text()) if self.result.exists() else {}
        lost = {"failure": f"crashed or timed out; see {self.log.name}"}
        needed = "time_us" if self.phase == "timed" else f"{self.phase}_s"
        return {
            x: found[x] if needed in found.get(x, {}) else lost | found.get(x, {}) for x in self.contenders
        }


class Workers:
    """Each task gets a new process. They start ahead, since their imports take longer than a warm compile."""

    def __init__(self, jobs: int, timeout: float) -> None:
        self._timeout, self._lock = timeout, threading.Lock()
        self._started: list[subprocess.Popen[str]] = []
        self._idle = deque(self._start() for _ in range(_SPARE_FOR_EACH_JOB * jobs))

    def _start(self) -> subprocess.Popen[str]:
        command = [sys.executable, str(Path(__file__).with_name("model_worker.py"))]
        environment = {"AUTOGEMM_LOG_LEVEL": "info", **os.environ}
        self._started.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, text=True))
        return self._started[-1]

    def do(self, task: Task) -> None:
        with self._lock:
            if not self._idle:
                raise RuntimeError("the workers are closed")
            child = self._idle.popleft()
            self._idle.append(self._start())
        task.result.parent.mkdir(parents=True, exist_ok=True)
        task.result.unlink(missing_ok=True)
        with suppress(subprocess.TimeoutExpired):
            child.communicate(json.dumps(asdict(task)), self._timeout)
        child.kill()

    def close(self) -> None:
        with self._lock:
            self._idle.clear()
        for child in self._started:
            child.kill()
            child.wait()
