"""RoPE as the epilogue of q and k, in the spellings that models have."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import tensors
from fusing import fuse_all, fused

BATCH, LENGTH, HEAD, HIDDEN = 2, 3, 16, 8
X, WQ, WK, WV, GAIN, ANGLES = tensors(
    (BATCH, LENGTH, HIDDEN), *[(heads * HEAD, HIDDEN) for heads in (4, 2, 2)], (HEAD,), (BATCH, LENGTH, HEAD)
)


def heads(x):
    return x.view(*x.shape[:2], -1, HEAD)


def as_transformers(x, angles):
    x, angles = x.transpose(1, 2), angles.unsqueeze(1)
    return x * angles.cos() + torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * angles.sin()


def as_glm(x, angles):
    x, angles = x.transpose(1, 2), angles.unsqueeze(1)
    turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    return (x.float() * angles.cos() + turned.float() * angles.sin()).to(x.dtype)


def as_vllm(x, angles):
    (first, second), (cos, sin) = x.chunk(2, -1), angles[:, :, None].chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def as_gpt_fast(x, angles):
    pairs, turns = x.float().reshape(*x.shape[:-1], -1, 2), angles[:1].view(1, LENGTH, 1, -1, 2)
    first = pairs[..., 0] * turns[..., 0] - pairs[..., 1] * turns[..., 1]
    second = pairs[..., 1] * turns[..., 0] + pairs[..., 0] * turns[..., 1]
    return torch.stack([first, second], -1).flatten(3).type_as(x)


def rms(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def attention(rope, norm=lambda x, _: x):
    def function(x, wq, wk, wv, gain, angles):
        q, k = (rope(norm(heads(F.linear(x, w)), gain * i), angles) for i, w in enumerate((wq, wk), 1))
        return q.tanh(), k.tanh(), heads(F.linear(x, wv)).tanh()

    return function


def rotated(function, dtype=torch.float32):
    given = [(x / 2).to(dtype) for x in (X, WQ, WK, WV, GAIN, ANGLES)]
    problems = (fusion.call.problem for fusion in fuse_all(function, *given, extended=True))
    return [problem for problem in problems if problem.expression.head]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(
    ("rope", "swap"),
    [(as_transformers, "halves"), (as_glm, "pairs"), (as_vllm, "halves"), (as_gpt_fast, "pairs")],
)
def test_q_k_and_v_are_one_gemm_that_rotates_the_first_two(rope, swap, norm, dtype):
    (problem,) = rotated(attention(rope, *[rms] * norm), dtype)
    assert problem.parts == (64, 32, 32)
    assert f"swap_{swap}" in problem.epilogue and ("head_mean" in problem.epilogue) == norm


def merged(rope, norm=lambda x, _: x, order=(0, 1, 2), also=lambda _: ()):
    def function(x, wq, wk, wv, gain, angles):
        weights = [(wq, wk, wv)[i] for i in order]
        whole = F.linear(x, torch.cat(weights))
        pieces = dict(zip(order, whole.split([len(w) for w in weights], -1), strict=True))
        q, k = (rope(norm(heads(pieces[i]), gain * (i + 1)), angles) for i in (0, 1))
        return q.tanh(), k.tanh(), heads(pieces[2]).tanh(), *also(whole)

    return function


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 0, 1)])
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("rope", [as_transformers, as_glm, as_vllm])
def test_a_merged_weight_has_only_its_q_and_k_rotated(rope, norm, order):
    (problem,) = rotated(merged(rope, *[rms] * norm, order=order))
    assert (problem.n, problem.parts, "head_mean" in problem.epilogue) == (128, (), norm)


@pytest.mark.parametrize("also", [lambda x: [x], lambda x: [x.sum()], lambda x: [x[..., 8:24].sin()]])
def test_a_merged_product_that_is_also_read_unrotated_stays(also):
    assert not rotated(merged(as_transformers, also=also))


def partly(rope, rest=lambda x: x[..., HEAD:], first=lambda x: x[..., :HEAD]):
    """Two of the usual heads make one, of which half is rotated."""

    def wide(x, angles):
        x = x.view(*x.shape[:2], -1, 2 * HEAD)
        return torch.cat([rope(first(x), angles), rest(x)], -1)

    return wide


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layer", [attention, merged])
@pytest.mark.parametrize("rope", [as_vllm, as_gpt_fast])
def test_the_rest_of_a_head_passes_a_partial_rotation_by(rope, layer, dtype):
    (problem,) = rotated(layer(partly(rope)), dtype)
    assert (problem.n, problem.expression.head) == (128, HEAD)


@pytest.mark.parametrize(
    "how",
    [
        {"rest": lambda x: x[..., :HEAD]},
        {"rest": lambda x: x[..., HEAD:].neg()},
        {"rest": lambda x: x[..., HEAD:-1]},
        {"rest": lambda x: x[..., 1::2]},
        {"rest": lambda x: x[..., :HEAD], "first": lambda x: x[..., HEAD:]},
    ],
)
def test_a_partial_rotation_must_be_completed_by_the_columns_that_it_left(how):
    assert not rotated(attention(partly(as_vllm, **how)))


@pytest.mark.parametrize("is_kept", [False, True])
def test_it_follows_an_adapter_in_its_base_layers_loop(is_kept):
    def function(x, wq, wk, wv, gain, angles):
        q = F.linear(x, wq) + F.linear(F.linear(x, wk[:2]), wq[:, :2]) * 0.5
        return as_transformers(heads(q), angles), *[q] * is_kept

    (problem,) = rotated(function)
    assert (problem.low_rank, len(problem.expression.outputs)) == (2, 1 + is_kept)


@pytest.mark.parametrize(
    "table",
    [
        lambda x: x[0, :, None],
        lambda x: x[:1, :, None],
        lambda x: x[0].T.contiguous().as_strided((LENGTH, 1, HEAD), (HEAD, HEAD, 1)),
    ],
)
def test_a_table_may_be_any_view_and_the_batch_unnamed(table):
    def function(x, wq, wk, wv, gain, angles):
        q = F.linear(x, wq).view(-1, LENGTH, 4, HEAD)
        return q * table(angles) + turned(q, slice(8, None), slice(8)) * table(angles.sin())

    assert rotated(function)


def test_no_nan_of_v_reaches_another_column():
    given = X, WQ, WK, WV.index_fill(0, torch.tensor(3), math.nan), GAIN, ANGLES
    module, _ = fused(function := attention(as_transformers, rms), *given, extended=True)
    torch.testing.assert_close(module(*given), function(*given), equal_nan=True)


def test_what_leaves_the_graph_keeps_its_strides_and_a_product_that_is_read_is_kept():
    def function(x, wq, wk, _, gain, angles):
        q, k = F.linear(x, wq), F.linear(x, wk)
        return as_transformers(rms(heads(q), gain), angles), as_transformers(heads(k), angles), q

    assert [(x.n, len(x.expression.outputs)) for x in rotated(function)] == [(64, 2), (32, 1)]
    given = X, WQ, WK, WV, GAIN, ANGLES
    module, _ = fused(function, *given, extended=True)
    assert [x.stride() for x in module(*given)] == [x.stride() for x in function(*given)]


def test_layers_share_their_tables():
    def function(x, wq, wk, wv, gain, angles):
        cos, sin, ends = angles.cos(), angles.sin(), []
        for layer in range(3):
            q = heads(F.linear(x + layer, wq)).transpose(1, 2)
            turned = torch.cat([-q[..., 8:], q[..., :8]], -1)
            ends.append((q * cos.unsqueeze(1) + turned * sin.unsqueeze(1)).tanh())
        return ends

    module, fusions = fused(function, X, WQ, WK, WV, GAIN, ANGLES, extended=True)
    assert len(fusions) == 3
    assert len(module.graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)) == 2


def turned(x, first, second):
    return torch.cat([-x[..., first], x[..., second]], -1)


@pytest.mark.parametrize(
    "rope",
    [
        lambda x, t: x * t + turned(x, slice(8), slice(8, None)) * t.sin(),  # nothing trades places
        lambda x, t: x * t + turned(x, slice(4, 12), slice(8)) * t.sin(),
        lambda x, t: x * t + turned(x, slice(1, None, 2), slice(0, None, 2)) * t.sin(),
        lambda x, t: x * t + turned(x, slice(8, None), slice(8)),
        lambda x, t: x * t + turned(x, slice(8, None), slice(8)) * x,
        lambda x, t: x * t + turned(x.relu(), slice(8, None), slice(8)) * t.sin(),
        lambda x, t: x * t + turned(x.flip(1), slice(8, None), slice(8)) * t.sin(),
        lambda x, t: torch.add(x * t, turned(x, slice(8, None), slice(8)) * t.sin(), alpha=2),
        lambda x, t: x * t + turned(x, slice(8, None), slice(8)) * (t + torch.arange(x.shape[2])[:, None]),
        lambda x, t: x * t + turned(x, slice(8, None), slice(8)) * 2,
        lambda x, t: x.half() * t + turned(x.long(), slice(8, None), slice(8)) * t,
    ],
)
def test_what_only_looks_like_it_is_left_alone(rope):
    assert not rotated(attention(lambda x, angles: rope(x, angles[:, :, None])))
