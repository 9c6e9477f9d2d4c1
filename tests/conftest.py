import contextlib
import gc
import importlib.metadata
import os
import shutil
import sys
import tempfile
import threading
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
from children import WatchedNvcc
from startup import fork_server

from autogemm import cache, device, families, log
from autogemm.cache import cards, lookup, store
from autogemm.tuning import calibration
from autogemm.tuning.shortlist import PRESETS, Effort

pytest_plugins = ["parallel"]

PLANTED = Path(__file__).parent / "planted"

gc.set_threshold(100_000)  # importing torch and transformers makes millions of objects, and no garbage


def pytest_collection_modifyitems(items):
    if not device.gpus():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_report_header():
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton"))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def quick_children():
    """Child processes start by way of tests/support/startup. With a GPU, workers start as a user's do."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        patch.setenv("PYTHONPATH", str(Path(fork_server.__file__).parent), prepend=os.pathsep)
        with fork_server.serving(address := f"{folder}/forks"):  # a socket's path must be short
            patch.setenv("FORK_SERVER", "" if device.gpus() else address)
            yield


def forget():
    families.registry.cache_clear()
    cards._found.clear()
    calibration._tried.clear()
    if dispatch := sys.modules.get("autogemm.runtime.dispatch"):
        dispatch.Gemm.forget_routes()
    if on_demand := sys.modules.get("autogemm.tuning.on_demand"):
        on_demand._met.clear()
    if awaited := sys.modules.get("autogemm.tuning.awaited"):
        awaited._troubled.clear()
        awaited._unfinished.clear()
        awaited.link.close_all()
    if cells := sys.modules.get("autogemm.tuning.beside.cells"):
        cells.forget()
    if serving := sys.modules.get("autogemm.runtime.serving"):
        serving.server = None


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory, worker_id):
    """Of the whole run's processes, so that kernels build once. AUTOGEMM_TEST_CACHE keeps it between runs."""
    own = tmp_path_factory.getbasetemp()
    return Path(
        os.environ.get("AUTOGEMM_TEST_CACHE") or (own if worker_id == "master" else own.parent) / "cache"
    )


@pytest.fixture(autouse=True)
def isolated_settings(monkeypatch, request, shared_cache, worker_id):
    """No test sees the user's cache or settings, other than those that choose how to compile."""
    for name in set(os.environ) - {"AUTOGEMM_NVCC", "AUTOGEMM_TEST_CACHE", "AUTOGEMM_TRITON_ARCH"}:
        if name.startswith("AUTOGEMM_"):
            monkeypatch.delenv(name)
    tunes = not {"planted", "no_results"}.isdisjoint(
        request.fixturenames
    )  # another process would delete that
    folder = shared_cache / worker_id if tunes and worker_id != "master" else shared_cache
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(folder))
    yield
    forget()
    log.warn_once.cache_clear()
    log._warnings.clear()


@pytest.fixture(autouse=True)
def kernels_at_once(monkeypatch, request):
    """On a GPU, each call waits for its kernel, however small it is and whatever else the card runs.

    A test that takes `as_a_user` gets none of this.
    """
    if request.node.get_closest_marker("gpu") and "as_a_user" not in request.fixturenames:
        request.getfixturevalue("tuner_in_a_thread")
        monkeypatch.setattr("autogemm.tuning.on_demand._waits", lambda *_: True)
        monkeypatch.setitem(PRESETS, "quick", Effort(fast_kernels=3))  # test_differential.py tries them all
        monkeypatch.setattr("autogemm.tuning.beside.paused._MOST_NOISE", 1e9)
        monkeypatch.setattr("autogemm.tuning.cost._THIN", 0)
        monkeypatch.setattr("autogemm.tuning.cost._SHORT_US", 0)
        monkeypatch.setattr("autogemm.tuning.cost._FEW_ROWS", 1 << 62)
        monkeypatch.setattr("autogemm.runtime.ranges._HOST_US", 0)


@pytest.fixture
def as_a_user(empty_cache):
    """The tuner is a process of its own, and starts from nothing."""


@pytest.fixture(autouse=True)
def isolated_inductor():
    """torchao's `quantize_`, for one, changes Inductor's settings for the whole process."""
    config = sys.modules.get("torch._inductor.config")
    before = config.get_config_copy() if config else {}
    yield
    for name, value in config.get_config_copy().items() if config else ():
        if name in before and value != before[name]:
            setattr(config, name, before[name])


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def no_results(isolated_settings):
    """Nothing is tuned for the CPU before the test or after it. Binaries stay."""
    folder = cache.root() / "tables" / device.CPU.model
    shutil.rmtree(folder, ignore_errors=True)
    yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def planted(monkeypatch):
    """Installs the family in tests/planted, here and in child processes."""
    monkeypatch.syspath_prepend(PLANTED)
    monkeypatch.setenv("PYTHONPATH", str(PLANTED), prepend=os.pathsep)
    forget()


@pytest.fixture
def tuner_in_a_thread(monkeypatch):
    """The program's tuner runs in this process, where it sees what a test has patched."""
    from autogemm.tuning.beside import link, tuner  # imports torch

    class Thread(threading.Thread):
        def __init__(self, _command, pass_fds, **_):
            super().__init__(daemon=True)
            self.process, self._connection = self, Connection(os.dup(*pass_fds))
            self.start()

        def run(self):
            with contextlib.suppress(SystemExit), self._connection as connection:
                tuner.Tuner(connection, connection.recv()[1]).serve()

        def poll(self):
            return None if self.is_alive() else 0

        def wait(self):
            return 0

        def kill(self):
            """It ends once its connection is closed."""

    monkeypatch.setattr(link, "Child", Thread)


@pytest.fixture
def torch_never_wins(monkeypatch):
    """Drops torch from the finalists of each stored result as it is read, and lets it serve nearby M."""
    read = store.read

    def without_torch(result):
        generated = tuple(trial for trial in result.finalists if not trial.is_torch)
        return replace(result, finalists=generated) if generated and result.span.exact else result

    monkeypatch.setattr(store, "read", lambda file: tuple(map(without_torch, read(file))))
    monkeypatch.setattr(lookup, "_stretches", lambda *_: True)
    forget()


@pytest.fixture
def launches(monkeypatch):
    """A list that gains the Problem of each launch of a generated kernel in this process."""
    from autogemm.runtime import launchers  # imports torch

    launched, bind = [], launchers.bind

    def bind_counted(trial, problem, *rest):
        launch = bind(trial, problem, *rest)
        return lambda *arguments: (launched.append(problem), launch(*arguments))[1]

    monkeypatch.setattr(launchers, "bind", bind_counted)
    monkeypatch.setattr("autogemm.runtime.ranges._HOST_US", 0)  # so that training takes small kernels too
    forget()
    return launched


@pytest.fixture
def interpreted(launches, monkeypatch, tmp_path):
    """`launches`, where Triton's interpreter runs a kernel for each CPU call that the family takes."""
    from interpreted_family import InterpretedFamily  # imports torch

    family = InterpretedFamily(tmp_path)
    monkeypatch.setitem(families.registry(), "triton", family)
    monkeypatch.setattr(lookup, "lookup", family.has_won)
    return launches


@pytest.fixture
def bytewise(launches, monkeypatch):
    """`launches`, where a kernel in Python runs each CPU call in MXFP8, MXFP4 or NVFP4."""
    from microscaled_calls import BytewiseFamily  # imports torch

    family = BytewiseFamily(None)
    monkeypatch.setitem(families.registry(), "triton", family)
    monkeypatch.setattr(lookup, "lookup", family.has_won)
    return launches


@pytest.fixture
def watched_nvcc(monkeypatch, tmp_path):
    watched = WatchedNvcc(tmp_path)
    monkeypatch.setenv("AUTOGEMM_NVCC", str(watched.path))
    return watched


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """On the CPU torch computes the values, and on a GPU the kernels do."""
    return request.param
