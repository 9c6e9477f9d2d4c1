"""Which of CUTLASS's kernels a search builds. Nothing is compiled."""

import pytest
from cluster import Unbuilt

from autogemm import Problem, families
from autogemm.cache import store
from autogemm.cache.results import TORCH, Result, Trial
from autogemm.device import REFERENCE
from autogemm.families.cutlass.spec import Spec
from autogemm.problem.span import Span
from autogemm.tuning.goal import Goal
from autogemm.tuning.planner import Planner
from autogemm.tuning.shortlist import PRESETS

LARGE, DECODING = Problem(4096, 4096, 4096), Problem(16, 4096, 4096, epilogue="residual")


def built(cells, effort="default", names="hopper,cutlass", arch="sm_90a"):
    planner = Planner(REFERENCE[arch], families.select(names), Unbuilt(REFERENCE[arch]))
    (plan,) = planner.plan([[Span.exactly(cells)] if isinstance(cells, Problem) else cells], PRESETS[effort])
    return [Spec.from_config(kernel.config) for kernel in plan.builds if kernel.family == "cutlass"]


@pytest.mark.parametrize("cells", [LARGE, DECODING, Span(LARGE, "m", 1, 1024).cells()])
def test_the_default_effort_builds_none_where_ours_have_always_won(cells):
    assert not built(cells)


@pytest.mark.parametrize(
    "problem", [LARGE.replace(epilogue="residual"), Problem(512, 512, 64, batch=96)], ids=str
)
def test_elsewhere_it_builds_only_the_sorts_that_have_won(problem):
    specs = built(problem)
    assert specs and all("pingpong" in spec.name for spec in specs)


@pytest.mark.parametrize(
    "how",
    [{"effort": "full"}, {"names": "cutlass"}, {"names": "triton,cutlass"}, {"arch": "sm_100a"}],
    ids=str,
)
def test_long_shots_are_built_at_full_effort_or_where_hopper_offers_nothing(how):
    assert built(LARGE, **how)


def test_a_search_that_left_them_out_does_not_stand_for_one_of_cutlass_alone(empty_cache):
    gpu, span = REFERENCE["sm_90a"], Span.exactly(LARGE)
    both, alone = (Goal(gpu, families.select(x), "default", {}) for x in ("hopper,cutlass", "cutlass"))
    finalists = (Trial(TORCH, time_us=1.0),)
    store.save(gpu.model, Result(LARGE, gpu.name, gpu.arch, finalists, searched=both.searched({})))
    assert (both.undone(span), alone.undone(span)) == ([], [span])
