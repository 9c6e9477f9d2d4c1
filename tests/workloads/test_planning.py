import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from workload_files import LLAMA, read

from autogemm import Problem
from autogemm.device import REFERENCE
from autogemm.workloads import CountedProblem, plan, planning

H100 = REFERENCE["sm_90a"]
EVERY_M = [CountedProblem(Problem(m, 4096, 4096)) for m in range(1, 2001)]


def test_duplicates_merge_and_a_few_rows_stay_exact():
    entries = [CountedProblem(Problem(m, 64, 64), 2) for m in (17, 16, 16)]
    assert plan(entries, H100) == ([Problem(16, 64, 64), Problem(17, 64, 64)], [])


def test_many_m_share_a_table():
    searched, (span,) = plan(EVERY_M, H100)
    assert (searched, span.varies, span.first, span.last) == ([], "m", 1, 2000)


def test_hot_and_exact_m_get_searches_too():
    hot = [CountedProblem(Problem(m, 4096, 4096), count) for m, count in ((16, 900), (24, 800), (700, 5))]
    searched, _ = plan([*EVERY_M, *hot, CountedProblem(Problem(1801, 4096, 4096), exact=True)], H100)
    assert sorted(problem.m for problem in searched) == [16, 24, 1801]


def test_no_token_count_of_a_config_is_folded():
    entries = read(LLAMA, tokens=range(8, 257, 8)).entries
    assert len(entries) > planning.FEW
    assert set(plan(entries, H100)[0]) == {entry.problem for entry in entries}


def test_the_costliest_comes_first():
    often, once, tiny = Problem(16, 4096, 4096), Problem(4096, 4096, 4096), Problem(8, 8, 8)
    entries = [CountedProblem(tiny, 10), CountedProblem(once), CountedProblem(often, 1000)]
    assert plan(entries, H100)[0] == [often, once, tiny]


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
def test_every_entry_is_searched_or_in_a_table(entries):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "FEW", 0)
        searched, spans = plan(entries, H100)
    for entry in entries:
        m = entry.problem.m
        is_tabled = any(span.at(m) == entry.problem and span.first <= m <= span.last for span in spans)
        assert entry.problem in searched or (is_tabled and not entry.exact)
