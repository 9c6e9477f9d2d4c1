"""The persistent kernel's own C++, on a CPU, against float64."""

import functools
import itertools
import random
import tempfile
from pathlib import Path

import emulator
import pytest
import torch
from closeness import assert_close
from extended_epilogues import EXTENDED, ROPE

from autogemm import Problem, device
from autogemm.families.hopper import HopperFamily
from autogemm.kernel import Knobs
from autogemm.problem.rules import UNCUT_K
from autogemm.runtime.operands import arrange
from autogemm.tuning import samples
from autogemm.tuning.verify import Verifier

HOPPER, FAMILY = device.REFERENCE["sm_90a"], HopperFamily()
GROUPS = {"op": "grouped_mm", "batch": 3}
INT4 = {"weights": "int4", "zero_points": True}

CASES = [
    # These sorts have run on a GPU, and so vouch for the emulator.
    ({"layout": "crr", "epilogue": "bias,gelu,residual"}, "cooperative_128x128x64_2x1"),
    ({"low_rank": 16, "out_dtype": "fp32"}, "pingpong_128x88x64_1x2"),
    ({**GROUPS, "top": 2, "epilogue": "silu(acc) * up"}, "swapped_pingpong_48x64x64_1x1"),
    ({"epilogue": "silu_grad(acc * full0, full1), acc * silu(full1)"}, "pingpong_128x176x64_2x1"),
    ({"epilogue": "acc * full0 + full1_fp32 * full2 + row3", "batch": 2}, "cooperative_128x256x64_1x1"),
    ({"epilogue": "acc + full0", "out_dtype": "fp32", "layout": "crc"}, "pingpong_64x64x128_1x1"),
    ({"epilogue": "acc + full0", "out_dtype": "fp32"}, "cooperative_128x32x64_1x1"),
    ({**GROUPS, "epilogue": "acc * full0"}, "cooperative_192x144x64_1x1"),
    ({**GROUPS, "top": 2, "epilogue": "acc * col0"}, "copying_swapped_cooperative_80x128x64_1x2"),
    ({"epilogue": "gelu(acc + row0) * full1, acc"}, "pingpong_128x160x64_1x1"),
    (EXTENDED["gated-keeping-both"], "pingpong_128x96x64_2x1"),
    (EXTENDED["four-outputs"] | {"dtype": "bf16", "layout": "rrc"}, "cooperative_128x72x64_1x1"),
    (EXTENDED["fp32-residual"], "pingpong_128x104x64_1x1"),
    (EXTENDED["bias-gradient"], "pingpong_128x128x64_2x1"),
    (EXTENDED["norms-gradients"], "cooperative_192x128x64_1x1"),
    (EXTENDED["before-a-norm"], "cooperative_256x112x64_1x2"),
    (EXTENDED["three-matrices"], "cooperative_128x256x64_2x1"),
    (EXTENDED["both-sums"], "pingpong_64x96x128_2x2"),
    (EXTENDED["routed-keeping-both"], "swapped_pingpong_80x64x64_1x1"),
    (EXTENDED["rope-low-rank"], "pingpong_128x160x64_1x1"),
    (EXTENDED["rope"], "cooperative_128x192x64_1x1"),
    (EXTENDED["rope-pairs"], "pingpong_128x96x64_1x2"),
    (EXTENDED["pairs"], "cooperative_128x40x64_1x1"),
    (EXTENDED["rope-normed"], "cooperative_128x128x64_2x1"),
    ({"parts": (512, 256, 256), "epilogue": ROPE.format("(acc * col2_fp32)", 16)}, "pingpong_64x64x128_1x1"),
    ({"dtype": "e4m3", "scaling": "block"}, "cooperative_128x160x128_2x1"),
    ({**GROUPS, "dtype": "e4m3", "scaling": "block"}, "cooperative_192x96x128_1x1"),
    ({"dtype": "e4m3", "scaling": "row", "op": "gated_linear"}, "swapped_cooperative_80x128x128_1x1"),
    ({"weights": "int4", "dtype": "e4m3", "epilogue": "bias"}, "swapped_cooperative_128x128x128_1x2"),
    (INT4 | {"dtype": "e4m3", "group_size": 64, "op": "gated_linear"}, "swapped_cooperative_48x128x128_1x1"),
    (INT4 | GROUPS | {"dtype": "e4m3", "group_size": -1, "top": 2}, "swapped_cooperative_32x128x256_1x1"),
    (INT4 | {"dtype": "int8", "group_size": 32}, "swapped_cooperative_64x192x128_1x1"),
]


def ragged(nominal, rng):
    m, n, k = (
        rng.choice((1, rng.randint(2, 70), rng.randint(130, 400))),
        rng.randint(1, 300),
        rng.randint(1, 140),
    )
    n += -n % max(nominal.expression.head, rng.choice((1, 8)))
    k += -k % max(nominal.group_size or 1, 1)
    parts = (64, 128, n) if nominal.parts else ()
    alignment = rng.choice(((), (16, 16, 16), (16, 16, 4)))
    return nominal.replace(m=m, n=sum(parts) or n, k=k, parts=parts, alignment=alignment)


@pytest.mark.parametrize(("keywords", "name"), CASES, ids=lambda x: x if isinstance(x, str) else "")
def test_it_is_right_at_ragged_sizes_and_with_each_split_of_k(keywords, name, tmp_path):
    nominal, rng = Problem(1024, 1024, 1024, **keywords), random.Random(name)
    chosen = next(each.kernel for each in FAMILY.offers(nominal, HOPPER) if each.kernel.name == name)
    kernel = emulator.build(FAMILY.source(chosen), tmp_path)
    for splits in (1, 1, 1, 1) if nominal.signature.grouped else (1, 1, 1, 2, 0):
        problem = ragged(nominal, rng)
        if splits != 1:
            problem = problem.replace(m=problem.m // 2 + 1, k=384 if problem.weights else 300)
        operands = samples.sample(problem, torch.device("cpu"))
        run = emulator.bind(kernel, problem, Knobs(splits, rng.randint(1, 3), rng.randint(0, 1)), operands)
        assert Verifier(problem, operands).fault(run) is None, (problem, splits)


@pytest.mark.parametrize("name", ["pingpong_64x32x128_1x1", "cooperative_128x80x64_2x1"])
def test_a_fixed_split_adds_up_the_sums_of_its_pieces_in_order(name, tmp_path):
    def product(problem, a, b):
        chosen = next(each.kernel for each in FAMILY.offers(problem, HOPPER) if each.kernel.name == name)
        operands = arrange(problem.signature, (a, b.T), [out := torch.empty(len(a), len(b))])
        emulator.bind(build(chosen), problem, Knobs(), operands)()
        return out

    build = functools.cache(lambda x: emulator.build(FAMILY.source(x), Path(tempfile.mkdtemp(dir=tmp_path))))
    whole = Problem(70, 72, 2200, out_dtype="fp32", batch_invariant=True)
    a, b = (torch.randn(rows, whole.k, dtype=torch.bfloat16) for rows in (whole.m, whole.n))
    pieces = [
        product(whole.replace(k=end - start), a[:, start:end], b[:, start:end])
        for start, end in itertools.pairwise((0, 512, 1536, whole.k))
    ]
    split = product(whole.replace(k_pieces=3), a, b)
    assert torch.equal(split, sum(pieces))
    assert_close(split, a.double() @ b.double().T)
    short, operands = whole.replace(k=UNCUT_K), (a[:, :UNCUT_K], b[:, :UNCUT_K])
    assert torch.equal(product(short.replace(k_pieces=3), *operands), product(short, *operands))


def test_a_matrix_among_the_inputs_may_lie_in_any_way(tmp_path):
    problem = Problem(70, 72, 64, batch=2, epilogue="acc + full0")
    chosen = next(x.kernel for x in FAMILY.offers(problem, HOPPER) if x.kernel.name.startswith("pingpong"))
    kernel = emulator.build(FAMILY.source(chosen), tmp_path)
    a, b, c = (torch.randn(2, *shape, dtype=torch.bfloat16) for shape in ((70, 64), (72, 64), (80, 80)))
    whole = c[:, :70, :72]
    views = whole, c[:, 3:73, 8:], c[:, :70, 1:73], c.mT[:, :70, :72], whole[:1], whole[:, :1], whole[..., :1]
    for view in (each.expand_as(whole) for each in views):
        operands = arrange(problem.signature, (a, b.mT, view), [out := torch.empty(2, 70, 72, dtype=a.dtype)])
        emulator.bind(kernel, problem, Knobs(), operands)()
        assert_close(out, a.double() @ b.double().mT + view)
