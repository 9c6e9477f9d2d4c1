"""Batch-invariant mode, on the planted family. tests/gpu/test_invariance_gpu.py has the real kernels."""

import itertools
from dataclasses import replace

import pytest
import torch
from compile_fixtures import fixed_times, fresh_compiler  # noqa: F401
from compiling import LARGE, OURS, check, tensors

import autogemm
from autogemm import Problem, device, families
from autogemm.cache.lookup import lookup
from autogemm.errors import InputError, NotTunedError
from autogemm.families.hopper import HopperFamily
from autogemm.problem.rules import UNCUT_K
from autogemm.problem.signature import Signature
from autogemm.problem.span import Span
from autogemm.runtime.operands import arrange
from autogemm.tuning import api, cost, shortlist

pytestmark = pytest.mark.usefixtures("mode", "no_results", "fixed_times")

FORWARDS = "int k = 0; k < plan.k; ++k"
PROBLEM = Problem(LARGE, 12, 40, dtype="fp32")  # torch is the fastest at this M


@pytest.fixture
def mode(monkeypatch, planted):
    """The first planted kernel becomes the canonical one."""
    monkeypatch.setenv("AUTOGEMM_BATCH_INVARIANT", "1")
    family = type(families.registry()["planted"])
    theirs = family.candidates
    monkeypatch.setattr(family, "supports", [each | {"batch invariance"} for each in family.supports])
    monkeypatch.setattr(
        family, "candidates", lambda *x: [replace(c, is_canonical=not i) for i, c in enumerate(theirs(*x))]
    )


def test_a_kernel_that_sums_in_another_order_is_out_and_torch_never_wins(monkeypatch):
    def source(family, kernel):
        loop = "int k = plan.k - 1; k >= 0; --k" if kernel.name == "sums_backwards" else FORWARDS
        return replace(usual := rendered(family, kernel), text=usual.text.replace(FORWARDS, loop))

    rendered = type(families.registry()["planted"]).source
    monkeypatch.setattr(type(families.registry()["planted"]), "source", source)
    monkeypatch.setenv("PLANTED_FLAWS", "none,sums_backwards,slow")
    (result,) = api.run([Span.exactly(PROBLEM)], device.CPU)
    assert [x.candidate.kernel.name for x in result.trials if x.failure] == ["sums_backwards"]
    assert result.family == "planted" and result.speedup < 1

    monkeypatch.setenv("AUTOGEMM_BATCH_INVARIANT", "0")
    assert lookup(device.CPU.model, PROBLEM).result is None
    (usual,) = api.run([Span.exactly(PROBLEM)], device.CPU)
    assert (usual.family, usual.failures) == ("aten", {})


def test_a_table_has_a_kernel_at_every_size():
    ranges = api.run([Span(PROBLEM, "m", 40, 100)], device.CPU)
    assert {each.family for each in ranges} == {"planted"} and ranges[-1].span.last == 128


def test_frozen_calls_take_a_kernel_from_any_size_or_fail_with_the_remedy(monkeypatch, launches):
    x, weight = tensors((1000, 40), (12, 40))
    api.run([Span.exactly(PROBLEM)], device.CPU)
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    assert torch.equal(autogemm.linear(x, weight)[7:8], autogemm.linear(x[7:8], weight))
    assert len(launches) == 2 and "invariant" in repr(autogemm.summary())
    with pytest.raises(NotTunedError, match="has no tuned kernel; run `autogemm tune`"):
        autogemm.linear(x, weight[:4])
    with pytest.raises(NotTunedError, match="no family that is allowed has a kernel"):
        autogemm.linear(x.half(), weight.half())


@pytest.mark.usefixtures("fresh_compiler")
def test_a_graph_gives_us_every_gemm_unfused_even_in_inductors_deterministic_mode():
    x, weight = tensors((LARGE, 40), (12, 40))
    with torch._inductor.config.patch(deterministic=True):
        code = check(lambda x, w: torch.relu(x @ w.T), x, weight)
    assert code.count(OURS) == 1 and "relu(acc" not in code and "extern_kernels.mm" not in code
    with pytest.raises(Exception, match="batch invariance cannot be kept: cpp_wrapper"):
        autogemm.options(cpp_wrapper=True)


def test_hopper_offers_one_canonical_kernel_at_every_size_and_no_split():
    offers = [
        HopperFamily().offers(Problem(m, 256, 8192).in_mode(), device.REFERENCE["sm_90a"]) for m in (1, 5000)
    ]
    (first,), (second,) = ([x for x in each if x.is_canonical] for each in offers)
    assert first == second and {x.knobs.splits for x in offers[0]} == {1}


@pytest.mark.parametrize(
    ("problem", "pieces"),
    [
        (Problem(1, 256, 7168), 4),
        (Problem(1, 4096, 2600, weights="int8"), 2),
        (Problem(8, 1280, 8192, layout="ccc", batch=3), 4),
        (Problem(1, 4096, 4096), 0),
        (Problem(1, 256, 2048), 0),
        (Problem(1, 256, 7168, layout="rrr"), 4),
        (Problem(1, 256, 7168, dtype="e4m3"), 0),
        (Problem(1, 256, 7168, op="grouped_mm", batch=8), 0),
    ],
    ids=str,
)
def test_the_split_mode_cuts_a_narrow_layers_k_alike_at_every_m(problem, pieces, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_BATCH_INVARIANT", "split")
    for m in (8, 5000):
        posed = problem.with_m(m).in_mode()
        assert posed.k_pieces == pieces
        offered = HopperFamily().offers(posed, device.REFERENCE["sm_90a"])
        found = {(x.kernel.name.startswith("skinny"), x.knobs.splits) for x in offered}
        assert found == {(True, pieces or 1), (False, 1)}
    monkeypatch.setenv("AUTOGEMM_BATCH_INVARIANT", "1")
    assert posed.in_mode() == problem.with_m(m).replace(batch_invariant=True)


@pytest.mark.parametrize(("n", "k"), [(1001, 4096), (1530, 2050), (1537, 4096), (256, 2041)])
def test_the_cuts_outlast_a_copy_to_another_layout_and_inductors_padding(n, k, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_BATCH_INVARIANT", "split")
    sizes, layouts = [(n, k), (n + -n % 8, k + -k % 8)], map("".join, itertools.product("rc", repeat=3))
    posed = [Problem(8, *each, layout=x, batch=2).in_mode() for x in layouts for each in sizes]
    assert len({each.k_pieces if each.k > UNCUT_K else 0 for each in posed}) == 1


def test_broadcast_weights_are_cut_alike_in_any_batch(monkeypatch):
    monkeypatch.setenv("AUTOGEMM_BATCH_INVARIANT", "split")
    x, heads = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((2, 8, 4, 4096), (8, 16, 4096)))
    posed = [arrange(Signature(), (x[:batch], heads.mT)).problem() for batch in (1, 2)]
    assert [(each.layout, each.k_pieces) for each in posed] == [("rcr", 4), ("rrr", 4)]


def test_where_k_varies_each_kernel_takes_any(monkeypatch):
    monkeypatch.setenv("AUTOGEMM_BATCH_INVARIANT", "split")
    for k in (64, 8192):
        posed = Problem(64, 256, k, layout="crr").in_mode()
        offered = HopperFamily().offers(posed, device.REFERENCE["sm_90a"])
        assert posed.k_pieces == 4 and {each.knobs.splits for each in offered} == {1}


def test_a_kernel_serves_only_the_mode_that_sums_as_it_does(monkeypatch, launches):
    monkeypatch.setattr("autogemm.problem.rules.usual_k_pieces", lambda _, n, k: 4 * (n < 12))
    monkeypatch.setenv("AUTOGEMM_BATCH_INVARIANT", "split")
    x, wide = tensors((9, 40), (12, 40))
    for weight in (wide, wide[:8]):
        torch.testing.assert_close(autogemm.linear(x, weight), x @ weight.T)
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    autogemm.linear(x[:2], wide[:8])
    assert [each.k_pieces for each in launches] == [0, 4, 4]

    monkeypatch.setenv("AUTOGEMM_BATCH_INVARIANT", "1")
    autogemm.linear(x[:2], wide)
    with pytest.raises(NotTunedError, match="has no tuned kernel"):
        autogemm.linear(x[:2], wide[:8])


@pytest.mark.parametrize("keywords", [{"k_pieces": 4}, {"batch_invariant": True, "k_pieces": 9}], ids=str)
def test_pieces_that_no_kernel_could_sum_are_refused(keywords):
    with pytest.raises(InputError, match="k_pieces"):
        Problem(16, 256, 8192, **keywords)


def test_a_tables_pool_has_more_than_the_canonical_kernel():
    gpu, problems = device.REFERENCE["sm_90a"], [Problem(m, 4096, 4096).in_mode() for m in (8, 4096)]
    cells = [
        {x: cost.estimate_us(each, gpu, x) for x in HopperFamily().offers(each, gpu)} for each in problems
    ]
    assert {"skinny", "pingpong"} <= {
        x.name.partition("_")[0] for x in shortlist.pool(cells, 8, lambda _: False)
    }


def test_one_row_of_an_addend_poses_the_same_gemm_as_many(monkeypatch, launches):
    c, a, b = tensors((9, 12), (9, 40), (40, 12))
    many = autogemm.addmm(c, a, b)
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    assert torch.equal(autogemm.addmm(c[:1], a[:1], b), many[:1])


def test_a_wrong_value_is_refused(monkeypatch):
    monkeypatch.setenv("AUTOGEMM_BATCH_INVARIANT", "yes")
    with pytest.raises(InputError, match="one of 0, 1"):
        autogemm.tune(PROBLEM)
