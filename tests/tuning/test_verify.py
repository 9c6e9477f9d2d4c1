"""The reference is the same whether it is held or remade in pieces."""

from dataclasses import replace

import pytest
import torch
from error_meter import ErrorMeter

from autogemm import Problem, device, families
from autogemm.runtime import fallback
from autogemm.tuning import samples, verify


@pytest.fixture(params=[0, 1 << 26], ids=["remade", "held"], autouse=True)
def small_pieces(request, monkeypatch):
    monkeypatch.setattr(verify, "_CHUNK_ELEMENTS", 4000)
    monkeypatch.setattr(verify, "_SLAB_ELEMENTS", 1)
    monkeypatch.setattr(verify, "_HELD_ELEMENTS", request.param)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "fp32", "batch": 2, "epilogue": "relu(acc + row0) * col1, acc + full2"},
        {"dtype": "fp32", "op": "gated_linear"},
        {"dtype": "fp32", "parts": (260, 40)},
        {"dtype": "int8"},
        {"dtype": "e4m3", "scaling": "block", "out_dtype": "fp32"},
        {"op": "grouped_mm", "batch": 3},
    ],
    ids=str,
)
def test_one_wrong_element_is_found_in_the_last_piece(options):
    problem = Problem(50, 300, 272, **options)
    operands = samples.sample(problem, torch.device("cpu"))
    verifier, values = ErrorMeter(problem, operands), [value.clone() for value in fallback.run(operands)]

    def run():
        for out, value in zip(operands.having("out"), values, strict=True):
            out.copy_(value)

    assert verifier.fault(run) is None and verifier.relative_error(values[0]) < 0.005
    values[-1][0, 49, 299] += 9
    assert verifier.fault(run).startswith("1 elements are wrong; [0, 49, 299]")
    assert verifier.torch_fault(values).startswith("1 elements are wrong")


@pytest.mark.parametrize("steps", [(1, 0, 0), (1, 0, -1)], ids=["one bit", "two that cancel in a sum"])
def test_two_runs_that_differ_are_caught(steps):
    problem = Problem(50, 300, 272, dtype="fp32")
    operands = samples.sample(problem, torch.device("cpu"))
    value = fallback.run(operands)[0].clone()

    def run():
        operands["out0"].copy_(value)
        value.view(torch.int32)[0, 0, 4:7] += torch.tensor(steps, dtype=torch.int32)

    assert verify.Verifier(problem, operands).fault(run) == "two runs gave different bits"


@pytest.mark.parametrize("weights", ["int4", "int8", "nvfp4"])
def test_torchs_route_passes_for_gated_quantized_weights(weights):
    problem = Problem(256, 512, 128, op="gated_linear", weights=weights)
    operands = samples.sample(problem, torch.device("cpu"))
    assert verify.Verifier(problem, operands).torch_fault(fallback.run(operands)) is None


def test_bits_that_have_passed_are_not_checked_again_and_others_are(monkeypatch):
    problem = Problem(50, 300, 272, dtype="fp32")
    operands = samples.sample(problem, torch.device("cpu"))
    verifier, value, checks, mismatch = (
        verify.Verifier(problem, operands),
        fallback.run(operands)[0].clone(),
        [],
        verify._mismatch,
    )
    monkeypatch.setattr(verify, "_mismatch", lambda *given: (checks.append(1), mismatch(*given))[1])
    verdicts = [
        verifier.fault(lambda x=x: operands["out0"].copy_(x)) for x in (value, value, -value, -value, value)
    ]
    assert ([bool(each) for each in verdicts], len(checks)) == ([False, False, True, True, False], 3)


@pytest.mark.parametrize("places", [(0, 2), (5, 1029), (-1, -2)], ids=["in a line", "two lines", "the last"])
def test_values_that_have_passed_fail_when_two_change_places(places):
    problem = Problem(50, 300, 272, dtype="fp32")
    operands = samples.sample(problem, torch.device("cpu"))
    verifier, value = verify.Verifier(problem, operands), fallback.run(operands)[0].clone()
    assert verifier.fault(lambda: operands["out0"].copy_(value)) is None
    value.view(-1)[list(places)] = value.view(-1)[list(places[::-1])]
    assert verifier.fault(lambda: operands["out0"].copy_(value)).startswith("2 elements are wrong")


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize(
    "features",
    [
        {"op": "gated_linear"},
        {"op": "grouped_mm", "batch": 3, "top": 2},
        {"op": "grouped_mm", "batch": 3, "top": 2, "epilogue": "silu(acc) * up"},
    ],
    ids=str,
)
def test_gated_and_routed_fp8_are_described_and_verified(features, scaling):
    problem = Problem(24, 144, 272, dtype="e4m3", scaling=scaling, **features)
    operands = samples.sample(problem, torch.device("cpu"))
    verifier = verify.Verifier(problem, operands)
    assert verifier.torch_fault(fallback.run(operands)) is None
    for slot in problem.signature.having("scale"):  # each one counts
        wrong = replace(operands, tensors={**operands.tensors, slot.name: 2 * operands[slot.name]})
        assert "elements are wrong" in verifier.torch_fault(fallback.run(wrong))
    offers = (family.offers(problem, device.REFERENCE["sm_90a"]) for family in families.registry().values())
    assert any(offers) == (scaling == "row" or not problem.signature.gated)


@pytest.mark.parametrize(
    "features",
    [
        {},
        {"epilogue": "gelu(acc + row0_bf16) * one1_fp32"},
        {"weights": "int8", "epilogue": "bias"},
        {"dtype": "e4m3", "scaling": "block", "op": "gated_linear"},
        {"dtype": "e4m3", "op": "grouped_mm", "batch": 3, "top": 2, "epilogue": "silu(acc) * up"},
    ],
    ids=str,
)
def test_an_e4m3_output_is_described_and_verified(features):
    problem = Problem(24, 144, 272, out_dtype="e4m3", **features)
    operands = samples.sample(problem, torch.device("cpu"))
    verifier, (value,) = ErrorMeter(problem, operands), fallback.run(operands)
    assert value.dtype == operands["out0"].dtype == torch.float8_e4m3fn
    assert verifier.fault(lambda: operands["out0"].copy_(value)) is None
    assert verifier.torch_fault([value]) is None and verifier.relative_error(value) < 0.04
    value.view(torch.uint8).view(-1)[value.float().abs().argmax()] -= 3  # three steps of e4m3
    assert verifier.fault(lambda: operands["out0"].copy_(value)).startswith("1 elements are wrong")
    assert verifier.torch_fault([value]).startswith("1 elements are wrong")
    assert not any(
        family.offers(problem, device.REFERENCE["sm_90a"]) for family in families.registry().values()
    )


def test_a_wider_input_is_aligned_to_as_many_elements_as_the_output():
    """As a dense one is. CUTLASS's 2.x kernels decline any other, and would then never be tried."""
    operands = samples.sample(Problem(8, 50, 16, epilogue="acc + full0_fp32"), torch.device("cpu"))
    assert (operands["out0"].data_ptr() % 4, operands["input0"].data_ptr() % 8) == (0, 0)
