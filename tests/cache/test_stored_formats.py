"""What earlier releases wrote must still open. Add to tests/formats, and never change what is there.

Its times are made up, and its binaries are text.
"""

import platform
import shutil
from pathlib import Path

from command_line import run

from autogemm import Problem
from autogemm.cache import binaries, store

FORMATS = Path(__file__).parents[1] / "formats"
MODEL = "nvidia-h100-132sm"


def serving_result():
    """Found by its problem, so that a change to the keys fails too."""
    result = store.load(MODEL, Problem(16, 4096, 4096, epilogue="bias,gelu"))
    assert (result.kernel, result.time_us, result.baseline_us) == ("sample splits=2", 10.0, 12.0)
    assert result.failures == {"compile": 1} and result.covers(["triton"], "default")
    binary = binaries.load(result.winner.binary)
    assert (binary.path.read_bytes(), binary.launch["threads"]) == (b"code of sample", 128)
    return result


def test_a_cache_of_format_1(empty_cache):
    shutil.copytree(FORMATS / "cache-1", empty_cache)
    empty_cache.chmod(0o755)
    assert serving_result().earlier[0].toolchain["nvcc"] == "12.8.93"


def test_a_bundle_of_format_1(empty_cache, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    assert "2 results added" in run("import", FORMATS / "bundle-1.zip").out
    serving_result()
    assert binaries.load(store.load(MODEL, Problem(128, 64, 64)).winner.binary).file.endswith(".so")
