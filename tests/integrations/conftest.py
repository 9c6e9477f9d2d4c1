import importlib.util

import pytest
from ray_nodes import Cluster

# The extra `test` brings Ray, so only a machine that was set up by hand lacks it.
collect_ignore_glob = [] if importlib.util.find_spec("ray") else ["test_ray_*.py"]


@pytest.fixture
def cluster(planted, empty_cache, monkeypatch, tmp_path):
    """With only a head. The caller's cache is empty, and its folder is not the checkout."""
    monkeypatch.chdir(tmp_path)
    with Cluster() as started:
        for name, value in started.environment.items():
            monkeypatch.setenv(name, value)
        yield started
