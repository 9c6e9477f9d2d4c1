"""MXFP8, MXFP4 and NVFP4 on a Blackwell GPU: CUTLASS's kernels on ragged shapes, and torch's own call."""

import pytest
import spills
import torch
from microscaled_calls import quantized

import autogemm
from autogemm import Problem, device
from autogemm.cache.results import TORCH, Trial
from autogemm.compiler.builder import Builder
from autogemm.errors import InputError
from autogemm.families.cutlass import CutlassFamily
from autogemm.problem.microscaling import MICROSCALINGS
from autogemm.tuning.worker import Bench

pytestmark = pytest.mark.gpu

HAS_THEM = bool(device.gpus()) and device.target().facts.has_microscaling
on_blackwell = pytest.mark.skipif(not HAS_THEM, reason="needs a Blackwell GPU")
N, K = 1488, 2144  # neither is whole tiles of scales


@on_blackwell
@pytest.mark.slow
@pytest.mark.parametrize("scaling", MICROSCALINGS)
def test_the_best_ranked_kernels_and_torch_are_right_at_any_m(scaling):
    family, gpu = CutlassFamily(), device.target()
    problems = [Problem(m, N, K, scaling=scaling, epilogue="bias") for m in (1, 13, 333, 3000)]
    kernels = list(
        {x: None for problem in problems[1::2] for x in spills.best_ranked("cutlass", problem, gpu, 3)}
    )
    with Builder(gpu) as builder:
        built = dict(
            zip(kernels, (job.result() for job in builder.submit(map(family.source, kernels))), strict=True)
        )
    assert not any(spills.fault(each, gpu) for each in built.values())
    for problem in problems:
        bench = Bench(problem, gpu)
        trials = [Trial(c, built[c.kernel].key) for c in family.offers(problem, gpu) if c.kernel in built]
        faults = {str(each.candidate): bench.trial(each).get("failure") for each in (Trial(TORCH), *trials)}
        assert trials and not any(faults.values()), (problem, faults)


@on_blackwell
@pytest.mark.parametrize("scaling", MICROSCALINGS)
def test_scaled_mm_gives_torchaos_product(scaling):
    a, b = quantized(scaling, 333, K, "cuda"), quantized(scaling, N, K, "cuda")
    bias = torch.randn(N, device="cuda", dtype=torch.bfloat16)
    result = autogemm.scaled_mm(a.data, b.data.T, a.scales, b.scales, bias=bias)
    expected = a.values.double() @ b.values.T.double() + bias
    torch.testing.assert_close(result.double(), expected, rtol=0.02, atol=0.03)


@pytest.mark.skipif(HAS_THEM, reason="needs a GPU from before Blackwell")
def test_an_earlier_gpu_is_named():
    a = quantized("nvfp4", 128, 128, "cuda")
    with pytest.raises(InputError, match=r"has no (nvfp4|fp8)"):
        autogemm.scaled_mm(a.data, a.data.T, a.scales, a.scales)
