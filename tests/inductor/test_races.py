"""Fusions, reductions and Inductor's templates are raced, and the winner is in the code."""

import copy
import inspect
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from compiling import OURS, K, M, N, calls_in, check, check_gradients, run_and_get_code, tensors
from torch._inductor import config, ir, select_algorithm
from torch._inductor.autotune_process import TensorMeta
from torch._inductor.codegen.subgraph import SubgraphTemplate
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

import autogemm
from autogemm import device
from autogemm.inductor import passes
from autogemm.inductor.backend import Pass, compile_graph
from autogemm.inductor.select import choices, contest

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler", "fixed_times")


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
    monkeypatch.setenv("AUTOGEMM_MAX_M", "12")
    _, *weights = block_operands()
    for weight in weights:
        torch._dynamo.mark_static(weight)
    compiled = torch.compile(block, backend=compile_graph, dynamic=True)
    _, code = run_and_get_code(compiled, *tensors((2, 3, K)), *weights)
    assert code[-1].count(OURS) == 3
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in tensors((2, 3, K), (3, 2, K), (5, 7, K)):  # the last is past the tuned range
            torch.testing.assert_close(compiled(x, *weights), block(x, *weights), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("first", ["given", "computed", "written", "odd"])
def test_one_launch_joins_the_biases_of_all_layers(first, fastest, launches):
    def function(x, *layers):
        if first == "written":
            layers[0][0][1].add_(1)
        for number, layer in enumerate(layers):
            is_computed = first == "computed" and not number
            x = torch.cat(
                [F.linear(x, w, b.sin() if is_computed else b).cumsum(1)[:, -4:] for w, b in layer], 1
            )
        return x / 99

    fastest(contest.FUSED)
    widths = (5 if first == "odd" else 8, 8), (12, 4), (8, 8)
    layers = [[(torch.randn(n, K), torch.randn(n)) for n in pair] for pair in widths]
    x, compiled = torch.randn(M, K), torch.compile(function, backend=compile_graph)
    _, code = run_and_get_code(compiled, x, *layers)
    (joined,) = re.findall(r"aten.cat.default\(\[(.*)\]", code[-1])
    assert joined.count("arg") == (6 if first == "given" else 4)

    layers[2][1][1].add_(3)
    expected = function(x, *copy.deepcopy(layers))
    launches.clear()
    torch.testing.assert_close(compiled(x, *layers), expected, rtol=1e-4, atol=1e-4)
    assert [len(problem.parts) for problem in launches] == [2] * 3


def test_a_fusion_that_loses_is_not_made_nor_raced_again(fastest):
    races = fastest(contest.UNFUSED)
    for _ in range(2):
        torch._dynamo.reset()
        code = check(block, *block_operands())
        assert len(calls_in(code)) == 8 and "cpp_fused" in code
    assert len(races) == 5  # two of them first met the GEMMs alone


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
    options = autogemm.options(max_autotune_gemm=True, max_autotune_gemm_backends="ATEN,TRITON")
    assert called in check(torch.mm, *tensors((M, K), (K, N)), options=options)
    assert [set(times) for times in races] == [{"planted none", "triton_mm good", "split halves"}]


def test_we_know_how_this_torch_names_the_inputs_of_a_prologue():
    names = inspect.signature(select_algorithm.TritonTemplateCaller).parameters
    assert {name for name in names if "allowed" in name} in (
        {choices._PROLOGUES[0]},
        {*choices._PROLOGUES[1:]},
    )


def test_coordinate_descent_that_is_turned_on_after_our_options_stays_on():
    with config.patch(coordinate_descent_tuning=True):
        Pass((), descends=False)(torch.fx.Graph())
        assert config.coordinate_descent_tuning
