"""A real Ray cluster on loopback. Each node is a tree of processes, with its own environment and cache."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import psutil
from children import is_running, wait_until

STARTUP = Path(__file__).with_name("startup")
TOKEN = secrets.token_hex(32)  # a process reads it once, so all its clusters share one


class Node:
    def __init__(self, name, folder, options, environment):
        self.name, self.cache = name, Path(environment["AUTOGEMM_CACHE_DIR"])
        self._log, self._killing = folder / f"{name}.log", threading.Lock()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, __file__, json.dumps({"node_name": name, **options})],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=folder,
                env=environment,
            )

    def started(self):
        """Gives the head's address."""
        address = self.process.stdout.readline().strip()
        assert address, self._log.read_text()
        return address

    @property
    def processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [top := psutil.Process(self.process.pid), *top.children(recursive=True)]
        return []

    def running(self, word):
        """Its processes that have `word` in their command line."""
        found = []
        for process in filter(is_running, self.processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * (word in " ".join(process.cmdline()))
        return found

    @property
    def kernels(self):
        return {path.stem for path in self.cache.glob("binaries/*.json")}

    def kill(self):
        """As a power cut does."""
        with self._killing:
            if self.process.poll() is not None:
                return
            doomed = self.processes
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in doomed:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.send_signal(number)
            self.process.communicate()
            wait_until(lambda: not any(map(is_running, doomed)))


class Cluster:
    """A context manager. Its head does no work. A process needs `environment` to join it."""

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")  # a socket's path must be short
        self.folder, self.nodes = Path(self._folder.name), []
        self.environment = {"RAY_TMPDIR": str(self.folder), "RAY_AUTH_TOKEN": TOKEN}
        # A death is noticed in seconds. A node that is only slow still has ten to answer in.
        health = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        config = {**health, "enable_metrics_collection": False, "worker_niceness": 0}
        try:
            self.address = self._start("head", {"num_cpus": 0, "_system_config": config}, {}).started()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            node.kill()
        self._folder.cleanup()

    def add(self, name, cores=1, gpu=None, gpus=1, **environment):
        """`gpu` names the model that the node's CPU stands in for."""
        options = {"gcs_address": self.address, "num_cpus": cores, "num_gpus": gpus if gpu else 0}
        node = self._start(name, options, {"NODE_GPU": gpu or "", **environment})
        node.started()
        return node

    def _start(self, name, options, environment):
        own = {"NODE_NAME": name, "AUTOGEMM_CACHE_DIR": self.folder / name, "TMPDIR": self.folder}
        merged = {**os.environ, **self.environment, **own, **environment}
        merged["PYTHONPATH"] = f"{merged['PYTHONPATH']}{os.pathsep}{STARTUP}"
        self.nodes.append(Node(name, self.folder, options, {key: str(text) for key, text in merged.items()}))
        return self.nodes[-1]


@contextlib.contextmanager
def idle_agents():
    """Within, a shell that waits stands in for each of a node's two agents, which take a second to start.

    They serve metrics and runtime environments. The node waits to be told their ports: -1 means unused.
    """
    from ray import NodeID, _raylet
    from ray._private import services

    node_id = os.environ["RAY_OVERRIDE_NODE_ID_FOR_TESTING"] = NodeID.from_random().hex()

    def command(_agent, session):
        unused = dict.fromkeys(("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"), -1)
        for name, port in {**unused, "RUNTIME_ENV_AGENT": refusing.getsockname()[1]}.items():
            _raylet.persist_port(session, node_id, getattr(_raylet, f"{name}_PORT_NAME"), port)
        return ["sh", "-c", "read _"]

    with (
        socket.socket() as refusing,
        mock.patch.object(services, "_build_python_executable_command_memory_profileable", command),
    ):
        refusing.bind(("127.0.0.1", 0))
        yield


def main():
    """Runs one node, until its standard input closes."""
    from ray._private import node, parameter

    from autogemm.tuning.ray.connection import loopback_only

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a shell's background job
    options = {"num_gpus": 0, "resources": {"TPU": 0}, **json.loads(sys.argv[1])}
    ports = {"min_worker_port": 0, "max_worker_port": 0, "node_manager_port": 0}
    absent = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
    with loopback_only(), idle_agents():
        given = parameter.RayParams(**options, **ports, **absent, object_store_memory=100 << 20)
        print(node.Node(given, head="gcs_address" not in options).gcs_address, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
