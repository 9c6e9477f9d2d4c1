"""All four stages of check-upgrade. CUTLASS_WHEELS names a folder with the 3.8.0 wheel, or pip fetches it."""

import pytest
from cutlass_copies import planted_copy, release

from autogemm import device
from autogemm.cache import store
from autogemm.compiler.builder import Builder
from autogemm.cutlass_bridge import locate
from autogemm.families.cutlass import CutlassFamily
from autogemm.upgrade import cases, check_upgrade, sides

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

KERNELS = "cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized"
BEFORE_EPILOGUE = "// Epilogue and write to gD"
WRONG = (f"{KERNELS}_pingpong.hpp", BEFORE_EPILOGUE, "if (threadIdx.x == 130) accumulators(0) += 1000;")
SLOWER = (f"{KERNELS}.hpp", BEFORE_EPILOGUE, "__nanosleep(10000);")


def sample(family, gpu):
    return cases.sample(cases.search_space(family, gpu), gpu)


@pytest.fixture(scope="module")
def versions(shared_cache, tmp_path_factory):
    """Builds all three together, so that each check finds its kernels in the cache."""
    gpu = device.target()
    if gpu.arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOGEMM_CACHE_DIR", str(shared_cache))
        patch.setattr(store, "everything", list)  # what other tests have tuned
        found = {"planted": planted_copy(tmp_path_factory.mktemp("planted"), WRONG, SLOWER)}
        try:
            found["old"] = release("3.8.0")
        except pytest.skip.Exception:
            found["old"] = None
        installed, planted = CutlassFamily(locate()), CutlassFamily(sides.resolve(found["planted"]))
        pairs = [(installed, planted)]
        if found["old"]:
            pairs.append((CutlassFamily(sides.resolve(found["old"])), installed))
        with Builder(gpu) as builder:
            jobs = builder.submit(
                family.source(case.candidate.kernel)
                for pair in pairs
                for case in sample(pair[0], gpu)
                for family in pair
            )
            for job in jobs:
                job.result()
        yield found


def test_a_version_passes_against_itself_five_times(versions):
    for _ in range(5):
        report = check_upgrade("installed", "installed")
        assert report.ok and not report.skipped and "fails in both" not in str(report), str(report)
        assert len(report.evidence.runs) == len(sample(CutlassFamily(), device.target()))
    print(report)


def test_an_upgrade_goes_through_all_four_stages(versions):
    if not versions["old"]:
        pytest.skip("needs the wheel of 3.8.0, in CUTLASS_WHEELS")
    report = check_upgrade(versions["old"], "installed")
    print(report)
    assert not report.skipped, str(report)
    assert "renamed" in {finding.kind for finding in report.findings}
    # Two kernels of the sample compile only with the later version, which is a note.
    assert not {"compile", "wrong", "failure"} & {each.kind for each in report.regressions}, str(report)


def test_a_wrong_kernel_and_a_slower_one_are_caught(versions):
    report = check_upgrade("installed", versions["planted"])
    print(report)
    caught = {(f.kind, f.kernels[0].split()[1]) for f in report.regressions if f.stage == "run"}
    assert caught == {("wrong", "pingpong"), ("slower", "plain")}, str(report)
