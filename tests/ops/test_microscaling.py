"""MXFP8, MXFP4 and NVFP4 on the CPU, against torchao's tensors and torch's own call."""

from types import SimpleNamespace

import pytest
import torch
from microscaled_calls import BytewiseFamily, quantized, torchs_call
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.prototype.mx_formats import kernels
from torchao.prototype.mx_formats.utils import to_blocked

import autogemm
from autogemm import Problem, device
from autogemm.cache import store
from autogemm.cache.results import TORCH, Result, Trial
from autogemm.errors import InputError
from autogemm.problem.microscaling import MICROSCALINGS
from autogemm.problem.span import Span
from autogemm.runtime import fallback, microscaled
from autogemm.runtime.operands import arrange
from autogemm.tuning import samples, verify
from autogemm.tuning.worker import Bench

CPU, FP32 = torch.device("cpu"), torch.float32
M, N, K = 150, 272, 352  # none is whole tiles of scales
every_scaling = pytest.mark.parametrize("scaling", MICROSCALINGS)


def multiply(a, b, **options):
    return autogemm.scaled_mm(a.data, b.data.T, a.scales, b.scales, out_dtype=FP32, **options)


def assert_product(result, a, b, bias=0):
    torch.testing.assert_close(result, a.values @ b.values.T + bias, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("lines", "blocks"), [(1, 1), (128, 4), (129, 5), (300, 11)])
def test_scales_lie_as_torchao_swizzles_them(lines, blocks):
    plain, micro = torch.rand(lines, blocks), MICROSCALINGS["mxfp8"]
    assert micro.scale_count(lines, 32 * blocks) == to_blocked(plain).numel()
    assert torch.equal(microscaled.unswizzled(to_blocked(plain), micro, lines, 32 * blocks), plain)


def test_every_pair_of_fp4_decodes_as_torchao_packs_it():
    codes = torch.cartesian_prod(*[torch.arange(16, dtype=torch.uint8)] * 2).view(1, -1)
    packed = kernels.pack_uint4(codes).view(torch.float4_e2m1fn_x2)
    decoded = microscaled.dequantized(packed, torch.ones(1, 16), 32, FP32)
    assert torch.equal(decoded, kernels.f4_unpacked_to_f32(codes))


@every_scaling
def test_the_fallback_and_the_reference_give_torchaos_product(scaling, monkeypatch):
    monkeypatch.setattr(verify, "_CHUNK_ELEMENTS", 50 * K)  # pieces then start within a tile
    monkeypatch.setattr(verify, "_SLAB_ELEMENTS", 1)
    a, b, bias = quantized(scaling, M, K), quantized(scaling, N, K), torch.randn(N)
    assert_product(multiply(a, b, bias=bias), a, b, bias)
    problem = Problem(M, N, K, scaling=scaling, out_dtype="fp32")
    levels = zip(a.scales, b.scales, strict=True) if "global" in scaling else [(a.scales, b.scales)]
    operands = arrange(problem.signature, [a.data, b.data.T, *(x for pair in [*levels][::-1] for x in pair)])
    assert operands.problem() == problem
    assert_product(torch.cat([piece.expected[0] for piece in verify._pieces(problem, operands)]), a, b)


@every_scaling
def test_a_kernel_that_misreads_the_layout_is_rejected(scaling, bytewise):
    problem = Problem(M, N, K, scaling=scaling, epilogue="bias,gelu")
    bench, candidates = Bench(problem, device.CPU), BytewiseFamily(None).candidates(problem, device.CPU)
    bench._timer.screen = lambda _: 1.0
    sound = [each.kernel.name for each in (TORCH, *candidates) if "failure" not in bench.trial(Trial(each))]
    assert sound == [TORCH.kernel.name, "none", *["nibbles of A swapped"] * (scaling == "mxfp8")]


@every_scaling
@pytest.mark.parametrize("k", [32, 352, 65536])
def test_samples_have_products_near_1_and_no_scale_past_k(scaling, k):
    problem, micro = Problem(16, 16, k, scaling=scaling), MICROSCALINGS[scaling]
    operands = samples.sample(problem, CPU)
    assert 0.2 < fallback.run(operands)[0].float().std() < 5
    padded = microscaled.unswizzled(operands["scale_a"], micro, 16, k + -k % micro.tile_depth)
    assert padded[:, : k // micro.block].min() > 1e-3 and not (padded[:, k // micro.block :] > 1e-30).any()


@every_scaling
def test_a_kernel_serves_any_m_from_the_callers_own_memory(scaling, bytewise):
    b, bias, sizes = quantized(scaling, N, K), torch.randn(N), [5, 1, 128, 129, 7, 300]
    for m in sizes:
        assert_product(multiply(a := quantized(scaling, m, K), b, bias=bias), a, b, bias)
    assert bytewise == [Problem(m, N, K, scaling=scaling, epilogue="bias", out_dtype="fp32") for m in sizes]


def test_the_operator_never_gives_a_kernel_the_scales_of_fewer_rows(bytewise):
    few, many, b = (quantized("mxfp4", lines, K) for lines in (100, 200, N))
    text = Problem(1, N, K, scaling="mxfp4").signature.text
    torch.ops.autogemm.gemm([few.data, b.data.T, few.scales, b.scales], text)
    with pytest.raises(RuntimeError, match="invalid for input of size"):
        torch.ops.autogemm.gemm([many.data, b.data.T, few.scales, b.scales], text)
    assert [problem.m for problem in bytewise] == [100]


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 32), (16, 0, 32), (16, 16, 0)])
def test_empty_matrices(m, n, k, bytewise):
    a, b = (torch.empty(lines, k // 2, dtype=torch.float4_e2m1fn_x2) for lines in (m, n))
    scales = (torch.ones(512 * bool(lines * k)).to(torch.float8_e4m3fn) for lines in (m, n))
    assert torch.equal(autogemm.scaled_mm(a, b.T, *scales), torch.zeros(m, n).bfloat16())


def test_a_bias_and_global_scales_have_gradients(bytewise):
    a, b, bias = quantized("nvfp4_global", M, K), quantized("nvfp4_global", N, K), torch.zeros(N)
    wanted = bias.requires_grad_(), a.scales[1].requires_grad_()
    product = multiply(a, b, bias=bias)
    of_bias, of_scale = torch.autograd.grad(product.square().sum() / 2, wanted)
    torch.testing.assert_close((of_bias, of_scale), (product.sum(0), product.square().sum() / wanted[1]))


class Recorded(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if function is not torch.ops.aten._scaled_mm_v2.default:
            return function(*args, **kwargs or {})
        self.calls.append(SimpleNamespace(args=args, scales=[x.data_ptr() for x in (*args[2], *args[5])]))
        return torch.zeros(M, N, dtype=args[9])


@every_scaling
def test_on_a_gpu_the_fallback_makes_torchs_own_call_but_adds_mxfp4s_bias_itself(scaling, monkeypatch):
    a, b, bias = quantized(scaling, M, K), quantized(scaling, N, K), torch.randn(N).bfloat16()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    scales = (
        [a.scales[1], b.scales[1], a.scales[0], b.scales[0]] if "global" in scaling else [a.scales, b.scales]
    )
    with Recorded() as recorded:
        torchs_call(scaling, a.data, b.data.T, a.scales, b.scales, bias)
        result = microscaled.scaled_mm(a.data, b.data.T, scales, scaling, bias, torch.bfloat16)
    theirs, ours = recorded.calls
    assert ours.scales == theirs.scales and all(ours.args[i] == theirs.args[i] for i in (3, 4, 6, 7, 9))
    assert torch.equal(result[0], bias) if scaling == "mxfp4" else ours.args[8] is bias


def test_scales_that_do_not_fit_get_one_line():
    a, b = quantized("nvfp4", M, K), quantized("nvfp4", N, K)
    one, wanted = torch.ones(()), "swizzled and contiguous: .*6144 and 9216 of torch.float8_e4m3fn for nvfp4"
    for of_a, of_b, message in [
        (a.scales[:32], b.scales, wanted),
        (a.scales, b.scales.T, wanted),
        (a.scales.float(), b.scales.float(), wanted),
        (a.scales, b.scales.view(torch.float8_e8m0fnu), wanted),
        ([a.scales, one.half()], [b.scales, one], "nvfp4_global, each with one float32"),
        ([a.scales, 1.0], [b.scales, one], "global_scale_a must be a tensor"),
        ([a.scales, one], b.scales, "scale_a must be a tensor, not list"),
        ([a.scales], [b.scales], "for NVFP4 a pair"),
    ]:
        with pytest.raises(InputError, match=message):
            autogemm.scaled_mm(a.data, b.data.T, of_a, of_b)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dtype": "e2m1"}, "e2m1 needs its scaling named"),
        ({"dtype": "e4m3", "scaling": "nvfp4"}, "dtype for nvfp4 must be one of e2m1"),
        ({"scaling": "mxfp8", "op": "grouped_mm", "batch": 2}, "mxfp8 belongs to scaled_mm"),
        ({"scaling": "mxfp4", "layout": "rrr"}, "the layout rcr"),
        ({"scaling": "mxfp4", "k": 33}, "K must be even"),
        (
            {"scaling": "nvfp4_global", "epilogue": "acc + row0 + row1 + row2 + row3 + row4"},
            "at most 4 inputs",
        ),
    ],
)
def test_problems_that_mean_nothing_are_refused(keywords, message):
    with pytest.raises(InputError, match=message):
        Problem(**{"m": 16, "n": 16, "k": 64} | keywords)


@every_scaling
def test_a_result_is_read_back(scaling, empty_cache):
    result = Result(Problem(M, N, K, scaling=scaling), "GPU", "sm_100a", (Trial(TORCH, time_us=1.0),))
    store.save("gpu", result)
    assert store.ranges("gpu", Span.exactly(result.problem)) == [result]


def test_k_counts_values_and_traffic_counts_bytes():
    problem = Problem(128, 256, 1024, scaling="nvfp4", fast_accum=True)
    assert problem == Problem.from_json(problem.to_json()) == Problem(128, 256, 1024, scaling="nvfp4")
    assert (problem.flops, problem.bytes_moved) == (2 * 128 * 256 * 1024, (128 + 256) * 512 + 2 * 128 * 256)
    assert Problem(128, 256, 48, scaling="nvfp4").alignment == (8, 8, 16)
