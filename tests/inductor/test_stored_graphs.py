"""Graphs that a release exported or left in Inductor's cache still run, and so do its races and libraries."""

import json
import platform
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from command_line import run
from compiling import OURS, check, tensors

import autogemm
from autogemm.cache import races
from autogemm.inductor.codegen import call

pytest_plugins = ["compile_fixtures"]

FORMATS = Path(__file__).parents[1] / "formats"
RELEASED = FORMATS / "0.1.0"
TEXTS = {file.parent.name: json.loads(file.read_text()) for file in sorted(FORMATS.glob("*/calls.json"))}
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


def cases():
    """By name: the tensors, in the order in which 0.1.0's code passes them, and the outputs."""
    a, w, up, row, full, col = tensors((6, 8), (12, 8), (12, 8), (12,), (6, 12), (6, 1))
    b, acc, narrow = w.T, a @ w.T, (a.to(BF16), w.to(BF16).T)
    many_a, many_b, experts = tensors((2, 6, 8), (2, 8, 12), (3, 16, 8))
    experts, offs = experts.to(BF16).mT, torch.tensor([1, 1, 6], dtype=torch.int32)
    integers = (a * 30).to(torch.int8), (w * 30).to(torch.int8).T
    x, y, bias, of_rows, of_cols, of_groups, of_blocks = tensors(
        (6, 256), (256, 256), (256,), (6, 1), (1, 256), (2, 6), (2, 2)
    )
    x, y, wide, half = x.to(E4M3), y.to(E4M3).T, y.to(torch.float8_e5m2).T, torch.tensor(0.5)
    scaled = x.float() @ y.float() * of_rows * of_cols
    unblocked = (x.float() * of_groups.T.repeat_interleave(128, 1)) @ (
        y.float() * of_blocks.T.repeat_interleave(128, 0).repeat_interleave(128, 1)
    )
    return {
        "plain": ((a, b), acc),
        "dynamic": ((a[:5], b), acc[:5]),
        "batch": ((many_a, many_b), many_a @ many_b),
        "epilogue": ((a, b, row, full), F.gelu(acc + row) + full),
        "scalars": ((a, b.contiguous(), full), 2 * acc + 0.5 * full),
        "two_outputs": ((a, b, row), F.gelu(acc + row), acc + row),
        "parts": ((a, b, up[:4].T, up[4:].T), torch.cat([acc, a @ up.T], 1)),
        "gated": ((a, b, up.T), F.silu(acc) * (a @ up.T)),
        "bias": ((*narrow, row.to(BF16)), (acc + row).to(BF16)),
        "wide_output": ((a.half(), b.half()), acc),
        "typed_inputs": ((*narrow, col, half.to(BF16)), (acc * col + half).to(BF16)),
        "int8": (integers, integers[0].int() @ integers[1].int()),
        "scaled_tensor": ((x, wide, half, half), (x.float() @ wide.float() / 4).to(BF16)),
        "scaled_row": ((x, y, of_rows, of_cols), scaled.to(BF16)),
        "scaled_row_bias": ((x, y, bias.to(BF16), of_rows, of_cols), (scaled + bias).to(BF16)),
        "scaled_block": ((x, y, of_groups.T, of_blocks.T), unblocked.to(BF16)),
        "grouped": (
            (narrow[0], experts, offs),
            torch.cat([narrow[0][:1] @ experts[0], narrow[0][1:] @ experts[2]]),
        ),
    }


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in TEXTS for name in TEXTS[release]]
)
def test_the_text_of_a_call(release, name, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    arguments, *expected = cases()[name]
    outs = [torch.empty_like(each) for each in expected]
    call.run(*arguments, *outs[1:], gemm=TEXTS[release][name], out=outs[0])
    torch.testing.assert_close(outs, expected, rtol=0.03, atol=0.05)


def test_a_graph_with_a_dynamic_m_asks_for_a_table_over_what_it_had_tuned():
    assert call.Call.parse(TEXTS["0.1.0"]["dynamic"]).dynamic == ("m", 1, 24)
    assert call.Call.parse(TEXTS["0.2.0"]["dynamic"]).dynamic == ("m", 1, 8192)


def test_the_operators_take_the_calls_of_exported_programs():
    for then in map(torch._C.parse_schema, json.loads((FORMATS / "0.2.0/operators.json").read_text())):
        now = getattr(torch.ops.autogemm, then.name.removeprefix("autogemm::")).default._schema
        assert now.is_backward_compatible_with(then), now


def test_the_text_of_an_exported_product():
    for text, (*arguments, expected) in torch.load(
        FORMATS / "0.2.0/gemm_calls.pt", weights_only=True
    ).items():
        torch.testing.assert_close(torch.ops.autogemm.gemm(arguments, text), expected, rtol=0.02, atol=0.05)


@pytest.fixture
def imported(planted, empty_cache, monkeypatch):
    if platform.machine() != "x86_64":
        pytest.skip("the libraries are for x86-64")
    run("import", RELEASED / "planted.zip")
    monkeypatch.setenv("AUTOGEMM_MODE", "strict")


def test_a_library_of_c_interface_1(imported, launches):
    x, weight, bias = tensors((6, 8), (12, 8), (12,))
    ours = autogemm.linear(x, weight, bias, activation="gelu")
    torch.testing.assert_close(ours, F.gelu(F.linear(x, weight, bias)))
    assert [problem.epilogue for problem in launches] == ["gelu(acc + row0)"]


def test_a_race_still_decides_a_fusion(fresh_compiler, imported, launches, monkeypatch):
    ((_, race),) = races.everything().items()
    monkeypatch.setattr("autogemm.inductor.select.race.package_version", race["toolchain"].__getitem__)
    code = check(lambda *args: F.gelu(F.linear(*args)), *tensors((6, 8), (12, 8), (12,)))
    assert code.count(OURS) == 1
    assert launches[-1].epilogue == "gelu(acc + row0)"


def test_an_exported_program_with_a_packed_weight():
    x, expected = torch.load(FORMATS / "0.2.0/program_call.pt")
    torch.testing.assert_close(torch.export.load(FORMATS / "0.2.0/program.pt2").module()(x), expected)
