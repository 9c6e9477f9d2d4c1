"""Hazards that only a GPU shows, through the public functions, with a generated kernel forced to win."""

import math
import threading
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import autogemm
from autogemm import Problem, device
from autogemm.cache import store
from autogemm.runtime.dispatch import Gemm
from autogemm.tuning import client, shortlist

pytestmark = pytest.mark.gpu
GPU = device.target()
needs_hopper = pytest.mark.skipif(GPU.capability != 90, reason="needs a Hopper GPU")
needs_fp8 = pytest.mark.skipif(GPU.capability < 89, reason="needs fp8")


def cube(**fields):
    return Problem(512, 512, 512, **fields)


WIDE, DEEP, DECODE = Problem(1024, 65544, 16, batch=2), Problem(768, 768, 16384), Problem(16, 4096, 4096)
PROBLEMS = [
    cube(),
    *(cube(alignment=(alignment, 16, 16)) for alignment in (0, 2)),
    *(cube(layout=layout) for layout in ("rrr", "crr")),
    *(cube(dtype=dtype) for dtype in ("fp32", "tf32", "int8")),
    cube(epilogue="s0 * acc + s1 * full0"),
    cube(epilogue="gelu(acc + row0), acc + row0"),
    cube(op="gated_linear"),
    cube(op="grouped_mm", batch=4),
    *(
        cube(dtype="e4m3", scaling=s, epilogue="bias")
        for s in ("tensor", "row", "block")
        if GPU.capability >= 89
    ),
    *(WIDE, DEEP, DECODE),
]


@pytest.fixture(scope="module")
def tuned_cache(tmp_path_factory):
    """A cache of its own, since so narrow a search must not serve other tests."""
    folder = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOGEMM_CACHE_DIR", str(folder))
        patch.setitem(
            shortlist.PRESETS, "quick", replace(shortlist.PRESETS["quick"], fast_kernels=2, refined=0)
        )
        autogemm.tune(PROBLEMS, effort="quick", families="hopper,triton")
    return folder


@pytest.fixture(autouse=True)
def served(tuned_cache, isolated_settings, torch_never_wins, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(tuned_cache))
    monkeypatch.setenv("AUTOGEMM_MODE", "strict")
    torch.manual_seed(0)
    precision = torch.backends.cuda.matmul.fp32_precision
    yield
    torch.backends.cuda.matmul.fp32_precision = precision


@pytest.fixture(params=["hopper,triton", "triton"])
def each_family(request, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_FAMILIES", request.param)


@pytest.fixture
def may_tune(served, monkeypatch):
    monkeypatch.delenv("AUTOGEMM_MODE")
    monkeypatch.setenv("AUTOGEMM_FAMILIES", "triton")
    monkeypatch.setitem(shortlist.PRESETS, "quick", replace(shortlist.PRESETS["quick"], fast_kernels=1))


def random(*shape, dtype=torch.bfloat16):
    """The product of two has elements near 1 in size."""
    return (torch.randn(shape or (512, 512), device="cuda") * (shape or (512,))[-1] ** -0.25).to(dtype)


def exact(x, weight):
    return x.double() @ weight.double().mT


def close(ours, expected, tolerance=0.02):
    torch.testing.assert_close(
        ours.double(), expected.double(), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on a side stream
        return graph, function()


def test_strides_and_alignment(each_family, launches):
    weight = random(1024, 1024)[512:, :512]
    views = (
        random(),
        random(1024, 1024)[:512, 512:],
        random(513, 512).flatten()[1 : 1 + 512 * 512].view(512, 512),
        random(512).expand(512, 512),
        random(1024).as_strided((512, 512), (1, 1)),
        random(1024, 1024)[::2, ::2],
        random(333, 512),
    )
    for x in views:
        close(autogemm.linear(x, weight), exact(x, weight))
    assert [problem.alignment[0] for problem in launches] == [16, 16, 2, 0, 0, 0, 16]


def test_offsets_past_32_bits(each_family, launches):
    huge = WIDE.with_m(32768)
    store.save(GPU.model, replace(store.load(GPU.model, WIDE), problem=huge))  # its reference would be 34 GB
    a, b = random(2, huge.m, 16), random(2, huge.n, 16)
    out = torch.full((2, huge.m, huge.n), math.nan, dtype=torch.bfloat16, device="cuda")
    autogemm.matmul(a, b.mT, out=out)
    assert launches == [huge]
    for rows in (slice(64), slice(-64, None), slice(None, None, 509)):
        close(out[:, rows], exact(a[:, rows], b))
    assert not any(part.isnan().any() for part in out.flatten(0, 1).chunk(8))
    del out
    torch.cuda.empty_cache()


def test_special_values(each_family, launches):
    x, weight, c = random(), random(), random()
    close(autogemm.addmm(c, x, weight.T, alpha=0.5, beta=-2), 0.5 * exact(x, weight) - 2 * c)
    close(autogemm.addmm(c.fill_(math.nan), x, weight.T, beta=0), exact(x, weight))
    x[0, 0], x[300, 511] = math.inf, math.nan
    close(autogemm.linear(x, weight), exact(x, weight))
    assert len(launches) == 3
    for a, b in ((x[:0], weight), (x, weight[:0]), (x[:, :0], weight[:, :0])):
        close(autogemm.linear(a, b), F.linear(a, b))


def test_a_first_call_leaves_the_callers_state(may_tune, launches):
    x, weight, stream = random(40, 72), random(56, 72), torch.cuda.Stream()

    def state():
        return x.clone(), weight.clone(), torch.get_rng_state(), torch.cuda.get_rng_state()

    before = state()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        y = autogemm.linear(x, weight)
        assert (torch.cuda.current_stream(), torch.cuda.current_device()) == (stream, 0)
    stream.synchronize()
    close(y, exact(x, weight))
    assert all(map(torch.equal, before, state())) and len(launches) == 1


def test_a_captured_call_replays_with_new_values(each_family, launches):
    x, weight = random(), random()
    graph, y = captured(lambda: autogemm.linear(x, weight))  # it is loaded and bound inside the capture
    x.copy_(random())
    graph.replay()
    close(y, exact(x, weight))
    assert len(launches) == 1


def test_an_untuned_call_in_a_capture_is_tuned_for_it(may_tune, launches):
    x, weight = random(40, 80), random(56, 80)
    graph, y = captured(lambda: autogemm.linear(x, weight))
    graph.replay()
    close(y, exact(x, weight))
    assert len(launches) == 1 and store.load(GPU.model, Problem(40, 56, 80)).is_finished


def test_a_thread_that_has_never_used_cuda(each_family, launches):
    x, weight, ys = random(), random(), []
    autogemm.linear(x, weight)
    thread = threading.Thread(target=lambda: ys.append(autogemm.linear(x, weight)))
    thread.start()
    thread.join()
    close(ys[0], exact(x, weight))
    assert len(launches) == 2


@pytest.mark.skipif(len(device.gpus()) < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current(each_family, launches):
    x, weight = random().to("cuda:1"), random().to("cuda:1")
    close(autogemm.linear(x, weight), exact(x, weight))
    assert (len(launches), torch.cuda.current_device()) == (1, 0)


@needs_hopper
def test_split_kernels_serve_smaller_m_on_two_streams_at_once(launches):
    result = store.load(GPU.model, DEEP)
    split = [trial for trial in result.trials if trial.candidate.knobs.splits != 1 and not trial.failure]
    assert split, [(str(trial.candidate), trial.failure) for trial in result.trials]
    weight, xs = random(DEEP.n, DEEP.k), [random(m, DEEP.k) for m in (768, 400)]
    streams = [torch.cuda.Stream() for _ in xs]
    for trial in split:
        store.save(GPU.model, replace(result, finalists=(trial,)))
        Gemm.forget_routes()
        alone, together = [autogemm.linear(x, weight) for x in xs], []
        torch.cuda.synchronize()
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)  # so that both queues fill before either runs
        for _ in range(50):
            for stream, x in zip(streams, xs, strict=True):
                with torch.cuda.stream(stream):
                    together.append(autogemm.linear(x, weight))
        torch.cuda.synchronize()
        for x, y in zip(xs, alone, strict=True):
            close(y, exact(x, weight))
        assert all(map(torch.equal, together, alone * 50)), trial.candidate
    assert len(launches) == 102 * len(split)


def test_a_chain_that_writes_its_own_inputs_and_weights_is_bitwise_stable(launches):
    x, sources = random(16, 4096), [random(4096, 4096) / 8 for _ in range(2)]
    weight, mismatches = torch.empty_like(sources[0]), torch.zeros((), dtype=torch.int64, device="cuda")

    def chain(pause):
        ys = [x]
        for source in sources:
            torch.neg(source, out=weight)
            for _ in range(2):
                pause()
                ys.append(autogemm.linear(ys[-1], weight))
        return ys[1:]

    expected = chain(torch.cuda.synchronize)[-1]

    def check():
        ys = chain(lambda: None)
        mismatches.add_((ys[-1] != expected).any())
        for y in ys:
            y.fill_(math.nan)  # else a read that comes too early would find the last replay's equal values

    graph, _ = captured(check)
    for _ in range(10_000):
        graph.replay()
    assert (mismatches.item(), len(launches)) == (0, 8)


def test_tf32_is_used_only_where_torch_allows_it(each_family, launches):
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    x, weight = random(dtype=torch.float32), random(dtype=torch.float32)
    expected = exact(x, weight)
    close(autogemm.linear(x, weight), expected, 2e-5)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    rounded = autogemm.linear(x, weight)
    close(rounded, expected, 3e-3)
    assert abs((rounded * expected).sum() / expected.square().sum() - 1) < 1e-4  # truncation gives 7e-4
    assert [problem.dtype for problem in launches] == ["fp32", "tf32"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["plain", "autocast"])
def test_autograd(dtype, each_family, launches):
    tensors = [random(*shape).to(dtype).requires_grad_() for shape in ((2, 256, 512), (512, 512), (512,))]
    doubles, grad = [tensor.detach().double().requires_grad_() for tensor in tensors], random(2, 256, 512)
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
        y = autogemm.linear(*tensors, activation="gelu")
    expected = F.gelu(F.linear(*doubles))
    y.backward(grad)
    expected.backward(grad.double())
    close(y, expected)
    for ours, theirs in zip(tensors, doubles, strict=True):
        close(ours.grad, theirs.grad, 0.06)
    assert (y.dtype, [problem.layout for problem in launches]) == (torch.bfloat16, ["rcr", "rrr", "crr"])


def test_gated_linear(each_family, launches):
    x, (gate, up) = random(), random(1024, 512).chunk(2)
    close(autogemm.gated_linear(x, gate, up), F.silu(exact(x, gate)) * exact(x, up))
    assert len(launches) == 1


@needs_fp8
@pytest.mark.parametrize(
    ("scaling", "families"),
    [
        *(
            (scaling, families)
            for scaling in ("tensor", "row")
            for families in ("hopper,triton", "triton", "aten")
        ),
        *(pytest.param("block", families, marks=needs_hopper) for families in ("hopper", "aten")),
    ],
)
def test_fp8(scaling, families, launches, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_FAMILIES", families)
    a, b, bias = random(dtype=torch.float8_e4m3fn), random(dtype=torch.float8_e4m3fn).T, random(512)
    shapes = {"tensor": ((1, 1), (1, 1)), "row": ((1, 512), (512, 1)), "block": ((4, 512), (4, 4))}[scaling]
    scales = [(torch.rand(shape, device="cuda") + 0.5).T for shape in shapes]
    wide_a, wide_b = (
        scale.repeat_interleave(512 // len(scale), 0).repeat_interleave(512 // scale.shape[1], 1)
        for scale in scales
    )
    close(
        autogemm.scaled_mm(a, b, *scales, bias=bias),
        (a.double() * wide_a) @ (b.double() * wide_b) + bias,
        0.03,
    )
    assert len(launches) == (families != "aten")


@pytest.mark.parametrize("families", ["hopper,triton", "triton", "aten"])
def test_int8_is_exact(families, launches, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_FAMILIES", families)
    shapes = [(512, 512, 512), (301, 512, 512)] + [(3, 5, 7)] * (families == "aten")
    for m, n, k in shapes:
        a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8, device="cuda") for rows in (m, n))
        assert torch.equal(autogemm.matmul(a, b.T), exact(a, b).int())
    assert len(launches) == 2 * (families != "aten")


@needs_hopper
@pytest.mark.parametrize("families", ["hopper", "aten"])
def test_a_grouped_call_replays_with_other_offsets(families, launches, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_FAMILIES", families)
    a, b = random(), random(4, 512, 512)
    offs = torch.tensor([128, 256, 384, 512], dtype=torch.int32, device="cuda")
    autogemm.grouped_mm(a, b.mT, offs)
    graph, y = captured(lambda: autogemm.grouped_mm(a, b.mT, offs))
    for ends in ([1, 1, 300, 512], [0, 0, 0, 512], [512] * 4, [7, 137, 138, 400]):
        offs.copy_(torch.tensor(ends))
        graph.replay()
        groups = zip([0, *ends], ends, b, strict=False)
        close(y[: ends[-1]], torch.cat([exact(a[start:end], weight) for start, end, weight in groups]))
    assert len(launches) == 2 * (families != "aten")


def test_a_faulting_and_a_spinning_kernel_leave_this_context_whole(may_tune, planted, launches, monkeypatch):
    monkeypatch.setattr("planted_family.PlantedFamily.device_kind", "cuda")
    monkeypatch.setenv("PLANTED_FLAWS", "faults,spins,skips_last_tile,none")
    monkeypatch.setenv("AUTOGEMM_FAMILIES", "planted")
    monkeypatch.setattr(client, "HANG_SECONDS", 3)
    x, weight = random(129, 64, dtype=torch.float32), random(136, 64, dtype=torch.float32)
    close(autogemm.linear(x, weight), exact(x, weight), 1e-4)
    result = store.load(GPU.model, Problem(129, 136, 64, dtype="fp32"))
    assert result.failures == {"crash": 1, "hang": 1, "wrong": 1}, result.trials
    assert len(launches) == 1
