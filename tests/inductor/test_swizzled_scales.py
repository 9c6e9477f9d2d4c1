"""MXFP8, MXFP4 and NVFP4 under the backend. On a CPU torch has no such call, so each result is ours."""

import functools

import pytest
import torch
from compiling import warnings
from microscaled_calls import FP4, quantized, torchs_call
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import ScalingType, SwizzleType

import autogemm
from autogemm.inductor.backend import compile_graph
from autogemm.inductor.graph import sites

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler")

N, K, BF16 = 144, 352, torch.bfloat16


def first_version(_scaling, a, b, scale_a, scale_b, bias):
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=BF16)


def second_version(scaling, a, b, scale_a, scale_b, bias):
    """What F.scaled_mm calls. torch 2.11 cannot trace that function."""
    if scaling == "mxfp8":
        return torch.ops.aten._scaled_mm_v2(a, b, [scale_a], [3], [1], [scale_b], [3], [1], bias, BF16)
    return torch.ops.aten._scaled_mm_v2(a, b, scale_a, [2, 0], [1, 0], scale_b, [2, 0], [1, 0], bias, BF16)


def ours(_scaling, a, b, scale_a, scale_b, bias):
    return autogemm.scaled_mm(a, b, scale_a, scale_b, bias=bias)


@pytest.mark.parametrize(
    ("function", "scaling"),
    [
        (second_version, "mxfp8"),
        (second_version, "nvfp4_global"),
        (first_version, "nvfp4"),
        (ours, "nvfp4_global"),
    ],
)
def test_a_graph_runs_our_kernel_as_m_varies(function, scaling, bytewise, monkeypatch, caplog):
    """As in torchao's tensors, fp4 comes as bytes."""
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    b, bias, sizes = quantized(scaling, N, K), torch.randn(N, dtype=BF16), [130, 300, 260]
    dtype = b.data.dtype

    @torch.compile(backend=compile_graph, fullgraph=True)
    def layer(a, weight, *rest):
        return function(scaling, a.view(dtype), weight.T.view(dtype), *rest)

    for m in sizes:
        a = quantized(scaling, m, K)
        stored = (x.data.view(torch.uint8) if dtype == FP4 else x.data for x in (a, b))
        expected = (a.values @ b.values.T + bias).to(BF16)
        torch.testing.assert_close(layer(*stored, a.scales, b.scales, bias), expected)
    assert [(problem.m, problem.k, problem.scaling) for problem in bytewise] == [
        (m, K, scaling) for m in sizes
    ]
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("recipe", "swizzle", "is_taken"),
    [
        (ScalingType.BlockWise1x16, SwizzleType.SWIZZLE_32_4_4, True),
        (ScalingType.BlockWise1x16, SwizzleType.NO_SWIZZLE, False),
        (ScalingType.BlockWise1x32, SwizzleType.SWIZZLE_32_4_4, False),
    ],
)
def test_scales_are_read_only_as_the_call_declares_them(recipe, swizzle, is_taken):
    """The declaration changes after the trace, since only some versions of torch trace a false one."""
    a, call = quantized("nvfp4", 128, 256), functools.partial(torchs_call, "nvfp4")
    graph = make_fx(lambda *x: call(*x), tracing_mode="fake")(a.data, a.data.T, a.scales, a.scales).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten._scaled_mm_v2.default)
    for place, declared in {3: recipe, 4: swizzle, 6: recipe, 7: swizzle}.items():
        node.update_arg(place, [declared.value])
    assert bool(sites.read(node)) == is_taken
