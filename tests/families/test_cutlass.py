"""The cutlass family's candidates, and a real build for each architecture."""

import ctypes
import itertools
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from cutlass_copies import BUILT_ONCE, EVERY_LEAF, relabelled_copy

from autogemm import Problem, settings
from autogemm.cache.binaries import Binary
from autogemm.compiler.builder import Builder
from autogemm.cutlass_bridge import Installation
from autogemm.device import REFERENCE, target
from autogemm.errors import ToolchainError
from autogemm.families.cutlass import CutlassFamily
from autogemm.families.cutlass.spec import Spec
from autogemm.kernel import Kernel
from autogemm.tuning.cost import estimate_us
from autogemm.tuning.shortlist import PRESETS, shortlist

FAMILY = CutlassFamily()

# The hardware's limits for a block and for a thread, apart from what the package believes of them.
SHARED_BYTES = {"sm_80": 166_912, "sm_90a": 232_448, "sm_100a": 232_448}
SHARED_BYTES |= dict.fromkeys(("sm_86", "sm_89", "sm_120a"), 101_376)
REGISTERS = 255


def candidates(problem, arch="sm_90a"):
    return list(FAMILY.offers(problem, REFERENCE[arch]))


def specs(problem, arch="sm_90a"):
    return [Spec.from_config(candidate.kernel.config) for candidate in candidates(problem, arch)]


def shortlisted(problem, arch="sm_90a"):
    estimates = {c: estimate_us(problem, REFERENCE[arch], c) for c in candidates(problem, arch)}
    return shortlist(estimates, min(estimates.values()), PRESETS["default"], True, lambda _: False)


@pytest.mark.parametrize(
    ("m", "known_to_be_fast"),
    [
        (4096, {"128x256x64 cooperative cluster=2x1", "256x128x64 cooperative cluster=1x2"}),
        (16, {"64x16x256 plain swapped", "64x16x128 plain swapped"}),
    ],
)
def test_the_shortlist_holds_the_known_winners(m, known_to_be_fast):
    assert known_to_be_fast <= {c.kernel.name for c in shortlisted(Problem(m, 4096, 4096))}


def test_few_tiles_and_a_long_k_get_k_split():
    assert shortlisted(Problem(768, 768, 16384, layout="crr"))[0].knobs.splits != 1
    assert {0, 1, 2} <= {c.knobs.splits for c in candidates(Problem(768, 768, 16384))}


@pytest.mark.parametrize("arch", SHARED_BYTES)
@pytest.mark.parametrize("layout", ["rcr", "rrr", "crr", "ccc"])
@pytest.mark.parametrize("dtype", ["bf16", "tf32"])
def test_every_layout_has_kernels_that_fit_the_gpu(arch, layout, dtype):
    found = specs(Problem(512, 768, 1024, dtype=dtype, layout=layout), arch)
    assert {spec.is_3x for spec in found} == {arch in ("sm_90a", "sm_100a")}
    for spec in found:
        rows, width, depth = spec.tile
        blocks = 2 if "2Sm" in spec.schedule else 1
        stages = spec.stages or 2  # 3.x takes as many as fit, and does not compile with fewer
        operand_bytes = stages * (rows + width) * depth * {"bf16": 2, "tf32": 4}[dtype]
        assert operand_bytes <= blocks * SHARED_BYTES[arch], spec.name
        if arch != "sm_100a":  # whose accumulators lie in tensor memory
            warps = math.prod(spec.warps) if spec.warps else 8 if "Cooperative" in spec.schedule else 4
            assert rows * width / (32 * warps) < REGISTERS, spec.name


@pytest.mark.parametrize(("minor", "rows"), [(2, {64, 128}), (3, {128}), (10, {128})])
def test_block_scales_get_64_rows_only_where_cutlass_takes_them(tmp_path, minor, rows):
    family = CutlassFamily(Installation.at(relabelled_copy(tmp_path, minor)))

    def offered(scaling):
        problem = Problem(256, 4096, 4096, dtype="e4m3", scaling=scaling)
        return {c.kernel.config["tile"][0] for c in family.offers(problem, REFERENCE["sm_90a"])}

    assert offered("block") == rows
    assert 64 in offered("row")


def test_operands_out_of_reach_of_tma_get_narrow_loads():
    assert {(s.generation, s.alignment) for s in specs(Problem(512, 50257, 772))} == {(80, (4, 4, 1))}


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
@pytest.mark.parametrize("fast_accum", [False, True])
def test_fp8_accumulates_as_asked(arch, fast_accum):
    found = specs(Problem(512, 512, 512, dtype="e4m3", fast_accum=fast_accum), arch)
    assert {"fast" in spec.schedule.lower() for spec in found} == {fast_accum}


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_groups_get_kernels_of_their_own_and_short_groups_get_swapped_ones(arch):
    short, tall = (specs(Problem(m, 512, 512, op="grouped_mm", batch=64), arch) for m in (1024, 65536))
    assert all(spec.is_grouped and not spec.stream_k for spec in short + tall)
    assert ({spec.swapped for spec in short}, {spec.swapped for spec in tall}) == ({False, True}, {False})
    assert not any(spec.is_grouped for spec in specs(Problem(512, 512, 512, batch=4), arch))


@pytest.mark.parametrize(
    ("arch", "generations"),
    [
        ("sm_75", (75, 75, None, None, None, None)),
        ("sm_87", (80, 80, None, None, None, None)),
        ("sm_89", (80, 80, 89, None, None, None)),
        ("sm_90a", (90, 90, 90, 90, 90, 90)),
        ("sm_103a", (100, 80, 100, 100, 100, None)),
        ("sm_110a", (100, 100, 100, 100, 100, None)),
        ("sm_121a", (80, 80, {89, 120}, 120, None, 120)),
    ],
)
def test_each_architecture_gets_the_kernels_that_it_can_run(arch, generations):
    block, groups = {"dtype": "e4m3", "scaling": "block"}, {"op": "grouped_mm", "batch": 4}
    sorts = [{"dtype": dtype} for dtype in ("fp16", "int8", "e4m3")] + [block, groups, block | groups]
    for words, generation in zip(sorts, generations, strict=True):
        offered = FAMILY.offers(Problem(1024, 512, 512, **words), target(arch))
        wanted = generation if isinstance(generation, set) else {generation} - {None}
        assert {c.kernel.config["generation"] for c in offered} == wanted, words


@pytest.mark.parametrize(
    ("scaling", "kind", "ultra"),
    [
        ("mxfp8", "Mxf8f6f4", None),
        ("mxfp4", "Mxf4", "Vs32"),
        ("nvfp4", "Nvf4", "Vs16"),
        ("nvfp4_global", "Nvf4", "Vs16"),
    ],
)
def test_each_microscaling_gets_its_own_instruction_on_blackwell_alone(scaling, kind, ultra):
    def kinds(arch, m=1024, k=512):
        offered = FAMILY.offers(Problem(m, 512, k, scaling=scaling), target(arch))
        return {re.search("^(.*?)(Tma|Ultra.*(Vs..))", c.kernel.config["schedule"]) for c in offered}

    for arch, m in itertools.product(("sm_100a", "sm_103a", "sm_110a", "sm_120a", "sm_121a"), (1, 1024)):
        wanted = {kind, ultra} - {None} if arch == "sm_103a" else {kind}
        assert {found[3] or found[1] for found in kinds(arch, m)} == wanted
    assert not kinds("sm_89") and not kinds("sm_90a") and not kinds("sm_100a", k=520)


def test_large_plain_fp8_on_sm_120_tries_the_mma_of_mxfp8_first():
    def best(m):
        return shortlisted(Problem(m, 4096, 4096, dtype="e4m3"), "sm_120a")[0].kernel

    assert "UNIT_SCALES = true" in FAMILY.source(best(4096)).text
    assert best(16).config["generation"] == 89


def test_a_copy_that_is_too_old_for_a_gpu_names_one_that_is_not(tmp_path, caplog):
    family = CutlassFamily(Installation.at(relabelled_copy(tmp_path, 1)))
    offered = family.offers(Problem(512, 512, 512), target("sm_103a"))
    assert {candidate.kernel.config["generation"] for candidate in offered} == {80}
    assert "CUTLASS 4.1.0 has no 3.x kernels for sm_103a; 4.2 has" in caplog.text


def test_tf32_is_never_multiplied_in_16_bits():
    assert {spec.schedule for spec in specs(Problem(512, 512, 512, dtype="tf32"), "sm_80")} == {
        "multiply_add"
    }


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "fp32"},
        {"op": "gated_linear"},
        {"op": "grouped_mm", "batch": 4, "alignment": (8, 16, 16)},
        {"parts": (256, 256)},
        {"epilogue": "gelu(acc), acc"},
        {"alignment": (0, 16, 16)},
        {"alignment": (2, 16, 16)},
    ],
)
def test_what_cannot_be_expressed_gets_no_candidate(options):
    assert candidates(Problem(512, 512, 512, **options)) == []


def test_a_stored_config_renders_the_same_source():
    for problem in (Problem(16, 512, 512, epilogue=EVERY_LEAF), Problem(512, 510, 512, layout="rrc")):
        kernels = [candidate.kernel for candidate in candidates(problem)][::25]
        assert kernels
        for kernel in kernels:
            stored = Kernel("cutlass", kernel.name, json.loads(json.dumps(kernel.config)))
            assert stored.config == kernel.config
            assert FAMILY.source(stored) == FAMILY.source(kernel)


def test_a_profiler_shows_what_a_kernel_is():
    offered = (c.kernel for c in candidates(Problem(4096, 4096, 4096)) if c.knobs.splits == 1)
    kernel = next(each for each in offered if each.name == "128x256x64 cooperative cluster=2x1")
    assert "using Kernel = gemm_bf16_128x256x64_cooperative_cluster_2x1;" in FAMILY.source(kernel).text


def test_only_kernels_that_wait_for_all_their_inputs_may_start_early():
    def starts_early(problem):
        flags = {FAMILY.source(candidate.kernel).flags for candidate in candidates(problem)[::10]}
        assert flags
        return any("-DCUTLASS_ENABLE_GDC_FOR_SM90" in each for each in flags)

    assert starts_early(Problem(512, 512, 512, dtype="e4m3", scaling="row"))
    assert not starts_early(Problem(512, 512, 512, dtype="e4m3", scaling="block"))
    assert not starts_early(Problem(512, 512, 512, op="grouped_mm", batch=4))


def test_candidates_have_distinct_names():
    found = candidates(Problem(128, 1024, 8192))
    assert len({str(candidate) for candidate in found}) == len(found) > 100


def test_without_cutlass_the_family_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOGEMM_CUTLASS_DIR", str(tmp_path))
    assert CutlassFamily().toolchain()["cutlass"] is None
    with pytest.raises(ToolchainError, match="AUTOGEMM_CUTLASS_DIR"):
        list(CutlassFamily().candidates(Problem(64, 64, 64), REFERENCE["sm_90a"]))


# Each file takes a minute. Dense kernels of an architecture share one, so none of them splits K on sm_90a.
BUILDS = {
    "sm_90a": [
        BUILT_ONCE,
        Problem(16, 4096, 1024, dtype="e4m3", scaling="row"),
        Problem(1024, 1536, 2048, op="grouped_mm", batch=128),
    ],
    "sm_100a": [
        Problem(4096, 4096, 4096, epilogue="bias,gelu,residual"),
        Problem(4096, 4096, 4096, scaling="nvfp4_global", epilogue="bias"),
    ],
    "sm_80": [
        Problem(512, 512, 16384, layout="rrc", epilogue=EVERY_LEAF),
        Problem(512, 512, 512, dtype="int8"),
    ],
    "sm_86": [Problem(2048, 2048, 2048, dtype="tf32")],
    "sm_89": [Problem(2048, 2048, 2048, dtype="e4m3", scaling="row")],
    "sm_120a": [Problem(2048, 2048, 2048, dtype="e4m3", scaling="block", op="grouped_mm", batch=8)],
}


@pytest.mark.slow
def test_the_best_ranked_kernels_build_for_each_architecture():
    def build(arch):
        kernels = [shortlisted(problem, arch)[0].kernel for problem in BUILDS[arch]]
        with Builder(REFERENCE[arch]) as builder:
            return [job.result() for job in builder.submit(map(FAMILY.source, kernels))]

    with ThreadPoolExecutor(min(2, settings.max_jobs())) as pool:
        outcomes = dict(zip(BUILDS, pool.map(build, BUILDS), strict=True))
    assert not {arch: o for arch, built in outcomes.items() for o in built if not isinstance(o, Binary)}
    for arch, binaries in outcomes.items():
        for binary in binaries:
            dynamic_bytes = ctypes.CDLL(str(binary.path))[f"{binary.symbol}_shared_bytes"]()
            assert 0 < dynamic_bytes + binary.resources.static_shared_bytes <= SHARED_BYTES[arch]
    for binary in (*outcomes["sm_90a"], outcomes["sm_100a"][-1]):
        assert binary.resources.registers > 0
        assert (binary.resources.spill_bytes, binary.resources.warnings) == (0, ())
