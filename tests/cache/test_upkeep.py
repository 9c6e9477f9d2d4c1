import os
from pathlib import Path

import pytest
from children import start
from command_line import GPU, contents, made_up_result, made_up_trial, run

from autogemm import Problem
from autogemm.cache import binaries, scratch, store
from autogemm.cache.results import Result
from autogemm.compiler.builder import Builder
from autogemm.problem.span import Span

pytestmark = pytest.mark.usefixtures("empty_cache")

PROBLEM = Problem(16, 64, 64)


def present(*trials):
    return [binaries.load(trial.binary) is not None for trial in trials]


def plant(path):
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o755)
    path.write_text("content")
    return path


def test_prune_keeps_what_results_serve_with(empty_cache):
    winner, second, loser = made_up_trial("a", 8.0), made_up_trial("b", 9.0), made_up_trial("c", 11.0)
    neighbour, unused = made_up_trial("d", 12.0, library="a"), made_up_trial("e", 1.0)
    resumable = made_up_trial("f", 1.0)
    result = made_up_result(PROBLEM, 10.0, winner, second, loser, neighbour)
    store.save(GPU.model, Result(PROBLEM.with_m(1), GPU.name, GPU.arch, trials=(resumable,)))
    plant(empty_cache / "scratch/tmpabcd1234/deep/kernels.cu")
    aside = plant(store.path(GPU.model, Span.exactly(PROBLEM)).with_name(".abcd1234.tmp"))

    before = contents(empty_cache)
    assert run("cache", "prune", "--dry-run").out.startswith("Would delete 8 files")
    assert contents(empty_cache) == before
    assert run("cache", "prune").out.startswith("Deleted 8 files")
    assert present(winner, second, neighbour, resumable, loser, unused) == [True] * 4 + [False] * 2
    assert store.load(GPU.model, PROBLEM) == result
    assert not aside.exists() and not (empty_cache / "scratch").exists()


def test_a_build_clears_the_folders_of_builds_that_were_killed_and_no_others(empty_cache):
    code = """
import time
from autogemm.cache import scratch
with scratch.folder() as folder:
    print(folder, flush=True)
    time.sleep(300)
"""
    theirs = plant(empty_cache / "scratch/tmpabcd1234/lock")
    recent, old = (plant(empty_cache / f"scratch/tmpabcd000{number}/lock") for number in (1, 2))
    for lock in (recent, old):
        lock.write_text("process 7 on another-host\n")
    os.utime(old, (0, 0))
    with start(code) as killed, start(code) as living:
        left, used = (Path(each.stdout.readline().strip()) for each in (killed, living))
        killed.kill()
        killed.wait()
        with scratch.folder():
            found = [path.exists() for path in (left.parent, old, used, theirs, recent)]
        living.kill()
    assert found == [False, False, True, True, True]


def test_clear_deletes_only_our_own_files(empty_cache, tmp_path):
    made_up_result(PROBLEM, 10.0, made_up_trial("a", 8.0))
    names = ("notes.txt", "results/run/7/1.json", "binaries/tool.so", "scratch/draft.py", "locks/door.lock")
    theirs = [plant(empty_cache / name) for name in names]
    assert run("cache", "list", "--json").json["sections"]["binaries"]["files"] == 3
    assert run("cache", "clear").status == 0
    assert all(path.exists() for path in theirs)
    assert set(contents(empty_cache)) == set(names[:-1])


def test_no_symlink_is_followed(empty_cache, tmp_path):
    outside = plant(tmp_path / "outside" / f"{'0' * 32}.json")
    plant(empty_cache / "scratch/tmpabcd1234/file").with_name("link").symlink_to(outside.parent)
    link = empty_cache / "links" / ("0" * 32) / "cutlass_library"
    link.parent.mkdir(parents=True)
    link.symlink_to(outside.parent)
    (empty_cache / "binaries").symlink_to(outside.parent)
    for verb in ("prune", "clear"):
        assert run("cache", verb).status == 0
    assert outside.exists() and not link.is_symlink() and not (empty_cache / "scratch").exists()


@pytest.mark.parametrize("verb", ["prune", "clear"])
def test_nothing_is_deleted_under_a_running_tune(verb):
    just_built = made_up_trial("a", 8.0)
    with Builder(GPU), Builder(GPU):
        assert run("cache", verb).refused(1, "a running tune")
    assert present(just_built) == [True]
    assert run("cache", verb).status == 0
    assert present(just_built) == [False]


def test_prune_stops_at_a_result_that_it_cannot_read():
    winner = made_up_trial("a", 8.0)
    made_up_result(PROBLEM, 10.0, winner)
    store.path(GPU.model, Span.exactly(PROBLEM)).write_text('{"format": 99}')
    assert run("cache", "prune").refused(1, "a later autogemm")
    assert present(winner) == [True]


def test_a_missing_cache_is_not_made(empty_cache):
    assert [run("cache", verb).status for verb in ("list", "prune", "clear")] == [0, 0, 0]
    assert not empty_cache.exists()
