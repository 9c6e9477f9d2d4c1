"""The persistent kernel's partial sums, in a workspace that nothing clears."""

import pytest
import torch

from autogemm import Problem, device
from autogemm.compiler.builder import Builder
from autogemm.families.hopper import HopperFamily
from autogemm.kernel import Knobs
from autogemm.runtime import abi, launchers
from autogemm.tuning import samples
from autogemm.tuning.verify import Verifier

GPU = device.target()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPU.arch != "sm_90a", reason="needs a Hopper GPU")]

# Its last tiles are moved back over their neighbours, both down and across.
PROBLEM = Problem(1025, 4104, 2048, epilogue="bias,residual")
KERNELS = ("cooperative_128x256x64_2x1", "pingpong_128x128x64_1x2", "swapped_pingpong_176x128x64_1x1")
CALLS = 20


@pytest.mark.parametrize("splits", [0, 3, 11])
@pytest.mark.parametrize("name", KERNELS)
def test_bits_repeat_in_replays_of_dependent_launches_on_two_streams(name, splits):
    family = HopperFamily()
    kernel = next(each.kernel for each in family.offers(PROBLEM, GPU) if each.kernel.name == name)
    with Builder(GPU) as builder:
        binary = builder.submit([family.source(kernel)])[0].result()

    def record(seed):
        """The calls take turns on two sets of operands and one workspace, so that old sums would show."""
        pair = [samples.sample(PROBLEM, torch.device("cuda"), seed + i) for i in range(2)]
        launch = launchers.bind_binary(binary, PROBLEM, Knobs(splits, 4), pair[0].placement(abi.STARTS_EARLY))

        def run(operands):
            launch(operands.addresses, operands.scalars)
            return operands["out0"]

        assert [Verifier(PROBLEM, each).fault(lambda each=each: run(each)) for each in pair] == [None, None]
        expected, graph = [run(each).clone() for each in pair], torch.cuda.CUDAGraph()
        mismatches = torch.zeros((), dtype=torch.int64, device="cuda")
        with torch.cuda.graph(graph):
            for _ in range(CALLS // 2):
                for out, wanted in zip([run(each) for each in pair], expected, strict=True):
                    mismatches += out.ne(wanted).sum()
                    out.zero_()
        return graph, torch.cuda.Stream(), mismatches, (pair, expected)

    recorded = [record(0), record(2)]
    torch.cuda.synchronize()
    for graph, stream, *_ in recorded * 5:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert [int(mismatches) for _, _, mismatches, _ in recorded] == [0, 0]
