"""The nodes of a cluster: which of them take work, and why the others do not."""

import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from autogemm import device as devices
from autogemm.compiler.diagnostics import last_line
from autogemm.errors import ClusterError
from autogemm.log import logger
from autogemm.tuning.machines import Node
from autogemm.tuning.ray import compatibility

SURVEY_SECONDS = 60  # a node may import Ray from a cold network disk
_RECOUNT_SECONDS = 1

_survey = ray.remote(num_cpus=0, max_retries=0)(compatibility.tools)


def reason(error: BaseException) -> str:
    """One line for what a node raised, without Ray's traceback."""
    if isinstance(error, RayTaskError):
        return last_line(str(error.cause)) or type(error.cause).__name__
    return str(error).strip().partition("\n")[0]


class RayNode(Node):
    """A node as Ray lists it. It takes no work until it is admitted. Any thread may use it."""

    def __init__(self, name: str, listed: Mapping[str, Any]) -> None:
        super().__init__(name, cores=0)
        self.id, self._lock = listed["NodeID"], threading.Lock()
        self.listed_cores, self.listed_gpus = (int(listed["Resources"].get(x, 0)) for x in ("CPU", "GPU"))
        self.gigabytes: float = listed["Resources"].get("memory", 0) / 2**30
        self.gpu_count = 0  # of those that may time

    def admit(self, ours: compatibility.Tools, theirs: compatibility.Tools) -> None:
        """Gives it the work that its tools are fit for."""
        if conflict := compatibility.conflict(ours, theirs):
            self.leave_out(conflict)
            return
        if self.listed_cores and (lack := compatibility.cannot_build(ours, theirs)):
            self.warn(f"builds nothing: {lack}")
        else:
            self.cores = self.listed_cores
        if self.listed_gpus and (lack := compatibility.cannot_time(ours, theirs)):
            self.warn(f"times nothing: {lack}")
        else:
            self.gpu_count = self.listed_gpus

    def warn(self, message: str) -> None:
        logger().warning("the node %s %s", self.name, message)

    def leave_out(self, why: str) -> None:
        with self._lock:
            if self.left_out is None:
                self.left_out = why
                self.warn(f"is left out: {why}")

    def count(self, *, built: int = 0, timed: int = 0) -> None:
        with self._lock:
            self.built += built
            self.timed += timed


def on_nodes(*nodes: RayNode) -> dict[str, str]:
    """A label selector, which leaves the choice among these nodes to Ray."""
    return {"ray.io/node-id": f"in({','.join(node.id for node in nodes)})"}


class NodePool:
    """The nodes that were there at the start, in the order of their names. Any thread may use it."""

    def __init__(self) -> None:
        self.nodes, self._counted_at = _named(_alive()), time.monotonic()
        device = asdict(devices.target())
        asked = [node for node in self.nodes if node.listed_cores or node.listed_gpus]
        answers = [_survey.options(label_selector=on_nodes(node)).remote(device) for node in asked]
        ours, deadline = compatibility.tools(device), time.monotonic() + SURVEY_SECONDS
        for node, answer in zip(asked, answers, strict=True):
            while not ray.wait([answer], timeout=0.5)[0] and self.is_in(node) and time.monotonic() < deadline:
                pass
            try:
                node.admit(ours, ray.get(answer, timeout=0))
            except GetTimeoutError:
                ray.cancel(answer)
                node.leave_out(f"it gave no answer in {SURVEY_SECONDS} s")
            except RayError as error:
                node.leave_out(f"it cannot run this autogemm ({reason(error)})")

    def is_in(self, node: RayNode) -> bool:
        if time.monotonic() - self._counted_at >= _RECOUNT_SECONDS:
            self.recount()
        return node.left_out is None

    def recount(self) -> None:
        self._counted_at, alive = time.monotonic(), {each["NodeID"] for each in _alive()}
        for node in self.nodes:
            if node.id not in alive:
                node.leave_out("it has died")

    @property
    def first_trouble(self) -> str | None:
        """The first node that is left out, and why."""
        return next((f"{node.name}: {node.left_out}" for node in self.nodes if node.left_out), None)

    def builders(self) -> list[RayNode]:
        """The nodes that can build. Raises ClusterError if there is none."""
        if found := [node for node in self.nodes if node.cores and self.is_in(node)]:
            return found
        cause = self.first_trouble or "none has both a CPU and this machine's compilers"
        raise ClusterError(f"no node of the Ray cluster can build ({cause}); mend or add one, and run again")


def _alive() -> list[dict[str, Any]]:
    return [each for each in ray.nodes() if each["Alive"]]


def _named(listed: list[dict[str, Any]]) -> list[RayNode]:
    """Ray names a node by its address unless told otherwise, and several may share one."""
    counts = Counter(each["NodeName"] for each in listed)
    names = (x["NodeName"] + (f"/{x['NodeID'][:8]}" if counts[x["NodeName"]] > 1 else "") for x in listed)
    return sorted(map(RayNode, names, listed), key=lambda node: node.name)
