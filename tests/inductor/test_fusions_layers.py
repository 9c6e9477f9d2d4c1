"""Fusions of quantized weights, groups and norms."""

import pytest
import torch
import torch.nn.functional as F
from closeness import assert_close, randn
from fusing import apply, find, trace

import autogemm
from autogemm.device import CPU
from autogemm.inductor.codegen.lowering import planned_gemm
from autogemm.inductor.graph import normed_loads, sites
from autogemm.inductor.select import contest, race, report
from autogemm.ops.quantized import eight_bit

X, WEIGHT, FACTORS = randn(2, 3, 128), randn(128, 128, scale=0.1), randn(128)


def problems(function, *args, finder=find):
    module = trace(function, *args)
    if fusions := finder(module):
        apply(module, fusions)
    module.recompile()
    torch.testing.assert_close(module(*args), function(*args), rtol=3e-2, atol=3e-2)
    return [fusion.call.problem for fusion in fusions]


def packed(*widths):
    weights = [autogemm.quantize(randn(n, 128, scale=0.1, seed=i), "int4") for i, n in enumerate(widths)]
    return [x for weight in weights for x in weight.packed.encoded.tensors]


def linear(x, words, row_scales):
    rows = torch.ops.autogemm.gemm([x.flatten(0, -2), words, row_scales], '{"weights": "int4"}')
    return rows.view(*x.shape[:-1], -1)


def test_packed_weights_take_an_epilogue_a_gate_and_neighbours():
    (chain,) = problems(lambda x, *w: F.gelu(linear(x, *w) + 1) + x, X, *packed(128))
    assert (chain.weights, chain.epilogue) == ("int4", "gelu(acc + 1.0) + full0")
    (pair,) = problems(lambda x, *w: F.silu(linear(x, *w[:2])) * linear(x, *w[2:]), X, *packed(72, 72))
    assert pair.op == "gated_linear"
    (parts,) = problems(
        lambda x, *w: [linear(x, *w[i : i + 2]).sum() / 99 for i in (0, 2)], X, *packed(128, 64)
    )
    assert parts.parts == (128, 64)


@pytest.mark.parametrize(("width", "is_gated"), [(256, True), (144, False)])
def test_a_merged_packed_weight_parts_only_between_slabs(width, is_gated):
    def mlp(x, *weight):
        gate, up = linear(x, *weight).chunk(2, -1)
        return F.silu(gate) * up

    assert [each.op for each in problems(mlp, X, *packed(width))] == ["gated_linear"] * is_gated


def test_a_grouped_gemm_takes_an_epilogue_and_a_gate():
    def gated(a, b, offs):
        gate, up = torch._grouped_mm(a, b, offs).chunk(2, -1)
        return F.silu(gate) * up

    arguments = X.flatten(0, 1), randn(3, 128, 128, scale=0.1).mT, torch.tensor([1, 1, 6]).int()
    assert [x.epilogue for x in problems(gated, *arguments)] == ["silu(acc) * up"]
    biased = problems(lambda v, *rest: F.relu(torch._grouped_mm(*rest) + v), FACTORS, *arguments)
    assert [(x.op, x.epilogue) for x in biased] == [("grouped_mm", "relu(acc + row0)")]


def llama_norm(x, factors, dim=-1):
    wide = x.float()
    return factors * (wide * torch.rsqrt(wide.pow(2).mean(dim, keepdim=True) + 1e-5)).to(x.dtype)


def with_norms(module):
    read = [sites.of_fused(x) if x.target is planned_gemm else sites.read(x) for x in module.graph.nodes]
    return [fusion for site in read if site and (fusion := normed_loads.find(site))]


NORMS = {
    "llama": (llama_norm, "rms"),
    "rms_norm": (lambda x, w: F.rms_norm(x, (128,), w, 1e-5), "rms"),
    "layer_norm": (lambda x, w: F.layer_norm(x, (128,), w, w), "layer"),
    "over another axis": (lambda x, w: llama_norm(x, w, dim=1), None),
    "of something not in memory": (lambda x, w: llama_norm(x * 2, w), None),
    "with computed factors": (lambda x, w: llama_norm(x, 1 + w.float()).to(x.dtype), None),
    "of another tensor's size": (
        lambda x, w: (
            w * (x.float() * torch.rsqrt((x + 1).float().pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)
        ),
        None,
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_found_only_where_a_kernel_computes_the_same(name):
    norm, kind = NORMS[name]
    found = problems(
        lambda x, w, factors: F.linear(norm(x, factors), w), X, WEIGHT, FACTORS, finder=with_norms
    )
    assert [(each.norm, each.norm_eps) for each in found] == [(kind, pytest.approx(1e-5))] * bool(kind)


def test_a_frozen_program_fuses_a_norm_that_won_with_an_earlier_kernel(empty_cache, monkeypatch):
    module = trace(lambda x, w, factors: F.linear(llama_norm(x, factors), w), X, WEIGHT, FACTORS)
    (fusion,) = with_norms(module)
    monkeypatch.setattr(contest, "_enter_chains", lambda *_: {})
    monkeypatch.setattr(race, "measure", lambda *_: {contest.FUSED: 1.0, contest.UNFUSED: 2.0})
    monkeypatch.setattr(report, "kernel_of", str)
    for mode, kernel in (("tune", "glanced"), ("frozen", "searched")):
        monkeypatch.setenv("AUTOGEMM_MODE", mode)
        monkeypatch.setattr(contest, "stored_result", lambda *_, kernel=kernel: kernel)
        assert contest.norm_wins(fusion, CPU)


def test_a_norm_that_is_needed_elsewhere_stays():
    def function(x, w, factors):
        return F.linear(y := llama_norm(x, factors), w), y

    assert not problems(function, X, WEIGHT, FACTORS, finder=with_norms)


def test_a_norm_joins_a_fusion_and_follows_one():
    def block(x, first, gate, up, factors):
        x = x + F.linear(x, first)
        y = llama_norm(x, factors)
        return F.silu(F.linear(y, gate)) * F.linear(y, up), x

    arguments = X, WEIGHT, WEIGHT.flip(0), WEIGHT.flip(1), FACTORS
    module = trace(block, *arguments)
    apply(module, find(module))
    (fusion,) = with_norms(module)
    apply(module, [fusion])
    module.recompile()
    assert (fusion.call.problem.norm, fusion.call.problem.op) == ("rms", "gated_linear")
    assert "rsqrt" not in module.code
    for pair in zip(module(*arguments), block(*arguments), strict=True):
        assert_close(*pair, 2e-2)


@pytest.mark.parametrize(("weights", "activations"), [("int4", "e4m3"), ("e4m3", "e4m3"), ("int8", "int8")])
def test_rounded_rows_take_an_epilogue_but_no_gate(weights, activations):
    encoded = autogemm.quantize(randn(128, 128, scale=0.1), weights, activations=activations).packed.encoded

    def mlp(x, words, row_scales):
        weight = encoded._replace(words=words, row_scales=row_scales)
        gate, up = (eight_bit.product(x, (weight,)) for _ in range(2))
        return F.silu(gate) * up

    found = problems(mlp, X, *encoded.tensors)
    assert found and all(x.dtype == activations and not x.signature.gated for x in found)
    assert any("silu" in x.epilogue for x in found)
