"""The slots are the order of a call's tensors, which stored graphs and built kernels rely on."""

import json
from pathlib import Path

import pytest

from autogemm import Problem


def slots(**options):
    problem = Problem(6, 384, 256, **options)
    return [
        (name, slot.array, slot.index, problem.shape(slot)) for name, slot in problem.signature.slots.items()
    ]


def test_a_plain_gemm():
    assert slots(batch=2) == [
        ("a", "a", 0, (2, 6, 256)),
        ("b0", "b", 0, (2, 256, 384)),
        ("out0", "out", 0, (2, 6, 384)),
    ]


def test_scales_follow_the_epilogues_inputs():
    assert slots(dtype="e4m3", scaling="block", epilogue="bias")[2:-1] == [
        ("input0", "inputs", 0, (1, 6, 384)),
        ("scale_a", "inputs", 1, (1, 6, 2)),
        ("scale_b", "inputs", 2, (1, 2, 3)),
    ]


def test_a_group_has_its_own_b_and_row_vectors():
    assert slots(op="grouped_mm", batch=5, epilogue="bias,residual")[:-1] == [
        ("a", "a", 0, (1, 6, 256)),
        ("b0", "b", 0, (5, 256, 384)),
        ("input0", "inputs", 0, (5, 6, 384)),
        ("input1", "inputs", 1, (1, 6, 384)),
        ("offsets", "inputs", 2, (1, 1, 5)),
    ]


@pytest.mark.parametrize(
    ("options", "widths"), [({"parts": (256, 128)}, [256, 128]), ({"op": "gated_linear"}, [384, 384])]
)
def test_several_b(options, widths):
    assert [shape[2] for _, array, _, shape in slots(**options) if array == "b"] == widths


@pytest.mark.parametrize(
    ("options", "features"),
    [
        ({}, {"bf16"}),
        ({"op": "gated_linear"}, {"bf16", "gated", "epilogue"}),
        ({"epilogue": "relu(acc), acc"}, {"bf16", "epilogue", "two outputs"}),
        ({"parts": (32, 32), "alignment": (0, 16, 16)}, {"bf16", "parts", "strided"}),
        ({"dtype": "e4m3", "b_dtype": "e5m2", "scaling": "row"}, {"e4m3", "e5m2", "row scales"}),
        ({"dtype": "e4m3", "scaling": "block"}, {"e4m3", "group scales", "block scales"}),
        ({"op": "grouped_mm", "batch": 2, "dtype": "fp16"}, {"fp16", "grouped"}),
    ],
)
def test_features(options, features):
    assert Problem(64, 64, 128, **options).signature.features == features


def test_a_transposed_gemm_swaps_its_operands_and_its_vectors():
    signature = Problem(8, 8, 8, layout="rrr", alignment=(2, 4, 16), epilogue="bias").signature
    other = signature.transposed()
    assert (other.layout, other.a.alignment, other.b.alignment, other.epilogue) == ("ccc", 4, 2, "acc + col0")
    assert other.transposed() == signature


def test_its_fields_are_those_that_stored_kernels_hold():
    """A kernel is rendered again from its config, and a field by another name would take its default."""
    results = Path(__file__).parents[1] / "formats" / "0.2.0" / "cache" / "results"
    stored = "".join(file.read_text() for file in results.rglob("*.json"))
    assert json.dumps(Problem(16, 4096, 4096).signature.stored, separators=(",", ":")) in stored
