"""A sample of CUTLASS kernels, each forced on a ragged shape.

`python tests/gpu/test_cutlass_kernels.py` only builds them, for sm_90a, and needs no GPU.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import pytest

from autogemm import Problem, device
from autogemm.compiler.builder import Builder
from autogemm.errors import UnsupportedError
from autogemm.families.cutlass import CutlassFamily
from autogemm.kernel import Failure, Knobs

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

HOPPER = device.REFERENCE["sm_90a"]
ORDERS = (Knobs(), Knobs(swizzle=4, raster=1), Knobs(swizzle=2))
RASTERS = (Knobs(), Knobs(raster=1))
SPLITS = (Knobs(splits=0), Knobs(splits=3), Knobs(splits=0, swizzle=2, raster=1))


class Case(NamedTuple):
    problem: Problem
    name: str
    knobs: tuple[Knobs, ...] = (Knobs(),)


def ragged(**options):
    return Problem(1000, 1480, 1104, **options)


def short(m, **options):
    return Problem(m, 1480, 2064, **options)


CASES = {
    "cooperative": Case(Problem(3000, 2904, 200), "128x256x64 cooperative cluster=2x1", ORDERS),
    "pingpong": Case(Problem(3000, 2904, 200), "128x208x64 pingpong cluster=2x1", ORDERS),
    "plain swapped": Case(short(13), "64x16x256 plain swapped"),
    "narrowest with bias": Case(short(1, epilogue="bias"), "64x8x128 plain swapped"),
    "stream-k": Case(ragged(epilogue="bias"), "128x128x64 cooperative cluster=1x2", SPLITS),
    "split-k swapped": Case(short(29), "128x32x128 cooperative swapped", SPLITS),
    "gelu": Case(ragged(dtype="fp16", epilogue="bias,gelu"), "64x256x64 pingpong", ORDERS),
    "residual": Case(short(29, epilogue="bias,residual"), "64x32x128 plain swapped"),
    "every leaf": Case(
        ragged(batch=2, epilogue="s0 * acc * one0 + s1 * full1 + full2_fp32 * col3 + row4_fp32"),
        "128x128x64 cooperative",
    ),
    "batch crr": Case(ragged(layout="crr", batch=3), "128x128x64 pingpong cluster=1x2", ORDERS),
    "rrc to fp32": Case(ragged(layout="rrc", out_dtype="fp32"), "256x128x64 cooperative"),
    "tf32": Case(ragged(dtype="tf32"), "128x128x32 cooperative cluster=2x1"),
    "tf32 rrr": Case(ragged(dtype="tf32", layout="rrr"), "128x128x32 cooperative swapped"),
    "fp8 row": Case(ragged(dtype="e4m3", scaling="row", epilogue="bias"), "128x128x128 cooperative"),
    "fp8 fast": Case(short(13, dtype="e5m2", b_dtype="e4m3", fast_accum=True), "64x16x256 pingpong swapped"),
    "fp8 block": Case(ragged(dtype="e4m3", scaling="block"), "128x128x128 cooperative cluster=1x2"),
    "fp8 block swapped": Case(short(13, dtype="e4m3", scaling="block"), "128x16x128 cooperative swapped"),
    "int8": Case(ragged(dtype="int8"), "128x128x128 pingpong"),
    "grouped": Case(ragged(op="grouped_mm", batch=5), "128x128x64 cooperative cluster=2x1", RASTERS),
    "grouped rrr": Case(
        ragged(op="grouped_mm", batch=40, dtype="fp16", layout="rrr"),
        "64x128x64 pingpong cluster=1x2",
        RASTERS,
    ),
    "grouped swapped": Case(short(200, op="grouped_mm", batch=130), "64x16x128 pingpong swapped", RASTERS),
    "grouped block": Case(
        ragged(op="grouped_mm", batch=7, dtype="e4m3", scaling="block"), "128x128x128 cooperative", RASTERS
    ),
    # Operands that TMA cannot reach get 2.x kernels, on Hopper too.
    "2.x": Case(
        Problem(300, 517, 1102, batch=2, epilogue="s0 * acc + s1 * full0 + row1 + col2"),
        "128x128x32 multistage stages=4 warps=2x2x1",
    ),
    "2.x stream-k": Case(
        Problem(296, 520, 4100, layout="rcc", epilogue="bias,relu"),
        "128x128x32 multistage stages=4 warps=2x2x1 swapped",
        SPLITS[:2],
    ),
}


def kernel_of(family, case):
    wants_splits = case.knobs[0].splits != 1
    (kernel,) = {
        candidate.kernel
        for candidate in family.offers(case.problem, HOPPER)
        if candidate.kernel.name == case.name and (candidate.knobs.splits != 1) == wants_splits
    }
    return kernel


def build(names):
    family = CutlassFamily()
    with Builder(HOPPER) as builder:
        outcomes = [
            job.result()
            for job in builder.submit(family.source(kernel_of(family, CASES[name])) for name in names)
        ]
    return dict(zip(names, outcomes, strict=True))


@pytest.fixture(scope="module")
def binaries(shared_cache):
    if device.target().arch != HOPPER.arch:
        pytest.skip("needs a Hopper GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOGEMM_CACHE_DIR", str(shared_cache))
        return build(list(CASES))


def sample(problem):
    import torch

    from autogemm.tuning import samples

    return samples.sample(problem, torch.device("cuda"))


def fault(binary, problem, knobs, operands):
    from autogemm.runtime import launchers
    from autogemm.tuning.verify import Verifier

    assert not isinstance(binary, Failure), binary
    launch = launchers.bind_binary(binary, problem, knobs, operands.placement())
    return Verifier(problem, operands).fault(lambda: launch(operands.addresses, operands.scalars))


@pytest.mark.parametrize("name", CASES)
def test_kernel_is_right(binaries, name):
    problem, _, knobs = CASES[name]
    operands = sample(problem)
    faults = {str(each): fault(binaries[name], problem, each, operands) for each in knobs}
    assert not any(faults.values()), faults


@pytest.mark.parametrize("name", ["cooperative", "plain swapped", "stream-k", "residual", "2.x"])
@pytest.mark.parametrize("m", [1, 333])
def test_kernel_serves_another_m(binaries, name, m):
    problem = CASES[name].problem.with_m(m)
    assert fault(binaries[name], problem, CASES[name].knobs[0], sample(problem)) is None


@pytest.mark.parametrize("ends", [[0, 0, 0, 0, 1000], [1000] * 5, [1, 1, 130, 999, 1000]])
def test_groups_may_be_empty_or_uneven(binaries, ends):
    problem = CASES["grouped"].problem
    operands = sample(problem)
    operands["offsets"].copy_(operands["offsets"].new_tensor(ends))
    assert fault(binaries["grouped"], problem, Knobs(), operands) is None


def test_a_new_thread_can_launch(binaries):
    from autogemm.runtime import launchers
    from autogemm.tuning.verify import Verifier

    problem = CASES["cooperative"].problem
    operands = sample(problem)
    launch = launchers.bind_binary(binaries["cooperative"], problem, Knobs(), operands.placement())
    with ThreadPoolExecutor(1) as pool:
        pointers = operands.addresses
        assert Verifier(problem, operands).fault(lambda: pool.submit(launch, pointers, ()).result()) is None


def test_padded_rows_and_one_b_for_the_whole_batch(binaries):
    problem = CASES["batch crr"].problem
    wider = sample(problem.replace(m=problem.m + 24, n=problem.n + 8, alignment=()))
    b = wider["b0"][:1, :, : problem.n].expand(problem.batch, -1, -1)
    operands = sample(problem)
    operands = replace(operands, tensors={**operands.tensors, "a": wider["a"][:, : problem.m], "b0": b})
    assert fault(binaries["batch crr"], problem, Knobs(), operands) is None


@pytest.mark.parametrize(
    ("change", "knobs"), [({"alignment": (8, 16, 16)}, Knobs()), ({"layout": "ccr"}, Knobs()), ({}, Knobs(2))]
)
def test_kernel_declines_what_it_cannot_do(binaries, change, knobs):
    problem = replace(CASES["cooperative"].problem, **change)
    with pytest.raises(UnsupportedError):
        fault(binaries["cooperative"], problem, knobs, sample(problem))


if __name__ == "__main__":
    built = build(sys.argv[1:] or list(CASES))
    for label, outcome in built.items():
        print(f"{label}: {outcome if isinstance(outcome, Failure) else outcome.resources}")
    sys.exit(any(isinstance(outcome, Failure) for outcome in built.values()))
