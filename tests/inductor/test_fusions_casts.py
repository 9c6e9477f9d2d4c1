"""A fused chain may skip the rounding between floats, as Inductor does, and nothing else."""

import operator
import random

import fusing
import pytest
import torch
import torch.nn.functional as F
from fusing import fused

HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def integers(*shape, seed):
    return torch.randint(-128, 128, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.int8)


def operands():
    """Their product is beyond what bf16 and fp16 hold exactly, and in places beyond fp16's range."""
    a, b = integers(32, 64, seed=0), integers(64, 16, seed=1)
    assert (torch._int_mm(a, b).abs() > 65520).any()
    return a, b


def exact_epilogues(function, *args):
    module, fusions = fused(function, *args)
    torch.testing.assert_close(module(*args), function(*args), rtol=0, atol=0, equal_nan=True)
    return [fusion.call.problem.epilogue for fusion in fusions]


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        (lambda y, row: y.half().float() * 0.5, ["fp16(acc) * 0.5"]),
        (lambda y, row: y.bfloat16().float() * 0.5, ["bf16(acc) * 0.5"]),
        (lambda y, row: y.reshape(2, 16, 16).half().float() * 0.5, ["fp16(acc) * 0.5"]),
        (lambda y, row: y.float().half().float() * 0.5, ["fp16(acc) * 0.5"]),
        (lambda y, row: y.half(), ["fp16(acc)"]),
        (lambda y, row: y * row, ["fp16(acc) * row0"]),
        (lambda y, row: y + row[0], ["fp16(acc) + one0"]),
        (lambda y, row: y * row.float(), ["acc * row0_fp16"]),
        (lambda y, row: (y * 0.5).half(), ["acc * 0.5"]),
        (lambda y, row: y.half() * torch.full((16,), 2), ["fp16(acc) * 2.0"]),
        (lambda y, row: y.half() / torch.full((16,), 70000), ["fp16(acc)"]),
        (lambda y, row: (y * 100_000).float() * 0.5, []),
        (lambda y, row: y.short().float() * 0.5, []),
        (lambda y, row: y.bool().float() * 0.5, []),
        (lambda y, row: (y.double() + 2**40 - 2**40).float(), []),
    ],
)
def test_an_integer_product_is_converted_as_torch_converts_it(chain, expected):
    row = torch.full((16,), 0.25, dtype=torch.float16)
    assert exact_epilogues(lambda a, b, row: chain(torch._int_mm(a, b), row), *operands(), row) == expected


def test_a_product_that_wraps_in_int8_is_left_alone():
    assert exact_epilogues(lambda a, b: (a @ b).float() * 0.5, *operands()) == []


def random_chain(draw, y, others):
    """Mixes the types at random, but does nothing further to a value that was rounded from a float."""
    fp8 = torch.float8_e5m2
    steps = [
        lambda y: y.to(draw.choice([*HALVES, torch.float32])),
        lambda y: y.clamp(0, 100).to(draw.choice(INTEGERS)),
        lambda y: y.to(draw.choice([fp8, torch.float64])).float(),
        lambda y: y * draw.choice([2, -1, 0.5, True]),
        lambda y: y.reshape(2, 16, 16).reshape(32, 16),
        lambda y: torch.maximum(y, draw.choice(others)),
        lambda y: y * draw.choice(others),
        lambda y: y / torch.full((16,), draw.choice([4, 1 << 17]), dtype=torch.int32),
        lambda y: y * (y > 0),
        lambda y: y * 30_000 if y.dtype == torch.int32 else y,
    ]
    for _ in range(draw.randint(1, 4)):
        before, y = (
            y,
            draw.choices(steps, [5, 1, 1, 2, 1, 2, 4, 1, 1, 1])[0](y.int() if y.dtype == torch.bool else y),
        )
        narrows = before.is_floating_point() and y.dtype in HALVES and y.dtype != before.dtype
        if narrows:
            return y
    return draw.choice([operator.add, operator.sub])(y.float(), 1.0)


@pytest.mark.parametrize("seed", range(60))
def test_random_mixes_of_types_give_exactly_what_eager_torch_gives(seed):
    powers = 2.0 ** -torch.arange(16).remainder(3)  # to multiply by them rounds nothing
    floats = [x.to(dtype) for dtype in (*HALVES, torch.float32) for x in (powers, powers.repeat(32, 1))]
    others = [*floats, powers == 1, (powers == 1).to(torch.int8)]

    def function(a, b, others):
        return random_chain(random.Random(seed), torch._int_mm(a, b), others)

    exact_epilogues(function, *operands(), others)


@pytest.mark.parametrize(
    ("dtype", "kept_for", "is_fused"),
    [
        (torch.bfloat16, None, False),
        (torch.bfloat16, "the backward pass", False),
        (torch.bfloat16, "the caller", True),
        (torch.float32, None, True),
    ],
)
def test_a_residual_that_only_a_norm_reads_is_not_rounded(dtype, kept_for, is_fused):
    def block(x, weight, _, bias, residual):
        total = F.linear(x, weight, bias) + residual
        return F.layer_norm(total, (16,)), total if kept_for else x

    module = fusing.trace(block, *fusing.operands(dtype))
    module.graph.output_node().meta["user_visible_output_idxs"] = [0, 1] if kept_for == "the caller" else [0]
    assert [x.call.problem.epilogue for x in fusing.find(module)] == ["acc + row0 + full1"] * is_fused
