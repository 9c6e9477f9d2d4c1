"""Seeded random cases that force kernels of each family, not only the winners, against float64.

DIFFERENTIAL_SHAPES sets how many shapes each kind of problem gets; a few suit compute-sanitizer.
DIFFERENTIAL_FAMILIES=triton leaves out the other families.

AUTOGEMM_TRITON_ARCH=sm_80 tests the Triton code for older GPUs on Hopper. This checks our kernels' accesses,
and `--tool racecheck` or `--tool synccheck` their synchronisation:

    DIFFERENTIAL_SHAPES=2 PYTORCH_NO_CUDA_MEMORY_CACHING=1 \\
        compute-sanitizer --kernel-name kns=autogemm --kernel-name kns=_triton_ \\
        python -m pytest tests/gpu/test_differential.py

For CUTLASS's, run test_cutlass_kernels.py with `--kernel-name kns=cutlass --kernel-name-exclude
kns=cutlass_80`. racecheck reports a `cp.async` of B's scale in CUTLASS 4.2's block-scaled kernels with a
cluster. A wait for wgmma orders that write, which racecheck appears not to count; the results are right.

On an H200, all three tools report nothing for 39 kinds of ampere kernel, nor for any family's kernels of the
kinds rcr, gelu-gradient, fp8-block, routed-gated and rows-*, nor for hopper's of k-pieces and
k-pieces-int4-gated. The rest are unchecked as they are now.
"""

import contextlib
import os
import random

import pytest
import torch
from extended_epilogues import EXTENDED
from random_epilogues import random_epilogue

from autogemm import Problem, device, dtypes, families
from autogemm.cache.binaries import Binary
from autogemm.cache.results import Trial
from autogemm.compiler.builder import Builder
from autogemm.errors import UnsupportedError
from autogemm.kernel import Knobs
from autogemm.problem.rules import UNCUT_K
from autogemm.runtime import launchers
from autogemm.tuning import samples
from autogemm.tuning.verify import Verifier

pytestmark = pytest.mark.gpu

SHAPES = int(os.environ.get("DIFFERENTIAL_SHAPES", 32))
LARGE_SHARE = 0.15 if SHAPES > 2 else 0  # racecheck takes minutes over a large one
GROUPS = {"op": "grouped_mm", "batch": 7}
INT4_BY_E4M3 = {"weights": "int4", "dtype": "e4m3"}
INT8_GATED = "silu(acc * col0_fp32 * row1_fp32) * (up * col0_fp32 * row2_fp32)"
KINDS = {
    **{layout: {"layout": layout} for layout in ("rcr", "rrr", "crr", "ccr", "rcc", "crc")},
    "fp16": {"dtype": "fp16", "layout": "rrr", "epilogue": "bias"},
    "fp32-output": {"out_dtype": "fp32"},
    "addmm": {"epilogue": "s0 * acc + s1 * full0"},
    "addmm-transposed": {"layout": "rrc", "epilogue": "s0 * acc + s1 * row0 + full1_fp32 * col2"},
    "gelu": {"epilogue": "bias,gelu,residual"},
    "two-outputs": {"epilogue": "gelu_tanh(acc + row0), acc + row0"},
    "gelu-gradient": {"layout": "rrr", "epilogue": "gelu_grad(acc, full0)"},
    **{f"random-{seed}": {"epilogue": random_epilogue(random.Random(seed))} for seed in range(4)},
    "swiglu": {"op": "gated_linear"},
    "random-gated": {
        "op": "gated_linear",
        "layout": "rrr",
        "epilogue": random_epilogue(random.Random(9), True),
    },
    "parts": {"parts": (512, 256, 256), "epilogue": "bias"},
    "fp32": {"dtype": "fp32", "epilogue": "bias"},
    "tf32": {"dtype": "tf32"},
    "tf32-crr": {"dtype": "tf32", "layout": "crr"},
    "int8": {"dtype": "int8"},
    "int8-scaled": {"dtype": "int8", "layout": "rrr", "epilogue": "acc * col0_fp32 * row1_fp32"},
    "fp8-tensor": {"dtype": "e5m2", "b_dtype": "e4m3", "out_dtype": "fp32"},
    "fp8-row": {"dtype": "e4m3", "scaling": "row", "epilogue": "bias,silu"},
    "fp8-row-fast": {"dtype": "e4m3", "scaling": "row", "fast_accum": True, "out_dtype": "fp16"},
    "fp8-block": {"dtype": "e4m3", "scaling": "block", "epilogue": "bias"},
    "grouped": GROUPS,
    "tanh-gelu": {"epilogue": "bias,gelu_tanh"},
    "residual": {"epilogue": "bias,residual"},
    "grouped-rrr": {"op": "grouped_mm", "batch": 40, "layout": "rrr", "dtype": "fp16"},
    "grouped-bias": {"op": "grouped_mm", "batch": 7, "epilogue": "bias,gelu,residual"},
    "grouped-gated": {**GROUPS, "epilogue": "silu(acc + row0) * (up + row1)"},
    "grouped-fp8-row": {**GROUPS, "dtype": "e4m3", "scaling": "row"},
    "grouped-fp8-block": {**GROUPS, "dtype": "e4m3", "scaling": "block"},
    "grouped-along-k": {**GROUPS, "layout": "crr", "along_k": True},
    "grouped-int8": {**GROUPS, "weights": "int8", "group_size": 64},
    "routed-gated": {**GROUPS, "top": 3, "epilogue": "silu(acc) * up"},
    "routed-rrr": {
        **GROUPS,
        "batch": 70,
        "top": 1,
        "layout": "rrr",
        "epilogue": "(acc + row0) * col1_fp32 + full2",
    },
    "routed-int4": {**GROUPS, "top": 2, "weights": "int4", "epilogue": "gelu(acc) * up"},
    "routed-mxfp4": {**GROUPS, "top": 1, "weights": "mxfp4", "dtype": "fp16", "epilogue": "acc * col0"},
    "int4": {"weights": "int4"},
    "int4-zeros": {
        "weights": "int4",
        "group_size": 32,
        "zero_points": True,
        "epilogue": "bias,gelu,residual",
    },
    "int4-rows": {"weights": "int4", "group_size": -1, "zero_points": True, "dtype": "fp16"},
    "int4-affine": {"weights": "int4_affine", "group_size": 32},
    "int4-parts": {"weights": "int4", "parts": (512, 256, 256), "epilogue": "bias"},
    "int4-gated": {"weights": "int4", "group_size": 64, "op": "gated_linear", "dtype": "fp16"},
    "int8-weights": {"weights": "int8", "epilogue": "silu(acc + row0), acc + row0"},
    "int8-weights-fp16": {"weights": "int8", "group_size": 128, "dtype": "fp16"},
    "e4m3-weights": {"weights": "e4m3", "group_size": 128, "op": "gated_linear"},
    "e4m3-weights-fp16": {"weights": "e4m3", "dtype": "fp16"},
    "mxfp4": {"weights": "mxfp4", "epilogue": "bias"},
    "nvfp4": {"weights": "nvfp4"},
    "nvfp4-fp16": {"weights": "nvfp4", "dtype": "fp16", "epilogue": "residual"},
    "rows-int4-e4m3": {**INT4_BY_E4M3, "epilogue": "bias,gelu,residual"},
    "rows-int4-e4m3-gated": {**INT4_BY_E4M3, "group_size": 64, "op": "gated_linear", "out_dtype": "fp16"},
    "rows-int4-e4m3-routed": {**INT4_BY_E4M3, **GROUPS, "group_size": -1, "zero_points": True, "top": 2},
    "rows-int4-int8": {"weights": "int4", "dtype": "int8", "group_size": 32, "zero_points": True},
    "rows-e4m3-gated": {"dtype": "e4m3", "scaling": "row", "op": "gated_linear"},
    "rows-e4m3-routed": {**GROUPS, "dtype": "e4m3", "top": 1, "epilogue": "acc * col0"},
    "rows-e4m3-routed-gated": {**GROUPS, "dtype": "e4m3", "top": 3, "epilogue": "silu(acc) * up"},
    "rows-block-routed": {**GROUPS, "dtype": "e4m3", "scaling": "block", "top": 2},
    "rows-int8-gated": {"dtype": "int8", "op": "gated_linear", "epilogue": INT8_GATED},
    "rows-int8-grouped": {**GROUPS, "dtype": "int8", "epilogue": "acc * col0_fp32 * row1_fp32 + row2"},
    "rows-int8-routed-gated": {**GROUPS, "dtype": "int8", "top": 2, "epilogue": INT8_GATED},
    "k-pieces": {"batch_invariant": True, "k_pieces": 2, "epilogue": "bias,gelu,residual"},
    "k-pieces-rrr": {"batch_invariant": True, "k_pieces": 4, "layout": "rrr"},
    "k-pieces-int4-gated": {"batch_invariant": True, "k_pieces": 2, "weights": "int4", "op": "gated_linear"},
    "low-rank": {"low_rank": 16, "epilogue": "bias"},
    "low-rank-backward": {"low_rank": 136, "layout": "rrr", "dtype": "fp16", "epilogue": "residual"},
    "low-rank-repacked": {"low_rank": 5, "epilogue": "silu(acc) * full0, acc"},
    **{f"extended-{name}": keywords for name, keywords in EXTENDED.items()},
    "rms-norm": {"norm": "rms", "norm_eps": 1e-5, "op": "gated_linear"},
    "rms-norm-int4": {"norm": "rms", "norm_eps": 1e-6, "weights": "int4"},
    "layer-norm": {
        "norm": "layer",
        "norm_eps": 1e-5,
        "dtype": "fp16",
        "parts": (512, 256, 256),
        "epilogue": "bias",
    },
}
KERNELS_OF_EACH_SORT = {"pingpong": 2, "cooperative": 2, "swapped": 2, "copying": 2, "skinny": 2, "ampere": 3}
FAMILIES = os.environ.get("DIFFERENTIAL_FAMILIES", "hopper,ampere,triton")


def nominal(kind):
    return Problem(1024, 1024, 1024, **KINDS[kind])


def sort_of(kernel):
    """Without the hopper family's builds, there is time for one of each of Triton's forms."""
    if kernel.family == "hopper":
        return kernel.name.partition("_")[0]
    if kernel.family == "ampere" or ("hopper" in FAMILIES and device.target().arch == "sm_90a"):
        return kernel.family
    tile = kernel.config["tile"]
    return "persistent" if tile["persistent"] else "short" if tile["m"] < 64 else "tall"


def choose_kernels(kind, gpu):
    """Triton's are built for one alignment, so one is the least aligned.

    The ampere family's are offered only for a few lines of the output, and must be right for any number.
    """
    rng, problem, sorts = random.Random(kind), nominal(kind), {}
    b_alignment = 16 if problem.weights else dtypes.size(problem.b_dtype)
    loose = problem.replace(alignment=(0, b_alignment, dtypes.size(problem.out_dtype)))
    for name, family in families.select(FAMILIES).items():
        few_lines = problem.replace(**{"m" if problem.layout[2] == "r" else "n": 64})
        for candidate in family.offers(few_lines if name == "ampere" else rng.choice((problem, loose)), gpu):
            sorts.setdefault(sort_of(candidate.kernel), {})[candidate.kernel] = None
    return [
        k
        for sort, kernels in sorts.items()
        for k in rng.sample(list(kernels), KERNELS_OF_EACH_SORT.get(sort, 1))
    ]


def choose_problem(kind, rng):
    """Mostly small and ragged; now and then large enough for each block to take several tiles."""
    problem = nominal(kind)
    m, n, k = (rng.randint(1, rng.choice((9, 70, 300, 700))) for _ in range(3))
    if rng.random() < LARGE_SHARE:
        m, n = rng.randint(2000, 4000), rng.randint(1500, 3000)
    elif rng.random() < 0.25 and LARGE_SHARE:
        k = rng.randint(1000, 5000)
    k += UNCUT_K * bool(problem.k_pieces)
    if rng.random() < 0.5:
        m, n, k = m + -m % 8 * rng.randint(0, 1), n + -n % 16, k + -k % 16
    n += -n % (problem.expression.head or 1)
    k += -k % max(problem.group_size or 1, 8 if problem.norm else 1)
    parts = (768, 1536, n + -n % 64 * bool(problem.weights)) if problem.parts else ()
    has_batch = problem.op in ("matmul", "gated_linear") and not (
        problem.weights
        or problem.norm
        or problem.scaling
        or problem.low_rank
        or problem.expression.is_extended
    )
    batch = rng.choice((1, 1, 3)) if has_batch and m < 2000 else problem.batch
    sizes = [dtypes.size(dtype) for dtype in (problem.dtype, problem.b_dtype, problem.out_dtype)]
    alignment = [
        rng.choice((16, 16, 16, 8, size, 0 if index < 2 else size)) for index, size in enumerate(sizes)
    ]
    alignment[1] = 16 if problem.weights else alignment[1]
    alignment = rng.choice(((), (16, 16, 16), tuple(alignment)))
    return problem.replace(m=m, n=sum(parts) or n, k=k, batch=batch, parts=parts, alignment=alignment)


def suited(kernels, problem, gpu):
    """A kernel from nvcc declines what it cannot do. A Triton kernel takes only what it is offered for."""
    offered = {candidate.kernel for candidate in families.registry()["triton"].offers(problem, gpu)}
    return [kernel for kernel in kernels if kernel.family != "triton" or kernel in offered]


def choose_case(kind, rng, kernels, gpu, needs_all):
    """A problem, and those of the kernels that suit it."""
    for _ in range(2000 if needs_all else 1):
        problem = choose_problem(kind, rng)
        if len(chosen := suited(kernels, problem, gpu)) == len(kernels):
            break
    return problem, chosen


@pytest.fixture(scope="module")
def builds(request, shared_cache):
    """Of the selected tests' kernels, all started together."""
    gpu = device.target()
    own = [item for item in request.session.items if item.module is request.module]
    kinds = [item.callspec.params["kind"] for item in own if "builds" in item.fixturenames]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOGEMM_CACHE_DIR", str(shared_cache))
        kernels = {kind: choose_kernels(kind, gpu) for kind in kinds}
        flat = [kernel for kind in kinds for kernel in kernels[kind]]
        with Builder(gpu) as builder:
            sources = [families.registry()[kernel.family].source(kernel) for kernel in flat]
            futures = dict(zip(flat, builder.submit(sources), strict=True))
            yield {kind: {kernel: futures[kernel] for kernel in kernels[kind]} for kind in kinds}


@pytest.mark.parametrize("kind", KINDS)
def test_kernels_agree_with_the_reference(kind, builds, record_property):
    rng, gpu, faults, cases = random.Random(kind), device.target(), [], 0
    binaries = {kernel: future.result() for kernel, future in builds[kind].items()}
    if not binaries and (gpu.arch != "sm_90a" or "DIFFERENTIAL_FAMILIES" in os.environ):
        pytest.skip(f"{FAMILIES} has no kernel for this on {gpu.arch}")
    assert all(isinstance(binary, Binary) for binary in binaries.values()), binaries
    for seed in range(SHAPES):
        problem, kernels = choose_case(kind, rng, binaries, gpu, needs_all=seed % 4 == 0)
        operands = samples.sample(problem, torch.device("cuda"), seed)
        verifier, pointers = Verifier(problem, operands), operands.addresses
        for kernel in kernels:
            splits = rng.choice((1, 1, 0, 0, 2, 3, 5, 8, 19))
            drawn = Knobs(splits, rng.choice((1, 2, 3, 8)), rng.randint(0, 1), seed % 2)
            for knobs in (drawn, Knobs(), Knobs(problem.k_pieces)):
                try:
                    launch = launchers.bind_binary(binaries[kernel], problem, knobs, operands.placement())
                except UnsupportedError:
                    continue
                cases += 1
                print(problem, kernel.family, kernel.name, knobs)  # the last line names a kernel that faults
                if fault := verifier.fault(lambda: launch(pointers, operands.scalars)):  # noqa: B023
                    faults.append(f"{problem}: {kernel.family} {kernel.name} {knobs}: {fault}")
                break
    record_property("cases", cases)
    assert not faults, f"{len(faults)} of {cases}:\n" + "\n".join(faults[:8])
    assert cases >= max(1, SHAPES // 8, SHAPES * sum(kernel.family != "triton" for kernel in binaries) // 2)


@pytest.mark.parametrize("kind", KINDS)
def test_cublaslt_agrees_with_the_reference_at_sizes_near_its_own(kind):
    rng, gpu, family, cases = random.Random(kind), device.target(), families.registry()["cublaslt"], 0
    for seed in range(SHAPES // 4 + 1):
        asked = choose_problem(kind, rng) if seed else nominal(kind)
        problem = asked.replace(m=max(1, asked.m - rng.choice((0, 4, 16))))
        if not (candidates := family.offers(asked, gpu)):
            continue
        operands = samples.sample(problem, torch.device("cuda"), seed)
        verifier = Verifier(problem, operands)
        for candidate in candidates:
            with contextlib.suppress(UnsupportedError):
                operands["out0"].fill_(-1)
                launchers.bind(Trial(candidate), problem, operands.placement())(
                    operands.addresses, operands.scalars
                )
                # Some algorithms round before their epilogue, for which the tuner rejects them.
                assert verifier.torch_fault(operands.having("out")) is None, f"{problem}: {candidate}"
                cases += 1
    assert cases or not family.offers(nominal(kind), gpu)
