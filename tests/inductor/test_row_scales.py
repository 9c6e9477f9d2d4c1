"""An RMSNorm shared out among the GEMMs before and after it."""

import pytest
import torch
import torch.nn.functional as F
from compiling import tensors
from fusing import apply, find, trace

from autogemm.inductor import passes
from autogemm.inductor.graph import row_scales

X, RESIDUAL, BEFORE, GAIN, GATE, UP = tensors((2, 3, 8), (2, 3, 16), (16, 8), (16,), (24, 16), (24, 16))


def rms(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def shared_out(function, dtype=torch.float32, first_fused=False, residual=RESIDUAL, leaves_a_scale=False):
    """The epilogues, having checked the values."""
    given = [(x / 2).to(dtype) for x in (X, residual, BEFORE, GAIN, GATE, UP)]
    module = trace(function, *given)
    if first_fused:
        apply(module, find(module))
    found = [x for each in row_scales.find(module.graph, passes._sites(module.graph, X.device)) for x in each]
    apply(module, found)
    module.recompile()
    assert not found or "rsqrt.default" not in module.code or leaves_a_scale
    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    torch.testing.assert_close(module(*given), function(*given), rtol=tolerance, atol=tolerance)
    return [fusion.call.problem.epilogue for fusion in found]


def mlp(x, residual, before, gain, gate, up):
    stream = residual + F.linear(x, before)
    normed = rms(stream, gain)
    return F.silu(F.linear(normed, gate)) * F.linear(normed, up), stream


MEASURING = "(acc + full0) * row1, acc + full0, row_sum((acc + full0) * (acc + full0) * 0.0625)"
SCALE = "rsqrt(col0 + 1e-06)"


def test_the_gemm_before_measures_the_rows_and_those_after_scale_them():
    assert shared_out(mlp) == [MEASURING, f"acc * {SCALE}", f"acc * {SCALE}"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_calls_that_are_already_fused_take_it_too(dtype):
    scale = SCALE if dtype == torch.float32 else SCALE.replace("col0", "col0_fp32")
    assert shared_out(mlp, dtype, first_fused=True) == [MEASURING, f"silu(acc * {scale}) * (up * {scale})"]


def test_rows_far_from_one_keep_their_precision():
    sizes = torch.tensor([1e-3, 1, 1e15])[:, None]
    assert shared_out(lambda *given: mlp(*given)[0], torch.bfloat16, residual=RESIDUAL * sizes)


def test_fp16_lacks_the_range():
    assert not shared_out(mlp, torch.float16)


def test_under_autocast_the_stream_stays_in_fp32():
    def function(x, residual, before, gain, gate, _):
        stream = residual.float() * residual + F.linear(x, before)
        return F.linear(rms(stream, gain.float()).bfloat16(), gate), stream

    assert [x.count("fp32(") for x in shared_out(function, torch.bfloat16)] == [1, 0]


def test_a_stream_that_ends_there_is_not_written_and_a_bias_is_not_scaled():
    def function(x, _, before, gain, gate, up):
        return F.linear(F.rms_norm(F.linear(x, before), (16,), gain, 0.125), gate, up.sum(1))

    assert shared_out(function) == [
        "acc * row0, row_sum(acc * acc * 0.0625)",
        "acc * rsqrt(col1 + 0.125) + row0",
    ]


def test_a_backward_pass_still_gets_each_rows_scale():
    def keeping_the_scale(x, residual, before, gain, gate, _):
        stream = residual + F.linear(x, before)
        scale = torch.rsqrt(stream.pow(2).mean(-1, keepdim=True) + 1e-6)
        return F.linear(stream * scale * gain, gate), stream, scale

    assert shared_out(keeping_the_scale, leaves_a_scale=True) == [MEASURING, f"acc * {SCALE}"]


@pytest.mark.parametrize(
    "rest",
    [
        lambda y, gain, w: (F.linear(normed := rms(y, gain), w), normed),
        lambda y, gain, w: F.linear(normed := rms(y, gain), w[:16]) + normed,
        lambda y, gain, w: (normed := rms(y, gain).flatten(0, 1)) @ normed.T,
        lambda y, gain, w: F.linear(rms(y, y[0, 0]), w),
        lambda y, gain, w: F.linear(F.layer_norm(y, (16,), gain, gain), w),
        lambda y, gain, w: F.linear(rms(y.flip(0), gain), w),
        lambda y, gain, w: F.linear(rms(y.view(12, 8), gain[:8]), w[:, :8]),
    ],
)
def test_any_other_use_keeps_the_norm(rest):
    assert not shared_out(lambda x, r, before, gain, w, _: rest(r + F.linear(x, before), gain, w))


@pytest.mark.parametrize("combine", [torch.add, torch.mul])
def test_a_fused_call_that_also_reads_the_normed_rows_in_its_epilogue_gets_them_scaled(combine):
    def function(x, residual, before, gain, gate, _):
        normed = rms(residual + F.linear(x, before), gain).flatten(0, 1)
        return combine(normed, F.linear(normed, gate[:16]).sigmoid())

    assert not shared_out(function, first_fused=True)


def test_so_does_one_that_reads_them_as_its_b():
    def function(x, residual, before, gain, *_):
        normed = rms(residual + F.linear(x, before), gain).flatten(0, 1)
        return normed @ normed.reshape(16, 6)

    assert shared_out(function, leaves_a_scale=True)


def test_two_norms_whose_weights_follow_from_each_others_gemms_make_no_cycle():
    def function(x, _, before, __, gate, ___):
        first, second = F.linear(x, before), F.linear(x.sin(), before)
        return F.linear(rms(first, second.amax((0, 1))), gate), F.linear(
            rms(second, first.amax((0, 1))), gate
        )

    assert len(shared_out(function, leaves_a_scale=True)) == 2


def test_a_stream_in_fp16_stays_so():
    def function(x, _, before, gain, gate, __):
        stream = F.linear(x.half(), before.half())
        return stream, F.linear(rms(stream.float(), gain).bfloat16(), gate)

    assert not shared_out(function, torch.bfloat16)
