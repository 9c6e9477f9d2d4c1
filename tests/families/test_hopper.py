"""The hopper family, as far as nvcc can judge it. tests/gpu/test_differential.py runs its kernels."""

import json

import pytest
from extended_epilogues import EXTENDED
from machine_code import listing, overwritten_fragments

from autogemm import Problem, device
from autogemm.compiler.builder import Builder
from autogemm.families.hopper import HopperFamily
from autogemm.kernel import Failure, Kernel

HOPPER, FAMILY = device.REFERENCE["sm_90a"], HopperFamily()


def cube(**fields):
    return Problem(4096, 4096, 4096, **fields)


def kernels(problem, gpu=HOPPER):
    return {candidate.kernel.name: candidate.kernel for candidate in FAMILY.offers(problem, gpu)}


# Each at a limit of registers or shared memory, or the only one to reach some branch of a template.
DEMANDING = [
    (cube(), "cooperative_128x256x64_2x1"),
    (cube(), "pingpong_64x88x128_1x1"),
    (cube(), "skinny_8x16x256_18stages"),
    (cube(layout="crr", dtype="fp16"), "cooperative_192x192x64_2x2"),
    (cube(layout="rrc", epilogue="s0 * acc + s1 * full0 + col1"), "cooperative_256x192x64_1x2"),
    (cube(epilogue="gelu(acc + row0), acc + row0"), "pingpong_128x176x64_2x1"),
    (cube(op="gated_linear"), "pingpong_128x96x64_2x1"),
    (cube(op="gated_linear"), "skinny_16x112x64_6stages"),
    (cube(parts=(2048, 1024, 1024), epilogue="bias"), "skinny_64x64x128_6stages"),
    (cube(batch_invariant=True, k_pieces=4, epilogue="bias,gelu"), "cooperative_128x192x64_1x2"),
    (cube(batch_invariant=True, k_pieces=4), "skinny_128x96x64_6stages"),
    (cube(batch_invariant=True, k_pieces=2, weights="int4"), "swapped_cooperative_128x128x128_1x2"),
    (cube(low_rank=16, epilogue="bias"), "cooperative_128x256x64_2x1"),
    (cube(low_rank=136, layout="rrr", epilogue="residual"), "cooperative_192x192x64_2x2"),
    (cube(**EXTENDED["gated-keeping-both"]), "pingpong_128x96x64_2x1"),
    (cube(**EXTENDED["routed-keeping-both"]), "swapped_pingpong_160x64x64_1x1"),
    (cube(**EXTENDED["bias-gradient"]), "cooperative_256x192x64_1x2"),
    (cube(**EXTENDED["both-sums"]), "pingpong_128x160x64_1x1"),
    (cube(**EXTENDED["rope-normed"]), "cooperative_128x256x64_2x1"),
    (cube(dtype="tf32", layout="crr"), "cooperative_256x128x32_1x2"),
    (cube(dtype="int8"), "pingpong_128x128x128_1x1"),
    (cube(dtype="e5m2", b_dtype="e4m3", scaling="row"), "cooperative_128x192x128_2x1"),
    (cube(dtype="e4m3", scaling="block"), "cooperative_256x128x128_1x2"),
    (cube(dtype="e4m3", scaling="block"), "skinny_64x64x128_12stages"),
    (cube(op="grouped_mm", batch=8), "cooperative_128x256x64_1x2"),
    (cube(op="grouped_mm", batch=8, epilogue="bias"), "cooperative_128x256x64_1x2"),
    (cube(op="grouped_mm", batch=8, along_k=True, layout="crr"), "pingpong_128x192x64_2x1"),
    (cube(op="grouped_mm", batch=8, top=2, epilogue="silu(acc) * up"), "swapped_pingpong_176x64x64_1x1"),
    (cube(op="grouped_mm", batch=8, dtype="e4m3", scaling="block"), "cooperative_256x128x128_1x2"),
    (cube(weights="int4", group_size=32, zero_points=True), "swapped_cooperative_128x256x128_1x2"),
    (cube(weights="nvfp4", op="gated_linear", norm="layer"), "skinny_16x64x256_7stages"),
    (cube(weights="int4", dtype="e4m3"), "swapped_cooperative_160x128x128_1x2"),
    (cube(weights="int4", dtype="int8", group_size=32, zero_points=True), "skinny_16x64x128_9stages"),
]


def test_demanding_kernels_build_with_no_local_memory_and_no_serialised_wgmma():
    with Builder(HOPPER) as builder:
        outcomes = [
            job.result()
            for job in builder.submit(FAMILY.source(kernels(problem)[name]) for problem, name in DEMANDING)
        ]
    for (problem, name), outcome in zip(DEMANDING, outcomes, strict=True):
        assert not isinstance(outcome, Failure), (str(problem), name, outcome)
        assert outcome.resources.registers > 0
        assert (outcome.resources.spill_bytes, outcome.resources.warnings) == (0, ()), (str(problem), name)
        assert outcome.resources.stack_bytes == 0, (str(problem), name)


def test_no_fragment_of_packed_weights_is_overwritten_while_its_mma_runs():
    """ptxas has done so without a warning, in a loop that decoded one batch of fragments for each turn."""
    packed = [kernels(problem)[name] for problem, name in DEMANDING if problem.weights]
    with Builder(HOPPER) as builder:
        paths = {job.result().path for job in builder.submit(map(FAMILY.source, packed))}
    functions = [each for path in paths for each in listing(path).split("Function :") if "GMMA" in each]
    assert len(functions) >= len(packed)
    assert not any(map(overwritten_fragments, functions))


@pytest.mark.parametrize(("pending", "found"), [(0, set()), (1, {"LDS.128 R88, [R2]"})])
def test_the_check_for_overwritten_fragments_follows_a_loop(pending, found):
    loop = f"""
        /*0000*/ LDS.128 R88, [R2] ;
        /*0010*/ QGMMA.64x8x32.F32.E4M3.E4M3 R24, R88, gdesc[UR4], R24, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, 0x{pending} ;
        /*0030*/ @P0 BRA 0x0 ;
    """
    assert overwritten_fragments(loop) == found


@pytest.mark.parametrize("out_dtype", ["bf16", "fp32"])
@pytest.mark.parametrize(
    "keywords",
    [
        {"weights": "int4"},
        {"weights": "int4", "dtype": "e4m3"},
        {"op": "grouped_mm", "batch": 4, "top": 2},
        {"op": "grouped_mm", "batch": 4, "top": 2, "dtype": "int8", "epilogue": "acc * col0_fp32"},
    ],
)
def test_an_invariant_problem_has_one_canonical_kernel_at_every_m(keywords, out_dtype):
    problem = cube(**keywords, out_dtype=out_dtype, batch_invariant=True)
    few, many = ([x for x in FAMILY.offers(problem.with_m(m), HOPPER) if x.is_canonical] for m in (2, 8192))
    assert len(few) == 1 and few == many


def test_a_stored_config_renders_the_same_source():
    kernel = kernels(cube(epilogue="bias,gelu"))["pingpong_128x128x64_2x1"]
    stored = Kernel(kernel.family, kernel.name, json.loads(json.dumps(kernel.config)))
    assert FAMILY.source(stored) == FAMILY.source(kernel)


def test_a_binary_serves_every_size_and_alignment():
    assert set(kernels(Problem(7, 50257, 4099)).values()) == set(kernels(Problem(2048, 4096, 4096)).values())


def test_names_tell_kernels_apart():
    assert len(kernels(cube())) == len({candidate.kernel for candidate in FAMILY.offers(cube(), HOPPER)})


def test_no_tile_straddles_two_parts():
    widths = {c.tiling.n for c in FAMILY.offers(Problem(16, 1096, 512, parts=(768, 256, 72)), HOPPER)}
    assert widths == {16, 32, 64, 128, 256}


@pytest.mark.parametrize(("problem", "arch"), [(cube(dtype="fp32"), "sm_90a"), (cube(), "sm_100a")])
def test_it_offers_nothing_that_would_be_wrong(problem, arch):
    assert not kernels(problem, device.REFERENCE[arch])
