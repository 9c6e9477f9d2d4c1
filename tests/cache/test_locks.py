"""Locks, between real threads and processes."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
from children import wait_until

from autogemm import cache
from autogemm.cache import locks
from autogemm.device import CPU
from autogemm.errors import CacheError


@pytest.fixture(autouse=True)
def own_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@contextlib.contextmanager
def process(code):
    script = f"import time\nfrom autogemm.cache import locks\nfrom autogemm.device import CPU\n{code}"
    with subprocess.Popen([sys.executable, "-uc", script], stdout=subprocess.PIPE) as child:
        try:
            yield child
        finally:
            child.kill()


@contextlib.contextmanager
def holder(lock):
    with process(f"with locks.{lock}: print(); time.sleep(600)") as child:
        assert child.stdout.readline()
        yield child


def tickets(folder):
    return list(folder.glob("*.queue/*"))


def test_waiters_for_a_gpu_get_it_in_turn_though_each_asks_again_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "TICKET_SECONDS", 600)
    order = []

    def time_twice(name):
        for turn in range(2):
            with locks.gpu(CPU):
                order.append(name)
                if not turn:
                    wait_until(lambda: len(tickets(tmp_path)) == 3)

    with ThreadPoolExecutor(4) as pool, locks.gpu(CPU):
        for name in range(4):
            pool.submit(time_twice, name)
            wait_until(lambda name=name: len(tickets(tmp_path)) == name + 1)
    assert order == [0, 1, 2, 3] * 2
    assert not tickets(tmp_path)


def test_a_process_that_takes_a_gpu_in_a_loop_starves_no_other():
    with process("while True:\n with locks.gpu(CPU): print(); time.sleep(0.1)") as child:
        assert child.stdout.readline()
        polls = iter(range(500))
        with locks.gpu(CPU, polls.__next__):
            assert child.poll() is None


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_waiter_that_is_killed_or_suspended_is_passed_over(tmp_path, monkeypatch, number):
    monkeypatch.setattr(locks, "TICKET_SECONDS", 0.2)
    with contextlib.ExitStack() as stack:
        with locks.gpu(CPU):
            waiter = stack.enter_context(process("with locks.gpu(CPU): time.sleep(600)"))
            wait_until(lambda: tickets(tmp_path))
            waiter.send_signal(number)
            os.waitid(os.P_PID, waiter.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        with locks.gpu(CPU, iter(range(500)).__next__):
            assert not tickets(tmp_path)


def test_a_gpu_is_locked_even_where_no_queue_can_be_made(tmp_path):
    def give_up():
        raise CancelledError

    (tmp_path / "autogemm-cpu.queue").touch()
    with locks.gpu(CPU), pytest.raises(CancelledError), locks.gpu(CPU, give_up):
        pass


@pytest.mark.parametrize(("name", "argument"), [("gpu", "CPU"), ("entry", "'key'")])
def test_a_long_wait_names_the_holder_and_ends_when_that_is_killed(monkeypatch, caplog, name, argument):
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0.05)
    lock, what = getattr(locks, name), CPU if name == "gpu" else "key"
    with holder(f"{name}({argument})") as child, lock(what, lambda: caplog.text and child.kill()):
        assert f"waiting for process {child.pid} on {os.uname().nodename}" in caplog.text


def test_a_prune_is_refused_until_the_last_who_adds_has_gone():
    def is_refused():
        try:
            with locks.deleting():
                return False
        except CacheError as error:
            return "a running tune is using" in str(error)

    with holder("adding()") as child:
        with locks.adding():
            assert is_refused()
        assert is_refused()
        child.kill(), child.wait()
    with contextlib.ExitStack() as stack:
        with locks.adding(), ThreadPoolExecutor(1) as pool:
            pool.submit(stack.enter_context, locks.adding()).result()
        assert is_refused()
    assert not is_refused()


def test_one_who_adds_waits_for_a_prune():
    entered = threading.Event()

    def add():
        with locks.adding():
            entered.set()

    with ThreadPoolExecutor(1) as pool, locks.deleting():
        pool.submit(add)
        assert not entered.wait(0.3)
    assert entered.is_set()


def test_a_forked_child_neither_keeps_nor_drops_its_parents_locks():
    with locks.adding(), locks.entry("key"):
        if not (pid := os.fork()):
            try:
                with locks.adding():
                    signal.pause()
            finally:
                os._exit(1)
        with pytest.raises(CacheError, match="a running tune"), locks.deleting():
            pass
    try:
        with locks.deleting(), locks.entry("key", iter(range(500)).__next__):
            assert os.waitpid(pid, os.WNOHANG) == (0, 0)
    finally:
        os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0)


def test_a_damaged_lock_stops_only_a_prune_and_is_named():
    (cache.root() / "locks").mkdir(parents=True)
    (cache.root() / "locks" / "occupancy").write_bytes(b"damage" * 100)
    with locks.adding(), pytest.raises(CacheError, match=r"occupancy: .*delete it"), locks.deleting():
        pass


def test_importing_the_locks_does_not_import_filelock():
    with process("import sys; print('filelock' in sys.modules)") as child:
        assert child.stdout.read() == b"False\n"
