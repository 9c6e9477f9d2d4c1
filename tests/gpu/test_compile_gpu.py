"""torch.compile on a GPU. A failure of ours falls back to stock code, so each test also reads the log."""

import logging
from dataclasses import replace

import pytest
import tiny_models
import torch
import torch.nn.functional as F
from compiling import run_and_get_code
from torch._inductor import config, select_algorithm
from training import llama, losses

import autogemm
from autogemm import log
from autogemm.inductor.select import choices, contest, race
from autogemm.tuning import shortlist

pytestmark = pytest.mark.gpu

OURS = "extern_kernels.autogemm("


@pytest.fixture(autouse=True)
def no_fallback(caplog, monkeypatch, request):
    """Inductor's templates take seconds to build, so only the tests of them have them."""
    monkeypatch.setenv("AUTOGEMM_FAMILIES", "hopper,triton")
    monkeypatch.setitem(shortlist.PRESETS, "quick", replace(shortlist.PRESETS["quick"], fast_kernels=3))
    caplog.set_level(logging.DEBUG, "autogemm")
    torch._dynamo.reset()
    log.warn_once.cache_clear()
    with (
        config.patch(fx_graph_cache=False, max_autotune_gemm_backends="ATEN"),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
    records = [record for record in caplog.get_records("call") if record.name == "autogemm"]
    warnings = [record.getMessage() for record in records if record.levelno >= logging.WARNING]
    excused = "cannot lower a GEMM under max-autotune" if "odd_operands" in request.fixturenames else ()
    assert [line for line in warnings if not line.startswith(excused)] == []


@pytest.fixture(params=[None, "max-autotune-no-cudagraphs"])
def odd_operands(request):
    """Options for operands on which some torch's max-autotune lowering fails, with Inductor's templates."""
    return {"mode": request.param, "max_autotune_gemm_backends": "ATEN,TRITON"}


@pytest.fixture
def fastest(monkeypatch, shared_cache):
    """Sets how the winner's name starts. The races really run, and their true times are printed."""
    measure, races = race.measure, []

    def forget():
        for stored in shared_cache.glob("races/*/*.json"):
            stored.unlink()

    def rig(name):
        def rigged(*args):
            races.append(measure(*args))
            print(races[-1])
            return {each: 1.0 if each.startswith(name) else 100.0 for each in races[-1]}

        monkeypatch.setattr(race, "measure", rigged)
        return races

    forget()
    yield rig
    forget()


def randn(*shape, scale=1.0, dtype=torch.bfloat16):
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def weight(rows, columns, **more):
    return randn(rows, columns, scale=columns**-0.5, **more)


def assert_near(found, wanted):
    for x, y in zip(*(each if isinstance(each, tuple) else (each,) for each in (found, wanted)), strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        assert (x.float() - y.float()).norm() <= 0.015 * y.float().norm()


def check(function, *args, mode=None, **options):
    compiled = torch.compile(function, options=autogemm.options(mode, **options))
    result, code = run_and_get_code(compiled, *args)
    assert_near(result, function(*args))
    return compiled, "".join(code)


def block(x, q, k, v, gate, up):
    heads = (F.linear(x, w).view(len(x), -1, 8, 128).transpose(1, 2) for w in (q, k, v))
    mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    return F.silu(F.linear(mixed, gate)) * F.linear(mixed, up)


def block_operands(batch, length):
    return randn(batch, length, 1024), *(weight(1024, 1024) for _ in range(5))


def test_a_block_is_fused_and_replays_as_a_cuda_graph(fastest):
    fastest(contest.FUSED)
    args = block_operands(4, 4)
    state = torch.cuda.get_rng_state()
    compiled, code = check(block, *args, mode="reduce-overhead")
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert '"parts": [1024, 1024, 1024]' in code and "silu(acc) * up" in code
    for _ in range(4):
        args[0].normal_()
        assert_near(compiled(*args), block(*args))


@torch.no_grad()
def test_layers_share_their_look_ups_and_the_launch_that_joins_their_biases(fastest, launches):
    def attend(x, *layers):
        for layer in layers:
            q, k, v = (F.linear(x, *each) for each in layer)
            x = F.layer_norm(q.softmax(1) + k.roll(1, 1) + v.flip(1), (1024,))
        return x

    fastest(contest.FUSED)
    layers, x = [[(weight(1024, 1024), randn(1024)) for _ in range(3)] for _ in range(3)], randn(40, 1024)
    torch._dynamo.mark_dynamic(x, 0)
    compiled, code = check(attend, x, *layers)
    assert "aten.cat.default([" in code and "repeats=" in code
    launches.clear()
    for m in (39, 38, 37):
        assert_near(compiled(x := randn(m, 1024), *layers), attend(x, *layers))
    assert [problem.m for problem in launches] == [39] * 3 + [38] * 3 + [37] * 3


def test_adapters_run_in_their_base_layers_loops_in_both_passes(fastest, launches, monkeypatch):
    def adapted(x, base, down, up):
        return (F.linear(x, base) + F.linear(F.linear(x, down), up) * 2).softmax(-1)

    def step(function, length):
        torch.manual_seed(0)
        torch._dynamo.mark_dynamic(x := randn(2, length, 1024).requires_grad_(), 1)
        y = function(x, *weights)
        return y, *torch.autograd.grad(y, (x, *weights[1:]), torch.randn_like(y))

    monkeypatch.setenv("AUTOGEMM_EFFORT", "quick")
    monkeypatch.setattr("autogemm.tuning.cost._FEW_ROWS", 128)  # which the other tests' sizes never pass
    fastest(contest.FUSED)
    torch.manual_seed(1)  # with the seed of x, they would repeat its rows and saturate the softmax
    weights = weight(768, 1024), weight(16, 1024).requires_grad_(), weight(768, 16).requires_grad_()
    compiled = torch.compile(adapted, options=autogemm.options())
    for length in (300, 301, 77):
        for found, wanted in zip(step(compiled, length), step(adapted, length), strict=True):
            assert (found.float() - wanted.float()).norm() <= 0.03 * wanted.float().norm()
    assert {problem.layout for problem in launches if problem.low_rank == 16} == {"rcr", "rrr"}


@pytest.mark.parametrize(
    ("kind", "trains", "sorts"),
    [
        ("qwen3", False, {"heads", "sums"}),
        ("llama", True, {"heads", "sums", "more outputs"}),
        ("gpt2", True, {"sums"}),
    ],
)
def test_extended_fusions_are_as_close_to_fp32_as_stock(kind, trains, sorts, fastest, launches, monkeypatch):
    def step(model):
        with torch.set_grad_enabled(trains):
            logits = model(tiny_models.tokens("cuda", length=150), use_cache=False).logits.float()
        gradients = torch.autograd.grad(logits.square().mean(), [*model.parameters()]) if trains else ()
        return logits, torch.cat([logits.flatten(), *(x.float().flatten() for x in gradients)][trains:])

    monkeypatch.setenv("AUTOGEMM_EFFORT", "quick")
    monkeypatch.setattr("autogemm.tuning.cost._FEW_ROWS", 128)
    fastest(contest.FUSED)
    model = tiny_models.build(kind, torch.bfloat16, "cuda")
    # On a busy card, Inductor may pad a GEMM's rows, and so hide what follows it.
    options = autogemm.options() | {"shape_padding": False}
    ours, stock, exact = (
        step(torch.compile(model, options=options)),
        step(model),
        step(model.float()),
    )
    for found, usual, wanted in zip(ours, stock, exact, strict=True):
        assert (found - wanted).norm() <= 1.1 * (usual - wanted).norm()
    assert sorts <= {word for problem in launches for word in problem.signature.features}


def test_a_one_row_gemm_is_raced_against_inductors_reduction(fastest):
    races = fastest(contest.REDUCTION)
    _, code = check(F.linear, randn(1, 1024), weight(1024, 1024), mode="max-autotune-no-cudagraphs")
    assert [set(times) for times in races] == [{contest.UNFUSED, contest.REDUCTION}]
    assert OURS not in code and "'coordinate_descent_tuning': True" in code


@pytest.mark.parametrize(
    ("shape", "winner"), [((16, 1024, 1024), "triton_mm"), ((32, 32, 8192), "decompose_k")]
)
def test_inductors_templates_race_only_under_max_autotune(
    fastest, torch_never_wins, monkeypatch, shape, winner
):
    races, (m, n, k) = fastest(winner), shape
    monkeypatch.setattr(choices, "_leaves_room", lambda *_: True)
    options = {"max_autotune_gemm_backends": "ATEN,TRITON"}
    assert OURS in check(F.linear, randn(m, k), weight(n, k), **options)[1] and not races
    torch._dynamo.reset()
    _, code = check(F.linear, randn(m, k), weight(n, k), max_autotune_gemm=True, **options)
    assert any(name.startswith(winner) for name in races[0]), races
    assert OURS not in code


def test_a_training_step_under_autocast(fastest, torch_never_wins):
    fastest(contest.FUSED)

    def forward(x, w, b, v):
        with torch.autocast("cuda", torch.bfloat16):
            return F.linear(F.gelu(F.linear(x, w, b)), v)

    def step(function):
        y = function(*args)
        return (y, *torch.autograd.grad(y, args, gradient))

    fp32 = {"dtype": torch.float32}
    args = (
        randn(4, 512, 512, **fp32),
        weight(2048, 512, **fp32),
        randn(2048, **fp32),
        weight(512, 2048, **fp32),
    )
    args, gradient = [each.requires_grad_() for each in args], randn(4, 512, 512)
    result, code = run_and_get_code(step, torch.compile(forward, options=autogemm.options()))
    assert_near(result, step(forward))
    assert "gelu(acc + row0), acc + row0" in "".join(code) and "gelu_grad(acc, full0)" in "".join(code)


def test_a_small_llama_follows_stocks_losses(fastest, torch_never_wins, launches, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_EFFORT", "quick")
    fastest(contest.FUSED)
    exact, stock, ours = (llama(256, 2, "cuda") for _ in range(3))
    stock.compile()
    autogemm.fuse_loss(ours)
    ours.compile(backend="autogemm")
    exact, stock, ours = (losses(x, 16, 256, 3e-4, is_mixed=x is not exact) for x in (exact, stock, ours))
    print(exact, stock, ours, sep="\n")
    assert exact[-1] < exact[0] - 1 and any("silu_grad" in problem.epilogue for problem in launches)
    assert (ours - exact).abs().max() < 2 * (stock - exact).abs().max() + 0.005


def test_one_graph_serves_every_m_and_a_capture_gets_a_kernel_for_its_own(torch_never_wins, launches):
    x, w = randn(16, 1024), weight(1024, 1024)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=128)
    compiled, _ = check(F.linear, x, w)
    for rows in (2, 9, 128):
        x, graph = randn(rows, 1024), torch.cuda.CUDAGraph()
        with torch.compiler.set_stance("fail_on_recompile"), torch.cuda.graph(graph):
            y = compiled(x, w)
        x.normal_()
        graph.replay()
        assert_near(y, F.linear(x, w))
        assert launches[-1].m == rows


def tuned(caplog, problem):
    """Whether the log says what won for a problem."""
    return any(f", {problem}" in message for message in caplog.messages)


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_scaled_mm(caplog, scaling):
    if torch.cuda.get_device_capability() != (9, 0) and scaling == "block":
        pytest.skip("torch has block scales only on Hopper")
    a, b = randn(16, 1024, dtype=torch.float8_e4m3fn), randn(1024, 1024, dtype=torch.float8_e4m3fn).T
    shapes = {"tensor": [(), ()], "row": [(16, 1), (1, 1024)], "block": [(8, 16), (8, 8)]}[scaling]
    scales = [torch.rand(shape, device="cuda") + 0.5 for shape in shapes]
    scales = [scale.T for scale in scales] if scaling == "block" else scales
    check(lambda *args: torch._scaled_mm(*args, out_dtype=torch.bfloat16), a, b, *scales)
    assert tuned(caplog, f"16x1024x1024 e4m3 rcr scaled_mm {scaling}")


def test_int_mm_with_scales(caplog):
    a, b = (randn(rows, 1024, scale=30, dtype=torch.int8) for rows in (32, 1024))
    check(lambda a, b, s: (torch._int_mm(a, b.T) * s).bfloat16(), a, b, randn(1024, dtype=torch.float32))
    assert tuned(caplog, "32x1024x1024 int8 rcr")


def test_grouped_mm(caplog):
    offs = torch.tensor([0, 100, 101, 256], dtype=torch.int32, device="cuda")
    check(torch._grouped_mm, randn(256, 512), randn(4, 512, 512, scale=0.05).mT, offs)
    assert tuned(caplog, "256x512x512 bf16 rcr grouped_mm batch=4")


def test_a_0_d_bias(odd_operands):
    def function(x, w, offset):
        return x @ w.T + offset, torch.addmm(offset, x * 2, w.T), F.linear(x * 3, w, offset)

    check(function, randn(16, 1024), weight(1024, 1024), randn(), **odd_operands)


def test_a_bias_that_is_a_view_of_a_computed_tensor(odd_operands):
    def function(x, w, source):
        return F.linear(x, w, (source.flatten() * 2)[4:1028]), torch.addmm((source * 3).T, x * 2, w.T)

    check(function, randn(16, 1024), weight(1024, 1024), randn(1024, 16), **odd_operands)


@pytest.mark.parametrize("shapes", [[(1,), (1,)], [(), ()], [(1, 1), (1, 1)]], ids=str)
def test_tensor_scales_of_any_rank(odd_operands, shapes):
    a, b = randn(16, 1024, dtype=torch.float8_e4m3fn), randn(1024, 1024, dtype=torch.float8_e4m3fn).T
    scales = [torch.rand(shape, device="cuda") + 0.5 for shape in shapes]
    check(lambda *args: torch._scaled_mm(*args, out_dtype=torch.bfloat16), a, b, *scales, **odd_operands)


def test_what_we_do_not_take_is_not_autotuned(monkeypatch):
    def function(a, b, image, filters):
        return torch.bmm(a, b), F.conv2d(image, filters)

    selector = select_algorithm.AlgorithmSelectorCache
    monkeypatch.setattr(selector, "make_precompile_fn", lambda *_, **__: pytest.fail("autotuned"))
    a, b = randn(4, 64, 64), randn(4, 64, 64)
    torch._dynamo.mark_dynamic(a, 1)
    torch._dynamo.mark_dynamic(b, 2)
    images = randn(2, 16, 32, 32), randn(16, 16, 3, 3)
    _, code = check(function, a, b, *images, max_autotune_gemm_backends="ATEN,TRITON")
    assert OURS not in code and "extern_kernels.bmm(" in code and "extern_kernels.convolution(" in code
