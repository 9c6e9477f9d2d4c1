"""The verifier has room for the rounding of a normalized A."""

import torch
import torch.nn.functional as F

from autogemm import Problem
from autogemm.runtime import fallback
from autogemm.tuning import samples
from autogemm.tuning.verify import Verifier


def test_exact_sums_of_a_few_rounded_values_pass():
    problem = Problem(3774, 2457, 8, op="gated_linear", norm="rms")
    operands = samples.sample(problem, torch.device("cpu"), seed=18)  # one element strays far
    a, gate, up, *norm = (operands[slot.name].float() for slot in problem.signature.arguments)
    a = fallback.normalized(problem.signature, a, norm).bfloat16().float()
    assert (
        Verifier(problem, operands).fault(lambda: operands["out0"].copy_(F.silu(a @ gate) * (a @ up))) is None
    )
