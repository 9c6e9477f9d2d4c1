import os
import sys
from pathlib import Path

import pytest

from autogemm import device, families

PLANTED = Path(__file__).parent / "planted"


def pytest_collection_modifyitems(items):
    if not device.gpus():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def forget():
    families.registry.cache_clear()
    if dispatch := sys.modules.get("autogemm.runtime.dispatch"):
        dispatch.Gemm.forget_routes()


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """Kept for the whole run, so that kernels build once. AUTOGEMM_TEST_CACHE keeps it between runs."""
    return Path(os.environ.get("AUTOGEMM_TEST_CACHE") or tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def isolated_settings(monkeypatch, shared_cache):
    """No test sees the user's cache or settings, other than where to find nvcc."""
    for name in set(os.environ) - {"AUTOGEMM_NVCC", "AUTOGEMM_TEST_CACHE"}:
        if name.startswith("AUTOGEMM_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(shared_cache))
    yield
    forget()


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def planted(monkeypatch):
    """Installs the family in tests/planted, here and in child processes."""
    monkeypatch.syspath_prepend(PLANTED)
    monkeypatch.setenv("PYTHONPATH", str(PLANTED), prepend=os.pathsep)
    forget()
