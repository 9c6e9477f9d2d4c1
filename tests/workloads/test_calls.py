"""A problem that is read from a file is the one that the same call looks up, or tuning ahead is wasted."""

import itertools
from collections import Counter

import pytest
import torch
from workload_files import LLAMA, counts, problems

import autogemm
from autogemm import workloads
from autogemm.problem.layout import SCALING_TYPES
from autogemm.runtime.dispatch import Gemm
from autogemm.runtime.operands import arrange

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def ones(*shape, dtype=BF16):
    return torch.ones(shape, dtype=dtype)


def matrix(order, rows, cols, pad=0):
    return ones(rows, cols + pad)[:, :cols] if order == "r" else ones(cols, rows + pad)[:, :rows].T


@pytest.fixture
def posed(monkeypatch):
    """Makes a call of a tensor function, and gives the Problem that it looked up."""
    seen = []

    def launch(self, tensors, scalars=(), outs=(), if_known=False):
        if if_known:
            return None
        seen.append(arrange(self.signature, self.oriented(tensors), outs, scalars).problem())
        return outs

    def call(function, *args, **kwargs):
        function(*args, **kwargs)
        return seen.pop()

    monkeypatch.setattr(Gemm, "launch", launch)
    monkeypatch.setattr("autogemm.ops.eligibility._serves_cpu", lambda: True)
    return call


def test_table_rows_in_every_layout_with_1_long_dimensions(posed):
    for m, n, k, (a, b, out) in itertools.product(
        (1, 6), (1, 12), (1, 16), itertools.product("rc", repeat=3)
    ):
        expected = posed(autogemm.matmul, matrix(a, m, k), matrix(b, k, n), out=matrix(out, m, n))
        assert problems(f"m,n,k,layout\n{m},{n},{k},{a}{b}{out}") == [expected]


def test_tunableop_rows_with_padded_leading_dimensions(posed):
    for m, n, k, a, b, pad in itertools.product((1, 6), (1, 8), (1, 16), "rc", "rc", (0, 1, 4)):
        x, y = matrix(a, m, k, pad), matrix(b, k, n, pad)
        letters = "".join("n" if order == "r" else "t" for order in (b, a))
        leading = f"{max(y.stride())}_{max(x.stride())}_{n}"
        line = f"GemmTunableOp_BFloat16_{letters},{letters}_{n}_{m}_{k}_ld_{leading}"
        assert problems(line) == [posed(autogemm.matmul, x, y)], line


def test_table_operations(posed):
    x, w, bias = ones(4, 256), ones(128, 256), ones(128)
    scales = ones(4, 1, dtype=torch.float32), ones(1, 128, dtype=torch.float32)
    x8, w8 = x.to(torch.int8), w.to(torch.int8).T
    expected = {
        "linear+bias+gelu+residual,bf16,1": posed(
            autogemm.linear, x, w, bias, activation="gelu", residual=ones(4, 128)
        ),
        "gated_linear,bf16,1": posed(autogemm.gated_linear, x, *ones(256, 256).chunk(2)),
        "scaled_mm+row+bias,e4m3,1": posed(autogemm.scaled_mm, x.to(FP8), w.to(FP8).T, *scales, bias=bias),
        "scaled_mm+row+bias,int8,1": posed(autogemm.scaled_mm, x8, w8, *scales, bias=bias),
        "matmul,int8,1": posed(autogemm.matmul, x8, w8),
        "grouped_mm,bf16,2": posed(autogemm.grouped_mm, x, ones(2, 128, 256).mT, ones(2, dtype=torch.int32)),
    }
    for cells, problem in expected.items():
        assert problems(f"m,n,k,op,dtype,batch\n4,128,256,{cells}") == [problem], cells


@pytest.mark.parametrize("tokens", [1, 6])
def test_a_config(posed, tokens):
    config = LLAMA | {"hidden_size": 64, "intermediate_size": 100, "vocab_size": 51, "attention_bias": True}
    x = ones(1, tokens, 64)
    assert set(problems(config, tokens=[tokens])) == {
        *(posed(autogemm.linear, x, ones(n, 64), ones(n)) for n in (96, 64, 16)),
        *(posed(autogemm.linear, x, ones(n, 64)) for n in (100, 200, 51)),
        posed(autogemm.gated_linear, x, ones(100, 64), ones(100, 64)),
        posed(autogemm.linear, ones(1, tokens, 100), ones(64, 100)),
    }


def test_a_cutlass_problem_with_beta(posed):
    item = {"m": 4, "n": 8, "k": 16, "layout": "ttt", "beta": 2} | {f"dtype_{x}": "bf16" for x in "abd"}
    assert problems([item]) == [posed(autogemm.addmm, ones(4, 8), ones(4, 16), ones(16, 8), beta=2)]


def test_an_addend_of_one_row_under_batch_invariance(posed, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_BATCH_INVARIANT", "1")
    item = {"m": 1, "n": 8, "k": 16, "layout": "ttt", "beta": 2} | {f"dtype_{x}": "bf16" for x in "abd"}
    (problem,) = problems([item])
    assert problem.in_mode() == posed(autogemm.addmm, ones(1, 8), ones(1, 16), ones(16, 8), beta=2)


def test_scalings_have_torchs_numbers():
    kinds = torch.nn.functional.ScalingType
    assert {
        (kinds.TensorWise.value, kinds.TensorWise.value): "tensor",
        (kinds.RowWise.value, kinds.RowWise.value): "row",
        (kinds.BlockWise1x128.value, kinds.BlockWise128x128.value): "block",
    } == SCALING_TYPES


def test_a_trace_that_torch_records(posed, tmp_path):
    x, w, bias = ones(6, 32), ones(48, 32), ones(48)
    x8, w8, scale = ones(16, 32, dtype=FP8), w.to(FP8).T, torch.tensor(1.0)
    mm, addmm = (torch.matmul, autogemm.matmul), (torch.addmm, autogemm.addmm)
    linear = (torch.nn.functional.linear, autogemm.linear)
    scaled = (torch._scaled_mm, autogemm.scaled_mm)
    calls = [
        (linear, (ones(2, 3, 32), w, bias), {}),
        (linear, (x, w, bias), {}),
        (linear, (x[:1], w), {}),
        (mm, (matrix("c", 6, 32, pad=1), matrix("r", 32, 48, pad=2)), {}),
        (mm, (ones(6, 64)[:, ::2], w.T), {}),
        (mm, (x, w.T), {"out": matrix("c", 6, 48)}),
        (mm, (x, ones(32)), {}),
        (mm, (ones(6, 1), ones(1, 48)), {}),
        (mm, (ones(3, 20, 4, 32).transpose(1, 2)[0], ones(4, 32, 20)), {}),
        (addmm, (ones(6, 48), x, w.T), {"alpha": 2}),
        (addmm, (ones(6, 1), x, w.T), {}),
        (addmm, (ones(6, 48), x, w.T), {"beta": 0}),
        ((torch.baddbmm, autogemm.addmm), (bias.expand(2, 6, 48), ones(2, 6, 32), ones(2, 32, 48)), {}),
        ((torch._int_mm, autogemm.matmul), (ones(32, 32, dtype=torch.int8), w.to(torch.int8).T), {}),
        (scaled, (x8, w8, scale, scale), {"bias": bias, "out_dtype": BF16, "use_fast_accum": True}),
        (scaled, (x8, w8, torch.ones(16, 1), torch.ones(1, 48)), {"out_dtype": torch.float16}),
        ((torch._grouped_mm, autogemm.grouped_mm), (x, ones(2, 48, 32).mT, torch.tensor([2, 6]).int()), {}),
    ]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as run:
        for (theirs, _), args, kwargs in calls:
            theirs(*args, **kwargs)
        with torch.autocast("cpu", BF16):
            torch.mm(torch.ones(5, 32), torch.ones(32, 48))
    run.export_chrome_trace(str(tmp_path / "trace.json"))

    expected = Counter(posed(ours, *args, **kwargs) for (_, ours), args, kwargs in calls)
    expected[posed(autogemm.matmul, ones(5, 32), ones(32, 48))] += 1
    assert counts((tmp_path / "trace.json").read_bytes()) == expected
    assert not workloads.read(tmp_path / "trace.json").skipped
