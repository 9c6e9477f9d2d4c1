"""Finding CUTLASS, and running its real generator."""

import json
import os
import sys
from pathlib import Path

import pytest
from cutlass_copies import planted_copy, release

from autogemm.cutlass_bridge import GeneratorError, Installation, catalog, locate, mainloops, survey
from autogemm.device.arch import ARCHS
from autogemm.errors import CacheError, ToolchainError
from autogemm.upgrade import sides

CHECKOUTS = [path for path in os.environ.get("CUTLASS_CHECKOUTS", "").split(os.pathsep) if path]


def ampere(installation):
    return mainloops(installation, 80, "13.0", "bf16", "bf16", "rc")


def test_the_package_is_found_and_never_imported():
    installation = locate()
    assert (installation.include / "cutlass/cutlass.h").is_file()
    assert installation.identity.startswith(f"{installation.version}+")
    assert ampere(installation)
    assert "cutlass_library" not in sys.modules


def test_the_setting_names_a_checkout(tmp_path, monkeypatch):
    identity = locate().identity
    monkeypatch.setenv("AUTOGEMM_CUTLASS_DIR", str(planted_copy(tmp_path / "my cutlass")))
    assert locate().generator == tmp_path / "my cutlass/python/cutlass_library"
    assert locate().identity == identity  # the content counts, and not the place


def test_a_wrong_setting_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_CUTLASS_DIR", str(tmp_path))
    with pytest.raises(ToolchainError, match=r"AUTOGEMM_CUTLASS_DIR is .* neither a checkout"):
        locate()


def test_a_changed_header_changes_the_identity(tmp_path):
    copy = planted_copy(tmp_path, ("cutlass/cutlass.h", "#pragma once", "#pragma once "))
    first = Installation.at(copy).identity
    (copy / "include/cutlass/cutlass.h").write_text("// patched")
    assert len({locate().identity, first, Installation.at(copy).identity}) == 3


def test_a_generator_in_a_folder_of_another_name_is_imported(tmp_path, empty_cache):
    expected = ampere(locate())
    copy = planted_copy(
        tmp_path / "old", ("library.py", "import re", "import re "), generator="tools/library/scripts"
    )
    assert ampere(Installation.at(copy)) == expected


@pytest.mark.parametrize("target", ["gone", "."])
def test_a_stale_link_heals(empty_cache, tmp_path, target):
    link = catalog.link(locate())
    link.unlink()
    link.symlink_to(tmp_path / target)
    assert ampere(locate())
    assert link.readlink() == locate().generator


def test_a_file_in_the_place_of_the_link_is_left_alone(empty_cache):
    link = catalog.link(locate())
    link.unlink()
    link.write_text("mine")
    with pytest.raises(CacheError, match="is not a link; remove it"):
        ampere(locate())
    assert link.read_text() == "mine"


def test_a_catalog_is_made_once_for_each_cuda(empty_cache, monkeypatch):
    first = ampere(locate())
    monkeypatch.setattr(catalog, "_ask", lambda *_: [])
    assert ampere(locate()) == first
    assert mainloops(locate(), 80, "12.8", "bf16", "bf16", "rc") == []


@pytest.mark.parametrize("damage", ['{"format": 1, "gro', json.dumps({"format": 1, "rows": 7})])
def test_a_damaged_catalog_is_made_again(empty_cache, damage):
    first = ampere(locate())
    (catalog,) = (empty_cache / "catalogs").iterdir()
    catalog.write_text(damage)
    assert ampere(locate()) == first


def test_the_catalog_goes_past_the_default_level():
    operations = mainloops(locate(), 90, "13.0", "bf16", "bf16", "rc")
    assert {(64, 16, 256), (128, 208, 64), (256, 128, 64)} <= {op.tile for op in operations}
    assert {op.cluster for op in operations} == {(1, 1), (2, 1), (1, 2)}
    assert any(op.stream_k for op in operations)
    assert {(op.a, op.b, op.layout, op.accumulator) for op in operations} == {("bf16", "bf16", "rc", "fp32")}


def test_structure_tells_all_operations_apart():
    operations = survey(locate(), ARCHS["sm_90a"], "13.0")
    assert len({op._replace(name="") for op in operations}) == len(operations) > 1000


def test_a_generator_that_dies_is_reported(tmp_path):
    copy = planted_copy(tmp_path, ("library.py", "import re", "import os; os._exit(7)"))
    with pytest.raises(GeneratorError, match="status 7"):
        ampere(Installation.at(copy))


@pytest.mark.parametrize("version", ["3.3.0", "3.8.0"])
def test_older_wheels_enumerate(version):
    installation = sides.resolve(release(version))
    assert installation.version == version
    assert mainloops(installation, 90, "13.0", "bf16", "bf16", "rc")
    assert len(survey(installation, ARCHS["sm_90a"], "13.0")) > 1000


@pytest.mark.parametrize("checkout", CHECKOUTS)
def test_checkouts_enumerate(checkout):
    installation = Installation.at(Path(checkout))
    assert mainloops(installation, 90, "13.0", "bf16", "bf16", "rc")
    assert len(survey(installation, ARCHS["sm_90a"], "13.0")) > 100
