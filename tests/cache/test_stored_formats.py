"""What earlier releases wrote must still open. Add to tests/formats, and never change what is there.

The times and binaries of cache-1 and bundle-1 are made up. All in the folder of a release was written by it.
"""

import hashlib
import json
import platform
import shutil
from pathlib import Path

import pytest
from command_line import run

from autogemm import Problem
from autogemm.cache import binaries, store
from autogemm.upgrade.evidence import Evidence

FORMATS = Path(__file__).parents[1] / "formats"
RELEASED = FORMATS / "0.1.0"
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


@pytest.mark.parametrize("line", (RELEASED / "problems.jsonl").read_text().splitlines(), ids=lambda _: "")
def test_a_problem_keeps_its_text_its_json_and_its_key(line):
    then = json.loads(line)
    problem = Problem(**then["given"])
    assert (str(problem), store.series(problem)) == (then["str"], then["series"])
    assert json.loads(json.dumps(problem.to_json())) == then["json"]
    assert Problem.from_json(then["json"]) == problem


def test_an_upgrade_snapshot_opens_whole():
    path = RELEASED / "snapshot.json"
    then, now = json.loads(path.read_bytes()), json.loads(Evidence.read(path).to_text())
    assert {name: now[name] for name in then} == then


@pytest.mark.parametrize(
    ("name", "checksum"),
    [
        ("planted_family.py", "48b64216b8993e2acadce20d6f17ae148d47b2bc7a3f7a9438f280ba78f5579d"),
        ("planted.cu.j2", "bd9be3b22acd198b3f1699a9c46ef2f79480bc8d087b882990c42ca1488676fe"),
    ],
)
def test_the_planted_family_is_the_one_written_against_0_1_0(name, checksum):
    assert hashlib.sha256((FORMATS.parent / "planted" / name).read_bytes()).hexdigest() == checksum
