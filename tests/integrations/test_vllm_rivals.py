"""Ours against the kernels of vLLM for fp8 and for experts. Those need a GPU, so others stand in for them."""

import contextlib
import enum
import functools
import gc
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from closeness import assert_close, randn

from autogemm import Problem, device
from autogemm.device import CPU
from autogemm.inductor.select import contest, race
from autogemm.integrations.vllm import engine, experts, rivals, scaled
from autogemm.runtime import serving
from autogemm.runtime.dispatch import Gemm
from autogemm.runtime.routes import UNBOUND
from autogemm.tuning import awaited

M, N, K, CAPTURED = 40, 256, 384, 32
FP8, FLASHINFER = torch.float8_e4m3fn, "dynamic_flashinfer_deepgemm_blockscale_gemm"
Activation = enum.Enum("Activation", {name: name for name in ("silu", "gelu", "relu2")})


@pytest.fixture(autouse=True)
def starting(monkeypatch, empty_cache, interpreted):
    """Gives the times of vLLM's kernel in the races to come, in which ours takes 1."""
    times = []

    def measure(_timer, contenders, _device):
        for contender in contenders.values():
            contender(0)
        return dict(zip(contenders, (1.0, times.pop(0) if times else 2.0), strict=True))

    monkeypatch.setattr(race, "measure", measure)
    monkeypatch.setattr(awaited, "tune_missing", lambda *_: True)  # the interpreter has won at each size
    monkeypatch.setattr(rivals, "_version", lambda: "0")
    monkeypatch.setattr(rivals, "_RACED", (1, 8))
    monkeypatch.setattr(rivals, "_HOST_US", 1.5)
    monkeypatch.setattr(serving, "server", serving.Server(CAPTURED))
    moe_sum = lambda rows, out: torch.sum(rows, 1, out=out)  # noqa: E731
    monkeypatch.setitem(sys.modules, "vllm._custom_ops", SimpleNamespace(moe_sum=moe_sum))
    return times


def spread(scales, shape):
    for axis, size in enumerate(shape):
        scales = scales.repeat_interleave(size // scales.shape[axis], axis)
    return scales


def product(a, b, scale_a, scale_b, bias=None):
    scale_b = scale_b.reshape(1, -1) if scale_b.numel() in (1, N) else scale_b
    scale_a = scale_a.reshape(1, 1) if scale_a.dim() < 2 else scale_a
    plain = (a.float() * spread(scale_a, a.shape)) @ (b.float() * spread(scale_b, b.shape))
    return plain if bias is None else plain + bias


@pytest.fixture
def operators(monkeypatch):
    """vLLM's three, with ours behind them. Gives the M of each call that reaches vLLM's own kernel."""
    called = []

    def cutlass(out, a, b, scale_a, scale_b, bias):
        called.append(len(a))
        out.copy_(product(a, b, scale_a, scale_b, bias))

    def deep_gemm(a, scale_a, weight, scales, out, _is_e8m0):
        cutlass(out, a, weight.T, scale_a, scales.T, None)

    def flashinfer(x, weight, scales, group, is_e8m0):
        rows, of_rows = quantize(x, group, use_ue8m0=is_e8m0)
        deep_gemm(rows, of_rows, weight, scales, out := x.new_empty(len(x), len(weight)), is_e8m0)
        return out

    def quantize(x, group, use_ue8m0, **_):
        rows, scales = rounded(x, None, FP8, False, [1, group], use_ue8m0)
        return rows, scales.T.contiguous().T

    module = "vllm.model_executor.layers.quantization.utils.fp8_utils"
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(per_token_group_quant_fp8=quantize))
    monkeypatch.setitem(sys.modules, scaled._ITS_CALLER, SimpleNamespace(**{f"_{FLASHINFER}_op": flashinfer}))
    scoped = functools.partial(torch.library._scoped_library, kind="FRAGMENT")
    monkeypatch.setattr(scaled, "_libraries", [])
    with scoped("_C") as compiled, scoped("vllm") as own:
        compiled.define(
            "cutlass_scaled_mm(Tensor! out, Tensor a, Tensor b, Tensor s, Tensor t, Tensor? bias) -> ()"
        )
        own.define("fp8_gemm_nt_op(Tensor a, Tensor s, Tensor w, Tensor t, Tensor! out, bool e8m0) -> ()")
        own.define(f"{FLASHINFER}(Tensor x, Tensor w, Tensor t, int group, bool e8m0) -> Tensor")
        own.impl(FLASHINFER, flashinfer, "CPU")
        compiled.impl("cutlass_scaled_mm", cutlass, "CPU")
        own.impl("fp8_gemm_nt_op", deep_gemm, "CPU")
        scaled.install.__wrapped__("CPU")
        yield called
        for library in scaled._libraries:
            library._destroy()


def multiply(m, of_a=(), of_b=(), has_bias=False, deep_gemm=False):
    """The scales have these shapes, where -1 stands for M."""
    a, weight = randn(m, K).to(FP8), randn(N, K).to(FP8)
    scale_a = (torch.rand([m if size < 0 else size for size in of_a[::-1]]) + 0.5).t()
    scale_b, bias = torch.rand(of_b) + 0.5, randn(N) if has_bias else None
    out = torch.empty(m, N, dtype=torch.bfloat16)
    if deep_gemm:
        torch.ops.vllm.fp8_gemm_nt_op(a, scale_a, weight, scale_b.T, out, False)
    else:
        torch.ops._C.cutlass_scaled_mm(out, a, weight.T, scale_a, scale_b, bias)
    assert_close(out, product(a, weight.T, scale_a, scale_b, bias))


@pytest.mark.parametrize(
    "how",
    [
        {"of_a": (1,), "of_b": (), "has_bias": True},
        {"of_a": (-1, 1), "of_b": (N, 1), "has_bias": True},
        {"of_a": (1,), "of_b": (N, 1)},
        {"of_a": (-1, 1), "of_b": (1,)},
        {"of_a": (-1, 3), "of_b": (3, 2)},
        {"of_a": (-1, 3), "of_b": (3, 2), "deep_gemm": True},
    ],
    ids=str,
)
def test_fp8_is_ours_as_far_as_the_start_has_gone(how, operators, interpreted):
    multiply(M, **how)
    engine.end()
    operators.clear(), interpreted.clear()
    for m in (1, 1, 5, 5, M + 1, M + 1, M):
        multiply(m, **how)
    assert operators == [M + 1] * 2 and [problem.m for problem in interpreted] == [1, 1, 5, 5, M]


@pytest.mark.parametrize("has_bias", [False, True])
def test_later_layers_of_a_shape_go_straight_to_the_kernel_unless_they_differ(
    has_bias, operators, monkeypatch
):
    multiply(M, (-1, 1), (1,), has_bias)
    ours, calls = scaled._ours, []
    monkeypatch.setattr(scaled, "_ours", lambda *call: (calls.append(len(call[0])), ours(*call))[1])
    for m in (5, 5, 5, 6):
        multiply(m, (-1, 1), (1,), has_bias)
    assert calls == [5, 6]
    multiply(6, (-1, 1), (N, 1), has_bias)
    assert calls[2:]


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_size_that_our_table_leaves_to_torch_is_right_in_each_layer(has_bias, operators, monkeypatch):
    multiply(M, (-1, 1), (1,), has_bias)
    monkeypatch.setattr(Gemm, "launch", lambda *_: ())
    monkeypatch.setattr(Gemm, "bound_for", lambda *_: UNBOUND)
    operators.clear()
    for _ in range(2):
        multiply(5, (-1, 1), (1,), has_bias)
    assert not operators


@pytest.mark.parametrize(
    ("n", "k", "group", "is_e8m0", "is_ours"),
    [
        (N, K, 128, False, True),
        (N, K, 128, True, True),
        (128, 128, 128, False, True),
        (N, K, 64, False, False),
    ],
)
def test_block_fp8_that_rounds_its_own_rows(n, k, group, is_e8m0, is_ours, operators):
    weight, scales = randn(n, k).to(FP8), torch.rand(n // 128, k // 128) + 0.5

    def check(m):
        found = getattr(sys.modules[scaled._ITS_CALLER], f"_{FLASHINFER}_op")(
            x := randn(m, k), weight, scales, group, is_e8m0
        )
        rows, of_rows = rounded(x, None, FP8, False, [1, group], is_e8m0)
        assert_close(found, product(rows, weight.T, of_rows, scales.T))

    check(M)
    engine.end()
    operators.clear()
    for m in (sizes := [1, 5, M, M + 1]):
        check(m)
    assert operators == (sizes[-1:] if is_ours else sizes)


@pytest.mark.parametrize(
    ("kernel", "how"),
    [
        ("CutlassFp8", {"of_a": (1,), "of_b": (), "has_bias": True}),
        ("CutlassFp8", {"of_a": (-1, 1), "of_b": (N, 1), "has_bias": True}),
        ("CutlassFp8", {"of_a": (-1, 1), "of_b": (1,)}),
        ("DeepGemmFp8Block", {"of_a": (-1, 3), "of_b": (3, 2), "deep_gemm": True}),
        ("MarlinFp8", {"of_a": (-1, 1), "of_b": (N, 1)}),
    ],
    ids=str,
)
def test_an_fp8_layers_rehearsal_poses_the_problem_of_its_call(kernel, how, operators, interpreted):
    weight, scales = randn(N, K).to(FP8), torch.ones(how["of_b"])
    layer = SimpleNamespace(
        quant_method=SimpleNamespace(fp8_linear=type(kernel, (), {})()),
        params_dtype=torch.bfloat16,
        bias=randn(N) if "has_bias" in how else None,
        input_scale=torch.ones(1) if how["of_a"] == (1,) else None,
        weight=weight if "deep_gemm" in how else weight.T,
        weight_scale=scales.T if "deep_gemm" in how else scales,
    )
    scaled.rehearse(layer, CAPTURED)
    rehearsed = [*interpreted]
    multiply(CAPTURED, **how)
    assert rehearsed == ([] if kernel == "MarlinFp8" else interpreted[-1:])


def test_each_size_goes_to_the_faster_and_one_between_two_races_needs_both(operators, starting):
    starting += [2.0, 1.01, 2.0]  # at 1, 8 and 32
    multiply(M)
    operators.clear()
    for m in (1, 2, 8, 9, 32):
        multiply(m)
    assert operators == [2, 8, 9]


def test_a_call_that_is_not_captured_stays_vllms_where_the_host_sets_the_pace(
    operators, starting, monkeypatch
):
    monkeypatch.setattr(rivals, "_RACED", (1, CAPTURED, M - 4))
    starting += [1.4, 1.4, 1.4, 2.0]
    multiply(M)
    operators.clear()
    for m in (CAPTURED, CAPTURED + 1, M - 1, M):
        multiply(m)
    assert operators == [CAPTURED + 1, M - 1]


def test_a_gemm_that_the_start_never_ran_stays_vllms(operators, interpreted):
    engine.end()
    multiply(8)
    assert operators == [8] and not interpreted


def test_no_race_is_stored_while_our_side_lacks_its_table(operators, empty_cache):
    serving.server.is_tuned = False
    multiply(M), multiply(8)
    assert operators[-1] == 8 and not (empty_cache / "races").exists()


def test_under_batch_invariance_only_the_values_decide(empty_cache):
    serving.server.is_invariant = True

    def compare(theirs):
        pair = lambda *_: (lambda: torch.ones(2, 2), lambda: torch.full((2, 2), theirs))  # noqa: E731
        return rivals.compare("Marlin", Problem(1, N, K), pair, CPU)

    assert compare(1.0).wins_at(CAPTURED) and not compare(2.0).raced and not (empty_cache / "races").exists()


def layer(x, w1, w2, weights, ids, activation, limit=float("inf")):
    """An index of -1 adds nothing."""
    gate, up = torch.einsum("th,tkih->tki", x.float(), w1[ids].float()).chunk(2, -1)
    hidden = getattr(F, activation.value, F.relu)(gate.clamp_max(limit)) * up
    return torch.einsum("tki,tkhi,tk->th", hidden, w2[ids].float(), weights * (ids >= 0))


def declaring(**given):
    names = "w1_bias w2_bias gemm1_clamp_limit quant_dtype per_act_token_quant block_shape a1_scale a2_scale"
    return SimpleNamespace(**dict.fromkeys(names.split()) | given)


@pytest.fixture
def run_experts():
    class TritonExperts:
        limit, called = float("inf"), 0
        quant_config, moe_config = declaring(), SimpleNamespace(swiglu_limit=None)

        def apply(
            self, *, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, expert_map, **_
        ):
            ids = topk_ids if expert_map is None else expert_map[topk_ids].where(topk_ids >= 0, -1)
            self.called += 1
            output.copy_(layer(hidden_states, w1, w2, topk_weights, ids, activation, self.limit))

    experts.wrap("TritonExperts", SimpleNamespace(TritonExperts=TritonExperts))
    w1, w2 = randn(4, 64, 32, scale=0.2), randn(4, 32, 32, scale=0.2)

    def run(kernel, tokens, activation=Activation.silu, expert_map=None, output=None, **spaces):
        """Tells whether vLLM's kernel gave the values."""
        count = 4 if expert_map is None else len(expert_map)
        weights, ids = torch.rand(tokens, count).topk(2)
        ids[-1], x, before = -1, randn(tokens, 32), kernel.called
        given = {"hidden_states": x, "w1": w1, "w2": w2, "topk_weights": weights, "topk_ids": ids.int()}
        more = {"global_num_experts": count, "apply_router_weight_on_input": False, "expert_map": expert_map}
        output = torch.empty_like(x) if output is None else output
        kernel.apply(output=output, activation=activation, **given, **more, **spaces)
        local = ids if expert_map is None else expert_map[ids].where(ids >= 0, -1)
        assert_close(output, layer(x, w1, w2, weights, local, activation, kernel.limit), 0.02)
        return kernel.called > before

    return TritonExperts, run


@pytest.mark.parametrize(
    "how", [{}, {"activation": Activation.gelu, "expert_map": torch.tensor([-1, 0, 1, -1, 2, 3]).int()}]
)
def test_experts_are_ours_as_far_as_the_start_has_gone(how, run_experts, interpreted):
    kernel, run = run_experts[0](), run_experts[1]
    run(kernel, M, **how)
    engine.end()
    interpreted.clear()
    assert [run(kernel, tokens, **how) for tokens in (5, M, M + 1)] == [False, False, True]
    assert [problem.m for problem in interpreted] == [10, 10, 2 * M, 2 * M]


@pytest.mark.parametrize(
    ("width", "dtype"), [(32, torch.bfloat16), (31, torch.bfloat16), (32, torch.float32)]
)
def test_experts_work_in_vllms_workspaces_where_those_will_do(width, dtype, run_experts):
    kernel, run = run_experts[0](), run_experts[1]
    run(kernel, M)
    spaces = {name: torch.zeros(8, 2, width, dtype=dtype) for name in ("workspace13", "workspace2")}
    output = spaces["workspace13"].view(-1).view(torch.bfloat16)[: 8 * 32].view(8, 32)
    assert not run(kernel, 8, output=output, **spaces)
    will_do = (width, dtype) == (32, torch.bfloat16)
    assert [bool(x[5:].any()) for x in spaces.values()] == [will_do] * 2


def test_a_rehearsal_of_experts_poses_the_problems_of_their_call(run_experts, interpreted):
    kernel, run = run_experts[0](), run_experts[1]
    rehearsed = SimpleNamespace(
        quant_method=SimpleNamespace(moe_kernel=SimpleNamespace(fused_experts=kernel)),
        moe_config=SimpleNamespace(activation=Activation.silu),
        w13_weight=randn(4, 64, 32),
        w2_weight=randn(4, 32, 32),
        params_dtype=torch.bfloat16,
        global_num_experts=4,
        top_k=2,
        expert_map=None,
        apply_router_weight_on_input=False,
    )
    with serving.server.listening():
        experts.rehearse(rehearsed, CAPTURED, CPU)
    problems = [*interpreted]
    assert not kernel.called
    run(kernel, CAPTURED)
    assert problems == interpreted[-2:]


def test_a_layer_that_does_what_we_do_not_know_of_stays_vllms(run_experts, caplog):
    kind, run = run_experts
    plain, clamped, other = kind(), kind(), kind()
    clamped.limit = 10
    for _ in range(2):
        ran = run(plain, 8), run(clamped, 8), run(other, 8, Activation.relu2)
    assert ran == (False, True, True) and "its values differ from ours" in caplog.text


@pytest.mark.parametrize(
    "declared",
    [
        {"quant_config": declaring(gemm1_clamp_limit=1e9)},
        {"quant_config": declaring(w2_bias=torch.zeros(4, 32))},
        {"moe_config": SimpleNamespace(swiglu_limit=1e9)},
        {"defer_finalize": True},
        {"post_gemm2_hook": print},
    ],
)
def test_what_a_layer_declares_stays_vllms_though_no_value_shows_it(declared, run_experts):
    kernel, run = run_experts[0](), run_experts[1]
    vars(kernel).update(declared)
    assert run(kernel, 8) and run(kernel, 8)


def test_a_subclass_stays_vllms(run_experts):
    kernel, run = type("Emulation", run_experts[:1], {})(), run_experts[1]
    assert run(kernel, 8) and run(kernel, 8)


def rounded(x, scales, _dtype, by_tokens, blocks, is_e8m0=False):
    """As vLLM's `moe_kernel_quantize_input`."""
    if scales is None:
        parts = x.float().unflatten(1, (-1, blocks[1] if blocks else x.shape[1])).abs().amax(2)
        scales = (parts if by_tokens or blocks else parts.max()[None]).clamp_min(1e-10) / 448
        scales = 2 ** scales.log2().ceil() if is_e8m0 else scales
    return (x.float() / spread(torch.atleast_2d(scales), x.shape)).clamp(-448, 448).to(FP8), scales


@pytest.fixture
def fp8_experts(monkeypatch):
    """Makes a layer of 4 experts that has scales for so many rows and columns of each weight."""

    def provide(module, **functions):
        monkeypatch.setitem(sys.modules, f"vllm.{module}", SimpleNamespace(**functions))

    def gated(both, activation):
        gate, up = both.float().chunk(2, -1)
        return getattr(F, activation.value)(gate) * up

    def values(codes, scales):
        return codes.float() * spread(scales[(..., *[None] * (codes.dim() - scales.dim()))], codes.shape)

    def make(height=None, width=None, is_e8m0=False, **declared):
        quantize = functools.partial(rounded, is_e8m0=is_e8m0)
        provide("model_executor.layers.fused_moe.utils", moe_kernel_quantize_input=quantize)
        provide("utils.deep_gemm", is_deep_gemm_e8m0_used=lambda: is_e8m0)
        fused = lambda x, size, _: rounded(gated(x, Activation.silu), None, FP8, False, [1, size])  # noqa: E731
        sys.modules["vllm._custom_ops"].silu_and_mul_per_block_quant = fused
        w1, w2 = randn(4, 512, 128).to(FP8), randn(4, 128, 256).to(FP8)
        random = torch.Generator().manual_seed(0)
        for name, (count, n, k) in ("w1_scale", w1.shape), ("w2_scale", w2.shape):
            shape = (count, n // height, k // (width or k)) if height else (count,)
            declared.setdefault(name, torch.rand(shape, generator=random) * 0.1 + 0.02)
        config = declaring(**{"quant_dtype": FP8, "block_shape": width and [height, width]} | declared)
        how = FP8, config.per_act_token_quant, config.block_shape

        class TritonExperts:
            quant_config, moe_config, called, gain = config, SimpleNamespace(swiglu_limit=None), 0, 1

            def activation(self, activation, out, both):
                out.copy_(gated(both, activation))

            def apply(self, *, output, hidden_states, topk_ids, expert_map, activation, **given):
                self.called += 1
                ids = topk_ids if expert_map is None else expert_map[topk_ids].where(topk_ids >= 0, -1)
                of_x = config.a1_scale if given["a1q_scale"] is None else given["a1q_scale"]
                both = torch.einsum("th,eih->tei", values(hidden_states, of_x), values(w1, config.w1_scale))
                tokens, is_here = torch.arange(len(ids))[:, None], (ids >= 0)[..., None]
                hidden = gated(both[tokens, ids].bfloat16(), activation).where(is_here, 0)
                hidden = hidden if width and not is_e8m0 else hidden.bfloat16()
                hidden = values(*quantize(hidden.flatten(0, 1), config.a2_scale, *how))
                rows = torch.einsum("ri,ehi->reh", hidden, values(w2, config.w2_scale))
                rows = rows[torch.arange(len(rows)), ids.flatten()].unflatten(0, ids.shape)
                output.copy_((rows * given["topk_weights"][..., None]).sum(1) * self.gain)

            def run(self, tokens, activation=Activation.silu, expert_map=None):
                """Tells whether vLLM's kernel gave the values. Padding holds whatever was in memory."""
                count = 4 if expert_map is None else len(expert_map)
                weights = torch.rand(tokens, 2, generator=random)
                ids = (3 * torch.arange(2 * tokens).view(-1, 2) + 1) % count
                x, of_x = quantize(randn(tokens, 128), config.a1_scale, *how)
                if tokens > 1:
                    ids[-1], x[-1] = -1, torch.nan
                given = {"hidden_states": x, "w1": w1, "w2": w2, "topk_weights": weights, "topk_ids": ids}
                given |= {"a1q_scale": of_x if config.a1_scale is None else None, "a2_scale": config.a2_scale}
                given |= {"global_num_experts": count, "expert_map": expert_map, "activation": activation}
                output, expected = torch.empty(2, tokens, 128, dtype=torch.bfloat16)
                theirs(self, output=expected, **given)
                before = self.called
                self.apply(output=output, apply_router_weight_on_input=False, **given)
                assert_close(output, expected, 0.04 if config.block_shape is None else 0.02)
                return self.called > before

        theirs = TritonExperts.apply
        experts.wrap("TritonExperts", SimpleNamespace(TritonExperts=TritonExperts))
        return TritonExperts()

    return make


HALF_ARE_HERE = {"expert_map": torch.tensor([-1, 0, 1, -1, 2, -1, 3, -1]).int()}
BLOCKS = {"height": 128, "width": 128}


@pytest.mark.parametrize(
    ("scales", "how"),
    [
        ({}, HALF_ARE_HERE),
        ({"a1_scale": torch.tensor(0.01), "a2_scale": torch.tensor(0.002)}, {}),  # which clips many values
        ({"height": 1, "per_act_token_quant": True}, HALF_ARE_HERE | {"activation": Activation.gelu}),
        (BLOCKS, HALF_ARE_HERE),
        (BLOCKS | {"is_e8m0": True}, {}),
    ],
    ids=["tensor", "fixed", "row", "block", "powers of two"],
)
def test_fp8_experts_are_ours_with_vllms_rounding(scales, how, fp8_experts, interpreted):
    kernel = fp8_experts(**scales)
    kernel.run(8, **how)
    engine.end()
    interpreted.clear()
    assert [kernel.run(tokens, **how) for tokens in (1, 5, 9)] == [False, False, True]
    assert [(problem.dtype, problem.m) for problem in interpreted] == [("e4m3", m) for m in (2, 2, 10, 10)]
    kernel.quant_config.w2_scale *= 3  # as when vLLM loads other weights
    assert not kernel.run(1, **how)


@pytest.mark.parametrize(
    "scales",
    [
        {"height": 64, "width": 64},
        {"height": 1, "width": 128},
        {"quant_dtype": "mxfp8"},
        {"w1_scale": torch.ones(4).bfloat16()},
        {"w1_scale": torch.ones(4, 2)},
        {"gemm1_clamp_limit": 1e9},
    ],
)
def test_other_fp8_experts_stay_vllms(scales, fp8_experts, interpreted):
    assert fp8_experts(**scales).run(8) and not interpreted


def test_fp8_experts_whose_values_differ_stay_vllms(fp8_experts, caplog):
    kernel = fp8_experts()
    kernel.gain = 1.15
    assert kernel.run(8) and "its values differ from ours" in caplog.text


def test_a_start_ends_the_tuner_before_memory_is_measured_and_tunes_nothing_after_its_warm_up(monkeypatch):
    events = []

    class Worker:
        model_runner = SimpleNamespace(profile_run=events.append, get_model=lambda: torch.nn.Linear(1, 1))
        model_runner._warmup_and_capture = events.append
        vllm_config = SimpleNamespace(compilation_config=SimpleNamespace(mode=0))

        def determine_available_memory(self):
            self.model_runner.profile_run("profile")
            self.model_runner._warmup_and_capture("capture")
            events.append("measure")
            return 7

        def compile_or_warm_up_model(self):
            return serving.server.is_starting

    monkeypatch.setattr(awaited.link, "close_all", lambda: events.append("close"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 0))
    monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: events.append("cuBLAS"))
    engine._wrap_worker(SimpleNamespace(Worker=Worker))
    assert Worker().determine_available_memory() == 7
    assert events == ["profile", "close", "cuBLAS", "capture", "measure"]
    assert Worker().compile_or_warm_up_model() and not serving.server.is_starting
    assert Worker().autogemm_is_tuned()
    serving.server.is_tuned = False
    assert not Worker().autogemm_is_tuned()


def test_what_a_compile_runs_on_the_side_leaves_the_peak_that_sizes_the_kv_cache(monkeypatch):
    memory = SimpleNamespace(now=10, peak=25)

    def allocate(size, **_):
        memory.peak = max(memory.peak, memory.now + size)

    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: memory.peak)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: memory.now)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: setattr(memory, "peak", memory.now))
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(race, "RandomTensors", lambda *_: allocate(1000))
    monkeypatch.setattr(contest, "_enter", lambda *_: {contest._TAIL: allocate})
    fusion = SimpleNamespace(call=SimpleNamespace(problem=Problem(M, N, K)), has_own_kernel=True)
    for is_measuring, peak in ((True, 25), (False, 1010)):
        serving.server.is_measuring = is_measuring
        contest.rehearse([fusion], replace(device.target("sm_90a"), index=0))
        assert memory.peak == peak


def test_a_races_tensors_are_gone_before_that_peak_is_put_back(operators, monkeypatch):
    alive = []

    @contextlib.contextmanager
    def counting(_device):
        def count():
            return sum(type(x) is torch.Tensor and x.numel() >= N * K for x in gc.get_objects())

        alive.append(count())
        yield
        alive.append(count())

    def with_copies(timer):
        timer.copies = 3
        return timer

    def enter(random):
        tensors, *_ = random.like([torch.empty(N, K, device="meta")])
        return {"ours": lambda _: tensors[0].sum(), "theirs": lambda _: tensors[0].max()}

    monkeypatch.setattr(race, "_unnoticed", counting)
    monkeypatch.setattr(race, "Timer", lambda *_, timer=race.Timer: with_copies(timer(*_)))
    multiply(M, (-1, 1), (1,))
    assert alive[-1] <= alive[0]
    alive.clear()
    monkeypatch.setattr(race, "measure", lambda timer, sides, _: {x: timer.screen(sides[x]) for x in sides})
    assert race.race(Problem(M, N, K), CPU, "key", enter) and alive[-1] <= alive[0]
