"""Kernels that overlap in a compiled graph: early loads of weights, dependent launch, and fused norms."""

import pytest
import torch
import torch.nn.functional as F
from closeness import assert_close, randn
from compiling import run_and_get_code

import autogemm
from autogemm.inductor.select import contest

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("torch_never_wins", "only_hopper")]

SIZE, REPLAYS = 2048, 2000
OVERLAPPED = {
    "triton.enable_pdl": True,
    "fx_graph_cache": False,
    "shape_padding": False,  # on a busy card, Inductor may pad the rows between a norm and its GEMM
}


@pytest.fixture
def only_hopper(monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only the hopper family loads early")
    monkeypatch.setenv("AUTOGEMM_FAMILIES", "hopper")
    torch._dynamo.reset()


def compiled(function):
    return torch.compile(function, options=autogemm.options(**OVERLAPPED), fullgraph=True)


def test_a_weight_is_never_read_before_it_is_written():
    """By the kernel before, by the one before that, and by the graph before. Its sign flips at each step."""

    def flip(x, outside):
        outside.neg_()
        return x @ outside.T

    def chain(x, outside, last, earlier):
        first, second = x @ outside.T, x.flip(0) @ outside.T
        earlier.copy_(outside * first[0, 0].sign().abs())
        third = (second.sum(1, keepdim=True).sign().abs() * x) @ earlier.T
        last.copy_(outside * third[0, 0].sign().abs())
        return first, second, third, x @ last.T, (x * 2) @ outside.T

    x, weights = randn(16, SIZE, where="cuda"), [randn(SIZE, SIZE, where="cuda") for _ in range(3)]
    flip, chain = compiled(flip), compiled(chain)
    before, (*_, code) = run_and_get_code(chain, x, *weights)
    for _ in range(2):
        flip(x, weights[0])
    assert code.count('"fence"') == 1 and 0 < code.count('"steady"') <= 2 and "gdc_wait" in code

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        flip(x, weights[0])
        results = chain(x, *weights)
    wrong = torch.zeros((), device="cuda")
    for replay in range(REPLAYS):
        graph.replay()
        wrong += (torch.stack(results) != torch.stack(before) * (1 if replay % 2 else -1)).sum()
    assert not wrong


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_block_with_its_norms_fused(monkeypatch, is_quantized, launches):
    monkeypatch.setattr(contest, "winner", lambda *_: contest.FUSED)
    # A norm reads what the residual's fusion wrote. So few rows get no extended fusion.
    monkeypatch.setattr(contest, "is_promising", lambda fusion, device: not fusion.call.is_extended)
    monkeypatch.setattr(contest, "_MARGIN", 0)  # a norm's race is run, and won
    weights = [randn(512, 512, where="cuda", scale=0.05, seed=seed) for seed in range(3)]
    weights = [autogemm.quantize(w, "int4") if is_quantized else w for w in weights]
    factors = randn(512, where="cuda")

    def block(x):
        x = x + autogemm.linear(F.layer_norm(x, (512,), factors, factors), weights[0])
        return x + autogemm.gated_linear(F.rms_norm(x, (512,), factors, 1e-6), *weights[1:])

    x = randn(2, 3, 512, where="cuda")
    result, code = run_and_get_code(compiled(block), x)
    assert [problem.norm for problem in launches[-2:]] == ["layer", "rms"] and "rsqrt" not in code[-1]
    weights[:] = [(w.dequantize() if is_quantized else w).double() for w in weights]
    factors = factors.double()
    assert_close(result, block(x.double()), 1.5e-2)


def test_grouped_gemms_and_experts_are_found_in_a_graph(launches):
    def layers(x, b, b8, scale_a, scale_b, offs, down, indices, weights):
        a8 = x.to(torch.float8_e4m3fn)
        scaled = torch._scaled_grouped_mm(a8, b8, scale_a, scale_b, offs, out_dtype=torch.bfloat16)
        return (
            F.silu(torch._grouped_mm(x, b.mT, offs)),
            scaled,
            autogemm.experts(x, b, down, indices, weights),
        )

    x, b, down = (
        randn(*shape, where="cuda", scale=0.3) for shape in ((64, 256), (4, 256, 256), (4, 256, 128))
    )
    scales = [randn(*shape, where="cuda", dtype=torch.float32).abs() for shape in ((64,), (4, 256))]
    weights, indices = x[:, :4].float().topk(2)
    offs = torch.tensor([16, 16, 48, 64], dtype=torch.int32, device="cuda")
    arguments = x, b, b.to(torch.float8_e4m3fn).mT, *scales, offs, down, indices, weights
    results = compiled(layers)(*arguments)
    assert {(each.scaling, each.top) for each in launches} == {(None, 0), ("row", 0), (None, 2), (None, 1)}
    for pair in zip(results, layers(*arguments), strict=True):
        assert_close(*pair)
