"""Starting Ray, failing to join it, and what is let in from a node."""

import contextlib
import ipaddress
import os
import signal
import socket
import sys
import tempfile
import threading
from dataclasses import replace

import psutil
import pytest
from children import is_running, wait_until
from command_line import made_up_trial, python, run
from ray_nodes import TOKEN

import autogemm
from autogemm import device
from autogemm.cache import binaries
from autogemm.cache.bundle import Bundle, require_loadable
from autogemm.errors import InputError
from autogemm.tuning.ray import connection, machines_at

VERBS = [("tune", "8x8x8"), ("check-upgrade", "installed", "installed")]


@pytest.fixture
def own_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound, f"127.0.0.1:{bound.getsockname()[1]}"


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_local_keeps_to_loopback_and_leaves_nothing(planted, empty_cache, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)  # or Ray would save one in the home folder
    monkeypatch.setenv("MAX_JOBS", "1")
    monkeypatch.setattr(device, "gpus", tuple)
    monkeypatch.setattr(device, "target", lambda arch=None: device.CPU)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        before = set(psutil.Process().children(recursive=True))
        environment, handler = set(os.environ.items()), signal.getsignal(signal.SIGTERM)
        with machines_at("local") as where:
            assert [node.cores for node in where.nodes] == [1]
            started = set(psutil.Process().children(recursive=True)) - before
            sockets, commands = [], []
            for process in (psutil.Process(), *started):
                with contextlib.suppress(psutil.NoSuchProcess):
                    sockets += process.net_connections()
                    commands += process.cmdline()
        assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 3
        assert all(is_loopback(end) for each in sockets for end in (each.laddr, each.raddr) if end)
        assert not [word for word in commands if word.endswith("dashboard.py")]  # it asks the clouds
        wait_until(lambda: not any(map(is_running, started)))
        assert not environment ^ set(os.environ.items())
        assert signal.getsignal(signal.SIGTERM) == handler

        (result,) = autogemm.tune(autogemm.Problem(8, 8, 8, dtype="fp32"), ray="local")
    assert not result.measured
    assert binaries.is_present(result.winner.binary) and result.family == "planted"


@pytest.mark.parametrize("verb", VERBS)
def test_an_address_that_refuses(own_port, verb):
    _, address = own_port
    assert run(*verb, "--ray", address).refused(1, f"Ray does not answer at {address} (Connection refused)")


def test_an_address_that_stays_silent(own_port, monkeypatch):
    bound, address = own_port
    bound.listen()
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 0.2)
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert run("tune", "--ray", "auto").refused(1, f"Ray does not answer at {address} (timed out)")


def test_an_address_of_something_else(own_port):
    bound, address = own_port
    bound.listen()

    def answer():
        with bound.accept()[0] as client:
            client.recv(100)
            client.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")

    threading.Thread(target=answer, daemon=True).start()
    assert run("tune", "--ray", address).refused(1, "is not a Ray head")


def test_auto_with_no_cluster(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr(connection.services, "find_gcs_addresses", set)  # someone's may run on this machine
    assert run("tune", "--ray", "auto").refused(1, "no running Ray cluster was found")


def test_a_machine_that_is_no_node_or_lacks_the_token(cluster, monkeypatch):
    ran = python("-m", "autogemm", "tune", "--ray", cluster.address, RAY_AUTH_TOKEN="0" * 64)
    assert (ran.status, "Traceback" in ran.err) == (1, False), ran.err
    assert f"cannot join Ray at {cluster.address}" in ran.err
    monkeypatch.setattr(psutil, "process_iter", lambda _: [])
    assert run("tune", "--ray", cluster.address).refused(1, "this machine is no node of the cluster")


@pytest.mark.parametrize(
    "address", ["", "head", "6379", ":6379", "head:0", "head:99999", "a b:1", "ray://head:1"]
)
def test_what_is_no_address(address, monkeypatch):
    monkeypatch.delattr(socket, "create_connection")
    assert run("tune", "--ray", address).refused(2, "HOST:PORT")


def test_bad_arguments_start_no_cluster(monkeypatch):
    monkeypatch.delattr(connection, "connected")
    for wrong in ({"ray": True}, {"effort": "most"}, {"budget": -1}, {"families": "none"}):
        with pytest.raises(InputError):
            autogemm.tune("8x8x8", **{"ray": "local", **wrong})


@pytest.mark.parametrize("verb", VERBS)
def test_a_missing_extra(monkeypatch, verb):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert run(*verb, "--ray", "local").refused(1, "pip install 'autogemm[ray]'")


def test_ray_is_imported_only_on_use():
    code = "import sys, autogemm.cli, autogemm.upgrade; autogemm.tune([]); print('ray' in sys.modules)"
    assert python("-c", code).out == "False\n"


def test_packed_binaries_are_checked_as_a_bundle_is(empty_cache):
    binary = binaries.load(made_up_trial("a", 1.0).binary)
    packed = Bundle.of([binary])
    require_loadable(packed)
    assert packed.binaries == {binary.key: binary}
    too_new = Bundle.of([binaries.load(made_up_trial("b", 1.0, library="\0GLIBC_9.9").binary)])
    for words, damaged in {
        "not named by its checksum": replace(packed, files={binary.file: b"cut short"}),
        "is missing": replace(packed, files={}),
        "not the name of a binary": replace(packed, files={"../a.so": b""}),
        "bad symbol": replace(packed, binaries={binary.key: replace(binary, symbol="a; b")}),
        "they need glibc 9.9 or later": too_new,
    }.items():
        with pytest.raises(ValueError, match=words):
            require_loadable(damaged)
