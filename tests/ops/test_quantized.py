"""QuantizedWeight: its values, its life in a module, and the functions that take it."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from closeness import assert_close, error, randn
from packed_layer import Layer
from safetensors.torch import load, load_file, save
from torch.optim import swa_utils

import autogemm
from autogemm import QuantizedWeight, quantize
from autogemm.errors import InputError
from autogemm.ops.quantized import encoding
from autogemm.ops.unpacking import unpacked
from autogemm.problem.formats import Format
from autogemm.runtime import packing

N, K = 200, 384
# With the error of rounding a bell curve to each.
FORMATS = {
    ("int4", None, False): 0.115,
    ("int4", 32, True): 0.085,
    ("int4", -1, True): 0.12,
    ("int4_affine", 64, False): 0.095,
    ("int8", None, False): 0.008,
    ("int8", 64, False): 0.007,
    ("e4m3", None, False): 0.028,
    ("e4m3", 128, False): 0.028,
    ("mxfp4", None, False): 0.125,
    ("nvfp4", None, False): 0.1,
}


def quantized(name="int4", group_size=None, zero_points=False, **how):
    return quantize(randn(N, K, scale=0.05, **how), name, group_size, zero_points=zero_points)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_each_format_has_its_own_error_and_no_more(form, dtype):
    weight = quantized(*form, dtype=dtype)
    assert (weight.shape, weight.dtype) == ((N, K), dtype)
    assert (
        0.75 * FORMATS[form]
        < error(weight.dequantize(), randn(N, K, scale=0.05, dtype=dtype))
        < FORMATS[form]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", [*FORMATS, ("int4", None, False, "e4m3")], ids=str)
def test_its_plain_values_can_be_quantized_again_and_again(form, dtype):
    name, size, zero_points, *rows = form
    values = [randn(N, K, scale=0.05, dtype=dtype)]
    for _ in range(5):
        weight = quantize(values[-1], name, size, zero_points=zero_points, activations=(*rows, None)[0])
        values.append(weight.dequantize())
    assert error(values[-1], values[1]) < 0.004


@pytest.mark.parametrize("default", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_torchs_default_dtype_changes_no_bit(form, default):
    weight = randn(70, 128, scale=1e-4) * (torch.arange(70) > 0)[:, None]
    expected = quantize(weight, *form[:2], zero_points=form[2]).dequantize()
    torch.set_default_dtype(default)
    try:
        assert torch.equal(quantize(weight, *form[:2], zero_points=form[2]).dequantize(), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_zeros_stay_zeros_and_each_expert_is_packed_alone(form):
    experts = randn(3, 70, 128) * torch.tensor([1, 0, 1e-4], dtype=torch.bfloat16)[:, None, None]
    plain = quantize(experts, *form[:2], zero_points=form[2]).dequantize()
    assert not plain[1].any()
    assert torch.equal(plain[2], quantize(experts[2], *form[:2], zero_points=form[2]).dequantize())


def test_pack_gives_exactly_what_it_was_told():
    values, zeros = (torch.randint(16, shape, generator=torch.manual_seed(0)) for shape in ((N, K), (N, 3)))
    scales = randn(N, 3, dtype=torch.float16)
    wide = scales.repeat_interleave(128, 1)
    packed = QuantizedWeight.pack(values, scales, zeros, format="int4")
    assert torch.equal(packed.dequantize(), (values - zeros.repeat_interleave(128, 1)) * wide)
    assert torch.equal(
        QuantizedWeight.pack(values - 8, scales, zeros - 8, format="int4").packed.words, packed.packed.words
    )
    assert torch.equal(
        QuantizedWeight.pack(values - 8, scales, format="int4").dequantize(), (values - 8) * wide
    )


def test_fp8_with_block_scales_and_groups_larger_than_128():
    values, scales = (
        randn(2, N, K, scale=90).to(torch.float8_e4m3fn),
        randn(2, 2, 3, dtype=torch.float32).abs(),
    )
    spread = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :N]
    assert_close(
        QuantizedWeight.pack(values, scales, format="e4m3").dequantize(), values.float() * spread, 4e-3
    )
    levels, scales = randn(8, 512, scale=2).char(), randn(8, 2)
    assert torch.equal(
        QuantizedWeight.pack(levels, scales, format="int8").dequantize(),
        levels * scales.repeat_interleave(256, 1),
    )


def test_blocks_of_scales_whose_last_is_short():
    levels, scales = randn(N, 192, scale=2).char(), randn(2, 2)
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:N, :192]
    packed = QuantizedWeight.pack(levels, scales, format="int8", group_size=128)
    assert packed.group_size == 64 and torch.equal(packed.dequantize(), levels * spread)


@pytest.mark.parametrize("form", [("int4",), ("int8",), ("e4m3",), ("mxfp4",), ("nvfp4",)], ids=str)
def test_linear_is_that_of_the_dequantized_weight(runner, form):
    where = runner.where
    weight, x = quantized(*form).to(where), randn(2, 5, K, where=where)
    bias, residual = randn(N, where=where), randn(2, 5, N, where=where)
    expected = F.gelu(F.linear(x.double(), weight.dequantize().double(), bias.double())) + residual
    assert_close(autogemm.linear(x, weight, bias, activation="gelu", residual=residual), expected)
    assert runner.launched(1)


@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize("shape", [(72, 256), (2, 64, 128)], ids=["layer", "experts"])
def test_a_kernel_unpacks_it_exactly_for_a_backward_pass(form, shape, interpreted):
    shape = (*shape[:-1], 192) if form[1] in (32, 64, -1) else shape  # its last record is short
    weight = quantize(randn(*shape, scale=0.05), *form[:2], zero_points=form[2])
    parts = weight.packed.encoded
    assert torch.equal(unpacked(*parts[:5]), weight.dequantize())
    assert [(problem.op, problem.k) for problem in interpreted] == [("grouped_mm", 128)]


@pytest.mark.parametrize("mode", ["frozen", "strict"])
def test_with_no_kernel_to_unpack_it_nothing_is_copied_for_one(mode, planted, no_results, monkeypatch):
    def work(unpack):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            unpack(*parts[:5])
        return [event.name for event in profile.events() if event.name in ("aten::copy_", "aten::fill_")]

    monkeypatch.setenv("AUTOGEMM_MODE", mode)
    parts = quantized().packed.encoded
    assert torch.equal(unpacked(*parts[:5]), packing.dequantize(*parts[:5]))
    assert work(unpacked) == work(packing.dequantize)


def test_gating_groups_gradients_and_odd_inputs(runner):
    where = runner.where
    gate, up, x = quantized(where=where), quantized(where=where, seed=1), randn(10, K, where=where)
    plain = x.double() @ gate.dequantize().double().T
    assert_close(
        autogemm.gated_linear(x, gate, up), F.silu(plain) * (x.double() @ up.dequantize().double().T)
    )
    assert autogemm.linear(x[:0], gate).shape == (0, N)
    assert runner.launched(1)

    experts, offs = (
        quantize(randn(3, N, K, where=where), "int4"),
        torch.tensor([4, 4, 10], device=where).int(),
    )
    bias, stack = randn(3, N, where=where), experts.dequantize().double()
    expected = torch.cat(
        [F.linear(x[:4].double(), stack[0]) + bias[0], F.linear(x[4:].double(), stack[2]) + bias[2]]
    )
    assert_close(autogemm.grouped_mm(x, experts, offs, bias=bias), expected)
    assert runner.launched(1)

    x.requires_grad_()
    y = autogemm.linear(x, gate).add_(1)
    assert runner.launched(1)
    assert_close(torch.autograd.grad(y, x, y.detach())[0], y.double() @ gate.dequantize().double())


def test_it_follows_its_module_and_is_never_rounded_by_a_cast():
    layer = Layer(quantized("int8"))
    before = layer.weight.dequantize()
    assert torch.equal(layer.float().weight.dequantize(), before)
    assert layer.to("meta").weight.device.type == "meta"
    for form in (("int4",), ("int4_affine",), ("nvfp4",)):
        layer = Layer(quantized(*form))
        before = layer.weight.dequantize()
        assert layer.half()(randn(1, K).half()).dtype == torch.float16
        assert_close(layer.weight.dequantize(), before, 3e-3)


def test_it_is_saved_and_loaded_in_every_usual_way():
    order = torch.randperm(K, generator=torch.manual_seed(0))
    weight = QuantizedWeight.pack(randn(N, K, scale=9).char(), randn(N), format="int8", order=order)
    state, other = load(save(Layer(weight).state_dict())), Layer(quantized("mxfp4"))
    assert other.load_state_dict(state, assign=True).unexpected_keys == []
    torch.save({"weight": weight}, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["weight"]
    for each in (
        other.weight,
        pickled,
        copy.deepcopy(weight),
        QuantizedWeight.from_state_dict(state, "weight."),
    ):
        assert torch.equal(each.dequantize(), weight.dequantize())
    assert_close(other(x := randn(3, K)), x.double() @ weight.dequantize().double().T)


def test_compiled_code_reads_its_attributes():
    weight, x = quantized(), randn(2, K)

    def model(x):
        return autogemm.linear(x.to(weight.device, weight.dtype), weight) / weight.shape[1]

    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


def test_loading_the_same_format_keeps_its_memory():
    layer, new = Layer(quantized()), Layer(quantized(seed=1))
    address = layer.weight.packed.words.data_ptr()
    layer.load_state_dict(new.state_dict())
    assert layer.weight.packed.words.data_ptr() == address and torch.equal(
        layer.weight.packed.words, new.weight.packed.words
    )
    with pytest.raises(RuntimeError, match=r"size mismatch.*\[8, 128\].*\[200, 384\]"):
        layer.load_state_dict(Layer(quantize(randn(8, 128), "int4")).state_dict())
    with pytest.raises(RuntimeError, match=r"int4/128 cannot take int8/row in place; load with assign=True"):
        layer.load_state_dict(Layer(quantized("int8")).state_dict())  # a captured graph reads that memory
    assert torch.equal(layer.weight.dequantize(), new.weight.dequantize())


def test_an_average_of_its_buffers_leaves_it_as_it_is():
    layer, x = Layer(quantized()), randn(2, K)
    average = swa_utils.AveragedModel(
        layer, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.99), use_buffers=True
    )
    for _ in range(3):
        average.update_parameters(layer)
    assert torch.equal(average(x), layer(x))


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_rounding_in_pieces_changes_no_bit(form, monkeypatch):
    whole = quantized(*form).state_dict()
    monkeypatch.setattr(encoding, "_LEAST_PIECE", 1)
    torch.testing.assert_close(quantized(*form).state_dict(), whole, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_quantizing_fits_in_three_times_the_weight(form):
    weight = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    quantize(weight, *form[:2], zero_points=form[2])
    assert torch.cuda.max_memory_allocated() - before < 3 * weight.nbytes


def test_version_1_of_the_packed_form_still_means_the_same():
    stored = load_file(Path(__file__).parents[1] / "formats" / "weights-1.safetensors")
    names = [key.removesuffix(".plain") for key in stored if key.endswith(".plain")]
    assert len(names) == len(FORMATS)
    for name in names:
        assert torch.equal(
            QuantizedWeight.from_state_dict(stored, f"{name}.").dequantize(), stored[f"{name}.plain"]
        )


def with_header(text):
    return QuantizedWeight.from_state_dict(
        {**quantized().state_dict(), "header": torch.tensor(list(text)).byte()}
    )


LEVELS, SCALES = torch.zeros(8, 256, dtype=torch.int8), torch.ones(8, 2)
MISTAKES = {
    "must be one of int4": lambda: quantize(randn(8, 128), "int3"),
    "128 does not divide K = 100": lambda: quantize(randn(8, 100), "int4"),
    "group size of mxfp4 is 32": lambda: quantize(randn(8, 128), "mxfp4", 64),
    "weight must be finite, but 1024": lambda: quantize(randn(8, 128) / 0, "int8"),
    r"must be \(N, K\)": lambda: quantize(randn(128), "int8"),
    "scales are 2×8, and must be 8×2": lambda: QuantizedWeight.pack(
        LEVELS, SCALES.T, format="int4", group_size=128
    ),
    "scales must be finite": lambda: QuantizedWeight.pack(LEVELS, SCALES / 0, format="int4"),
    "scales in torch.float16 must be finite": lambda: QuantizedWeight.pack(
        LEVELS, SCALES * 1e6, format="int4", dtype=torch.float16
    ),
    "from -8 to 7": lambda: QuantizedWeight.pack(LEVELS + 9, SCALES, format="int4"),
    "has NaN": lambda: QuantizedWeight.pack(LEVELS.byte() + 127, SCALES, format="e4m3"),
    "values of e8m0": lambda: QuantizedWeight.pack(LEVELS.byte(), torch.full((8, 8), 3.0), format="mxfp4"),
    "permutation": lambda: QuantizedWeight.pack(LEVELS, SCALES, format="int4", order=torch.zeros(256).long()),
    "packed for torch.bfloat16": lambda: autogemm.linear(randn(1, K).float(), quantized()),
    "x is 1×8 and weight is 200×384": lambda: autogemm.linear(randn(1, 8), quantized()),
    "both be quantized or neither": lambda: autogemm.gated_linear(randn(1, K), quantized(), randn(N, K)),
    "version 3 of the packed form": lambda: with_header(b'{"version": 3}'),
    "no QuantizedWeight": lambda: with_header(b"{"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(InputError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize(("dtype", "tiny"), [(torch.bfloat16, 2**-30), (torch.float16, (1 - 2**-11) / 1024)])
def test_an_affine_weight_is_exact_in_fp32_so_that_every_kernel_rounds_it_alike(dtype, tiny):
    scales = torch.linspace(1, 2, 1025).to(dtype).repeat(3)
    offsets = torch.tensor([tiny, -tiny, 0.3]).to(dtype).repeat_interleave(1025)
    stored = packing.narrowed(scales, Format.known["int4_affine"], dtype, offsets)
    kept_scales, kept = stored[:, None].contiguous().view(dtype).double().T
    weights = torch.arange(-8, 8)[:, None] * kept_scales + kept
    assert torch.equal(weights.float().double(), weights) and torch.equal(kept_scales, scales.double())
    assert (kept - offsets).abs().max() <= 2**-20 * 2 and torch.equal(kept[-1025:], offsets[-1025:].double())
