"""The ampere family's kernel in a decoding chain: split K, early loads, replays and two streams."""

import itertools

import pytest
import torch

from autogemm import Problem, device
from autogemm.compiler.builder import Builder
from autogemm.families.ampere import AmpereFamily
from autogemm.kernel import Knobs
from autogemm.runtime import abi, launchers
from autogemm.tuning import samples
from autogemm.tuning.verify import Verifier

GPU, FAMILY = device.target(), AmpereFamily()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPU.capability < 80, reason="needs sm_80 or later")]

SIZE, LAYERS, REPLAYS = 2176, 12, 100
CASES = [({"epilogue": "bias"}, "skinny_16x64x128_w2x2"), ({"weights": "int4"}, "skinny_16x128x256_w4x2")]


@pytest.mark.parametrize("splits", [1, 3, 8])
@pytest.mark.parametrize(("fields", "name"), CASES)
def test_a_chain_gives_the_same_bits_when_it_overlaps_and_shares_the_gpu(fields, name, splits):
    problem = Problem(13, SIZE, SIZE, **fields)
    kernel = next(each.kernel for each in FAMILY.offers(problem, GPU) if each.kernel.name.startswith(name))
    with Builder(GPU) as builder:
        binary = builder.submit([FAMILY.source(kernel)])[0].result()

    def record(seed):
        """Each layer reads the output of the last, and gets the workspace that the last has just left."""
        layer = samples.sample(problem, torch.device("cuda"), seed)
        plain, early = (
            launchers.bind_binary(binary, problem, Knobs(splits), layer.placement(overlap))
            for overlap in (0, abi.LOADS_EARLY)
        )
        assert Verifier(problem, layer).fault(lambda: early(layer.addresses, ())) is None

        def chain(launch):
            rows = [layer["a"], *layer["a"].new_zeros(LAYERS, 13, SIZE)]
            for x, y in itertools.pairwise(rows):
                launch([x.data_ptr(), *layer.addresses[1:-1], y.data_ptr()], ())
            return rows[-1]

        expected, mismatches = chain(plain), torch.zeros((), dtype=torch.int64, device="cuda")
        assert expected.isfinite().all() and expected.any()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            mismatches += chain(early).ne(expected).sum()
        return graph, torch.cuda.Stream(), mismatches, (layer, expected)

    recorded = [record(0), record(1)]
    torch.cuda.synchronize()
    for graph, stream, *_ in recorded * REPLAYS:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert [int(mismatches) for _, _, mismatches, _ in recorded] == [0, 0]
