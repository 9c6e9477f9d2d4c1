"""A machine's trouble is said once, is never stored, and never comes out of a user's call."""

import errno
import fcntl
import json
import os
import pwd
import sys
import tempfile
import threading
from concurrent.futures import CancelledError
from dataclasses import replace

import children
import pytest
import torch
from routes import choose_without_timing

import autogemm
from autogemm import Problem, cache, cli
from autogemm.cache import binaries, locks, schema, store
from autogemm.cache.bundle import unpack
from autogemm.cache.results import TORCH, Trial
from autogemm.device import CPU
from autogemm.errors import CacheError, LaunchError
from autogemm.kernel import Failure
from autogemm.problem.span import Span
from autogemm.runtime import launchers
from autogemm.runtime.dispatch import Gemm
from autogemm.tuning import api, client, toolchain

PROBLEM = Problem(8, 12, 16, dtype="fp32")
CALL = "torch.testing.assert_close(linear(x, w), x @ w.T)"
SET_UP = "import torch; from autogemm import linear; x, w = torch.randn(8, 16), torch.randn(12, 16)\n"


@pytest.fixture(autouse=True)
def untuned(planted, no_results, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture
def workers(monkeypatch, tuner_in_a_thread):
    """Gains an item for each worker that starts. `workers.code` runs in it first."""

    class Started(list):
        code = ""

    def command(_module, *arguments):
        started.append(started.code)
        code = f"{started.code}\nfrom autogemm.tuning import worker; worker.main()"
        return [sys.executable, "-c", code, *arguments]

    def dismiss():
        for key in list(client._idle):
            client._dismiss(key)

    started = Started()
    started.dismiss = dismiss
    monkeypatch.setattr(client, "python_module", command)
    dismiss()
    yield started
    dismiss()


def call(m=8, n=12):
    x, weight = torch.randn(m, 16), torch.randn(n, 16)
    torch.testing.assert_close(autogemm.linear(x, weight), x @ weight.T)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "autogemm"]


def test_a_worker_that_cannot_start_is_tried_once(workers, caplog):
    workers.code = "raise SystemExit('CUDA error: out of memory')"
    for m, n in [(8, 12), (8, 32), (100, 12)] * 2:
        call(m, n)
        autogemm.wait()
    assert len(workers) == 1 and len(warnings(caplog)) == 1 and "out of memory" in caplog.text


def test_what_stops_every_kernel_is_not_stored_and_not_tried_again(workers, caplog):
    workers.code = "from autogemm.tuning.verify import Verifier; Verifier.fault = lambda *_: 1 / 0"
    for m in (8, 8, 9, 8, 10, 500):
        call(m)
    assert len(warnings(caplog)) == 1 and store.load(CPU.model, PROBLEM) is None
    assert len(workers) == 1
    workers.code = ""
    (result,) = api.run([Span.exactly(PROBLEM)], CPU, effort="quick")
    assert result.best_generated and not result.failures


def test_the_worker_can_capture_whatever_the_callers_allocator(workers, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    workers.code = "import os; assert 'PYTORCH_NO_CUDA_MEMORY_CACHING' not in os.environ"
    assert api.run([Span.exactly(PROBLEM)], CPU, effort="quick")[0].best_generated


@pytest.mark.parametrize("cause", ["compile", "launch", "crash", "hang"])
def test_a_failure_that_the_first_release_stored_is_tried_again(cause, torch_never_wins, launches):
    choose_without_timing([Span.exactly(PROBLEM)], CPU)
    sound = store.load(CPU.model, PROBLEM)
    blamed = replace(sound.winner, time_us=None, failure=Failure(cause, "the machine's doing"))
    tools = toolchain.current()
    old = replace(sound, finalists=(Trial(TORCH, None, 1.0),), trials=(blamed,), toolchain=tools)
    store.save(CPU.model, old)
    call()
    assert launches == []  # this release stores a failure only with proof
    store.remove(CPU.model, old)
    entry = {name: x for name, x in schema.encode(old).items() if name not in ("varies", "probes")}
    file = cache.root() / f"results/{CPU.model}/{store.series(PROBLEM)}/{PROBLEM.m}.json"
    cache.write_bytes(file, json.dumps({"format": 1, **entry}).encode())
    Gemm.forget_routes()
    call()
    assert launches == [PROBLEM] and not store.load(CPU.model, PROBLEM).failures


def test_four_threads_share_one_worker(workers):
    threads = [threading.Thread(target=call, args=(8, n)) for n in (12, 12, 12, 20)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(workers) == 1 and store.load(CPU.model, PROBLEM).measured


def test_on_a_full_disk_a_first_call_warns_once_and_runs_on_torch():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    process = children.start(f"{SET_UP}{limit}; {CALL}; {CALL}")
    _, err = process.communicate(timeout=300)
    assert process.returncode == 0 and "Traceback" not in err
    assert err.count("so torch's own code runs") == 1


def test_a_first_call_tunes_after_the_main_thread_has_returned():
    late = f"import threading as t; t.Thread(target=lambda: (t.main_thread().join(), {CALL})).start()"
    process = children.start(SET_UP + late)
    _, err = process.communicate(timeout=300)
    assert process.returncode == 0 and "Traceback" not in err
    assert store.load(CPU.model, PROBLEM).measured


def test_with_no_home_the_remedy_is_named(monkeypatch, caplog, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(pwd, "getpwuid", {}.__getitem__)
        for name in ("HOME", "XDG_CACHE_HOME", "AUTOGEMM_CACHE_DIR"):
            patch.delenv(name, raising=False)
        call(), call(100)
        assert len(warnings(caplog)) == 1 and "set AUTOGEMM_CACHE_DIR" in caplog.text
        assert cli.main(["show"]) != 0
    assert "set AUTOGEMM_CACHE_DIR" in capsys.readouterr().err


def test_locks_work_on_nfs_which_locks_only_files_that_are_open_for_writing(monkeypatch):
    def flock(descriptor, how, real=fcntl.flock):
        if how & fcntl.LOCK_EX and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", flock)
    assert api.run([Span.exactly(PROBLEM)], CPU, effort="quick")[0].measured


def test_a_disk_with_no_locks_is_named(monkeypatch, caplog, tuner_in_a_thread):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    for lock in (locks.gpu(CPU), locks.entry("key"), locks.deleting()):
        with pytest.raises(CacheError, match="has no locks; set"), lock:
            pass
    call()
    assert len(warnings(caplog)) == 1 and "has no locks" in caplog.text


@pytest.mark.parametrize(
    "lock", [lambda *wait: locks.gpu(CPU, *wait), lambda *wait: locks.entry("key", *wait)]
)
def test_a_long_wait_for_another_tune_is_explained(lock, monkeypatch, caplog):
    def give_up_once_told():
        if "if it is suspended" in caplog.text:
            raise CancelledError

    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0.05)
    with lock(), pytest.raises(CancelledError), lock(give_up_once_told):
        pass


def old_driver(*_):
    raise launchers._error(35)


@pytest.mark.parametrize("step", ["load", "bind", "launch"])
def test_a_winner_that_cannot_run_here_gives_way_to_torch(step, monkeypatch, caplog):
    choose_without_timing([Span.exactly(PROBLEM)], CPU)
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    if step == "load":
        load = binaries.load
        monkeypatch.setattr(binaries, "load", lambda key: replace(load(key), symbol="missing"))
    else:
        monkeypatch.setattr(launchers, "bind", old_driver if step == "bind" else lambda *_: old_driver)
    call(), call(), call(9)
    assert len(warnings(caplog)) == 1 and "autogemm env" in caplog.text
    monkeypatch.setenv("AUTOGEMM_MODE", "strict")
    Gemm.forget_routes()
    with pytest.raises(LaunchError):
        call()


def test_a_binary_with_a_damaged_symbol_is_built_again(empty_cache, torch_never_wins, launches):
    choose_without_timing([Span.exactly(PROBLEM)], CPU)
    path = binaries.entry_path(store.load(CPU.model, PROBLEM).winner.binary)
    entry = json.loads(path.read_text())
    path.write_text(json.dumps(entry | {"symbol": "c" + entry["symbol"][1:]}))
    call()
    assert launches == [PROBLEM] and json.loads(path.read_text())["symbol"] == entry["symbol"]


def test_where_torch_is_wrong_a_kernel_runs_or_the_call_is_refused(
    workers, launches, monkeypatch, caplog, tmp_path
):
    workers.code = (
        "from autogemm.runtime import fallback as f; run = f.run; f.run = lambda *x: [1.4 * run(*x)[0]]"
    )
    monkeypatch.setenv("PLANTED_FLAWS", "slow")
    call()
    assert launches == [PROBLEM] and "torch's own call is wrong" in caplog.text
    assert cli.main(["show"]) == 0
    assert cli.main(["export", str(tmp_path / "tuned.zip")]) == 0
    assert [result.is_torch_wrong for _, result in unpack(tmp_path / "tuned.zip").results] == [True]
    monkeypatch.setenv("PLANTED_FLAWS", "declines")
    with pytest.raises(LaunchError, match="torch's own call gave wrong values"):
        call(n=20)
