"""Builds as Ray tasks: sources and their headers go out, and binaries come back into the caller's cache."""

import functools
import io
import signal
import threading
import zipfile
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from autogemm import cache
from autogemm.cache import scratch
from autogemm.cache.binaries import Binary
from autogemm.cache.bundle import Bundle, require_loadable
from autogemm.compiler import smoke
from autogemm.compiler.admission import Admission
from autogemm.compiler.builder import Builder, Job, Outcome, gigabytes_for
from autogemm.device import Device
from autogemm.device.memory import available_gigabytes
from autogemm.errors import CacheError, ToolchainError
from autogemm.kernel import Failure, Source
from autogemm.log import logger
from autogemm.tuning.ray.nodes import NodePool, RayNode, on_nodes, reason

_RETRIES = 5  # by Ray, of a task whose node or process has died
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class _Reply:
    node_id: str
    built: Bundle = field(default_factory=lambda: Bundle({}, {}))
    failures: Mapping[str, Failure] = field(default_factory=dict)  # by key
    trouble: str | None = None  # of the node, which can then build nothing
    bad_headers: str | None = None  # they would fail on any node


def build_here(device: Device, sources: Mapping[str, Source], *trees: bytes) -> _Reply:
    """Builds one file's `sources`, by key, on a node. `trees` are their `include_dirs`, zipped."""
    node_id = ray.get_runtime_context().get_node_id()
    # Ray cancels by this signal, which a node that was started as a background job ignores.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with scratch.folder() as folder, Builder(device, Admission(1, available_gigabytes())) as builder:
            includes = tuple(_unzipped(tree, folder / str(index)) for index, tree in enumerate(trees))
            ours = [replace(source, include_dirs=includes) for source in sources.values()]
            if list(map(builder.key, ours)) != list(sources):
                return _Reply(node_id, trouble="its compiler or headers are no longer those of this machine")
            futures = builder.submit(ours)
            while wait(futures, _POLL_SECONDS).not_done:  # Ray cannot cancel a thread that is blocked
                pass
            try:
                outcomes = dict(zip(sources, (future.result() for future in futures), strict=True))
            except ToolchainError as error:
                smoke.build(ours[0].compiler, device, folder)
                return _Reply(node_id, bad_headers=str(error))
            failures = {key: each for key, each in outcomes.items() if isinstance(each, Failure)}
            return _Reply(node_id, Bundle.of(x for x in outcomes.values() if isinstance(x, Binary)), failures)
    except (ToolchainError, CacheError) as error:
        return _Reply(node_id, trouble=str(error))


def _zipped(folder: Path) -> bytes:
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in filter(Path.is_file, folder.rglob("*")):
            archive.writestr(str(path.relative_to(folder)), path.read_bytes())
    return zipped.getvalue()


def _unzipped(tree: bytes, folder: Path) -> Path:
    with cache.writing(folder), zipfile.ZipFile(io.BytesIO(tree)) as archive:
        archive.extractall(folder)
    return folder


_task = ray.remote(num_cpus=1, max_retries=_RETRIES)(build_here)


class ClusterBuilder(Builder):
    """Batches as on one machine with all the cluster's cores. Ray finds each batch a node.

    Leaving it cancels the tasks that still run. A future raises ClusterError once no node can build.
    """

    _STEP = "send"  # a node that shares this cache must be free to lock the build

    def __init__(self, device: Device, pool: NodePool) -> None:
        nodes = [node for node in pool.nodes if node.cores]
        cores, gigabytes = sum(node.cores for node in nodes), sum(node.gigabytes for node in nodes)
        super().__init__(device, Admission(cores or 1, gigabytes or 1))
        self._nodes = pool
        self._tree, self._zipping = functools.cache(lambda path: ray.put(_zipped(path))), threading.Lock()

    def _make(self, jobs: list[Job]) -> None:
        outcomes: Mapping[str, Outcome] | None = None
        while outcomes is None:
            nodes = self._nodes.builders()
            try:
                reply = self._send(jobs, nodes)
            except RayError as error:
                logger().debug("a build was lost: %r", error)
                self._nodes.recount()
                if self._nodes.builders() != nodes:
                    continue
                lost = Failure("resources", f"the build was lost: {reason(error)}")
                outcomes = dict.fromkeys((job.key for job in jobs), lost)
            else:
                outcomes = self._received(jobs, reply) if reply else None
        for job in jobs:
            job.finish(outcomes[job.key])

    def _send(self, jobs: Sequence[Job], nodes: Sequence[RayNode]) -> _Reply | None:
        """Runs a build on one of `nodes`. None if all have gone, since Ray would wait for ever."""
        self._stop_if_closed()
        sources = {job.key: job.source for job in jobs}
        with self._zipping:
            trees = list(map(self._tree, jobs[0].source.include_dirs))
        gigabytes = min(gigabytes_for([*sources.values()]), max(node.gigabytes for node in nodes))
        options = {"label_selector": on_nodes(*nodes), "memory": int(gigabytes * 2**30)}
        task: Any = _task.options(**options).remote(self._device, sources, *trees)
        future = task.future()
        try:
            while wait([future], _POLL_SECONDS).not_done:
                self._stop_if_closed()
                if not any(self._nodes.is_in(node) and node.gigabytes >= gigabytes for node in nodes):
                    return None
            reply: _Reply = future.result()
            return reply
        finally:
            if not future.done():
                ray.cancel(task)

    def _received(self, jobs: Sequence[Job], reply: _Reply) -> Mapping[str, Outcome] | None:
        """Checks and stores what a node built. None if the node is at fault, and another must build them."""
        if reply.bad_headers:
            raise ToolchainError(reply.bad_headers)
        node, built = next(x for x in self._nodes.nodes if x.id == reply.node_id), reply.built.binaries
        if reply.trouble:
            node.leave_out(reply.trouble)
            return None
        try:
            require_loadable(reply.built)
            if sorted([*built, *reply.failures]) != sorted(job.key for job in jobs):
                raise ValueError("they are not those that were asked for")
        except ValueError as error:
            node.leave_out(f"its binaries are refused: {error}")
            return None
        for binary in built.values():
            reply.built.install(binary)
        node.count(built=len(jobs))
        return {**built, **reply.failures}
