"""torch's side of the race, and what serves int8, fp8 and grouped calls where no kernel does."""

import gc
import itertools
import random
import weakref

import pytest
import torch
from random_epilogues import random_epilogue
from routes import tune_at_once

import autogemm
from autogemm import Problem
from autogemm.epilogue import ACC, parse
from autogemm.errors import InputError
from autogemm.runtime import fallback, groups, stock
from autogemm.runtime.evaluate import evaluate
from autogemm.tuning import samples
from autogemm.tuning.verify import Verifier

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(params=["torch wins", "no family"])
def served_by_torch(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "torch wins":
        request.getfixturevalue("planted")
        tune_at_once(monkeypatch, lambda *_: None)


def integers(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(9, 8, 7, dtype="fp32", layout="crc", batch=2),
        Problem(9, 8, 7, dtype="fp32", epilogue="s0 * acc + s1 * full0"),
        Problem(1, 8, 7, dtype="fp32", epilogue="relu(acc + row0), acc + row0"),
        Problem(9, 8, 7, dtype="fp32", epilogue="relu(acc + row0), acc"),
        Problem(9, 8, 7, dtype="fp32", epilogue="bias", parts=(3, 5)),
        *(
            Problem(m, 8, 7, dtype="fp32", op="gated_linear", epilogue=epilogue)
            for m in (1, 9)
            for epilogue in ("acc * up", "acc * silu(up)", "tanh(acc) - up", "silu(acc) * up, acc")
        ),
        Problem(9, 8, 7, out_dtype="fp32"),
        Problem(9, 8, 7, dtype="int8", batch=2),
        Problem(9, 8, 7, op="grouped_mm", batch=3),
        *(Problem(9, 144, 272, dtype="e4m3", scaling=s, epilogue="bias") for s in ("tensor", "row", "block")),
        *(
            Problem(
                9,
                8,
                7,
                dtype="fp32",
                op=op,
                epilogue=random_epilogue(random.Random(seed), op != "matmul", ("",)),
            )
            for seed, op in enumerate(["matmul", "gated_linear"] * 8)
        ),
    ],
    ids=str,
)
def test_the_baseline_does_the_same_work_as_a_kernel(problem):
    operands = samples.sample(problem, torch.device("cpu"))

    def run():
        for out, value in zip(operands.having("out"), fallback.run(operands), strict=True):
            out.copy_(value.clone())

    assert Verifier(problem, operands).fault(run) is None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"epilogue": "bias,gelu,residual"},
        {"op": "gated_linear"},
        {"op": "grouped_mm", "batch": 3, "epilogue": "bias"},
    ],
    ids=str,
)
def test_torchs_call_may_round_at_each_step_but_not_stray(options):
    problem = Problem(64, 128, 256, **options)
    operands = samples.sample(problem, torch.device("cpu"))
    verifier, (out,) = Verifier(problem, operands), fallback.run(operands)
    assert verifier.torch_fault([out]) is None
    assert "elements are wrong" in verifier.torch_fault([out * 1.3])


@pytest.mark.parametrize(("k", "padded"), [(512, 4), (768, 8), (1408, 12), (11008, 88)])
def test_cublas_gets_block_scales_that_are_padded(k, padded, monkeypatch):
    given = []
    monkeypatch.setattr(stock, "scaled_mm_v2", lambda *args: given.extend(args) or torch.ones(12, 256))
    b, scale_a, scale_b = torch.ones(256, k).to(E4M3), torch.rand(9, k // 128), torch.rand(k // 128, 2)
    assert autogemm.scaled_mm(b[:9], b.T, scale_a, scale_b).shape == (9, 256)
    a, (of_a,), (of_b,) = given[0], given[2], given[5]
    assert a.shape == (12, k) and of_a.stride() == (1, 12) and torch.equal(of_a[:9], scale_a)
    assert of_b.stride() == (1, padded) and torch.equal(of_b[: k // 128], scale_b)


@pytest.mark.parametrize("has_bias", [False, True])
def test_torchs_fp8_call_gets_dense_vectors_and_writes_the_output_itself(has_bias, monkeypatch):
    given, theirs = [], stock.scaled_mm
    monkeypatch.setattr(
        stock, "scaled_mm", lambda *args, out: (given.append((*args[2:5], out)), theirs(*args, out=out))[1]
    )
    a, out = torch.ones(16, 32).to(E4M3), torch.empty(16, 16, dtype=torch.bfloat16)
    scales, biases = (
        (torch.ones(16, 2)[:, :1], torch.full((1, 1), 2.0).expand(1, 16)),
        [out.new_ones(32)[::2]],
    )
    signature = Problem(16, 16, 32, dtype="e4m3", scaling="row", epilogue="bias" * has_bias).signature
    (found,) = fallback.Fallback(signature)((a, a.T, *biases[:has_bias], *scales), (), (out,))
    ((*vectors, into),) = given
    assert all(x is None or x.is_contiguous() for x in vectors) and into is out
    assert torch.equal(found, torch.full_like(out, 64 + has_bias))


def test_int8_products_are_exact(served_by_torch):
    lefts, rights = [(0, 5), (5,), (3, 5), (2, 3, 5)], [(5,), (5, 0), (5, 7), (2, 5, 7)]
    for a, b in itertools.product(
        itertools.starmap(integers, lefts), list(itertools.starmap(integers, rights))
    ):
        expected = a.int() @ b.int()
        torch.testing.assert_close(autogemm.matmul(a, b), expected)
        torch.testing.assert_close(autogemm.matmul(a, b, out=torch.empty_like(expected)), expected)
    long = torch.full((1, 100_001), 127, dtype=torch.int8)
    assert autogemm.matmul(long, long.T).item() == 127 * 127 * 100_001
    a, b = integers(2, 3, 5), integers(5, 7)
    torch.testing.assert_close(torch.vmap(autogemm.matmul, (0, None))(a, b), a.int() @ b.int())
    assert autogemm.matmul(a[:0], b.expand(0, 5, 7)).shape == (0, 3, 7)


@pytest.mark.parametrize("m", [0, 1, 5])
@pytest.mark.parametrize(
    ("scaling", "dtypes"),
    [
        *itertools.product(("tensor", "row"), ((E4M3, E4M3), (E5M2, E4M3), (torch.int8, torch.int8))),
        ("block", (E4M3, E4M3)),
    ],
)
def test_scaled_mm(m, scaling, dtypes, served_by_torch):
    n, k = 144, 272
    a, b = (4 * torch.randn(m, k)).to(dtypes[0]), (4 * torch.randn(n, k)).to(dtypes[1]).T
    shapes = {"tensor": ((), (1,)), "row": ((m, 1), (1, n)), "block": ((m, 3), (3, 2))}[scaling]
    scale_a, scale_b = wide_a, wide_b = [(torch.rand(shape) + 0.5) / 16 for shape in shapes]
    if scaling == "block":
        blocks = torch.arange(k) // 128
        wide_a, wide_b = scale_a[:, blocks], scale_b[blocks][:, blocks[:n]]
    product, bias = (a.double() * wide_a) @ (b.double() * wide_b), torch.randn(n).bfloat16()
    exact = autogemm.scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.float32)
    torch.testing.assert_close(exact, product.float(), rtol=1e-4, atol=1e-4)
    biased = autogemm.scaled_mm(a, b, scale_a, scale_b, bias=bias)
    torch.testing.assert_close(biased, (product + bias).bfloat16(), rtol=0.02, atol=0.02)


def test_scaled_mm_never_drops_a_gradient(served_by_torch):
    a, one, bias = integers(16, 16), torch.ones(()), torch.zeros(16, requires_grad=True)
    autogemm.scaled_mm(a, a.T, one, one, bias=bias, out_dtype=torch.float32).sum().backward()
    assert bias.grad.tolist() == [16] * 16


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize(
    ("offs", "ends"),
    [
        *((each, each) for each in ([2, 2, 7], [0, 0, 7], [7, 7, 7], [1, 2, 4])),
        ([4, 2, 6], [4, 4, 6]),
        ([-3, 9, 5], [0, 7, 7]),
    ],
)
def test_grouped_mm(is_captured, offs, ends, served_by_torch, monkeypatch):
    monkeypatch.setattr(groups, "_is_readable", lambda _: not is_captured)
    a, b, offs = torch.randn(7, 8), torch.randn(3, 4, 8).mT, torch.tensor(offs, dtype=torch.int32)
    expected = torch.cat([a[start:end] @ w for start, end, w in zip([0, *ends], ends, b, strict=False)])
    torch.testing.assert_close(autogemm.grouped_mm(a, b, offs)[: ends[-1]], expected)
    assert groups.in_range(offs, len(a)).tolist() == ends


@pytest.mark.parametrize("epilogue", ["bias,gelu", "gelu_tanh", "silu", "bias,relu", "relu,residual"])
def test_torchs_last_step_writes_the_output_itself(epilogue):
    problem = Problem(9, 8, 7, dtype="fp32", epilogue=epilogue)
    operands = samples.sample(problem, torch.device("cpu"))
    assert Verifier(problem, operands).fault(lambda: fallback.run(operands)) is None


@pytest.mark.parametrize("epilogue", ["", "bias", "bias,gelu"])
def test_parts_are_written_to_their_own_columns(epilogue):
    problem = Problem(256, 256, 8, dtype="fp32", epilogue=epilogue, parts=(128, 64, 64))
    operands = samples.sample(problem, torch.device("cpu"))
    assert Verifier(problem, operands).fault(lambda: fallback.run(operands)) is None
    assert (fallback.Fallback(problem.signature).in_place is None) == ("gelu" in epilogue)


def temporaries(operands):
    """The most memory that torch's call holds at once, in outputs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        fallback.run(operands)
    events = [x for x in run.profiler.kineto_results.events() if x.name() == "[memory]"]
    held = itertools.accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns()))
    return max(held) / operands["out0"].nbytes


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_a_gated_call_holds_one_product_beside_its_output(activation):
    problem = Problem(256, 256, 8, dtype="fp32", op="gated_linear", epilogue=f"{activation}(acc) * up")
    operands = samples.sample(problem, torch.device("cpu"))
    assert Verifier(problem, operands).fault(lambda: fallback.run(operands)) is None
    assert temporaries(operands) < 1.1


@pytest.mark.parametrize(
    "epilogue", ["silu(acc + full0 * 0.5) * full1, acc + full0 * 0.5", "exp(acc * col0) * row1 + full2"]
)
def test_a_chain_that_is_widened_takes_a_few_rows_at_a_time(epilogue, monkeypatch):
    monkeypatch.setattr(fallback, "_WIDENED_AT_ONCE", 9 * 256)
    problem = Problem(256, 256, 8, epilogue=epilogue)
    operands = samples.sample(problem, torch.device("cpu"))
    assert Verifier(problem, operands).torch_fault(fallback.run(operands)) is None
    assert temporaries(operands) < len(problem.expression.outputs)  # `run` allocates a second output


def test_a_packed_weight_is_unpacked_once_for_all_the_rows(monkeypatch):
    monkeypatch.setattr(fallback, "_WIDENED_AT_ONCE", 9 * 128)
    problem = Problem(32, 128, 128, epilogue="acc * 0.5 + full0", weights="int4", group_size=128)
    operands, unpacked, dequantize = (
        samples.sample(problem, torch.device("cpu")),
        [],
        fallback.packing.dequantize,
    )
    verifier = Verifier(problem, operands)
    with monkeypatch.context() as patch:
        patch.setattr(fallback.packing, "dequantize", lambda *x: unpacked.append(x) or dequantize(*x))
        values = fallback.run(operands)
    assert verifier.torch_fault(values) is None and len(unpacked) == 1


def test_the_parts_of_an_a_by_columns_stay_aligned():
    assert fallback._rows_at_once(torch.empty(4096, 14336, device="meta")) == 1152


def test_torchs_last_step_is_right_for_an_output_by_columns():
    x, out = torch.randn(3, 4), torch.empty(4, 3).mT
    (y,) = evaluate(parse("gelu(acc)"), {ACC: x}, [], (), out)
    torch.testing.assert_close(y, torch.nn.functional.gelu(x))


def test_an_epilogues_intermediates_are_freed_without_the_garbage_collector():
    acc = torch.ones(3)
    alive = weakref.ref(acc)
    gc.disable()
    try:
        evaluate(parse("relu(acc) * 2"), {ACC: acc}, [], [])
        del acc
        assert alive() is None
    finally:
        gc.enable()


def test_each_group_has_its_own_bias(served_by_torch):
    a, b, bias = torch.randn(7, 8), torch.randn(3, 4, 8).mT, torch.randn(3, 4)
    ours = autogemm.grouped_mm(a, b, torch.tensor([2, 2, 6], dtype=torch.int32), bias=bias)
    torch.testing.assert_close(ours[:6], torch.cat([a[:2] @ b[0] + bias[0], a[2:6] @ b[2] + bias[2]]))


def test_the_verifier_refuses_one_bias_for_all_groups():
    problem = Problem(64, 8, 7, op="grouped_mm", batch=3, epilogue="bias")
    operands = samples.sample(problem, torch.device("cpu"))
    product = groups.grouped_mm(operands["a"][0], operands.having("b")[0], operands["offsets"].flatten())
    (out,), (bias,) = operands.having("out"), operands.having("input")
    assert Verifier(problem, operands).fault(lambda: out.copy_(product + bias[0]))


def test_grouped_mm_has_gradients(served_by_torch):
    tensors = a, b, bias = [torch.randn(shape, requires_grad=True) for shape in ((5, 4), (2, 4, 3), (2, 3))]
    ours = autogemm.grouped_mm(a, b, torch.tensor([2, 5], dtype=torch.int32), bias=bias)
    theirs = torch.cat([a[:2] @ b[0] + bias[0], a[2:] @ b[1] + bias[1]])
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), tensors) for y in (ours, theirs)))


FP8, ONE, ROWS, STACK = torch.ones(16, 16).to(E4M3), torch.ones(()), torch.ones(4, 8), torch.ones(2, 8, 8)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: autogemm.scaled_mm(FP8, FP8, ONE, ONE), "column-major b"),
        (lambda: autogemm.scaled_mm(FP8, FP8.T[:8], ONE, ONE), "their K are"),
        (lambda: autogemm.scaled_mm(FP8, FP8.T, 1.0, ONE), "scale_a must be a tensor"),
        (lambda: autogemm.scaled_mm(FP8, FP8.T, torch.ones(3), ONE), r"the scales are \(3,\)"),
        (lambda: autogemm.scaled_mm(FP8, FP8.T, ONE, ONE, bias=torch.ones(3)), "bias must hold 16"),
        (lambda: autogemm.scaled_mm(FP8, FP8.T, ONE, ONE, out_dtype="bf16"), "out_dtype must be"),
        (lambda: autogemm.scaled_mm(ROWS, ROWS.T, ONE, ONE), "not torch.float32"),
        (lambda: autogemm.scaled_mm(ROWS.byte(), ROWS.byte().T, ONE, ONE), "not torch.uint8"),
        (lambda: autogemm.grouped_mm(ROWS, STACK, None), "need offs"),
        (lambda: autogemm.grouped_mm(ROWS, STACK, [2, 4]), "offs must be a tensor"),
        (lambda: autogemm.grouped_mm(ROWS, STACK, torch.tensor([2, 4])), "must hold 2 int32"),
        (lambda: autogemm.grouped_mm(ROWS.T, STACK, torch.tensor([2, 4]).int()), "their K are"),
        (lambda: autogemm.grouped_mm(ROWS, STACK, torch.tensor([2, 4]).int(), bias=ROWS), "for each group"),
    ],
)
def test_bad_operands_get_one_line(call, cause, served_by_torch):
    with pytest.raises(InputError, match=cause) as caught:
        call()
    assert "\n" not in str(caught.value)
