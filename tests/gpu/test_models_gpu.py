"""Other libraries' models on our kernels. Sizes repeat, since each distinct problem takes seconds to tune."""

import copy
import os
from dataclasses import replace

import pytest
import torch
from closeness import error
from command_line import python, run
from shipping import NO_PROCESSES, crown, serving_settings
from tiny_models import build, dequantize_into, gradients, logits, tokens
from torch import nn
from torch._dynamo.utils import counters
from torch.utils import cpp_extension

import autogemm
from autogemm import Problem, device
from autogemm.compiler import nvcc
from autogemm.tuning import shortlist

pytestmark = pytest.mark.gpu

DEVICE, BF16, ROUNDING = "cuda", torch.bfloat16, 0.03
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "vocab_size": 256,
    "head_dim": 64,
    "num_hidden_layers": 1,
}


@pytest.fixture(autouse=True)
def few_candidates(monkeypatch):
    monkeypatch.setenv("AUTOGEMM_FAMILIES", "hopper" if device.gpus()[0].arch == "sm_90a" else "triton")
    monkeypatch.setitem(shortlist.PRESETS, "quick", replace(shortlist.PRESETS["quick"], fast_kernels=2))
    torch._dynamo.reset()


SERVE = """
x, expected = torch.load(sys.argv[2])
torch.testing.assert_close(torch._inductor.aoti_load_package(sys.argv[1])(x), expected)
print(*sorted(entry.runs.split()[0] for entry in autogemm.summary()))
"""


def test_a_package_runs_our_kernels_in_a_fresh_process_with_no_nvcc(empty_cache, tmp_path, monkeypatch):
    if not cpp_extension.CUDA_HOME:  # AOTInductor needs CUDA's headers
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(nvcc.find().path.parent.parent))
    model = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Linear(256, 256, bias=False)).to(DEVICE, BF16)
    autogemm.accelerate(model[0], weights="int4")
    autogemm.accelerate(model)
    x, family = torch.randn(16, 256, device=DEVICE, dtype=BF16), os.environ["AUTOGEMM_FAMILIES"]
    problems = [Problem(16, 256, 256), Problem(16, 256, 256, weights="int4")]
    for result in autogemm.tune(problems, effort="quick"):
        crown(device.gpus()[0].model, result.problem, family)
    with torch.no_grad():
        torch.save((x, model(x)), tmp_path / "expected.pt")
    assert run("export", tmp_path / "tuned.zip").status == 0
    program = torch.export.export(model, (x,))
    package = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "model.pt2"), inductor_configs={"cpp.vec_isa_ok": False}
    )
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(tmp_path / "served"))
    assert run("import", tmp_path / "tuned.zip").status == 0
    settings = serving_settings(tmp_path / "served", "strict", tmp_path / "nowhere")
    served = python("-c", NO_PROCESSES + SERVE, package, tmp_path / "expected.pt", **settings)
    assert (served.status, served.out.split()) == (0, [family] * 2), served.err


@pytest.mark.parametrize("weights", [None, "int4"])
def test_accelerate(weights, torch_never_wins, launches):
    model = build("llama", BF16, DEVICE, **SIZES)
    twin = copy.deepcopy(model)
    autogemm.accelerate(model, weights=weights)
    assert error(logits(model), logits(dequantize_into(twin, model))) < ROUNDING
    assert [problem.op for problem in launches] == ["matmul"] * 4 + ["gated_linear"] + ["matmul"] * 2
    assert sum(bool(problem.signature.b.packing) for problem in launches) == (6 if weights else 0)


def test_a_backward_pass_unpacks_its_weight_in_a_kernel(torch_never_wins, launches):
    weight = autogemm.quantize(torch.randn(2048, 1024, dtype=BF16, device=DEVICE), "int4")
    x = torch.randn(128, 1024, dtype=BF16, device=DEVICE, requires_grad=True)
    for _ in range(2):
        (grad,) = torch.autograd.grad(y := autogemm.linear(x, weight), x, y.detach())
        assert autogemm.wait() and error(grad, y.double() @ weight.dequantize().double()) < ROUNDING
    assert any(problem.op == "grouped_mm" and problem.weights for problem in launches)


@pytest.mark.parametrize("format", ["int8", "e4m3", "int4_affine"])
def test_torchaos_layers_accelerated_under_the_backend_and_cuda_graphs(format, torch_never_wins, launches):
    from torchao import quantization as ao

    config = {
        "int8": ao.Int8WeightOnlyConfig(version=2),
        "e4m3": ao.Float8WeightOnlyConfig(),
        "int4_affine": ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"),
    }[format]
    config.set_inductor_config = False
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(2))).to(DEVICE, BF16)
    ao.quantize_(model, config)
    theirs = copy.deepcopy(model)
    autogemm.accelerate(model)
    compiled = torch.compile(model, backend="autogemm", mode="reduce-overhead", fullgraph=True)
    counters.clear()
    with torch.no_grad(), torch._inductor.config.patch(fx_graph_cache=False):
        for _ in range(4):  # a warm-up, a capture and two replays
            before = len(launches)
            x = torch.randn(16, 1024, device=DEVICE, dtype=BF16)
            assert error(compiled(x), theirs(x)) < ROUNDING
    assert {problem.weights for problem in launches} == {format}
    assert len(launches) == before
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_transformers_experts(kind, torch_never_wins, launches):
    theirs = build(kind, BF16, DEVICE, **SIZES)
    ours = copy.deepcopy(theirs)
    theirs.set_experts_implementation("eager")
    ours.set_experts_implementation("autogemm")
    assert error(logits(ours), logits(theirs)) < ROUNDING
    assert [problem.op for problem in launches] == ["grouped_mm"] * 2
    if kind == "mixtral":
        actual, expected = gradients(ours), gradients(theirs)
        assert max(error(actual[name], expected[name]) for name in expected) < 2 * ROUNDING
        assert any(problem.signature.along_k for problem in launches)


def test_generate_decodes_with_our_experts(torch_never_wins, launches):
    """A prompt of one token, so that every step has the size of the other tests."""
    model, prompt = build("mixtral", BF16, DEVICE, **SIZES), tokens(DEVICE, 16, 1)
    model.set_experts_implementation("autogemm")
    assert model.generate(prompt, max_new_tokens=3).shape == (16, 4)
    assert len(launches) == 3 * 2
