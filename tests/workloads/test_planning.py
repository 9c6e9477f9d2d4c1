import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from workload_files import EXPERTS, LLAMA, read

from autogemm import Problem
from autogemm.device import REFERENCE
from autogemm.problem.span import Span
from autogemm.workloads import planning

H100 = REFERENCE["sm_90a"]
EVERY_M = {Problem(m, 4096, 4096): 1 for m in range(1, 2001)}


def plan(counts, exact=()):
    spans = planning.plan(counts, exact, H100)
    return [span.problem for span in spans if span.exact], [span for span in spans if not span.exact]


def test_duplicates_merge_and_a_few_rows_stay_exact():
    counts = read("m,n,k,count\n17,64,64,2\n16,64,64,2\n16,64,64,2\n").counts
    assert plan(counts) == ([Problem(16, 64, 64), Problem(17, 64, 64)], [])


def test_many_m_share_a_table():
    searched, (span,) = plan(EVERY_M)
    assert (searched, span.varies, span.first, span.last) == ([], "m", 1, 2000)


def test_hot_and_exact_m_get_searches_too():
    hot = {Problem(m, 4096, 4096): count for m, count in ((16, 900), (24, 800), (700, 5))}
    searched, _ = plan(EVERY_M | hot, [Problem(1801, 4096, 4096)])
    assert sorted(problem.m for problem in searched) == [16, 24, 1801]


def test_no_token_count_of_a_config_is_folded():
    workload = read(LLAMA, tokens=range(8, 257, 8))
    assert len(workload.counts) > planning.FEW
    assert set(plan(workload.counts, workload.exact)[0]) == set(workload.counts)


def test_a_range_of_tokens_is_one_span_though_a_lone_row_has_another_layout():
    workload = read("n,k,layout\n64,32,crr\n", tokens=[(1, 512)])
    assert workload.spans == [Span(Problem(512, 64, 32, layout="crr"), "m", 1, 512)]


def test_a_range_of_tokens_is_multiplied_by_the_experts_that_each_goes_to():
    spans = read(EXPERTS | {"num_hidden_layers": 1}, tokens=[(2, 512)]).spans
    assert {(x.problem.op, x.first, x.last) for x in spans} == {("matmul", 2, 512), ("grouped_mm", 8, 2048)}


def test_a_size_that_a_row_varies_is_not_replaced_by_a_range_of_tokens():
    spans = read("n,k,varies\n64,32,k\n", tokens=[(2, 512)]).spans
    assert spans == [Span(Problem(m, 64, 32), "k", 1, 32) for m in (2, 512)]


def test_the_costliest_comes_first():
    often, once, tiny = Problem(16, 4096, 4096), Problem(4096, 4096, 4096), Problem(8, 8, 8)
    assert plan({tiny: 10, once: 1, often: 1000})[0] == [often, once, tiny]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    st.dictionaries(
        st.builds(
            Problem, st.integers(1, 300), st.just(8), st.just(8), layout=st.sampled_from(["rcr", "crr"])
        ),
        st.tuples(st.integers(1, 50), st.sampled_from([False, False, False, True])),
        max_size=40,
    )
)
def test_every_problem_is_searched_or_in_a_table(entries):
    exact = {problem for problem, (_, is_exact) in entries.items() if is_exact}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "FEW", 0)
        searched, spans = plan({problem: count for problem, (count, _) in entries.items()}, exact)
    for problem in entries:
        is_tabled = any(
            span.at(problem.m) == problem and span.first <= problem.m <= span.last for span in spans
        )
        assert problem in searched or (is_tabled and problem not in exact)
