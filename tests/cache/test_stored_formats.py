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
from autogemm.cache import binaries, schema, store, untuned
from autogemm.kernel import digest
from autogemm.problem.span import Span
from autogemm.upgrade.evidence import Evidence
from autogemm.workloads.formats import rows
from autogemm.workloads.reading import Reading

FORMATS = Path(__file__).parents[1] / "formats"
RELEASED = FORMATS / "0.1.0"
MODEL = "nvidia-h100-132sm"
PROBLEMS = [
    line for file in sorted(FORMATS.glob("*/problems.jsonl")) for line in file.read_text().splitlines()
]


def serving_result():
    """Found by its problem, so that a change to the keys fails too."""
    result = store.load(MODEL, Problem(16, 4096, 4096, epilogue="bias,gelu"))
    assert (result.kernel, result.time_us, result.baseline_us) == ("sample splits=2", 10.0, 12.0)
    assert result.failures == {"compile": 1} and not result.is_finished  # that may have been the machine's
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


@pytest.mark.parametrize("line", PROBLEMS, ids=lambda _: "")
def test_a_problem_keeps_its_text_its_json_and_its_key(line):
    then = json.loads(line)
    problem = Problem(**then["given"])
    assert (str(problem), store.series(problem)) == (then["str"], then["series"])
    assert json.loads(json.dumps(problem.to_json())) == then["json"]
    assert Problem.from_json(then["json"]) == problem
    assert digest(problem.to_json()) == digest(then["json"])


@pytest.mark.parametrize("file", sorted(FORMATS.glob("0.2.0/cache/*/**/*.json")), ids=lambda file: file.name)
def test_results_and_a_table_of_0_2_0_open_whole(file, empty_cache):
    """They are from an H200, without their binaries."""
    shutil.copytree(FORMATS / "0.2.0/cache", empty_cache)
    empty_cache.chmod(0o755)
    then, model = json.loads(file.read_bytes()), "nvidia-h200-132sm"
    problem = Problem.from_json(then["problem"])
    if "varies" in then:
        ranges = list(map(schema.encode, store.ranges(model, Span(problem, then["varies"], 1, 1))))
        for now, old in zip(ranges, then.pop("ranges"), strict=True):
            assert now["probes"] == old["probes"] and now["varies"] == then["varies"]
            assert (
                now["finalists"][0] | {"time_us": None} == old["kernel"]
                if old["kernel"]
                else len(now["finalists"]) == 1
            )
            assert all(now[name] == then[name] for name in ("gpu", "arch", "searched", "toolchain"))
    else:
        now = json.loads(json.dumps(schema.encode(store.load(model, problem))))
        assert now | {"format": 1, "vetted": True} == then | {"varies": None, "probes": []}


def test_what_the_record_mode_of_0_2_0_noted():
    lines = (FORMATS / "0.2.0/problems.jsonl").read_text().splitlines()
    assert [(row.problem, row.varies) for row in rows(FORMATS / "0.2.0/untuned.csv", Reading())] == [
        *((Problem(**json.loads(line)["given"]), None) for line in lines),
        (Problem(96, 256, 512), "m"),
        (Problem(256, 512, 64, layout="crr"), "k"),
    ]


def test_more_can_be_recorded_in_that_file(empty_cache):
    before, new = rows(FORMATS / "0.2.0/untuned.csv", Reading()), Problem(8, 64, 64, low_rank=16)
    empty_cache.mkdir(mode=0o700)
    shutil.copyfile(FORMATS / "0.2.0/untuned.csv", untuned.path())
    for _ in range(2):
        untuned.add([Span.exactly(new)])
    expected = [*((row.problem, row.varies) for row in before), (new, None), (new, None)]
    assert [(row.problem, row.varies) for row in rows(untuned.path(), Reading())] == expected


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
