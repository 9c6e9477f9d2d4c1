"""The ways in, what is tuned and the caches, through the real Inductor on the CPU."""

import errno
import logging
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from compiling import LARGE, OURS, K, M, N, calls_in, check, four_gemms, run_and_get_code, tensors
from routes import tune_at_once
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

import autogemm
from autogemm.cache import store
from autogemm.cache.results import Result, Trial
from autogemm.errors import InputError
from autogemm.inductor.backend import Pass, compile_graph
from autogemm.inductor.select import choices, contest
from autogemm.kernel import Candidate, Kernel
from autogemm.tuning import awaited

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler", "fixed_times")


def test_all_of_a_graph_is_tuned_at_once_and_never_again(tunings, launches, caplog):
    caplog.set_level(logging.INFO, "autogemm")
    args = tensors((M, K), (K, N), (N,), (2, M, K), (2, K, N))
    state = torch.get_rng_state()
    assert check(four_gemms, *args).count(OURS) == 4
    assert [len(problems) for problems in tunings] == [4]
    assert set(launches) == set(tunings[0])
    assert torch.equal(torch.get_rng_state(), state)
    assert sum("planted none" in line and "against torch" in line for line in caplog.messages) == 4

    torch._dynamo.reset()
    assert check(four_gemms, *args, options=autogemm.options()).count(OURS) == 4
    assert len(tunings) == 1


def test_inductors_list_of_backends_turns_it_on(tunings):
    def function(a, b, c):
        return a @ b, a.T @ c

    with config.patch(max_autotune_gemm=True, max_autotune_gemm_backends="ATEN,TRITON,AUTOGEMM"):
        code = check(function, *tensors((5, 7), (7, 3), (5, 4)), backend="inductor")
    assert code.count(OURS) == 2
    assert len(tunings) == 1


def test_a_list_without_aten_is_refused(planted):
    with pytest.raises(InputError, match="add ATEN"):
        autogemm.options(max_autotune_gemm_backends="TRITON")
    with (
        config.patch(max_autotune_gemm=True, max_autotune_gemm_backends="TRITON,AUTOGEMM"),
        pytest.raises(Exception, match="add ATEN"),
    ):
        torch.compile(torch.mm)(*tensors((M, K), (K, N)))


@pytest.mark.parametrize("wrong", [{"mode": "fastest"}, {"max_autotunes": True}])
def test_bad_options_are_named(wrong):
    with pytest.raises(InputError, match=r"fastest|max_autotunes"):
        autogemm.options(**wrong)


def test_where_torch_wins_the_code_calls_torch(planted):
    code = check(torch.mm, *tensors((LARGE, K), (K, N)))
    assert OURS not in code and "extern_kernels.mm(" in code


def test_one_graph_serves_every_m_that_it_has_met_once_they_are_tuned(tunings, launches, fastest):
    fastest(contest.FUSED)
    w, b = tensors((N, K), (N,))

    def function(x):
        return F.linear(x, w, b).relu()

    (x,) = tensors((2, 4, K))
    torch._dynamo.mark_dynamic(x, 1, min=2, max=16)
    compiled = torch.compile(function, backend=compile_graph)
    compiled(x)
    for rows in (2, 3, 7, 16):
        (x,) = tensors((2, rows, K))
        torch.testing.assert_close(compiled(x), function(x))
    assert len(tunings) == 1 and autogemm.wait()
    tuned, graphs = len(tunings), counters["stats"]["unique_graphs"]
    for rows in (2, 3, 7, 16):
        launches.clear()
        (x,) = tensors((2, rows, K))
        torch.testing.assert_close(compiled(x), function(x))
        assert [(problem.m, problem.epilogue) for problem in launches] == [(2 * rows, "relu(acc + row0)")]
    assert (len(tunings), counters["stats"]["unique_graphs"]) == (tuned, graphs)


def test_a_sum_of_two_products_is_two_gemms(planted):
    code = check(lambda a, b, c, d: a @ b + c @ d, *tensors((M, K), (K, N), (M, K), (K, N)))
    assert code.count(OURS) == 2


def fp8_operands():
    a, b, bias = tensors((32, 16), (48, 16), (48,))
    return a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T, torch.tensor(0.5), torch.tensor(2.0), bias


def scaled(a, b, scale_a, scale_b, bias):
    return torch._scaled_mm(a, b, scale_a * 2, scale_b, bias.bfloat16(), out_dtype=torch.bfloat16)


def scaled_v2(a, b, scale_a, scale_b, bias):
    return F.scaled_mm(a, b, scale_a, F.ScalingType.TensorWise, scale_b, F.ScalingType.TensorWise)


def grouped_operands():
    a, b = (each.bfloat16() for each in tensors((32, 16), (3, 24, 16)))
    return a, b.mT, torch.tensor([0, 9, 32], dtype=torch.int32)


@pytest.mark.parametrize(
    ("function", "operands", "named"),
    [
        (scaled, fp8_operands, '"scaling": "tensor"'),
        (scaled_v2, fp8_operands, '"scaling": "tensor"'),
        (torch._int_mm, lambda: [(x * 9).to(torch.int8) for x in tensors((32, 16), (16, 8))], '"int32"'),
        (torch._grouped_mm, grouped_operands, '"grouped_mm"'),
    ],
)
def test_other_kinds_of_gemm_reach_our_call(planted, monkeypatch, function, operands, named):
    """The planted family has none of them, so the compile is told that it won, and torch runs the call."""
    if function is scaled_v2 and torch.__version__ < "2.13":
        pytest.skip("this torch does not lower it")
    ours = Trial(Candidate(Kernel("planted", "none")), "key", 1.0)
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    monkeypatch.setattr(choices, "stored_result", lambda problem, _: Result(problem, "CPU", "cpu", (ours,)))
    code = check(function, *operands())
    assert OURS in code and named in code and "import autogemm" in code


def test_autocast_decides_the_problem(tunings):
    with torch.autocast("cpu", torch.bfloat16):
        check(F.linear, *tensors((M, K), (N, K)))
    assert {problem for each in tunings for problem in each} == {autogemm.Problem(M, N, K, dtype="bf16")}


def test_the_users_pass_runs_first_and_is_in_the_cache_key(planted):
    class Swap(CustomGraphPass):
        def __call__(self, graph):
            (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
            node.args = node.args[::-1]

        def uuid(self):
            return "swap"

    def keys(theirs):
        installed = autogemm.options(post_grad_custom_post_pass=theirs)["post_grad_custom_post_pass"]
        listed = installed if isinstance(installed, list) else [installed]
        return [each.uuid() if isinstance(each, CustomGraphPass) else None for each in listed]

    a, b = tensors((K, K), (K, K))
    compiled = torch.compile(torch.mm, options=autogemm.options(post_grad_custom_post_pass=Swap()))
    result, (code,) = run_and_get_code(compiled, a, b)
    torch.testing.assert_close(result, b @ a)
    assert OURS in code
    assert keys(Swap()) != keys(None) and None in keys(lambda graph: None)


def test_frozen_and_strict_modes_never_tune(tunings, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    assert OURS not in check(torch.mm, *tensors((M, K), (K, N)))
    monkeypatch.setenv("AUTOGEMM_MODE", "strict")
    torch._dynamo.reset()
    with pytest.raises(Exception, match="6x12x8 fp32 rrr is not tuned"):
        check(torch.mm, *tensors((M, K), (K, N)))
    assert tunings == []


SCRIPT = """
import torch
from torch._dynamo.utils import counters
torch._inductor.config.cpp.vec_isa_ok = False
a, b = torch.randn(2, 3), torch.randn(3, 2)  # at this size the family wins by far
torch.testing.assert_close(torch.compile(lambda a, b: a @ b, backend="autogemm")(a, b), a @ b)
print(counters["inductor"]["fxgraph_cache_hit"])
"""


def test_a_cached_graph_works_in_a_new_process_after_our_cache_is_cleared(planted, monkeypatch, tmp_path):
    def run(folder):
        monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(tmp_path / folder))
        environment = os.environ | {"AUTOGEMM_LOG_LEVEL": "info", "OMP_NUM_THREADS": "1"}
        done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "runs on planted" in done.stderr
        return done.stdout.strip(), "s for 1 problems" in done.stderr

    assert run("first") == ("0", True)
    assert run("cleared") == ("1", True)
    assert len(list(store.everything())) == 1


@pytest.mark.parametrize("trouble", ["a full disk", "no budget"])
def test_a_compile_that_could_not_tune_is_not_cached(trouble, planted, fixed_times, monkeypatch, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def compile_anew():
        torch._dynamo.reset()
        awaited._troubled.clear()
        awaited._unfinished.clear()
        counters.clear()
        code = check(lambda a, b: a @ b, *tensors((M, K), (K, N)))
        return OURS in code, counters["inductor"]["fxgraph_cache_hit"]

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with (
        torch._inductor.config.patch(fx_graph_cache=True),
        torch._functorch.config.patch(enable_autograd_cache=True),
    ):
        with monkeypatch.context() as broken:
            tune_at_once(broken, full if trouble == "a full disk" else lambda *_: None)
            assert compile_anew() == (False, 0)
        assert [compile_anew(), compile_anew()] == [(True, 0), (True, 1)]


def test_a_setting_of_torchs_that_no_timed_choice_honours_leaves_the_graph_to_inductor(
    planted, monkeypatch, caplog
):
    monkeypatch.setattr(torch._C, "_get_sm_carveout_experimental", lambda: 8)
    assert OURS not in check(torch.mm, *tensors((M, K), (K, N)))
    assert "SMs are carved out" in caplog.text


def test_importing_autogemm_imports_no_torch_and_still_joins_inductor():
    script = (
        "import sys, autogemm; assert 'torch' not in sys.modules;"
        "from torch._inductor.select_algorithm import extern_kernels; extern_kernels.autogemm"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("marked", "marks", "is_fused"),
    [
        ("mm_1", {"stream": 1}, False),
        ("mm_1", {"mempool": 0}, False),
        ("mm_1", {"stream": 0, "module_path": "experts"}, True),
        ("copy_", {"stream": 1}, True),  # as in every graph that writes an input on a GPU
    ],
)
def test_a_graph_with_several_streams_neither_fuses_nor_overlaps(
    marked, marks, is_fused, fastest, monkeypatch
):
    def layers(x, first, second, steps):
        steps.add_(1)
        return F.linear(x, first).cumsum(1), F.linear(x, second).cumsum(0)

    def with_marks(self, graph, work=Pass.__call__):
        """Only while we work, since Inductor's code for a CPU has no streams."""
        (node,) = (node for node in graph.nodes if node.name == marked)
        node.meta["custom"] = marks
        work(self, graph)
        del node.meta["custom"]

    fastest(contest.FUSED)
    monkeypatch.setattr(Pass, "__call__", with_marks)
    given = tensors((M, K), (N, K), (N, K), (1,))
    calls = calls_in(check(layers, *given, options=autogemm.options(**{"triton.enable_pdl": True})))
    assert [call.get("order") for call in calls] == (["fence"] if is_fused else [None, None])


def test_a_gemm_that_is_marked_for_eager_is_not_fused(fastest):
    def layers(x, first, second):
        with torch.fx.traceback.annotate({"fallback_to_eager": True}):
            x = F.linear(x, first).tanh()
        return F.linear(x, second).relu()

    fastest(contest.FUSED)
    calls = calls_in(check(layers, *tensors((M, K), (N, K), (K, N))))
    assert [call["epilogue"] for call in calls if "epilogue" in call] == ["relu(acc)"]


def test_only_a_weight_that_the_graph_never_writes_loads_early_and_only_after_a_fence(planted):
    def chain(x, first, second, written):
        written.mul_(2)
        return ((x @ first.T @ second.T).sin() @ written.T).sin() @ (first + 1).T

    def orders(**options):
        torch._dynamo.reset()
        compiled = torch.compile(chain, options=autogemm.options(epilogue_fusion=False, **options))
        _, code = run_and_get_code(compiled, *tensors((M, K), *[(K, K)] * 3))
        return [call.get("order") for call in calls_in(code[-1])]

    assert orders(**{"triton.enable_pdl": True}) == ["fence", "steady", "early", "early"]
    assert orders() == [None, None, None, "early"]  # the repeats come with the first
