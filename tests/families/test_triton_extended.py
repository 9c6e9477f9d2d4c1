"""The Triton kernels with sums, heads and unlike outputs, in the interpreter."""

import math
from dataclasses import replace

import pytest
import torch
import triton_interpreter
from extended_epilogues import EXTENDED, ROPE

from autogemm import Problem
from autogemm.device import REFERENCE
from autogemm.families.triton import TritonFamily
from autogemm.runtime import fallback
from autogemm.tuning import samples
from autogemm.tuning.verify import Verifier

FAMILY, CPU, H100 = TritonFamily(), torch.device("cpu"), REFERENCE["sm_90a"]


def ragged(kind, m=70, n=150):
    head = Problem(1, 256, 8, **EXTENDED[kind]).expression.head
    return Problem(m, n + -n % (head or 1), 24, **EXTENDED[kind])


def bound(problem, operands, folder, choose=min):
    candidate = choose(FAMILY.offers(problem, H100), key=lambda x: (x.tiling.m * x.tiling.n, -x.tiling.k))
    module = triton_interpreter.load(FAMILY.source(candidate.kernel), folder)
    return triton_interpreter.bind(module, problem, candidate.knobs, operands)


@pytest.mark.parametrize("kind", EXTENDED)
def test_the_largest_tile_passes_verification(kind, tmp_path):
    operands = samples.sample(problem := ragged(kind, m=140), CPU)
    assert Verifier(problem, operands).fault(bound(problem, operands, tmp_path, max)) is None


@pytest.mark.parametrize(
    "problem",
    [
        ragged("both-sums", m=35, n=50).replace(alignment=(0, 2, 2)),
        ragged("both-sums", m=1050, n=1),
        ragged("both-sums", m=1, n=1),
        Problem(20, 96, 16, parts=(48, 16, 32), epilogue=ROPE.format("acc", 16)),
        Problem(20, 32, 16, op="gated_linear", epilogue="head_mean(up, 16) * swap_halves(row0, 16) + acc"),
    ],
    ids=str,
)
def test_so_does_the_smallest(problem, tmp_path):
    operands = samples.sample(problem, CPU)
    assert Verifier(problem, operands).fault(bound(problem, operands, tmp_path)) is None


def test_a_nan_reaches_only_the_sums_of_its_own_row_and_column(tmp_path):
    problem = Problem(20, 20, 8, epilogue="acc, row_sum(acc / full0), col_sum(acc / full0)")
    operands = samples.sample(problem, CPU)
    operands["input0"][0, 17, 3] = math.nan
    bound(problem, operands, tmp_path)()
    assert [x.flatten().isnan().nonzero().tolist() for x in operands.having("out")] == [[], [[17]], [[3]]]


@pytest.mark.parametrize("kind", EXTENDED)
@pytest.mark.parametrize("elements", [2000, 1 << 20])
def test_torch_gives_the_same_in_one_go_or_by_rows(kind, elements, monkeypatch):
    monkeypatch.setattr(fallback, "_WIDENED_AT_ONCE", elements)
    operands = samples.sample(problem := ragged(kind), CPU)
    assert Verifier(problem, operands).torch_fault(fallback.run(operands)) is None


@pytest.mark.parametrize(("form", "dim"), [("row_sum", 2), ("col_sum", 1)])
def test_the_verifier_sees_one_term_missing_from_thousands(form, dim, monkeypatch):
    monkeypatch.setattr("autogemm.tuning.verify._CHUNK_ELEMENTS", 1 << 16)
    m, n = (64, 4096)[:: 1 if dim == 2 else -1]
    problem = Problem(m, n, 256, epilogue=f"acc, {form}(acc)")
    operands = samples.sample(problem, CPU)
    product = operands["a"].float() @ operands["b0"].float()

    def kernel(terms):
        operands["out0"].copy_(product)
        operands["out1"].copy_(product.narrow(dim, 0, terms).sum(dim, keepdim=True))

    assert Verifier(problem, operands).fault(lambda: kernel(4096)) is None
    assert "wrong" in Verifier(problem, operands).fault(lambda: kernel(4095))


def test_rope_is_the_rotation_that_models_write(tmp_path):
    problem = Problem(5, 32, 8, dtype="fp32", epilogue=ROPE.format("acc", 16))
    operands, angles = samples.sample(problem, CPU), torch.rand(1, 5, 8)
    tables = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], 2)
    operands = replace(operands, tensors={**operands.tensors, "input0": tables[0], "input1": tables[1]})
    bound(problem, operands, tmp_path)()
    heads = (operands["a"] @ operands["b0"]).view(5, 2, 2, 8)
    turned = torch.complex(heads[:, :, 0], heads[:, :, 1]) * torch.polar(torch.ones(()), angles[0, :, None])
    torch.testing.assert_close(operands["out0"].view(5, 2, 16), torch.cat([turned.real, turned.imag], 2))
