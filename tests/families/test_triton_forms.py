"""The triton family beyond a plain GEMM, in Triton's interpreter: splits, groups and packed weights."""

from dataclasses import replace

import pytest
import torch
import triton_interpreter

from autogemm import Problem
from autogemm.device import REFERENCE
from autogemm.families.triton import TritonFamily
from autogemm.families.triton.decoding import Decoding
from autogemm.kernel import Knobs
from autogemm.problem.formats import Format
from autogemm.runtime import fallback, groups, packing
from autogemm.tuning import samples
from autogemm.tuning.verify import Verifier

FAMILY, CPU, L40S = TritonFamily(), torch.device("cpu"), REFERENCE["sm_89"]
GROUPS = {"op": "grouped_mm", "batch": 5}


@pytest.fixture
def bind(tmp_path):
    def bound(problem, operands, name="", splits=1):
        kernel = next(c.kernel for c in FAMILY.offers(problem, L40S) if name in c.kernel.name)
        module = triton_interpreter.load(FAMILY.source(kernel), tmp_path)
        return triton_interpreter.bind(module, problem, Knobs(splits, swizzle=2), operands)

    return bound


@pytest.fixture
def fault(bind):
    def check(problem, name="", splits=1):
        operands = samples.sample(problem, CPU)
        return Verifier(problem, operands).fault(bind(problem, operands, name, splits))

    return check


@pytest.mark.parametrize(
    ("problem", "splits"),
    [
        (Problem(5, 70, 600, epilogue="bias,gelu,residual"), 3),
        (Problem(3, 33, 1200, batch=2, layout="crc", dtype="fp16"), 9),
        (Problem(3, 40, 130, op="gated_linear"), 4),  # with splits that have no step
        (Problem(3, 40, 600, dtype="int8"), 2),
        (Problem(3, 200, 400, dtype="e4m3", scaling="block", epilogue="bias"), 2),
        (Problem(3, 110, 300, parts=(70, 16, 24), epilogue="bias"), 2),
        (Problem(5, 70, 600, low_rank=24, epilogue="bias"), 3),
        (Problem(3, 70, 640, weights="int4", op="gated_linear"), 3),
    ],
    ids=str,
)
def test_splits_of_k_add_up(problem, splits, fault):
    assert fault(problem, "16x64", splits) is None


@pytest.mark.parametrize(
    "problem",
    [
        Problem(70, 40, 72, low_rank=16),
        Problem(33, 70, 40, low_rank=5, layout="rrr", dtype="fp16", epilogue="silu(acc) * full0, acc"),
        Problem(1, 9, 8, low_rank=1, dtype="fp32"),
    ],
    ids=str,
)
def test_a_product_of_low_rank_is_added_and_the_verifier_needs_it(problem, bind):
    operands = samples.sample(problem, CPU)
    verifier = Verifier(problem, operands)
    assert verifier.fault(bind(problem, operands)) is None
    assert verifier.torch_fault(fallback.run(operands)) is None
    short = replace(operands, tensors={**operands.tensors, "factor0": operands["factor0"].clone()})
    short["factor0"][..., -1] = 0
    assert "elements are wrong" in verifier.fault(bind(problem, short))


def test_a_kernel_with_no_reduction_declines_a_split(bind):
    problem = Problem(8, 16, 512, **GROUPS)
    assert bind(problem, samples.sample(problem, CPU), splits=2) is None


def test_persistent_programs_take_every_tile(fault):
    assert fault(Problem(130, 264, 72, batch=2, epilogue="bias,gelu"), "persistent") is None


@pytest.mark.parametrize(
    "problem",
    [
        Problem(70, 40, 72, **GROUPS, epilogue="bias,gelu,residual"),
        Problem(40, 24, 40, op="grouped_mm", batch=140, layout="rrr", dtype="fp16"),
        Problem(40, 72, 32, **GROUPS, dtype="e4m3", scaling="row"),
        Problem(20, 136, 272, **GROUPS, dtype="e4m3", scaling="block"),
        Problem(20, 40, 300, **GROUPS, layout="crr", along_k=True),
        Problem(41, 40, 72, **GROUPS, top=3, epilogue="silu(acc + row0) * up * col1_fp32 + full2"),
        Problem(20, 70, 160, **GROUPS, top=2, weights="mxfp4", epilogue="gelu(acc) * up"),
        Problem(5, 320, 128, weights="int4", parts=(64, 192, 64), epilogue="bias"),
    ],
    ids=str,
)
def test_groups_and_parts(problem, fault):
    assert fault(problem, "16x64") is None


def test_rows_whose_index_no_weight_has_are_zeros(bind):
    problem = Problem(2100, 8, 8, op="grouped_mm", batch=2, top=2, epilogue="acc + 1")
    operands = samples.sample(problem, CPU)
    indices = operands["indices"].flatten()
    indices[[0, 17, 2050, 2099]] = torch.tensor([-1, 2, 2**31 - 1, -(2**31)], dtype=torch.int32)
    bind(problem, operands, "128x64")()
    product = groups.routed_mm(operands["a"][0].float(), operands["b0"].float(), indices, 2)
    expected = (product + 1).where(groups.is_routed(indices, 2), 0)
    torch.testing.assert_close(operands["out0"][0], expected.bfloat16())


@pytest.mark.parametrize("along_k", [False, True])
def test_offsets_that_fall_or_pass_the_end_are_clamped(along_k, bind):
    problem = Problem(40, 16, 40, **GROUPS, along_k=along_k, layout="crr" if along_k else "rcr")
    operands = samples.sample(problem, CPU)
    operands["offsets"][0, 0] = torch.tensor([-3, 20, 7, 2**31 - 1, 30])
    clamped = replace(
        operands, tensors={**operands.tensors, "offsets": torch.tensor([[[0, 20, 20, 40, 40]]])}
    )
    assert Verifier(problem, clamped).fault(bind(problem, operands)) is None


PACKINGS = [
    {"weights": name, "group_size": size, "zero_points": zeros}
    for name, format in Format.known.items()
    for size in format.groups
    for zeros in sorted({False, format.zero is not None})
]


def assert_decodes_exactly(problem, bind, name):
    """A row of the identity picks out each weight."""
    operands = samples.sample(problem, CPU)
    operands["a"][0], operands["scale0"][0, 0] = torch.eye(problem.k), 1
    bind(problem, operands, name)()
    expected = packing.decode(operands["b0"], problem.packing, problem.n, problem.k, operands["a"].dtype)
    assert torch.equal(operands["out0"], expected.mT)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("how", PACKINGS, ids=lambda how: "-".join(map(str, how.values())))
def test_every_packing_is_decoded_exactly(how, dtype, bind):
    assert_decodes_exactly(Problem(256, 70, 256, dtype=dtype, **how), bind, "64x128")


@pytest.mark.parametrize("dtype", ["e4m3", "int8"])
@pytest.mark.parametrize(("group_size", "zero_points"), [(128, False), (64, True), (32, True), (-1, True)])
def test_int4_by_8_bits_agrees_with_the_reference_and_with_torch(dtype, group_size, zero_points, bind):
    how = {"weights": "int4", "group_size": group_size, "zero_points": zero_points, "dtype": dtype}
    problem = Problem(5, 136, 384 if group_size > 0 else 300, epilogue="bias", **how)
    operands = samples.sample(problem, CPU)
    verifier = Verifier(problem, operands)
    assert verifier.fault(bind(problem, operands, "16x128", splits=2)) is None
    assert verifier.torch_fault(fallback.run(operands)) is None


@pytest.mark.parametrize("weights", ["int4", "e4m3", "nvfp4"])
def test_a_format_needs_no_more_than_its_level(weights, bind, monkeypatch):
    monkeypatch.setattr(Decoding, "run", None)
    monkeypatch.setattr(Decoding, "small_float", None)
    assert_decodes_exactly(Problem(128, 64, 128, weights=weights), bind, "64x128")


def test_a_step_of_two_records_may_pass_the_end_of_k(fault):
    assert fault(Problem(3, 70, 352, weights="int4", group_size=32, zero_points=True), "16x64x256") is None


@pytest.mark.parametrize(
    "words",
    [{}, {"dtype": "fp32"}, {"weights": "int4"}, {"dtype": "e4m3", "scaling": "block"}, GROUPS],
    ids=str,
)
def test_a_batch_invariant_problem_has_one_canonical_kernel_and_no_split(words):
    canonical = set()
    for m in (1, 50, 4096):
        problem = Problem(m, 256, 4096, batch_invariant=True, **words)
        offered = FAMILY.offers(problem, L40S)
        (marked,) = [candidate for candidate in offered if candidate.is_canonical]
        canonical.add(marked.kernel)
        assert marked.tiling is None and {candidate.knobs.splits for candidate in offered} == {1}
        assert bool(FAMILY.offers(problem, REFERENCE["sm_90a"])) == (problem.dtype == "fp32")
    (kernel,) = canonical
    assert '"enable_fp_fusion"] = False' in FAMILY.source(kernel).text
