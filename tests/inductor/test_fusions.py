"""Finding fusions and rewriting graphs. Nothing is tuned or compiled here, so torch runs each fused call."""

import math
import operator
import random

import pytest
import torch
import torch.nn.functional as F
from fusing import aten, epilogues, fuse_all, operands, products, randn, rewriter, trace

from autogemm import epilogue
from autogemm.inductor.codegen.call import Call
from autogemm.inductor.graph.activations import recognise


def gelu_new(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def both(y, function):
    return function(y), y


def halves(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w, v, b, r: F.gelu(F.linear(x, w, b)), ["gelu(acc + row0)"]),
        (lambda x, w, v, b, r: gelu_new(F.linear(x, w)), ["gelu_tanh(acc)"]),
        (lambda x, w, v, b, r: F.gelu(F.linear(x, w), approximate="tanh"), ["gelu_tanh(acc)"]),
        (lambda x, w, v, b, r: r + F.silu(F.linear(x, w, b)), ["silu(acc + row0) + full1"]),
        (lambda x, w, v, b, r: F.linear(x, w).clamp(-1, 2) * r[..., :1], ["clamp(acc, -1.0, 2.0) * col0"]),
        (lambda x, w, v, b, r: torch.sub(b[0], F.linear(x, w), alpha=2), ["one0 - acc * 2.0"]),
        (lambda x, w, v, b, r: both(F.linear(x, w, b), F.gelu), ["gelu(acc + row0), acc + row0"]),
        (lambda x, w, v, b, r: F.silu(F.linear(x, w)) * F.linear(x, v), ["silu(acc) * up"]),
        (lambda x, w, v, b, r: F.linear(x, v) * F.gelu(F.linear(x, w)), ["gelu(acc) * up"]),
        (lambda x, w, v, b, r: halves(F.linear(x, w)), ["silu(acc) * up"]),
        (lambda x, w, v, b, r: halves(F.linear(x, w, b)), ["silu(acc + row0) * (up + row1)"]),
        (lambda x, w, v, b, r: (y := x @ w.T)[..., :8] * F.relu(y[..., 8:]), ["relu(acc) * up"]),
        (
            lambda x, w, v, b, r: torch.addmm(b, x[0], w.T, alpha=2, beta=3).relu(),
            ["relu(s0 * acc + s1 * row0)"],
        ),
        (lambda x, w, v, b, r: (x @ x.mT / 4).tanh(), ["tanh(acc / 4.0)"]),
        (lambda x, w, v, b, r: aten.gelu_backward(x @ w.T, r), ["gelu_grad(acc, full0)"]),
        (
            lambda x, w, v, b, r: aten.gelu_backward(x @ w.T, r, approximate="tanh"),
            ["gelu_tanh_grad(acc, full0)"],
        ),
        (lambda x, w, v, b, r: aten.silu_backward(x @ w.T, r), ["silu_grad(acc, full0)"]),
        (lambda x, w, v, b, r: aten.threshold_backward(x @ w.T, r, 0), ["relu_grad(acc, full0)"]),
    ],
)
def test_a_chain_becomes_an_epilogue(function, expected, dtype):
    assert epilogues(function, *operands(dtype)) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, v, b, r: (y := F.linear(x, w)) - y.mean(-1, keepdim=True),
        lambda x, w, v, b, r: F.linear(x, w) + r[0],  # varies along only some of the rows' dimensions
        lambda x, w, v, b, r: F.linear(x, w).reshape(2, 3, 4, 4) + b[:4],
        lambda x, w, v, b, r: F.linear(x, w).mT.relu(),
        lambda x, w, v, b, r: F.linear(x[0], w) + r,  # the sum is larger than the product
        lambda x, w, v, b, r: F.linear(x, w).clamp(max=math.inf),
        lambda x, w, v, b, r: F.linear(x, w).long() * 2,
        lambda x, w, v, b, r: F.linear(x, w) * (r > 0),
        lambda x, w, v, b, r: F.linear(x, w).bfloat16(),  # fp32 kernels write fp32
        lambda x, w, v, b, r: (F.linear(x, w), F.linear(x, v)),  # the caller would see the strides
    ],
)
def test_what_no_kernel_can_do_is_left_alone(function):
    assert fuse_all(function, *operands()) == []


def test_values_that_are_used_elsewhere_stay_right():
    def function(x, w, v, b, r):
        y = F.linear(x, w, b)
        z = y.relu()
        return y.sum(0), z, z.exp(), (z + r).tanh(), F.linear(z + r, v.T).sigmoid()

    assert epilogues(function, *operands()) == ["relu(acc + row0), acc + row0", "sigmoid(acc)"]


FUSIONS_BY_SEED = [*map(int, "3130033222253212212422313225221221332122")]


@pytest.mark.parametrize(("seed", "count"), list(enumerate(FUSIONS_BY_SEED)))
def test_random_graphs_keep_their_values(seed, count):
    unary = [
        F.silu,
        F.gelu,
        gelu_new,
        F.relu,
        torch.tanh,
        torch.neg,
        lambda y: y.softmax(-1),
        lambda y: y / 2,
    ]

    def function(x, w, v, b, r):
        draw, values = random.Random(seed), [F.linear(x, w), F.linear(x, v, b), r]
        for _ in range(8):
            first, second = draw.choice(values[-3:]), draw.choice([*values, b, r[..., :1], b[0]])
            steps = [
                lambda y, _: draw.choice(unary)(y),
                lambda y, z: draw.choice([operator.add, operator.mul, operator.sub, torch.maximum])(z, y),
                lambda y, _: F.linear(y[..., :8], draw.choice([w, v])).tanh(),
                lambda y, _: (F.silu(y[..., :8]) * y[..., 8:]) @ w.T,
                lambda y, _: y.reshape(3, 2, 16).sigmoid().reshape(2, 3, 16),
            ]
            values.append(draw.choices(steps, [4, 5, 2, 1, 1])[0](first, second))
        return [values[-1] + values[0], values[-2].sum(-1), *draw.sample(values[3:], 2)]

    assert len(fuse_all(function, *operands())) == count


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b: ((a @ b).float().square() / 1e4).half(), "acc * acc / 10000.0"),
        (lambda a, b: (((a @ b).float() + 1e4) - 1e4).half(), "acc + 10000.0 - 10000.0"),
        (
            lambda a, b: ((a @ b).float() / (b[0].float() * 1e4).square() * 1e8).half(),
            "acc / (row0 * 10000.0 * (row0 * 10000.0)) * 100000000.0",
        ),
    ],
)
def test_where_torch_runs_a_fused_call_it_computes_in_fp32_too(function, expected):
    assert epilogues(function, (randn(6, 8) * 200).half(), randn(8, 16).half()) == [expected]


def test_a_half_of_a_merged_product_keeps_its_place_in_memory():
    def function(x, w, v, b, r):
        gate, up = F.linear(x[0], w).chunk(2, -1)
        return F.silu(gate) * up, gate.as_strided((3, 4), (8, 1)).sum(0)

    assert epilogues(function, *operands()) == []


def test_a_gated_pair_that_keeps_both_products_becomes_a_chain():
    def forward(x, w, v, b, r):
        gate, up = F.linear(x, w), F.linear(x, v)
        return F.silu(gate) * up, gate, up

    assert epilogues(forward, *operands()) == ["silu(acc) * full0, acc"]


def test_the_gradients_of_a_gated_pair_are_two_outputs():
    def backward(x, w, gate, up):
        gradient = x @ w.T
        return gradient * F.silu(gate), aten.silu_backward(gradient * up, gate)

    x, w, _, _, r = operands()
    assert epilogues(backward, x, w, r, r + 1) == ["silu_grad(acc * full0, full1), acc * silu(full1)"]


def test_autograds_gradient_of_a_gelu_that_is_spelled_out():
    def backward(x, w, v, b, r):
        return torch.func.vjp(gelu_new, r)[1](x @ w.T)[0]

    assert epilogues(backward, *operands()) == ["gelu_tanh_grad(acc, full0)"]


@pytest.mark.parametrize("has_bias", [False, True])
def test_gemms_that_share_an_input_lie_side_by_side(has_bias):
    def attend(x, *weights):
        q, k, v = (F.linear(x, w, w.sum(1) if has_bias else None).reshape(2, 3, -1, 4) for w in weights)
        return q.sum(2) + k.sum(2) * v.sum(2)

    (fusion,) = fuse_all(attend, randn(2, 3, 8), randn(16, 8), randn(4, 8), randn(8, 8))
    assert (fusion.call.problem.parts, fusion.call.problem.epilogue) == ((16, 4, 8), "acc + row0" * has_bias)


def test_adapters_do_not_part_the_gemms_that_they_adapt():
    def function(x, *weights):
        return [(x @ weight.T).sum(1) for weight in weights]

    weights = (randn(width, 8) for width in (64, 2, 16, 2, 16, 2))
    assert [x.call.problem.parts for x in fuse_all(function, randn(6, 8), *weights)] == [
        (64, 16, 16),
        (2, 2, 2),
    ]


def test_a_gemm_whose_weight_comes_from_its_neighbour_stays_apart():
    assert fuse_all(lambda x, w: (x @ (x @ w).softmax(0)).sum(), randn(8, 8), randn(8, 8) + 1) == []


def test_a_chain_that_the_next_kernel_would_absorb_saves_only_a_read():
    (alone,) = fuse_all(lambda x, w, v, b, r: F.linear(x, w) + r, *operands())
    (absorbed,) = fuse_all(lambda x, w, v, b, r: F.rms_norm(F.linear(x, w) + r, [16]), *operands())
    assert (alone.has_own_kernel, alone.saved_bytes) == (True, 12)
    assert (absorbed.has_own_kernel, absorbed.saved_bytes) == (False, 4)
    assert absorbed.call.problem == alone.call.problem


@pytest.mark.parametrize(("is_read_before", "savings"), [(False, (False, 8)), (True, (True, 12))])
def test_an_input_that_the_chains_kernel_would_compute_keeps_that_kernel(is_read_before, savings):
    def function(x, weight, base, adapter):
        up = base + adapter  # which a backward pass needs too, as in LoRA
        before = up.flatten().cumsum(0) if is_read_before else base
        return F.silu(F.linear(x, weight)) * up, up, up.sum(), before

    x, weight, _, _, base = operands()
    (fusion,) = fuse_all(function, x, weight, base, base + 1)
    assert (fusion.call.problem.epilogue, fusion.has_own_kernel, fusion.saved_bytes) == (
        "silu(acc) * full0",
        *savings,
    )


@pytest.mark.parametrize(("dimension", "has_own_kernel"), [(0, True), (1, False)])
def test_the_gradient_of_a_bias_does_not_absorb_a_chain(dimension, has_own_kernel):
    def backward(x, w, v, b, r):
        gradient = aten.gelu_backward(x[0] @ w.T, r[0])
        return gradient @ v, gradient.sum(dimension)

    (fusion,) = fuse_all(backward, *operands())
    assert fusion.has_own_kernel == has_own_kernel


def test_int8_scales_are_an_epilogue():
    def function(a, b, rows, columns):
        return (torch._int_mm(a, b.T) * rows * columns).bfloat16()

    a, b = (randn(rows, 16, dtype=torch.int8) for rows in (32, 8))
    (fusion,) = fuse_all(function, a, b, randn(32, 1), randn(8))
    assert str(fusion.call.problem) == "32x8x16 int8 rcr acc * col0_fp32 * row1_fp32"


@pytest.mark.parametrize(("scaling", "shapes"), [("tensor", [(), ()]), ("row", [(32, 1), (1, 48)])])
def test_a_scaled_gemm_keeps_its_scales_and_bias(scaling, shapes):
    if scaling == "row" and torch.__version__ < "2.13":
        pytest.skip("this torch has no row scales on the CPU")

    def function(a, b, scale_a, scale_b, bias):
        return torch._scaled_mm(a, b.T, scale_a, scale_b, bias, None, torch.bfloat16, True).relu()

    a, b = (randn(rows, 16, dtype=torch.float8_e4m3fn) for rows in (32, 48))
    scales = [randn(*shape).abs() / 4 for shape in shapes]
    (fusion,) = fuse_all(function, a, b, *scales, randn(48, dtype=torch.bfloat16))
    assert str(fusion.call.problem) == f"32x48x16 e4m3 rcr scaled_mm {scaling} fast_accum relu(acc + row0)"


def test_the_second_scaled_interface_and_grouped_gemms_are_read():
    def function(a, b, scale_a, scale_b, x, w, offs):
        row = F.ScalingType.RowWise
        return F.scaled_mm(a, b.T, scale_a, row, scale_b, row), torch._grouped_mm(x, w.mT, offs)

    fp8 = [torch.empty(rows, 16, dtype=torch.float8_e4m3fn, device="meta") for rows in (32, 48)]
    scales = [torch.empty(shape, device="meta") for shape in ((32, 1), (1, 48))]
    grouped = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((64, 16), (4, 32, 16))]
    module = trace(function, *fp8, *scales, *grouped, torch.empty(4, dtype=torch.int32, device="meta"))
    assert [str(site.call().problem) for site in products(module)] == [
        "32x48x16 e4m3 rcr scaled_mm row",
        "64x32x16 bf16 rcr grouped_mm batch=4",
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.cfloat, torch.int32])
def test_a_one_row_gemm_can_become_a_reduction(dtype):
    scale = {torch.float64: 1e40, torch.cfloat: 1j, torch.int32: 1e8}.get(
        dtype, 1
    )  # fp32 holds none of these
    x, w = (randn(1, 8).double() * scale).to(dtype), randn(16, 8, dtype=dtype)
    module = trace(F.linear, x, w)
    fake_mode, rewriting = rewriter(module)
    with fake_mode, rewriting:
        (gemm,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
        rewriting.to_reduction(gemm)
    module.recompile()
    assert gemm not in module.graph.nodes
    torch.testing.assert_close(module(x, w), F.linear(x, w))


@pytest.mark.parametrize("rows", [2, 3, 7, 100, 5000, 40000])
def test_a_dynamic_m_asks_for_a_table_from_1(rows):
    module = trace(torch.mm, torch.empty(rows, 9), torch.empty(9, 11), mode="symbolic")
    call = products(module)[0].call()
    assert call.dynamic[:2] == ("m", 1) and max(rows, 16384) <= call.job.last <= max(3 * rows, 16384)
    assert Call.parse(str(call)) == call


@pytest.mark.parametrize(
    "text",
    [
        "sigmoid(acc * 1.702) * acc",
        "acc * sigmoid(up)",
        "minimum(acc, 50.0) * sigmoid(acc)",  # silu wherever it is likely to be sampled
        "acc * 0.5 * (erf(acc * 0.7071) + 1.0)",
        "(acc + 30.0) * tanh(acc + 30.0)",
    ],
)
def test_near_misses_are_not_taken_for_activations(text):
    expression = epilogue.parse(text).outputs[0]
    assert recognise(expression) == expression


def test_an_epsilon_beside_an_activation_is_kept():
    assert str(recognise(epilogue.parse("acc / (1 + exp(-acc)) + 1e-20").outputs[0])) == "silu(acc) + 1e-20"
