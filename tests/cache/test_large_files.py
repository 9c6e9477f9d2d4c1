"""A file that is within the limits on size, but too large for memory."""

from pathlib import Path
from unittest.mock import Mock

import pytest
from command_line import python, run

from autogemm import workloads
from autogemm.cache import store
from autogemm.device import memory
from autogemm.errors import InputError

BUNDLE = Path(__file__).parents[1] / "formats/bundle-1.zip"
CAPPED = """
import resource, sys, psutil
from autogemm import cli, report, upgrade
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (100 << 20), -1))
sys.exit(cli.main())
"""


@pytest.mark.parametrize("command", [["tune", "--dry-run"], ["report"], ["check-upgrade", "installed"]])
def test_a_command_under_a_memory_cap_says_so_in_one_line(command, tmp_path):
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(500 << 20)
    ran = python("-c", CAPPED, *command, tmp_path / "large.json")
    assert ran.status and ran.refused(ran.status, "memory")


def test_what_would_pass_the_limit_of_a_container_is_refused_beforehand(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available_gigabytes", lambda: 1e-9)
    (tmp_path / "shapes.txt").write_text("16x64x64")
    with pytest.raises(InputError, match=r"shapes\.txt: is too large for the memory"):
        workloads.read(tmp_path / "shapes.txt")
    assert run("import", BUNDLE).refused(2, "too large for the memory")


def test_no_other_command_ends_in_a_traceback(monkeypatch):
    monkeypatch.setattr(store, "everything", Mock(side_effect=MemoryError))
    assert run("show").refused(1, "out of memory")
