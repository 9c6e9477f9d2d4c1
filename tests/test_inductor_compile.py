"""The real Inductor and the real tuner, on the CPU, with the planted family.

Every kernel is really built, verified and timed. A shared CPU's timings decide nothing reliably, so each
race then gets fixed times: the family beats torch below LARGE rows, and the `fastest` fixture sets the rest.
"""

import logging
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config, ir, select_algorithm
from torch._inductor.autotune_process import TensorMeta
from torch._inductor.codegen.subgraph import SubgraphTemplate
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

import autogemm
from autogemm import cache, device, log, store
from autogemm.errors import InputError, ToolchainError
from autogemm.inductor import call, choices, contest, passes, race, sites, tuning
from autogemm.inductor.backend import compile_graph
from autogemm.kernel import Candidate, Kernel
from autogemm.results import Result, Trial
from autogemm.tuning import api, client

OURS = "extern_kernels.autogemm("
M, N, K, LARGE = 6, 12, 8, 64


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch, tmp_path_factory):
    """Kernels are kept between tests, and results and graphs are not."""
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor-store"))
    for folder in ("results", "races"):
        shutil.rmtree(cache.root() / folder, ignore_errors=True)
    tuning._given_up.clear()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    torch._dynamo.reset()
    log.warn_once.cache_clear()
    call._runners.clear()
    with (
        config.patch({"fx_graph_cache": False, "compile_threads": 1, "cpp.vec_isa_ok": False}),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture(autouse=True)
def fixed_times(monkeypatch):
    def fixed(problem, trial):
        if trial.failure:
            return trial
        return replace(
            trial, noise=0.0, time_us=2.0 if not trial.binary else 1.0 if problem.m < LARGE else 3.0
        )

    screen, final = client.Worker.trial, client.Worker.race
    monkeypatch.setattr(client.Worker, "trial", lambda self, p, *rest: fixed(p, screen(self, p, *rest)))
    monkeypatch.setattr(
        client.Worker, "race", lambda self, p, trials, *_: [fixed(p, x) for x in final(self, p, trials, 0.01)]
    )


@pytest.fixture
def tunings(monkeypatch, planted):
    """The problems of each call of the tuner."""
    calls, run = [], api.run
    monkeypatch.setattr(
        api, "run", lambda todo, *args, **more: calls.append(todo) or run(todo, *args, **more)
    )
    return calls


@pytest.fixture
def fastest(monkeypatch, planted):
    """Sets the contender that wins every race, and gives the list of those races."""
    measure, races = race.measure, []

    def rig(name):
        def rigged(*args):
            races.append(measure(*args))
            return {each: 1.0 if each == name else 100.0 for each in races[-1]}

        monkeypatch.setattr(race, "measure", rigged)
        return races

    return rig


def tensors(*shapes, requires_grad=False):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, requires_grad=requires_grad) for shape in shapes]


def check(function, *args, **how):
    """Compiles, compares with eager torch, and gives the generated code."""
    result, code = run_and_get_code(torch.compile(function, **(how or {"backend": compile_graph})), *args)
    torch.testing.assert_close(result, function(*args), rtol=1e-4, atol=1e-4)
    return code[-1]


def check_gradients(function, *args):
    def step(function):
        result = function(*args)
        return result, torch.autograd.grad(
            result, args, torch.linspace(-1, 1, result.numel()).view_as(result)
        )

    result, code = run_and_get_code(step, torch.compile(function, backend=compile_graph))
    torch.testing.assert_close(result, step(function), rtol=1e-4, atol=1e-4)
    return [each for each in code if "# AOT ID: ['" in each]  # not what was compiled for a race


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "autogemm" and r.levelno == logging.WARNING]


def four_gemms(a, b, c, x, y):
    return a @ b, torch.addmm(c, a + 0, b, alpha=2, beta=0.5), x @ y, torch.baddbmm(c, x, y)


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


def test_one_graph_serves_every_m_without_tuning(tunings, launches, fastest):
    fastest(contest.FUSED)
    w, b = tensors((N, K), (N,))

    def function(x):
        return F.linear(x, w, b).relu()

    (x,) = tensors((2, 4, K))
    torch._dynamo.mark_dynamic(x, 1, min=2, max=16)
    compiled = torch.compile(function, backend=compile_graph)
    compiled(x)
    tuned, graphs = len(tunings), counters["stats"]["unique_graphs"]
    for rows in (2, 3, 7, 16):
        launches.clear()
        (x,) = tensors((2, rows, K))
        torch.testing.assert_close(compiled(x), function(x))
        assert [(problem.m, problem.epilogue) for problem in launches] == [(2 * rows, "relu(acc + row0)")]
    assert (len(tunings), counters["stats"]["unique_graphs"]) == (tuned, graphs)


def test_training_keeps_the_pre_activation_and_fuses_its_gradient(fastest, launches):
    fastest(contest.FUSED)

    def function(x, w, b, v):
        return F.linear(F.gelu(F.linear(x, w, b)), v)

    args = tensors((2, 3, K), (N, K), (N,), (K, N), requires_grad=True)
    forward, backward = check_gradients(function, *args)
    assert (forward.count(OURS), backward.count(OURS)) == (2, 4)
    assert '"gelu(acc + row0), acc + row0"' in forward and '"gelu_grad(acc, full0)"' in backward
    assert "gelu_grad(acc, full0)" in [problem.epilogue for problem in launches[-4:]]


def block(x, q, k, v, gate, up, down):
    mixed = torch.bmm(torch.bmm(F.linear(x, q), F.linear(x, k).mT), F.linear(x, v))
    return x + F.linear(F.silu(F.linear(mixed, gate)) * F.linear(mixed, up), down)


def block_operands():
    return [each / 2 for each in tensors((2, 3, K), (K, K), (K, K), (K, K), (N, K), (N, K), (K, N))]


def test_a_transformer_block_is_fused_where_that_wins(fastest, launches):
    races = fastest(contest.FUSED)
    code = check(block, *block_operands())
    assert code.count(OURS) == 5 and "cpp_fused" not in code
    assert [(p.parts, p.epilogue) for p in launches[-5:] if p.batch == 1] == [
        ((K, K, K), ""),
        ((), "silu(acc) * up"),
        ((), "acc + full0"),
    ]
    assert len(races) == 3 and all(set(times) == {contest.FUSED, contest.UNFUSED} for times in races)


def test_fusions_hold_where_two_sizes_are_dynamic(fastest, monkeypatch):
    fastest(contest.FUSED)
    monkeypatch.setattr(sites, "MOST_ROWS", 12)
    _, *weights = block_operands()
    for weight in weights:
        torch._dynamo.mark_static(weight)
    compiled = torch.compile(block, backend=compile_graph, dynamic=True)
    _, code = run_and_get_code(compiled, *tensors((2, 3, K)), *weights)
    assert code[-1].count(OURS) == 3
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in tensors((2, 3, K), (3, 2, K), (5, 7, K)):  # the last is past the tuned range
            torch.testing.assert_close(compiled(x, *weights), block(x, *weights), rtol=1e-3, atol=1e-3)


def test_a_fusion_that_loses_is_not_made_nor_raced_again(fastest):
    races = fastest(contest.UNFUSED)
    for _ in range(2):
        torch._dynamo.reset()
        code = check(block, *block_operands())
        assert code.count(OURS) == 8 and "cpp_fused" in code
    assert len(races) == 3


def test_a_one_row_gemm_is_raced_against_inductors_reduction(fastest, monkeypatch):
    races = fastest(contest.REDUCTION)
    is_reduction, gpu = passes._is_stock_reduction, device.REFERENCE["sm_90a"]  # Inductor does so only there
    monkeypatch.setattr(passes, "_is_stock_reduction", lambda node, _: is_reduction(node, gpu))
    args = tensors((1, K), (K, N), (2, M, K), (2, K, 1))
    code = check(lambda a, b, x, y: (a @ b, x @ y), *args, backend=compile_graph, mode="max-autotune")
    assert "extern_kernels." not in code.partition("def call(")[2]
    assert [set(times) for times in races] == [{contest.UNFUSED, contest.REDUCTION}]
    assert not config.coordinate_descent_tuning


class Template(select_algorithm.TritonTemplateCaller):
    """Stands in for one of Inductor's Triton templates, which need a GPU."""

    def __init__(self, like, description, run):
        ir.ChoiceCaller.__init__(self, "triton_mm_7", like.input_nodes, like.layout, description)
        self.output_node = lambda: select_algorithm.ExternKernelCaller.output_node(like)
        self.bmreq = SimpleNamespace(
            input_tensor_meta=TensorMeta.from_irnodes(like.input_nodes),
            output_tensor_meta=TensorMeta.from_irnodes(like.layout),
            make_run_fn=lambda a, b, out: lambda: run(a, b, out=out),
            module_cache_key=description,
            precompile=lambda: None,
        )


@pytest.mark.parametrize(
    ("winner", "called"),
    [
        ("planted none", OURS),
        ("triton_mm good", "extern_kernels.mm("),
        ("split halves", "extern_kernels.bmm("),
    ],
)
def test_inductors_templates_are_in_the_race(fastest, monkeypatch, winner, called):
    def halves(a, b):
        return torch.bmm(a.reshape(M, 2, K // 2).transpose(0, 1), b.reshape(2, K // 2, N)).sum(0)

    def with_templates(offered):
        like = offered[0]
        if like.name != "mm":
            return offered
        split = SubgraphTemplate("split").generate(
            "split", like.input_nodes, like.layout, make_fx(halves, select_decomp_table()), "halves"
        )
        return [like, Template(like, "good", torch.mm), Template(like, "broken", None), split]

    races, selector = fastest(winner), select_algorithm.get_algorithm_selector_cache()
    monkeypatch.setattr(selector, "preprocessing_fns", [with_templates, *selector.preprocessing_fns])
    monkeypatch.setattr(choices, "_leaves_room", lambda *_: True)
    assert called in check(torch.mm, *tensors((M, K), (K, N)))
    assert [set(times) for times in races] == [{"planted none", "triton_mm good", "split halves"}]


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
    assert tunings == [[autogemm.Problem(M, N, K, dtype="bf16")]]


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


def test_a_cpu_model_compiles_as_stock_with_one_line(caplog):
    assert OURS not in check(four_gemms, *tensors((M, K), (K, N), (N,), (2, M, K), (2, K, N)))
    assert warnings(caplog) == ["torch.compile runs without autogemm: no kernel family serves tensors on cpu"]


def test_cpp_wrapper_and_an_unknown_torch_get_stock_options(monkeypatch, caplog):
    assert autogemm.options(cpp_wrapper=True) == {"cpp_wrapper": True}
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert autogemm.options("reduce-overhead") == {"triton.cudagraphs": True}
    first, second = warnings(caplog)
    assert "cpp_wrapper" in first and "2.99.0" in second


@pytest.mark.parametrize("error", [ToolchainError("no nvcc"), ZeroDivisionError("a bug")])
def test_a_failure_of_ours_leaves_stock_code(planted, monkeypatch, caplog, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(api, "run", fail)
    assert OURS not in check(lambda a, b: (a @ b, a.T @ a), *tensors((M, K), (K, N)))
    (line,) = warnings(caplog)
    assert str(error) in line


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
        return done.stdout.strip(), "tuned 1 problems" in done.stderr

    assert run("first") == ("0", True)
    assert run("cleared") == ("1", True)
    assert len(list(store.everything())) == 1


def test_importing_autogemm_imports_no_torch_and_still_joins_inductor():
    script = (
        "import sys, autogemm; assert 'torch' not in sys.modules;"
        "from torch._inductor.select_algorithm import extern_kernels; extern_kernels.autogemm"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
