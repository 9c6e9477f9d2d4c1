"""The nodes of a cluster: which of them take work, and why the others do not."""

import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from autogemm import device as devices
from autogemm.compiler.diagnostics import last_line
from autogemm.errors import ClusterError
from autogemm.log import logger
from autogemm.tuning.machines import Node
from autogemm.tuning.ray import compatibility

SURVEY_SECONDS = 60  # a node may import Ray from a cold network disk
_RECOUNT_SECONDS = 1

_survey = ray.remote(num_cpus=0, max_retries=0)(compatibility.tools)


def on_nodes(*node_ids: str) -> dict[str, str]:
    """A label selector, which leaves the choice among these nodes to Ray."""
    return {"ray.io/node-id": f"in({','.join(node_ids)})"}


def reason(error: BaseException) -> str:
    """One line for what a node raised, without Ray's traceback."""
    if isinstance(error, RayTaskError):
        return last_line(str(error.cause)) or type(error.cause).__name__
    return str(error).strip().partition("\n")[0]


class NodePool:
    """The nodes that were there at the start, by Ray's ids. Any thread may use it."""

    def __init__(self) -> None:
        listed = _alive()
        self._resources = {node_id: each["Resources"] for node_id, each in listed.items()}
        self.nodes = {node_id: Node(name, 0) for node_id, name in _names(listed).items()}
        self.gpu_counts: dict[str, int] = {}  # of the nodes that may time
        self._lock, self._counted_at = threading.RLock(), time.monotonic()
        device = asdict(devices.target())
        answers = {
            node_id: _survey.options(label_selector=on_nodes(node_id)).remote(device)
            for node_id in self.nodes
            if self._has(node_id, "CPU") or self._has(node_id, "GPU")
        }
        ours = compatibility.tools(device)
        answered = self._wait(answers, SURVEY_SECONDS)
        for node_id, answer in answers.items():
            if node_id not in answered:
                ray.cancel(answer)
                self.leave_out(node_id, f"it gave no answer in {SURVEY_SECONDS} s")
                continue
            try:
                self._admit(node_id, ours, ray.get(answer))
            except RayError as error:
                self.leave_out(node_id, f"it cannot run this autogemm ({reason(error)})")

    def _has(self, node_id: str, resource: str) -> int:
        return int(self._resources[node_id].get(resource, 0))

    def _admit(self, node_id: str, ours: compatibility.Tools, theirs: compatibility.Tools) -> None:
        if conflict := compatibility.conflict(ours, theirs):
            self.leave_out(node_id, conflict)
            return
        cores, gpus = self._has(node_id, "CPU"), self._has(node_id, "GPU")
        if cores and (lack := compatibility.cannot_build(ours, theirs)):
            self.warn(node_id, f"builds nothing: {lack}")
        else:
            self.nodes[node_id].cores = cores
        if gpus and (lack := compatibility.cannot_time(ours, theirs)):
            self.warn(node_id, f"times nothing: {lack}")
        else:
            self.gpu_counts[node_id] = gpus

    def _wait(self, answers: Mapping[str, Any], seconds: float) -> set[str]:
        """The nodes whose answer is ready in time. One that dies is not waited for."""
        deadline, waiting = time.monotonic() + seconds, dict(answers)
        while any(map(self.is_in, waiting)) and time.monotonic() < deadline:
            ready, _ = ray.wait(list(waiting.values()), num_returns=len(waiting), timeout=0.5)
            waiting = {node_id: answer for node_id, answer in waiting.items() if answer not in ready}
        return set(answers) - set(waiting)

    def warn(self, node_id: str, message: str) -> None:
        logger().warning("the node %s %s", self.nodes[node_id].name, message)

    def leave_out(self, node_id: str, why: str) -> None:
        with self._lock:
            if self.nodes[node_id].left_out is None:
                self.nodes[node_id].left_out = why
                self.warn(node_id, f"is left out: {why}")

    def is_in(self, node_id: str) -> bool:
        self.recount(_RECOUNT_SECONDS)
        return self.nodes[node_id].left_out is None

    def recount(self, unless_within: float = 0) -> None:
        with self._lock:
            if time.monotonic() - self._counted_at >= unless_within:
                for node_id in self.nodes.keys() - _alive().keys():
                    self.leave_out(node_id, "it has died")
                self._counted_at = time.monotonic()

    @property
    def first_trouble(self) -> str | None:
        """The first node that is left out, and why."""
        return next((f"{node.name}: {node.left_out}" for node in self.nodes.values() if node.left_out), None)

    def builders(self) -> list[str]:
        """The nodes that can build. Raises ClusterError if there is none."""
        if found := [node_id for node_id, node in self.nodes.items() if node.cores and self.is_in(node_id)]:
            return found
        cause = self.first_trouble or "none has both a CPU and this machine's compilers"
        raise ClusterError(f"no node of the Ray cluster can build ({cause}); mend or add one, and run again")

    def gigabytes(self, node_ids: Sequence[str]) -> list[float]:
        return [self._has(node_id, "memory") / 2**30 for node_id in node_ids]

    def count(self, node_id: str, *, built: int = 0, timed: int = 0) -> None:
        with self._lock:
            self.nodes[node_id].built += built
            self.nodes[node_id].timed += timed


def _alive() -> dict[str, dict[str, Any]]:
    return {each["NodeID"]: each for each in ray.nodes() if each["Alive"]}


def _names(listed: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """In order. Ray names a node by its address unless told otherwise, and several may share one."""
    counts = Counter(each["NodeName"] for each in listed.values())
    names = {
        node_id: each["NodeName"] + (f"/{node_id[:8]}" if counts[each["NodeName"]] > 1 else "")
        for node_id, each in listed.items()
    }
    return dict(sorted(names.items(), key=lambda item: item[1]))
