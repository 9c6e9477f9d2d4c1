import tempfile
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from workload_files import LLAMA, read

from autogemm import Problem
from autogemm.cache import store
from autogemm.hardware.device import REFERENCE
from autogemm.workloads import CountedProblem, plan, planning

H100 = REFERENCE["sm_90a"]
EVERY_M = [CountedProblem(Problem(m, 4096, 4096)) for m in range(1, 2001)]


def sizes(entries):
    return sorted(entry.problem.m for entry in plan(entries, H100))


def test_duplicates_merge_and_a_few_rows_stay_exact():
    assert plan([CountedProblem(Problem(m, 64, 64), 2) for m in (16, 17, 16)], H100) == [
        CountedProblem(Problem(16, 64, 64), 4),
        CountedProblem(Problem(17, 64, 64), 2),
    ]


def test_many_m_fold_into_one_for_each_octave():
    assert sizes(EVERY_M) == [2, 6, 14, 30, 61, 124, 249, 499, 999, 2000]


def test_hot_and_exact_m_are_kept():
    hot = [CountedProblem(Problem(m, 4096, 4096), count) for m, count in ((16, 900), (24, 800), (700, 5))]
    assert {16, 24, 700, 1801} <= set(
        sizes([*EVERY_M, *hot, CountedProblem(Problem(1801, 4096, 4096), exact=True)])
    )


def test_no_token_count_of_a_config_is_folded():
    entries = read(LLAMA, tokens=range(8, 257, 8)).entries
    assert len(entries) > planning.FEW
    assert {entry.problem for entry in plan(entries, H100)} == {entry.problem for entry in entries}


def test_the_costliest_comes_first():
    often, once, tiny = Problem(16, 4096, 4096), Problem(4096, 4096, 4096), Problem(8, 8, 8)
    entries = [CountedProblem(tiny, 10), CountedProblem(once), CountedProblem(often, 1000)]
    assert [entry.problem for entry in plan(entries, H100)] == [often, once, tiny]


class Tuned:
    measured = True

    def __init__(self, file):
        self.file = file


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    st.lists(
        st.builds(
            CountedProblem,
            st.builds(
                Problem, st.integers(1, 300), st.just(8), st.just(8), layout=st.sampled_from(["rcr", "crr"])
            ),
            st.integers(1, 50),
            st.sampled_from([False, False, False, True]),
        ),
        max_size=40,
    )
)
def test_the_store_serves_every_entry_from_the_one_that_has_its_count(entries):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOGEMM_CACHE_DIR", folder)
        patch.setattr(planning, "FEW", 0)
        patch.setattr(store, "read", Tuned)
        planned = {store.path("gpu", entry.problem): entry.count for entry in plan(entries, H100)}
        for file in planned:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        served = Counter()
        for entry in entries:
            served[store.nearest("gpu", entry.problem).file] += entry.count
            assert not entry.exact or store.path("gpu", entry.problem) in planned
        assert served == planned
