"""Starts Ray or joins it, and says at once why it cannot. All that knows Ray's private names is here."""

import contextlib
import logging
import re
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import psutil
import ray
from ray._private import ray_constants, services, worker
from ray._private.node import Node

from autogemm import device as devices
from autogemm import patching, settings
from autogemm.errors import ClusterError, InputError
from autogemm.log import logger

ANSWER_SECONDS = 5
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]{1,253})):([0-9]{1,5})", re.A)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HTTP2_PREFACE, _HTTP2_SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"
_OBJECT_STORE_BYTES = 500 << 20  # only binaries pass through; Ray would take 30% of the memory from builds


@contextlib.contextmanager
def connected(where: str) -> Iterator[None]:
    """Connects to "local", "auto" or an address. A connection that the program has made stays open."""
    if ray.is_initialized():
        if where != "auto":
            raise InputError(f"this process is already connected to Ray; pass ray='auto', not {where!r}")
        yield
        return
    with contextlib.ExitStack() as stack:
        if where == "local":
            stack.enter_context(loopback_only())
            options = _local_options()
        else:
            address = _found() if where == "auto" else where
            host, port = _parse(address)
            _require_answer(address, host, port)
            _require_node_here(address)
            if host in _LOOPBACK:  # Ray would put the machine's outward address in its place
                stack.enter_context(loopback_only())
            options = {"address": address}
        if threading.current_thread() is threading.main_thread():  # Ray installs a handler of its own
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
        stack.enter_context(patching.variable("PYTHONBREAKPOINT", "pdb.set_trace"))  # Ray leaves its own
        stack.enter_context(patching.attribute(worker, "print_to_stdstream", _log))
        stack.callback(ray.shutdown)
        try:
            ray.init(**options, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            cause = " ".join(str(error).split())[:400]
            verb = "start Ray" if where == "local" else f"join Ray at {options['address']}"
            raise ClusterError(f"cannot {verb}: {cause}") from error
        yield


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Within, the Ray that this process starts listens on loopback, and asks nothing of the network.

    Ray has no public switch for either. Given 127.0.0.1, it looks for an outward address and takes that.
    Its API server runs even with no dashboard, and asks the clouds' metadata services where it is, even
    with usage statistics off. If Ray renames one of these, the patch raises, and nothing starts.
    """
    with (
        patching.variable(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, "0"),
        patching.variable("RAY_USAGE_STATS_ENABLED", "0"),
        patching.attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patching.attribute(Node, "start_api_server", lambda node, **_: setattr(node, "_webui_url", "")),
    ):
        yield


def _local_options() -> dict[str, Any]:
    return {
        "address": "local",
        "num_cpus": settings.max_jobs(),
        "num_gpus": len(devices.gpus()),
        "resources": {"TPU": 0},  # Ray would ask Google's metadata service about any that it found
        "object_store_memory": _OBJECT_STORE_BYTES,
        "include_dashboard": False,
        "_system_config": {"enable_metrics_collection": False, "worker_niceness": 0},
    }


def _log(said: Mapping[str, Any], **_: object) -> None:
    """Logs what Ray would print on stdout, such as a node's death, where it would spoil the results."""
    logger().debug("Ray says: %s", " ".join(said["lines"]))


def _found() -> str:
    try:
        return str(services.get_ray_address_from_environment("auto", None))
    except ConnectionError:
        raise ClusterError(
            "no running Ray cluster was found; start one with ray start, set RAY_ADDRESS, or ask for local"
        ) from None


def _parse(address: str) -> tuple[str, int]:
    if "://" in address:
        raise InputError(
            f"{address} is not the address of a Ray head; run on a node of the cluster, "
            "and give auto or the HOST:PORT that ray start printed"
        )
    found = _ADDRESS.fullmatch(address)
    if not found or not 0 < int(found[3]) < 1 << 16:
        raise InputError(f"ray must be auto, local or HOST:PORT, not {address!r}")
    return found[1] or found[2], int(found[3])


def _require_answer(address: str, host: str, port: int) -> None:
    """Raises unless a gRPC server, as Ray's head is, answers. Ray itself would try for minutes."""
    remedy = "give the address that ray start printed on the head"
    try:
        with socket.create_connection((host, port), ANSWER_SECONDS) as connection:
            if settings.ray_uses_tls():
                return
            connection.sendall(_HTTP2_PREFACE)
            frame = connection.recv(9)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ClusterError(f"Ray does not answer at {address} ({cause}); {remedy}") from None
    if frame[3:4] != _HTTP2_SETTINGS:
        raise ClusterError(f"what answers at {address} is not a Ray head; {remedy}")


def _require_node_here(address: str) -> None:
    """Raises unless a Ray node runs on this machine. Ray would wait a minute for one."""
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        raise ClusterError(
            f"this machine is no node of the cluster at {address}; run on one, or join with: "
            f"ray start --address={address} --num-cpus=0 --num-gpus=0"
        )
