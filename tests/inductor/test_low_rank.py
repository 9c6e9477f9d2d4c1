"""A LoRA adapter's second product, as further steps of its base layer's GEMM."""

import copy

import peft
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from compiling import calls_in, run_and_get_code, tensors
from fusing import fuse_all, fused

from autogemm import Problem
from autogemm.errors import InputError
from autogemm.inductor.backend import compile_graph
from autogemm.inductor.select import contest
from autogemm.inductor.values import Lazy
from autogemm.runtime import fallback
from autogemm.tuning import awaited, cost, samples
from autogemm.tuning.verify import Verifier

pytest_plugins = ["compile_fixtures"]

RANK = 2
X, WEIGHT, BIAS, DOWN, UP, OTHER = tensors((2, 3, 8), (12, 8), (12,), (RANK, 8), (12, RANK), (2, 3, 12))


def found(combine):
    """The ranks and the epilogues of the fusions, for a function of a layer's two products."""

    def function(x, weight, bias, down, up, other):
        return combine(F.linear(x, weight, bias), F.linear(F.linear(x, down), up), other)

    problems = [fusion.call.problem for fusion in fuse_all(function, X, WEIGHT, BIAS, DOWN, UP, OTHER)]
    return [(problem.low_rank, problem.epilogue) for problem in problems if problem.low_rank]


@pytest.mark.parametrize(
    ("combine", "epilogue"),
    [
        (lambda y, z, _: y + z, "acc + row0"),
        (lambda y, z, _: -0.25 * z + y, "acc + row0"),
        (lambda y, z, other: other + z * 2 + y, "acc + row0 + full1"),
        (lambda y, z, other: F.silu(y + z * 2) * other, "silu(acc + row0) * full1"),
        (lambda y, z, _: (F.gelu(total := y + z), total), "gelu(acc + row0), acc + row0"),
    ],
)
def test_a_sum_of_both_products_is_one_gemm(combine, epilogue):
    assert found(combine) == [(RANK, epilogue)]


@pytest.mark.parametrize(
    "combine",
    [
        lambda y, z, _: y * z,
        lambda y, z, _: y.relu() + z,
        lambda y, z, _: y * 2 + z,
        lambda y, z, other: y + z * other,
        lambda y, z, _: y + z + z,
        lambda y, z, _: (y + z, z),
        lambda y, z, _: (y + z, y),
        lambda y, z, _: (y + z) * y,
        lambda y, z, _: y + z.tanh() + z,
    ],
)
def test_any_other_use_of_either_keeps_them_apart(combine):
    assert found(combine) == []


@pytest.mark.parametrize(("scale", "scaled"), [(1, []), (8, ["factor1"]), (0.01, ["factor0"])])
def test_a_scale_enlarges_the_weight_or_shrinks_the_rows(scale, scaled):
    def function(x, weight, rows, up):
        return F.linear(x, weight) + F.linear(rows, up) * scale

    (fusion,) = fuse_all(function, X, WEIGHT, X[..., :RANK].contiguous(), UP)
    assert [name for name, x in fusion.site.values.items() if isinstance(x, Lazy)] == scaled


@pytest.mark.parametrize(
    ("dtype", "scale", "is_fused"),
    [
        (torch.bfloat16, lambda given, _: given, True),
        (torch.float16, lambda given, _: given, False),
        (torch.float32, lambda _, base: base.mean(), False),
    ],
)
def test_a_scale_that_is_a_tensor_goes_into_the_weight(dtype, scale, is_fused):
    def function(x, weight, rows, up, given):
        return (base := F.linear(x, weight)) + F.linear(rows, up) * scale(given, base)

    given = (x.to(dtype) / 4 for x in (X, WEIGHT, X[..., :RANK], UP))
    fusions = fuse_all(function, *given, torch.tensor(1.5, dtype=torch.float64))
    assert any(fusion.call.problem.low_rank for fusion in fusions) == is_fused


@pytest.mark.parametrize("adapted", [(0, 1, 2), (0, 2), (1,)])
@pytest.mark.parametrize("adapter_first", [False, True])
def test_each_layer_of_a_sum_of_gradients_takes_its_own_adapter(adapted, adapter_first):
    def function(*given):
        terms = []
        for layer in range(3):
            grad, weight, rows, down = given[4 * layer : 4 * layer + 4]
            pairs = [(grad, weight), (rows, down)][: 1 + (layer in adapted)]
            terms += [a @ b for a, b in (pairs[::-1] if adapter_first else pairs)]
        return sum(terms[1:], terms[0])

    given = tensors(*[(2, 3, 12), (12, 8), (2, 3, RANK), (RANK, 8)] * 3)
    module, fusions = fused(function, *given)
    torch.testing.assert_close(module(*given), function(*given), rtol=1e-4, atol=1e-4)
    assert sum(fusion.call.problem.low_rank == RANK for fusion in fusions) == len(adapted)


@pytest.mark.parametrize("epilogue", ["", "bias,gelu", "s0 * acc + s1 * full0", "exp(acc / 8) * col0, acc"])
def test_torch_adds_the_product_too_in_one_go_or_by_rows(epilogue, monkeypatch):
    monkeypatch.setattr(fallback, "_WIDENED_AT_ONCE", 100)
    problem = Problem(33, 24, 40, low_rank=8, epilogue=epilogue)
    operands = samples.sample(problem, torch.device("cpu"))
    assert Verifier(problem, operands).torch_fault(fallback.run(operands)) is None


@pytest.mark.parametrize(
    "keywords",
    [
        {"low_rank": -1},
        {"low_rank": 257},
        {"layout": "crr"},
        {"batch": 2},
        {"parts": (32, 32)},
        {"op": "gated_linear"},
        {"op": "grouped_mm"},
        {"weights": "int4"},
        {"norm": "rms"},
        {"dtype": "int8"},
    ],
    ids=str,
)
def test_a_problem_that_no_layer_poses_is_refused(keywords):
    with pytest.raises(InputError, match="low_rank"):
        Problem(8, 64, 128, **{"low_rank": 8} | keywords)


@pytest.mark.usefixtures("fresh_compiler", "planted", "interpreted")
@pytest.mark.parametrize(("effort", "dynamic"), [("quick", None), ("quick", True), (None, None)])
def test_pefts_model_trains_on_it_where_tuning_is_asked_for(effort, dynamic, fastest, launches, monkeypatch):
    if effort:
        monkeypatch.setenv("AUTOGEMM_EFFORT", effort)
    monkeypatch.setattr(cost, "_FEW_ROWS", 4)
    monkeypatch.setattr(awaited, "tune_missing", lambda *_, **__: True)  # the interpreter always wins
    fastest(contest.FUSED)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    mlp = tiny_models.build(num_hidden_layers=1, head_dim=8, **sizes).model.layers[0].mlp
    adapters = peft.LoraConfig(r=RANK, target_modules=r"\w+_proj", init_lora_weights=False)
    stock = peft.inject_adapter_in_model(adapters, mlp)
    model = torch.compile(copy.deepcopy(stock), backend=compile_graph, dynamic=dynamic)

    def step(model, length):
        (x,) = tensors((2, length, 16), requires_grad=True)
        torch._dynamo.mark_dynamic(x, 1)
        trained = [x, *(each for each in model.parameters() if each.requires_grad)]
        return (y := model(x)), torch.autograd.grad(y.square().sum(), trained)

    result, code = run_and_get_code(step, model, 5)
    torch.testing.assert_close(result, step(stock, 5), rtol=1e-4, atol=1e-4)
    counts = [sum("low_rank" in call for call in calls_in(each)) for each in code]
    assert counts == [3 * bool(effort)] * 2
    launches.clear()
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (5, 7, 40):
            torch.testing.assert_close(step(model, length), step(stock, length), rtol=1e-4, atol=1e-3)
    assert sum(problem.m == 10 and problem.low_rank == RANK for problem in launches) == 6 * bool(effort)
