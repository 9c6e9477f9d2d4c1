"""`torch.ops.autogemm`, and models that hold them through torch.export and AOTInductor."""

import shutil

import pytest
import torch
from children import output_of, start
from closeness import error
from command_line import run
from shipping import NO_PROCESSES, crown, serving_settings
from tiny_models import build, tokens
from torch import nn

import autogemm
from autogemm import ops
from autogemm.cache import store
from autogemm.device import CPU
from autogemm.integrations.autoload import SCHEMAS

OPS = torch.ops.autogemm
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def calls(requires_grad):
    """For each operator, its arguments and keywords, and the same call of its function."""
    torch.manual_seed(0)

    def new(*shape):
        return torch.randn(shape, requires_grad=requires_grad)

    x, w, bias, offs = new(2, 3, 16), new(32, 16), new(32), torch.tensor([2, 2, 6], dtype=torch.int32)
    a8, b8, one = torch.randn(6, 16).to(FP8), torch.randn(3, 32, 16).to(FP8).mT, torch.ones(())
    routing = torch.tensor([[0, 2], [1, 0], [2, 1]]), new(3, 2)
    square, residual, each = new(16, 16), new(2, 3, 32), new(3, 32)
    plain = [
        ("matmul", (x, new(16, 32)), {}),
        ("matmul", (square, square), {}),
        ("matmul", (new(16), new(4, 16, 8)), {}),
        ("matmul", (torch.ones(4, 16, dtype=torch.int8), torch.ones(16, 8, dtype=torch.int8)), {}),
        ("addmm", (bias, new(6, 16), new(16, 32)), {"alpha": 2.0, "beta": 0.5}),
        ("linear", (x, w), {}),
        ("linear", (x, w, bias), {}),
        ("gated_linear", (x, w, new(32, 16)), {"activation": "gelu"}),
        ("scaled_mm", (a8, b8[0], one, one), {"out_dtype": torch.float32}),
        ("scaled_mm", (a8, b8[0], torch.rand(6, 1), torch.rand(1, 32)), {}),
        ("grouped_mm", (new(6, 16), new(3, 16, 32), offs), {}),
        ("scaled_grouped_mm", (a8, b8, torch.rand(6), torch.rand(3, 32), offs), {}),
        ("experts", (new(3, 16), new(3, 32, 16), new(3, 16, 16), *routing), {"activation": "gpt_oss"}),
        ("linear_cross_entropy", (x, w, torch.tensor([[3, -100, 0], [31, 7, 7]]), bias), {"softcap": 5.0}),
    ]
    by_keyword = [
        ("linear", (x, w, bias), {"activation": "gelu", "residual": residual}),
        ("grouped_mm", (new(6, 16), new(3, 16, 32), offs), {"bias": each}),
        ("experts", (new(3, 16), new(3, 32, 16), new(3, 16, 16), *routing), {"gate_up_bias": each}),
    ]
    return plain + by_keyword


CASES = [pytest.param(index, id=call[0]) for index, call in enumerate(calls(False))]


def test_every_tensor_function_is_an_operator_with_a_case():
    functions = set(ops.__all__) - {"PackedTensor", "QuantizedWeight", "quantize"}
    assert functions == set(SCHEMAS) - {"gemm"} == {name for name, *_ in calls(False)}


@pytest.fixture(params=["torch", "kernels"])
def route(request, monkeypatch):
    """With a family for the CPU, calls take the path that they take on a GPU."""
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    if request.param == "kernels":
        request.getfixturevalue("planted")


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("index", CASES)
def test_opcheck(index, requires_grad, route):
    name, args, keywords = calls(requires_grad)[index]
    checks = ["test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if args[0].dtype == FP8:  # the check of the schema compares its inputs, which torch cannot do in fp8
        checks.remove("test_schema")
    results = torch.library.opcheck(getattr(OPS, name).default, args, keywords, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("index", CASES)
def test_an_operator_gives_its_functions_values_and_gradients(index, is_autocast, route):
    name, args, keywords = calls(True)[index]
    leaves = [x for x in (*args, *keywords.values()) if getattr(x, "requires_grad", False)]

    def step(function):
        with torch.autocast("cpu", enabled=is_autocast and "grouped" not in name and "scaled" not in name):
            y = function(*args, **keywords)
        return y, leaves and torch.autograd.grad(y.square().sum(), leaves)

    (ours, of_ours), (theirs, of_theirs) = step(getattr(OPS, name)), step(getattr(autogemm, name))
    assert ours.dtype == theirs.dtype
    for actual, expected in zip((ours, *of_ours), (theirs, *of_theirs), strict=True):
        assert error(actual.detach(), expected.detach()) < (0.02 if is_autocast else 1e-5)


@pytest.mark.parametrize("index", CASES)
def test_dynamo_traces_each_function_whole(index):
    name, args, keywords = calls(False)[index]
    function = getattr(autogemm, name)
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*args, **keywords), function(*args, **keywords))


def test_the_operator_of_quantized_weights_passes_opcheck():
    weight = autogemm.quantize(torch.randn(64, 128), "int4")
    tensors = [torch.randn(3, 128, dtype=BF16), *weight.packed.encoded.tensors]
    results = torch.library.opcheck(OPS.gemm.default, (tensors, '{"how": ["int4", 128, false]}'))
    assert set(results.values()) == {"SUCCESS"}


def test_a_second_derivative(route):
    x, w = (torch.randn(3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradgradcheck(lambda x, w: OPS.linear(x, w, None, "gelu"), (x, w))


def test_bad_input_gets_the_functions_error():
    for device in ("cpu", "meta"):
        with pytest.raises(autogemm.AutogemmError, match="x is 2×3 and weight is 4×5"):
            OPS.linear(torch.ones(2, 3, device=device), torch.ones(4, 5, device=device))


def operators_in(program):
    return [node.target._opname for node in program.graph.nodes if str(node.target).startswith("autogemm.")]


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize(
    ("kind", "weights", "expected"),
    [
        ("llama", None, ["linear"] * 4 + ["gated_linear", "linear", "linear"]),
        ("llama", "int4", ["gemm"] * 7 + ["linear"]),
        ("mixtral", None, ["linear"] * 4 + ["gemm", "gemm", "linear"]),
    ],
)
def test_an_accelerated_model_is_exported_with_our_operators(kind, weights, expected, is_strict, tmp_path):
    model = build(kind, BF16, num_hidden_layers=1, num_experts_per_tok=4, use_cache=False).requires_grad_(
        False
    )
    autogemm.accelerate(model, weights=weights)
    dynamic = [{1: torch.export.Dim("length", min=2, max=64)}]
    program = torch.export.export(model, (tokens(),), dynamic_shapes=dynamic, strict=is_strict)
    torch.export.save(program.run_decompositions({}), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    assert operators_in(program) == expected
    assert error(program.module()(tokens(length=5)).logits, model(tokens(length=5)).logits) < 0.02


class Block(nn.Module):
    """Operators with each sort of argument."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Parameter(torch.randn(128, 128) / 8) for _ in range(3))
        self.bias = nn.Parameter(torch.randn(128))
        self.packed = autogemm.quantize(torch.randn(64, 128) / 8, "int8")

    def forward(self, x):
        hidden = OPS.gated_linear(x, self.gate, self.up)
        y = OPS.linear(hidden, self.down, self.bias, "relu", x)
        y = OPS.addmm(y, y, self.up, alpha=0.5)
        return y, autogemm.linear(x.to(BF16), self.packed)


# Headers that are used once do not repay precompiling, and no vector instruction needs a trial build.
QUICK_BUILD = {
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "cpp.vec_isa_ok": False,
}
SERVE = """
x, *expected = torch.load(sys.argv[2])
model = torch._inductor.aoti_load_package(sys.argv[1])
torch.testing.assert_close(list(model(x)), expected, rtol=1e-3, atol=1e-3)
print(*(entry.runs.split()[0] for entry in autogemm.summary()))
"""


def test_a_package_runs_our_kernels_from_a_bundle_with_no_compiler(planted, empty_cache, tmp_path):
    model, x = Block(), torch.randn(6, 128)
    with torch.no_grad():
        torch.save([x, *model(x)], tmp_path / "expected.pt")
    for _, result in store.everything():
        if (problem := result.problem).dtype == "fp32" and result.span.exact:
            crown(CPU.model, problem, "planted")
    assert run("export", tmp_path / "tuned.zip").status == 0
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows", min=2)}])
    package = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "model.pt2"), inductor_configs=QUICK_BUILD
    )
    shutil.unpack_archive(tmp_path / "tuned.zip", tmp_path / "served")
    settings = serving_settings(str(tmp_path / "served"), "frozen", str(tmp_path / "nowhere"))
    served = start(NO_PROCESSES + SERVE, package, tmp_path / "expected.pt", **settings)
    assert output_of(served) == "planted planted planted torch"
