"""A plugin that spreads test files over the cores. A file stays in one process, with its fixtures."""

import os
from pathlib import Path

import pytest
from xdist.scheduler import LoadGroupScheduling

from autogemm import device, settings
from autogemm.device.memory import available_gigabytes

GIGABYTES_EACH = 3  # for torch, transformers and a compiler

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's threads would spin on the others' cores


class ByFile(LoadGroupScheduling):
    def _split_scope(self, nodeid):
        return "gpu" if nodeid.endswith("@gpu") else nodeid.partition("::")[0]


def pytest_xdist_auto_num_workers(config):
    """No more than there is work for: one file, or tests/gpu, runs in this process."""
    paths = [Path(each.partition("::")[0]).resolve() for each in config.args]
    files = [file for path in paths for file in (path.rglob("test_*.py") if path.is_dir() else [path])]
    shares = {"gpu" if file.parent.name == "gpu" else file for file in files}
    count = min(len(shares), settings.max_jobs(), int(available_gigabytes() / GIGABYTES_EACH))
    return count if count > 1 else 0


def pytest_xdist_make_scheduler(config, log):
    config.option.loadscopereorder = False  # the order below stays
    return ByFile(config, log)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """Tests on a GPU take turns in one process, since they time kernels and fill its memory.

    The files with the longest builds start first, so that no core waits for them at the end.
    """
    for item in items:
        if item.get_closest_marker("gpu") and device.gpus():
            item.add_marker(pytest.mark.xdist_group("gpu"))
    if "PYTEST_XDIST_WORKER" in os.environ:
        slow = {item.path for item in items if item.get_closest_marker("slow")}
        items.sort(key=lambda item: item.path not in slow)
