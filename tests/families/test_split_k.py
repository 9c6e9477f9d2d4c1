"""The persistent kernel's split of K and Stream-K: their own C++, compiled for the CPU."""

import ctypes
import functools
import itertools
import math
import operator
import random
from collections import Counter, defaultdict, namedtuple
from pathlib import Path

import pytest
import torch

from autogemm import Problem, device
from autogemm.compiler.builder import Builder
from autogemm.families.hopper import HopperFamily
from autogemm.families.hopper.persistent import stream_k_pieces
from autogemm.kernel import ABI_VERSION, Failure, Source
from autogemm.runtime import abi

HOPPER = device.REFERENCE["sm_90a"]
ROWS, COLS, DEPTH, CLUSTER, STREAM_K = 16, 24, 4, 2, 0
Piece = namedtuple("Piece", "block tile batch row row_end col col_end first steps slot pieces own")


@pytest.fixture(scope="module")
def library(shared_cache):
    source = Source("autogemm_split_k", Path(__file__).with_name("split_k_on_host.h").read_text())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOGEMM_CACHE_DIR", str(shared_cache))
        with Builder(HOPPER) as builder:
            built = builder.submit([source])[0].result()
        assert not isinstance(built, Failure), built
        return ctypes.CDLL(str(built.path))


def walk(library, m, n, k, splits, clusters, batch=1, swizzle=1, raster=0):
    """Every block's pieces, and how many slots the workspace has."""
    plan = abi.Plan(ABI_VERSION, m, n, k, batch, (n,), splits, swizzle, raster, 0, CLUSTER * clusters)
    pieces, fields = [], ctypes.c_int * len(Piece._fields)
    report = ctypes.CFUNCTYPE(None, ctypes.POINTER(fields))(lambda at: pieces.append(Piece(*at.contents)))
    return pieces, library.walk(ctypes.byref(plan), report)


def random_walks(library, splitting):
    rng = random.Random(0)
    for _ in range(150):
        m, n, batch = rng.randint(1, 300), rng.randint(1, 200), rng.choice((1, 1, 3))
        k, clusters = rng.randint(1, rng.choice((20, 300, 2000))), rng.choice((1, 7, 33, 66))
        splits = min(rng.choice(splitting), math.ceil(k / DEPTH))
        pieces, slots = walk(library, m, n, k, splits, clusters, batch, rng.randint(1, 5), rng.randint(0, 1))
        assert max(piece.block for piece in pieces) < CLUSTER * clusters
        yield (batch, m, n, math.ceil(k / DEPTH)), pieces, slots


def by_tile(pieces):
    tiles = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: piece.first):
        tiles[piece.tile, piece.block % CLUSTER].append(piece)
    return tiles.values()


@pytest.mark.parametrize("splitting", [(STREAM_K,), (1, 2, 3, 11)])
def test_every_step_of_every_tile_is_taken_once_and_has_a_slot_of_its_own(library, splitting):
    for (batch, m, n, steps), pieces, slots in random_walks(library, splitting):
        tiles = by_tile(pieces)
        assert len(tiles) == batch * math.ceil(m / ROWS / CLUSTER) * CLUSTER * math.ceil(n / COLS)
        for own in tiles:
            assert [x.first for x in own] + [steps] == [0, *itertools.accumulate(x.steps for x in own)]
            assert min(x.steps for x in own) > 0
            assert [(x.slot, x.pieces, x.own) for x in reversed(own)] == [
                (own[0].slot, len(own), index) for index in range(len(own))
            ]
        used = [x.slot + x.own for x in pieces if x.slot >= 0 and x.block % CLUSTER == 0]
        assert len(set(used)) == len(used) and max(used, default=-1) < slots
        # The blocks of a cluster load for each other.
        leaders, peers = ([(x.tile, x.first, x.steps) for x in pieces if x.block % 2 == i] for i in (0, 1))
        assert leaders == peers


def test_no_output_is_stored_by_tiles_that_stream_k_cuts_differently(library):
    for (batch, m, n, _), pieces, _ in random_walks(library, (STREAM_K,)):
        stores = torch.zeros(batch, m, n)
        for _, index, row, row_end, col, col_end in {piece[1:7] for piece in pieces}:
            stores[index, row : min(row + ROWS, row_end), col : min(col + COLS, col_end)] += 1
        assert stores.eq(1).all()


@pytest.mark.parametrize("steps", [1, 5, 24, 64, 225])
def test_the_busiest_block_of_stream_k_has_the_steps_that_the_cost_model_expects(library, steps):
    for left in range(1, 34):
        work = Counter()
        for piece in walk(library, ROWS, (33 + left) * COLS, steps * DEPTH, STREAM_K, 33)[0]:
            work[piece.block] += piece.steps
        assert max(work.values()) == steps + math.ceil(steps / stream_k_pieces(left, steps, 33) - 1e-9)


def test_what_cannot_be_shared_out_is_declined(library):
    assert walk(library, 1, 1, 2 * DEPTH, splits=3, clusters=66) == ([], -1)
    assert walk(library, 1, 65 * COLS, 2**30, STREAM_K, clusters=66) == ([], -1)


@pytest.mark.parametrize("count", [1, 2, 3, 8, 9, 17, 64, 70])
@pytest.mark.parametrize("is_staggered", [False, True])
def test_the_last_to_arrive_has_the_same_bits_in_any_order_and_any_workspace(library, count, is_staggered):
    rng, sums = random.Random(count), torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    sums[:, 0] = -0.0
    level = list(sums)
    while len(level) > 1:
        level = [functools.reduce(operator.add, level[i : i + 8]) for i in range(0, len(level), 8)]
    workspace = torch.empty(count * 512 + 512, dtype=torch.int32)
    for fill in (torch.Tensor.zero_, torch.Tensor.random_, lambda x: x.fill_(1), lambda x: x.fill_(-1)):
        library.begin_call(ctypes.c_void_p(fill(workspace).data_ptr()), count)
        for _replay in range(6):
            held, order = sums.clone(), rng.sample(range(count), count)
            finishes = [
                library.add_up(ctypes.c_void_p(held[i].data_ptr()), count, i, is_staggered) for i in order
            ]
            assert finishes == [0] * (count - 1) + [1]
            assert torch.equal(held[order[-1]].view(torch.int32), level[0].view(torch.int32))


def streaming(problem):
    offered = HopperFamily().offers(problem, HOPPER)
    return {each.kernel.name for each in offered if each.knobs.splits == STREAM_K}


def test_stream_k_is_offered_only_where_it_could_pay_and_never_for_batch_invariance():
    name, past_a_wave = "cooperative_128x256x64_1x1", Problem(1025, 4096, 4096)
    assert name in streaming(past_a_wave)
    assert name not in streaming(past_a_wave.replace(m=1024)) | streaming(past_a_wave.replace(k=256))
    assert streaming(past_a_wave.replace(weights="int4"))
    assert not streaming(past_a_wave.replace(batch_invariant=True))
    assert not streaming(past_a_wave.replace(op="grouped_mm", batch=8))
