"""Random graphs of all that extended fusions take, through every stage in the backend's order."""

import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from compiling import tensors
from fusing import apply, find, trace

from autogemm.inductor import passes
from autogemm.inductor.graph import row_scales

SIZE = 32
GIVEN = [x / 3 for x in tensors((2, 3, SIZE), (3, SIZE, SIZE), (2 * SIZE, SIZE), (SIZE,), (3, 1, 16))]


def random_graph(seed, x, weights, merged, gain, angles):
    draw, values, kept = random.Random(seed), [x], []

    def sometimes_kept(y):
        return kept.append(y) or y if draw.random() < 0.15 else y

    def linear(y):
        weight, flat = weights[draw.randrange(3)], draw.random() < 0.3
        product = F.linear(y.flatten(0, 1) if flat else y, weight, draw.choice((None, None, gain)))
        return sometimes_kept(sometimes_kept(product).view(y.shape))

    def normed(y):
        scale = sometimes_kept(torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-3))
        return sometimes_kept(sometimes_kept(y * scale) * gain[: y.shape[-1]])

    def rotated(y):
        heads = sometimes_kept(linear(y).view(2, 3, 2, 16))
        heads = normed(heads) if draw.random() < 0.3 else heads
        turned = sometimes_kept(torch.cat([-heads[..., 8:], heads[..., :8]], -1))
        return sometimes_kept(heads * angles + turned * angles.sin()).reshape(y.shape)

    def gated(y):
        gate, up = map(sometimes_kept, sometimes_kept(F.linear(y, merged)).chunk(2, -1))
        return F.silu(gate) * up

    steps = [
        lambda y, z: z + linear(y),
        lambda y, z: z + linear(y),
        lambda y, z: F.silu(linear(y := normed(y))) * linear(y),
        lambda y, z: linear(y := normed(y)).tanh() + draw.choice((y, z)),
        lambda y, z: rotated(y := draw.choice((normed(y), y))) * rotated(y) + linear(y).tanh(),
        lambda y, z: gated(draw.choice((normed(y), y))),
        lambda y, z: kept.append(((y := linear(y)) * z).sum((0, 1))) or y,
        lambda y, z: torch.cat([(y := linear(y)) * z, y.tanh()], -1) @ merged,
    ]
    for _ in range(5):
        values.append(draw.choice(steps)(values[-1], draw.choice(values)))
    return values[-1], *kept


@functools.cache
def epilogues_of(seed):
    """Having checked the values, and the strides of what leaves the graph."""
    function, found = functools.partial(random_graph, seed), []
    module = trace(lambda *given: function(*given), *GIVEN)
    for stage in (
        lambda: [x for x in find(module, extended=True) if x.call.is_extended],
        lambda: find(module),
        lambda: [
            *itertools.chain(*row_scales.find(module.graph, passes._sites(module.graph, GIVEN[0].device)))
        ],
    ):
        apply(module, fusions := stage())
        found += [str(fusion.call) for fusion in fusions]
    module.graph.lint()
    module.recompile()
    torch.testing.assert_close(module(*GIVEN), function(*GIVEN), rtol=1e-3, atol=1e-3, check_stride=True)
    return " ".join(found)


@pytest.mark.parametrize("sort", ["swap_halves", "head_mean", "row_sum", "col_sum", "joined", "parts"])
def test_they_keep_their_values(sort):
    assert sum(sort in epilogues_of(seed) for seed in range(24)) >= 1
