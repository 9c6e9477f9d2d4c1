"""Reading and moving files of format 1.

0.2.0 wrote tables.zip from made-up times, and served.jsonl has what it then served at each size.
"""

import json
import os
import platform
import signal
import zipfile
from pathlib import Path

import children
import pytest
from command_line import GPU, contents, made_up_result, made_up_trial, run

from autogemm import Problem
from autogemm.cache import binaries, migrations, store
from autogemm.cache.lookup import lookup
from autogemm.cache.results import Result
from autogemm.kernel import Failure

RELEASED = Path(__file__).parents[1] / "formats/0.2.0"
SERVED = list(map(json.loads, (RELEASED / "served.jsonl").read_text().splitlines()))
PROBLEM = Problem(1, 64, 64)
ADD = """
import os, sys
from autogemm import Problem, cache
from autogemm.cache import store
from autogemm.cache.results import Result
write, left = cache.write_bytes, [int(os.environ["WRITES"])]
def write_or_die(*args):
    write(*args)
    left[0] -= 1
    if not left[0]:
        os.kill(os.getpid(), 9)
cache.write_bytes = write_or_die
store.save("nvidia-h100-132sm", Result(Problem(int(os.environ["M"]), 64, 64), "GPU", "sm_90a"))
"""


@pytest.fixture
def older(empty_cache):
    zipfile.ZipFile(RELEASED / "tables.zip").extractall(empty_cache)
    empty_cache.chmod(0o755)
    return empty_cache


def assert_serves_as_it_did():
    for line in SERVED:
        problem = Problem.from_json(line["problem"])
        for first, last, then in line["served"]:
            for size in {first, (first + last) // 2, last}:
                now = lookup(GPU.model, problem.resized(**{line["varies"]: size})).result
                assert (now and [now.kernel, now.time_us, now.baseline_us, now.is_finished]) == then
                assert not now or binaries.can_run(now)


def test_a_cache_serves_as_it_did_and_reading_writes_nothing(older):
    before = contents(older)
    assert_serves_as_it_did()
    assert contents(older) == before and not (older / "locks").exists()
    shown = run("show", "--json").json
    assert (len(shown["results"]), sorted(len(x["ranges"]) for x in shown["tables"])) == (9, [2, 2, 3, 6])


def test_a_bundle_serves_as_it_did_and_travels_on(empty_cache, monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    assert "13 results added" in run("import", RELEASED / "tables.zip").out
    assert_serves_as_it_did()
    assert "9 results, 4 tables" in run("export", tmp_path / "again.zip").out
    then, now = (
        zipfile.ZipFile(file).read("include/autogemm_kernels.h").decode()
        for file in (RELEASED / "tables.zip", tmp_path / "again.zip")
    )
    entries = [sorted(line for line in text.splitlines() if line.startswith("     ")) for text in (then, now)]
    assert entries[0] == entries[1]


def test_a_write_moves_its_own_table_and_loses_nothing(older):
    before = store.everything()
    new = made_up_result(PROBLEM.with_m(5000), 10.0)
    assert [x for x in store.everything() if x != (GPU.model, new)] == before
    assert not migrations.older_files(GPU.model, PROBLEM)
    assert migrations.older_files(GPU.model, PROBLEM.replace(layout="crr", alignment=(16, 16, 16)))
    assert_serves_as_it_did()


def test_what_is_replaced_or_removed_does_not_come_back(older):
    store.remove(GPU.model, lookup(GPU.model, PROBLEM.with_m(4)).result)
    new = made_up_result(PROBLEM.with_m(24), 10.0, made_up_trial("new", 1.0))
    assert lookup(GPU.model, PROBLEM.with_m(4)).result is None and store.load(GPU.model, new.problem) == new


def test_kills_and_rivals_midway_lose_nothing(older):
    before = store.everything()
    for writes in (2, 6):
        assert children.start(ADD, WRITES=str(writes), M="5000").wait() == -signal.SIGKILL
        assert store.everything() == before and migrations.older_files(GPU.model, PROBLEM)
        assert_serves_as_it_did()
    rivals = [children.start(ADD, WRITES="0", M=str(5000 + index)) for index in range(4)]
    while any(rival.poll() is None for rival in rivals):
        assert lookup(GPU.model, PROBLEM.with_m(20)).result.kernel == "some splits=2"
    assert [rival.wait() for rival in rivals] == [0] * 4
    assert [x for x in store.everything() if x[1].measured] == before and len(store.everything()) == len(
        before
    ) + 4
    assert not migrations.older_files(GPU.model, PROBLEM)


def test_prune_keeps_the_binaries_and_clear_takes_the_files(older):
    assert run("cache", "prune").out.startswith("Deleted 0 files")
    run("cache", "clear")
    assert set(contents(older)) == {"manifest.json", "include/autogemm.h", "include/autogemm_kernels.h"}


@pytest.mark.parametrize(
    "damage", [('"size":8,', '"size":1,'), ('"varies":"m"', '"varies":"n"'), ('"probes":[', '"probes":[7,')]
)
def test_a_damaged_table_is_said_and_its_neighbours_survive(damage, older, caplog):
    (file,) = (x for x in older.glob("tables/*/*.json") if '"few"' in x.read_text())
    file.write_text(file.read_text().replace(*damage, 1))
    assert lookup(GPU.model, PROBLEM.with_m(4)).result is None and "is damaged" in caplog.text
    assert store.load(GPU.model, PROBLEM).measured


def test_a_failed_build_counts_only_where_a_control_was_built(empty_cache):
    entry = {"format": 1, "failure": {"cause": "compile", "detail": "no"}}
    binaries.folder().mkdir(parents=True, mode=0o755)
    empty_cache.chmod(0o755)
    for more, expected in (({}, None), ({"control_built": True}, Failure("compile", "no"))):
        binaries.entry_path("key").write_text(json.dumps(entry | more))
        assert binaries.load("key") == expected


def test_a_keyword_that_a_later_release_adds_changes_no_key(monkeypatch):
    problems = PROBLEM, PROBLEM.replace(norm="rms", norm_eps=1e-5)

    def keys():
        return list(map(store.series, problems))

    before, to_json = keys(), Problem.to_json
    monkeypatch.setattr(Problem, "to_json", lambda self: to_json(self) | {"later": False})
    assert keys() == before


def test_a_reader_outlives_a_folder_that_is_moved_as_it_looks(older, monkeypatch):
    before, scandir = store.everything(), os.scandir

    def scandir_after_a_rival(folder):
        if Path(folder) in {file.parent for file in moving}:
            monkeypatch.setattr(os, "scandir", scandir)
            store.remove(GPU.model, Result(PROBLEM.with_m(5000), GPU.name, GPU.arch))
        return scandir(folder)

    for read in (lambda: store.everything() == before, lambda: store.load(GPU.model, PROBLEM.with_m(24))):
        zipfile.ZipFile(RELEASED / "tables.zip").extractall(older)
        moving = [file for file in migrations.older_files(GPU.model, PROBLEM) if file.stem.isdecimal()]
        monkeypatch.setattr(os, "scandir", scandir_after_a_rival)
        assert read() and os.scandir is scandir


def test_a_look_up_does_not_list_every_gemm_of_the_cache(older, monkeypatch):
    found, listed, scandir = store.load(GPU.model, PROBLEM.with_m(24)), set(), os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.add(Path(folder).name) or scandir(folder))
    monkeypatch.delattr(os, "listdir")
    assert store.load(GPU.model, found.problem) == found and listed and GPU.model not in listed
