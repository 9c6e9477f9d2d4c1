"""experts and scaled_grouped_mm, against loops in float64."""

import pytest
import torch
import torch.nn.functional as F
from closeness import assert_close, randn

import autogemm
from autogemm.errors import InputError

T, E, H, INNER, TOP = 21, 5, 256, 128, 3


def layer(where, tokens=T, inner=INNER):
    logits = randn(tokens, E, where=where, dtype=torch.float32)
    weights, indices = logits.softmax(1).topk(TOP)
    matrices = randn(E, 2 * inner, H, where=where, scale=0.2), randn(E, H, inner, where=where, scale=0.1)
    return [randn(tokens, H, where=where), *matrices, indices, weights]


def reference(x, gate_up, down, indices, weights, activation="silu", gate_up_bias=None, down_bias=None):
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(E):
        both = x.double() @ gate_up[expert].double().T + (0 if gate_up_bias is None else gate_up_bias[expert])
        gate, up = both.chunk(2, 1)
        if activation == "gpt_oss":
            hidden = gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7)) * (up.clamp(-7, 7) + 1)
        else:
            hidden = F.silu(gate) * up
        y = hidden @ down[expert].double().T + (0 if down_bias is None else down_bias[expert])
        total = total + y * (weights * (indices == expert)).sum(1, keepdim=True)
    return total


ROUTINGS = {
    "as routed": lambda indices: indices,
    "all on one expert": lambda indices: torch.full_like(indices, 3),
    "int32, with gaps": lambda indices: indices.int().repeat(1, 2)[:, :TOP],
    "out of range": lambda indices: indices * 4 - 3,
    "past 32 bits": lambda indices: indices + (indices % 3 - 1) * 2**32,
    "the least int64": lambda indices: indices.where(indices % 2 == 0, -(2**63)),
}


def test_any_routing_and_the_same_bits_in_every_run(runner):
    x, gate_up, down, indices, weights = layer(runner.where)
    for change in ROUTINGS.values():
        arguments = x, gate_up, down, change(indices), weights
        assert_close(result := autogemm.experts(*arguments), reference(*arguments))
        assert runner.launched(2)
        if runner.name != "interpreter":  # which runs one program at a time, and slowly
            assert torch.equal(result, autogemm.experts(*arguments)) and runner.launched(2)
    assert not autogemm.experts(x, gate_up, down, indices + E, weights * torch.nan).any()
    assert autogemm.experts(*layer(runner.where, tokens=0)).shape == (0, H)
    assert runner.launched(2)


def test_gpt_oss_with_its_biases_and_transposed_weights(runner):
    x, gate_up, down, *routing = layer(where := runner.where)
    more = {"gate_up_bias": randn(E, 2 * INNER, where=where), "down_bias": randn(E, H, where=where)}
    arguments = x, gate_up.mT.contiguous().mT, down.mT.contiguous().mT, *routing
    assert_close(
        autogemm.experts(*arguments, activation="gpt_oss", **more), reference(*arguments, "gpt_oss", **more)
    )
    assert runner.launched(2)


@pytest.mark.parametrize(("format", "inner"), [("int4", INNER), ("mxfp4", 96)])
def test_quantized_experts(runner, format, inner):
    x, *matrices, indices, weights = layer(runner.where, inner=inner)
    packed = [autogemm.quantize(each, format) for each in matrices]
    plain = [each.dequantize() for each in packed]
    assert_close(autogemm.experts(x, *packed, indices, weights), reference(x, *plain, indices, weights))
    assert runner.launched(2)
    if runner.where == "cpu":
        x.requires_grad_()
        results = autogemm.experts(x, *packed, indices, weights), reference(x, *plain, indices, weights)
        assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results), 2e-2)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_of_the_inputs_the_routing_weights_and_the_experts(runner, backend):
    x, gate_up, down, indices, weights = layer(where := runner.where)
    indices, bias = indices.where(indices != 2, -1), randn(E, H, where=where)  # one expert is idle
    leaves = [each.requires_grad_() for each in (x, gate_up, down, weights, bias)]
    function = (
        torch.compile(autogemm.experts, backend=backend, fullgraph=True) if backend else autogemm.experts
    )
    results = (each(x, gate_up, down, indices, weights, down_bias=bias) for each in (function, reference))
    ours, expected = (torch.autograd.grad(y, leaves, randn(T, H, where=where).to(y.dtype)) for y in results)
    for pair in zip(ours, expected, strict=True):
        assert_close(*pair, 1.5e-2)
    assert not ours[1][2].any()
    assert runner.launched(6)


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_scaled_grouped_mm_follows_its_offsets(runner, scaling):
    where = runner.where
    a, b = (randn(*shape, where=where).to(torch.float8_e4m3fn) for shape in ((70, 384), (E, 272, 384)))
    shapes = ((70,), (E, 272)) if scaling == "row" else ((70, 3), (E, 3, 3))
    scale_a, scale_b = (randn(*shape, where=where, dtype=torch.float32).abs() for shape in shapes)
    if scaling == "row":
        wide_a, wide_b = a.double() * scale_a[:, None], b.mT.double() * scale_b[:, None]
    else:
        wide_a = a.double() * scale_a.repeat_interleave(128, 1)
        wide_b = b.mT.double() * scale_b.repeat_interleave(128, 1).repeat_interleave(128, 2)[..., :272]
    for ends in ([3, 3, 40, 41, 70], [0, 0, 0, 70, 70]):
        offs = torch.tensor(ends, dtype=torch.int32, device=where)
        expected = torch.cat(
            [wide_a[i:j] @ each for i, j, each in zip([0, *ends], ends, wide_b, strict=False)]
        )
        assert_close(autogemm.scaled_grouped_mm(a, b.mT, scale_a, scale_b, offs), expected)
        assert runner.launched(1)
    with pytest.raises(InputError, match=r"\(\(70,\), \(5, 272\)\) for rows"):
        autogemm.scaled_grouped_mm(a, b.mT, scale_a[1:], scale_b, offs)


@pytest.mark.gpu
def test_a_captured_layer_follows_a_new_routing(torch_never_wins, launches):
    x, gate_up, down, indices, weights = arguments = layer("cuda")
    autogemm.experts(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = autogemm.experts(*arguments)
    indices.copy_(indices.roll(1, 0) * 2)
    graph.replay()
    assert_close(result, reference(x, gate_up, down, indices, weights))
    assert len(launches) == 4


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (1, lambda x: x[:, 1:], r"must be \(T, H\), \(E, 2I, H\)"),
        (2, lambda x: x.half(), "down is torch.float16"),
        (3, lambda x: x.float(), "int32 or int64"),
        (4, lambda x: x[1:], r"both must be \(21, top\)"),
    ],
)
def test_a_mistake_is_named(place, change, message):
    arguments = layer("cpu")
    arguments[place] = change(arguments[place])
    with pytest.raises(InputError, match=message):
        autogemm.experts(*arguments)
