import json
import os
import resource
import shutil

import pytest

from autogemm import Problem, cache
from autogemm.cache import store
from autogemm.cache.lookup import lookup
from autogemm.cache.results import TORCH, Result, Trial
from autogemm.errors import CacheError
from autogemm.kernel import Candidate, Kernel
from autogemm.problem.span import Span

pytestmark = pytest.mark.usefixtures("empty_cache")


def saved(m, time_us=1.0):
    finalists = (Trial(TORCH, time_us=time_us),) if time_us else ()
    result = Result(Problem(m, 64, 64), "GPU", "sm_90a", finalists, searched={"hopper": "quick"})
    store.save("gpu", result)
    return result


@pytest.mark.parametrize(
    ("m", "serving"), [(7, None), (8, 16), (31, 16), (32, 64), (100, 64), (128, 64), (129, None)]
)
def test_the_nearest_measured_m_serves_within_a_factor_of_two(m, serving):
    saved(16), saved(64), saved(100, time_us=None)
    result = lookup("gpu", Problem(m, 64, 64)).result
    assert (result and result.problem.m) == serving
    assert lookup("another-gpu", Problem(m, 64, 64)).result is None


@pytest.mark.parametrize(
    ("tuned", "speedup", "m", "runs"),
    [
        (24, 1.09, 17, "kernel"),  # one tile
        (24, 1.09, 16, "torch"),
        (24, 1.09, 33, "torch"),  # a second round over the weights
        (96, 1.05, 100, "torch"),
        (1536, 1.05, 1500, "kernel"),
        (1536, 1.05, 800, "torch"),  # the kernel is hardly faster here, and torch is
        (1536, 2.5, 800, "kernel"),
        (1536, 2.5, 3000, "kernel"),
    ],
)
def test_a_result_is_not_stretched_to_where_it_may_lose(tuned, speedup, m, runs):
    finalists = Trial(Candidate(Kernel("ours", "kernel")), time_us=10), Trial(TORCH, time_us=10 * speedup)
    store.save("gpu", Result(Problem(tuned, 64, 64), "GPU", "sm_90a", finalists, searched={"ours": "quick"}))
    result = lookup("gpu", Problem(m, 64, 64)).result
    assert (result.kernel, result.is_finished) == (runs, runs == "kernel")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[]",
        lambda text: "\0" * len(text),
        lambda text: text.replace('"format":2', '"format":Infinity'),
        lambda text: text.replace('"finalists"', '"finalistz"'),
        lambda text: text.replace("quick", "quack"),
    ],
)
def test_a_damaged_result_is_a_miss_and_its_neighbours_survive(damage, caplog):
    good, bad = saved(16), saved(20)
    path = store.path("gpu", Span.exactly(bad.problem))
    path.write_text(damage(path.read_text()))
    assert lookup("gpu", bad.problem).result.problem == good.problem
    assert list(store.everything()) == [("gpu", good)]
    assert caplog.text.count("is damaged") == 1


def test_an_entry_from_a_later_release_is_refused_and_kept():
    path = store.path("gpu", Span.exactly(saved(16).problem))
    path.write_text(json.dumps({"format": cache.FORMAT + 1}))
    with pytest.raises(CacheError, match="later autogemm"):
        store.load("gpu", Problem(16, 64, 64))
    assert path.exists()


def test_a_write_that_runs_out_of_room_leaves_the_old_entry():
    old, limits = saved(16), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(CacheError, match=r"cannot write .*m16\.k64\.batch1\.json.*AUTOGEMM_CACHE_DIR"):
            saved(16, time_us=2.0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert store.load("gpu", old.problem) == old
    assert os.listdir(store.path("gpu", Span.exactly(old.problem)).parent) == ["m16.k64.batch1.json"]


def test_a_cache_can_move(empty_cache, tmp_path, monkeypatch):
    result = saved(16)
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(shutil.move(empty_cache, tmp_path / "else where")))
    assert store.load("gpu", result.problem) == result


def test_a_cache_that_others_can_write_to_is_refused(empty_cache, monkeypatch):
    problem = saved(16).problem
    empty_cache.chmod(0o777)
    with pytest.raises(CacheError, match="other users can write"):
        store.load("gpu", problem)
    empty_cache.chmod(0o755)
    if os.geteuid() == 0:
        os.chown(empty_cache, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    with pytest.raises(CacheError, match="another user"):
        store.load("gpu", problem)


def test_a_lax_umask_still_gives_a_private_cache(empty_cache):
    before = os.umask(0)
    try:
        saved(16)
    finally:
        os.umask(before)
    assert not any(path.stat().st_mode & 0o022 for path in (empty_cache, *empty_cache.rglob("*")))


def test_a_file_in_the_place_of_the_cache_is_named(empty_cache):
    empty_cache.write_text("mine")
    with pytest.raises(CacheError, match="not a folder"):
        saved(16)
