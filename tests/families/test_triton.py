import itertools
import json
import math
import random
import re
from dataclasses import replace

import pytest
import torch
import triton_interpreter
from machine_code import listing
from random_epilogues import random_epilogue

from autogemm import Problem
from autogemm.cache.binaries import Binary
from autogemm.compiler.builder import Builder
from autogemm.device import REFERENCE
from autogemm.epilogue import ACC, OPERATIONS
from autogemm.epilogue.expression import HEADWISE
from autogemm.families.triton import TritonFamily
from autogemm.kernel import Kernel, Knobs
from autogemm.runtime.evaluate import evaluate
from autogemm.tuning import samples
from autogemm.tuning.verify import Verifier

FAMILY, CPU, H100 = TritonFamily(), torch.device("cpu"), REFERENCE["sm_90a"]
LAYOUTS = ["".join(letters) for letters in itertools.product("rc", repeat=3)]


def candidate_of(problem, tile="64x64", device=H100):
    return next(c for c in FAMILY.offers(problem, device) if c.kernel.name.startswith(tile))


@pytest.fixture
def interpret(tmp_path):
    def bind(problem, operands, candidate=None):
        candidate = candidate or FAMILY.offers(problem, H100)[0]
        module = triton_interpreter.load(FAMILY.source(candidate.kernel), tmp_path)
        return triton_interpreter.bind(module, problem, candidate.knobs, operands)

    return bind


@pytest.fixture
def fault(interpret):
    def check(problem, candidate=None):
        operands = samples.sample(problem, CPU)
        return Verifier(problem, operands).fault(interpret(problem, operands, candidate))

    return check


@pytest.mark.parametrize(
    "problem",
    [
        *(Problem(24, 40, 264, layout=layout, dtype="fp16", epilogue="residual") for layout in LAYOUTS),
        *(Problem(19, 35, 70, dtype=dtype, batch=2) for dtype in ("bf16", "fp32", "tf32", "int8")),
        Problem(1, 1, 1),
        Problem(19, 35, 70, alignment=(0, 0, 0), layout="crc", batch=2),
        Problem(19, 35, 70, alignment=(16, 8, 4), out_dtype="fp32"),
        Problem(19, 32, 48, dtype="int8", epilogue="acc * col0_fp32 * row1_fp32 + row2"),
        Problem(19, 32, 160, dtype="e4m3", scaling="tensor", fast_accum=True),
        Problem(19, 32, 160, dtype="e4m3", b_dtype="e5m2", scaling="row", epilogue="bias,gelu"),
        Problem(8, 16, 32, dtype="e4m3", epilogue="acc + row0 + col1 + full2 + one3 + row4 + col5"),
        Problem(19, 40, 72, op="gated_linear"),
        Problem(19, 40, 72, epilogue="bf16(acc) * exp(s0) / exp(1), row0"),
    ],
    ids=str,
)
def test_interpreted_kernels_pass_verification(problem, fault):
    assert fault(problem) is None


@pytest.mark.parametrize("problem", [Problem(270, 264, 136), Problem(140, 70, 40, dtype="fp32")], ids=str)
def test_every_large_tile_is_right(problem, fault):
    def program(candidate):
        """The interpreter reads no options, so it runs those that differ in warps and stages alike."""
        return re.sub(r"\nOPTIONS = .*", "", FAMILY.source(candidate.kernel).text), candidate.knobs

    large = {program(each): each for each in FAMILY.offers(problem, H100) if each.tiling.m >= 64}
    assert large
    for candidate in large.values():
        assert fault(problem, candidate) is None, candidate


@pytest.mark.parametrize("swizzle", [1, 2, 3, 16])
def test_every_tile_order_covers_the_output(swizzle, fault):
    problem = Problem(70, 40, 8, batch=2)
    assert fault(problem, replace(candidate_of(problem, "16x32"), knobs=Knobs(swizzle=swizzle))) is None


@pytest.mark.parametrize("seed", range(24))
def test_random_epilogues(seed, fault):
    rng, gated = random.Random(seed), seed % 4 == 0
    problem = Problem(
        18,
        24,
        16,
        op="gated_linear" if gated else "matmul",
        dtype=rng.choice(["fp32", "fp16", "bf16"]),
        batch=rng.choice([1, 2]),
        epilogue=random_epilogue(rng, gated),
    )
    assert fault(problem) is None, problem


@pytest.mark.parametrize(
    "op", [name for name, x in OPERATIONS.items() if not (x.definition or name in HEADWISE)]
)
def test_primitives_treat_special_values_as_torch_does(op, interpret):
    values = torch.tensor([math.nan, math.inf, -math.inf, 0, 1e-6, 0.19, -0.21, 1.2345, -100, 100])
    arguments = ", ".join(["acc", "row0"][: OPERATIONS[op].arity])
    problem = Problem(10, 10, 1, dtype="fp32", epilogue=f"{op}({arguments})")
    operands = samples.sample(problem, CPU)
    operands["a"][0, :, 0], operands["b0"][:] = values, 1
    for row in operands.having("input"):
        row[0, 0] = values
    interpret(problem, operands)()
    (expected,) = evaluate(
        problem.expression, {ACC: operands["a"].expand(1, 10, 10)}, operands.having("input"), ()
    )
    torch.testing.assert_close(operands["out0"], expected, equal_nan=True, rtol=1e-5, atol=1e-30)


def test_tf32_rounds_to_nearest_and_keeps_nan(interpret):
    problem = Problem(3, 1, 1, dtype="tf32")
    operands = samples.sample(problem, CPU)
    operands["a"][0, :, 0], operands["b0"][:] = torch.tensor([1 + 0.75 * 2**-10, math.inf, 0]), 1
    operands["a"].view(torch.int32)[0, 2] = 0x7FFFFFFF  # the GPU's NaN, which a carry would turn into -0
    interpret(problem, operands)()
    expected = torch.tensor([1 + 2**-10, math.inf, math.nan])
    torch.testing.assert_close(operands["out0"].flatten(), expected, equal_nan=True, rtol=0, atol=0)


def test_an_epilogue_input_may_have_any_strides(interpret):
    problem = Problem(16, 32, 16, epilogue="residual")
    operands = samples.sample(problem, CPU)
    for residual in (torch.randn(1, 32, 16).bfloat16().mT, torch.randn(513).bfloat16()[1:].view(1, 16, 32)):
        changed = replace(operands, tensors={**operands.tensors, "input0": residual})
        run = interpret(problem, changed)
        run()
        torch.testing.assert_close(
            changed["out0"], (changed["a"].float() @ changed["b0"].float() + residual).bfloat16()
        )


def test_a_kernel_serves_another_m_or_declines_it(interpret, fault):
    row_major = Problem(32, 32, 32)
    assert fault(row_major.with_m(21), candidate_of(row_major)) is None
    tuned = Problem(32, 32, 32, layout="crr")
    padded = tuned.replace(m=21)
    assert interpret(padded, samples.sample(padded, CPU), candidate_of(tuned)) is None


def test_one_binary_serves_many_shapes_and_a_stored_config_renders_alike():
    kernel = candidate_of(Problem(4096, 4096, 4096)).kernel
    assert candidate_of(Problem(77, 1000, 520)).kernel == kernel
    stored = Kernel("triton", kernel.name, json.loads(json.dumps(kernel.config, sort_keys=True)))
    assert FAMILY.source(stored) == FAMILY.source(kernel)


def test_what_it_cannot_do_has_no_candidates():
    for problem, arch in (
        (Problem(64, 64, 64, dtype="e4m3"), "sm_80"),
        (Problem(64, 64, 64, norm="rms"), "sm_90a"),
    ):
        assert not list(FAMILY.offers(problem, REFERENCE[arch]))


def build(problem, tile, arch):
    device = REFERENCE[arch]
    with Builder(device) as builder:
        binary = builder.submit([FAMILY.source(candidate_of(problem, tile, device).kernel)])[0].result()
    assert isinstance(binary, Binary), binary
    assert binary.launch["shared_bytes"] <= device.shared_memory
    return listing(binary.path)


@pytest.mark.parametrize(
    ("arch", "dtype", "multiply"),
    [
        ("sm_80", "tf32", r"HMMA\S*TF32"),
        ("sm_86", "int8", "IMMA"),
        ("sm_89", "e4m3", "QMMA"),
        ("sm_90a", "bf16", "HGMMA"),
        ("sm_100a", "fp16", "UTCHMMA"),
    ],
)
def test_aligned_kernels_build_without_nvcc_and_load_wide_and_ahead(arch, dtype, multiply, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_NVCC", "/no/nvcc")
    sass = build(Problem(512, 512, 512, dtype=dtype), "128x64", arch)
    assert re.search(multiply, sass)
    assert set(re.findall(r"LDGSTS\S*?(\.128)?\s", sass)) == {".128"}
    assert "STG.E.128" in sass
    assert "STL" not in sass  # no spills


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_packed_weights_go_from_shared_memory_to_the_mma_in_registers(arch):
    sass = build(Problem(16, 512, 512, weights="int4", zero_points=True), "16x64", arch)
    loop = sass[sass.index("MMA.") : sass.rindex("MMA.")]
    assert not re.search(r"\b(STS|STSM|SHFL|I2F|LDG)\b", loop)


def test_kernels_can_keep_to_an_older_architecture(monkeypatch):
    monkeypatch.setenv("AUTOGEMM_TRITON_ARCH", "sm_80")
    sass = build(Problem(512, 512, 512), "128x64", "sm_90a")
    assert "sm_90" in sass and "HMMA" in sass and "HGMMA" not in sass
    assert not FAMILY.offers(Problem(64, 64, 64, dtype="e4m3"), H100)


def test_fp32_uses_no_tensor_cores_and_a_strided_fused_kernel_builds():
    fused = "tanh(gelu(s0 * acc + row0)) + full1 * relu(one2) - bf16(col3), 2"
    sass = build(Problem(33, 35, 37, dtype="fp32", alignment=(0, 0, 4), epilogue=fused), "16x32", "sm_90a")
    assert "FFMA" in sass
    assert not re.search(r"HG?MMA\.", sass)
