"""Tune, export, import and serve on a GPU. Run with -s to see the first calls' times."""

import pytest
from command_line import python, run
from shipping import NO_PROCESSES, crown, run_example, serving_settings

from autogemm import Problem, device

pytestmark = pytest.mark.gpu

# One shape for a library from nvcc, and one for a cubin from Triton.
LIBRARY, CUBIN = Problem(256, 512, 512), Problem(256, 384, 512)

SERVE = (
    NO_PROCESSES
    + """
import time
start = time.perf_counter()
linear = autogemm.linear
print(f"importing the tensor functions: {1e3 * (time.perf_counter() - start):.1f} ms")
for n in (512, 384):
    weight = torch.randn(n, 512, device="cuda", dtype=torch.bfloat16)
    for m in (256, 199):
        x = torch.randn(m, 512, device="cuda", dtype=torch.bfloat16)
        expected = x.float() @ weight.float().T
        torch.cuda.synchronize()
        start = time.perf_counter()
        y = linear(x, weight)
        torch.cuda.synchronize()
        print(f"first call of {m}x{n}x512: {1e3 * (time.perf_counter() - start):.1f} ms")
        torch.testing.assert_close(y.float(), expected, atol=0.05, rtol=0.01)
assert not {"autogemm.families.hopper", "autogemm.tuning"} & set(sys.modules), "they slow the first call"
"""
)


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """The bundle, and the two winners in it."""
    gpu, path = device.gpus()[0], tmp_path_factory.mktemp("shipped") / "tuned.zip"
    families = {LIBRARY: "hopper" if gpu.arch == "sm_90a" else "cutlass", CUBIN: "triton"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOGEMM_CACHE_DIR", str(path.with_name("cache")))
        winners = []
        for problem, family in families.items():
            shape = f"{problem.m}x{problem.n}x{problem.k}"
            tuned = run("tune", shape, "--effort", "quick", "--families", family, "--require-gpu")
            assert tuned.status == 0, tuned
            winners.append(crown(gpu.model, problem, family))
        exported = run("export", path)
    assert exported.status == 0, exported
    return path, winners


def test_an_imported_bundle_serves_without_nvcc(shipped, empty_cache, tmp_path):
    path, winners = shipped
    assert run("import", path).status == 0
    served = python("-c", SERVE, **serving_settings(empty_cache, "frozen", tmp_path / "nowhere"))
    print(served.out)
    assert served.status == 0, served.err
    for winner in winners:
        assert served.err.count(f"runs on {winner.family} {winner.candidate}, tuned at M=256") == 2, (
            served.err
        )


def test_the_cpp_example_computes_the_product(shipped, tmp_path):
    ran = run_example(shipped[0], tmp_path)
    assert ran.returncode == 0 and "256x512x512 bf16 rcr" in ran.stdout, ran
