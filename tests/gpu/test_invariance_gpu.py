"""A row's bits, at any M and any place in the batch, in processes that each tune with nothing stored.

As a program, it prints the digests of one row for a sort of GEMM.
"""

import hashlib
import json
import math
import os
import random
import subprocess
import sys

import pytest
import torch

import autogemm
from autogemm.tuning import on_demand

pytestmark = pytest.mark.gpu

N, K, EXPERTS, SIZES = 256, 4096, 4, 50
SORTS = ("plain", "fused", "gated", "scaled", "quantized", "experts", "compiled")


def layer(sort):
    """From rows to rows. Sums over the halves of K all but cancel, which lays their rounding bare."""
    torch.manual_seed(0)
    weights = torch.randn(2 * EXPERTS, N, K // 2, device="cuda").div_(40).bfloat16().repeat(1, 1, 2)
    first, second, bias = weights[0], weights[1], weights[2, :, 0].contiguous()
    packed, scales = autogemm.quantize(first, "int4"), torch.ones(K // 128, N // 128, device="cuda")
    down = weights[:EXPERTS].mT.contiguous()

    def scaled(x):
        a, b = (each.to(torch.float8_e4m3fn) for each in (x / 256, first * 40))
        return autogemm.scaled_mm(a, b.T, x[:, : K // 2].repeat(1, 2)[:, ::128].float().abs(), scales)

    def experts(x):
        chosen, indices = x[:, :EXPERTS].float().sort(stable=True)
        return autogemm.experts(x, weights.view(EXPERTS, -1, K), down, indices[:, :2], chosen[:, :2])

    return {
        "plain": lambda x: autogemm.linear(x, first),
        "fused": lambda x: autogemm.linear(x, first, bias / 99, activation="gelu", residual=x[:, :N] / 1e9),
        "gated": lambda x: autogemm.gated_linear(x, first, second),
        "scaled": scaled,
        "quantized": lambda x: autogemm.linear(x, packed),
        "experts": experts,
        "compiled": torch.compile(lambda x: torch.relu(x @ first.T), options=autogemm.options()),
    }[sort]


def digests(sort, seed):
    """Three sizes are tuned, each with a winner of its own, and then the process is frozen."""
    on_demand._waits = lambda *_: True
    function, rng = layer(sort), random.Random(seed)
    half = torch.randn(8192, K // 2, device="cuda").mul_(4096).bfloat16()
    rows, found = torch.cat([half, -half], 1), set()
    sizes = [round(math.exp(rng.uniform(0, math.log(8192)))) for _ in range(SIZES - 3)]
    for index, m in enumerate([1 + 6 * seed, 100 + 50 * seed, 8192, *sizes, 1]):
        os.environ["AUTOGEMM_MODE"] = "tune" if index < 3 or sort == "compiled" else "frozen"
        x, place = rows[-m:].clone(), rng.randrange(m)
        x[place] = rows[0]
        found.add(hashlib.sha256(function(x)[place].view(torch.uint8).cpu().numpy()).hexdigest())
    return sorted(found)


def in_processes(sort, folder, built, *modes, first_seed=0):
    """They share only the kernels that are `built`."""
    built.mkdir(parents=True, exist_ok=True)
    for seed, _ in enumerate(modes, first_seed):
        (folder / str(seed)).mkdir()
        (folder / str(seed) / "binaries").symlink_to(built)
    children = [
        subprocess.Popen(
            [sys.executable, __file__, sort, str(seed)],
            env=os.environ
            | {"AUTOGEMM_BATCH_INVARIANT": mode, "AUTOGEMM_CACHE_DIR": str(folder / str(seed))},
            stdout=subprocess.PIPE,
        )
        for seed, mode in enumerate(modes, first_seed)
    ]
    return [json.loads(child.communicate()[0]) for child in children]


@pytest.mark.parametrize("sort", SORTS)
def test_a_row_has_one_set_of_bits_only_in_this_mode(sort, tmp_path, shared_cache, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_MAX_M", "64")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    one, other = in_processes(sort, tmp_path, shared_cache / "binaries", "1", "1")
    assert len(one) == 1 and one == other
    # Alone, since beside the others its timings could be thrown away, and torch would run every size.
    (without,) = in_processes(sort, tmp_path, shared_cache / "binaries", "0", first_seed=2)
    assert len(without) > 1


@pytest.mark.parametrize("sort", ["fused", "gated", "quantized"])
def test_so_it_has_where_k_is_split(sort, tmp_path, shared_cache):
    one, other, unsplit = in_processes(sort, tmp_path, shared_cache / "binaries", "split", "split", "1")
    assert len(one) == 1 and one == other != unsplit


if __name__ == "__main__":
    print(json.dumps(digests(sys.argv[1], int(sys.argv[2]))))
