import functools
import os
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autogemm import Problem, cache
from autogemm.cache import store
from autogemm.cache.lookup import lookup
from autogemm.cache.results import TORCH, Probe, Result, Trial
from autogemm.kernel import Candidate, Kernel, digest
from autogemm.problem.problem import MAX_SIZE
from autogemm.problem.span import varying_sizes

pytestmark = pytest.mark.usefixtures("empty_cache")

LAYER, GRADIENT = Problem(64, 64, 64), Problem(64, 64, 64, layout="crr")


def searched(problem, speedup=1.1, model="gpu", **more):
    """With no speed-up, its search was cut short."""
    kernel = Trial(Candidate(Kernel("ours", "kernel")), time_us=10)
    finalists = (kernel, Trial(TORCH, time_us=10 * speedup)) if speedup else ()
    result = Result(problem, "GPU", "sm_90a", finalists, searched={"ours": "quick"}, **more)
    store.save(model, result, is_a_copy=True)
    return result


def swept(problem, varies, first, last, model="gpu"):
    probes = tuple(Probe(size, 10, 11) for size in sorted({first, last}))
    return searched(problem.resized(**{varies: last}), model=model, varies=varies, probes=probes)


def found(problem, along=None, **sizes):
    answer = lookup("gpu", problem.resized(**sizes), along)
    return answer.varies, answer.first, answer.last, answer.result


def test_which_sizes_vary():
    batched, grouped = LAYER.replace(batch=4), LAYER.replace(batch=4, op="grouped_mm")
    assert list(map(varying_sizes, (LAYER, GRADIENT, batched, grouped))) == [
        ("m",),
        ("k",),
        ("m", "batch"),
        ("m",),
    ]


@pytest.mark.parametrize(("problem", "size"), [(LAYER, "m"), (GRADIENT, "k")])
def test_a_range_is_cut_around_a_search_at_one_size(problem, size):
    wide, own = swept(problem, size, 97, 128), searched(problem.resized(**{size: 100}))
    searched(problem.resized(**{size: 110}), speedup=None)
    assert [found(problem, **{size: value}) for value in (98, 100, 110)] == [
        (size, 97, 99, wide),
        (size, 100, 100, own),
        (size, 101, 128, wide),
    ]
    assert [str(trial.candidate) for trial in lookup("gpu", own.problem).kernels] == ["kernel"]


def test_a_gap_reaches_to_what_is_served():
    assert found(LAYER) == ("m", 1, MAX_SIZE, None)
    swept(LAYER, "m", 9, 16), searched(LAYER.resized(m=101))
    assert [found(LAYER, m=m)[1:] for m in (1, 20, 999)] == [
        (1, 8, None),
        (17, 50, None),
        (203, MAX_SIZE, None),
    ]
    assert found(LAYER, "k", m=12, k=32) == ("k", 1, 63, None)


def test_a_new_range_takes_the_place_of_those_that_it_overlaps():
    swept(LAYER, "m", 97, 120), swept(LAYER, "m", 121, 128)
    own, other, new = searched(LAYER.resized(m=100)), swept(LAYER, "m", 129, 160), swept(LAYER, "m", 97, 128)
    assert [result for _, result in store.everything()] == [new, own, other]


@settings(max_examples=25, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.integers(1, 40), st.sampled_from([8, 12]), st.sampled_from([None, 1.1, 1.5, 3])),
        max_size=5,
    ),
    st.lists(
        st.tuples(st.sampled_from("mk"), st.sampled_from([(1, 1), (2, 8), (9, 16), (17, 32)])), max_size=3
    ),
    st.sampled_from("mk"),
)
def test_an_answer_is_the_same_throughout_its_range(searches, ranges, along):
    model, problem = digest(searches, ranges), LAYER.resized(m=12, k=8)
    for m, k, speedup in searches:
        searched(problem.resized(m=m, k=k), speedup, model)
    for varies, ends in ranges:
        swept(problem, varies, *ends, model)
    answers = {size: lookup(model, problem.resized(**{along: size}), along) for size in range(1, 65)}
    for size, answer in answers.items():
        assert answer.first <= size <= answer.last
        assert all(answers[other] == answer for other in range(answer.first, min(answer.last, 64) + 1))


@pytest.fixture
def listed(monkeypatch):
    """The folders that are listed, by a process whose clock says that all changes were long ago."""
    folders, scandir, now = [], os.scandir, time.time_ns
    monkeypatch.setattr(os, "scandir", lambda folder: folders.append(folder) or scandir(folder))
    monkeypatch.setattr(time, "time_ns", lambda: now() + 10**10)
    return folders


def test_a_table_is_listed_again_only_when_it_has_changed(listed):
    assert found(LAYER, m=12)[-1] is None
    first = swept(LAYER, "m", 9, 16)
    assert found(LAYER, m=12)[-1] == first
    listed.clear()
    assert found(LAYER, m=20) == ("m", 17, MAX_SIZE, None) and not listed
    time.sleep(0.02)
    second = swept(LAYER, "m", 17, 32)
    assert found(LAYER, m=20)[-1] == second
    assert found(LAYER.replace(n=128), m=20)[-1] is None


def test_a_change_within_one_tick_of_the_clock_is_seen(monkeypatch):
    swept(LAYER, "m", 9, 16)
    monkeypatch.setattr(cache, "version", functools.cache(cache.version))
    assert found(LAYER, m=20)[-1] is None
    assert swept(LAYER, "m", 17, 32) == found(LAYER, m=20)[-1]
