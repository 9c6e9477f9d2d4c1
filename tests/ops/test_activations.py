"""Weights that ask for 8-bit activations: the rounding of rows, the products, and keeping the scheme."""

import copy
import io
import json

import pytest
import torch
import torch.nn.functional as F
import triton
import triton_interpreter
from closeness import assert_close, error, randn
from packed_layer import Layer
from rounded_rows import SCHEMES, exactly, packed, rounded
from safetensors.torch import load, save
from torch._inductor.utils import run_and_get_code

import autogemm
from autogemm import Problem, QuantizedWeight, quantize
from autogemm.errors import InputError
from autogemm.ops.quantized import activations, kernel
from autogemm.problem.formats import Packing

N, K = 200, 256
ONE_ROUNDING = 4e-3  # under the error of 8-bit rows, which is 6e-3 for int8 and 0.025 for e4m3
ROUNDINGS = {"e4m3": ("e4m3", -1), "blocks": ("e4m3", 128), "int8": ("int8", -1)}

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def weight_of(scheme, *shape, seed=0, **how):
    return packed(randn(*shape or (N, K), scale=K**-0.5, seed=seed, **how), scheme)


@each_scheme
def test_a_weight_is_as_close_as_for_16_bit_rows(scheme):
    plain, weight = randn(N, K, scale=K**-0.5), weight_of(scheme)
    twin = quantize(plain, **SCHEMES[scheme] | {"activations": None})
    assert (weight.shape, weight.dtype) == (plain.shape, plain.dtype)
    assert (weight.activations, twin.activations) == (SCHEMES[scheme]["activations"], None)
    assert error(weight.dequantize(), plain) < 1.05 * error(twin.dequantize(), plain)


@pytest.mark.parametrize(
    ("scheme", "dtype"), [*((each, torch.bfloat16) for each in SCHEMES), ("int4-e4m3", torch.float16)]
)
def test_linear_rounds_its_rows_and_nothing_else(scheme, dtype, runner):
    how = {"where": runner.where, "dtype": dtype}
    x, bias, residual = randn(2, 5, K, **how), randn(N, **how), randn(2, 5, N, **how)
    weight = weight_of(scheme, **how)
    product = rounded(x, scheme) @ exactly(weight).T
    y = autogemm.linear(x, weight)
    assert y.dtype == dtype
    assert error(y, product) < ONE_ROUNDING < error(y, x.double() @ exactly(weight).T)
    y = autogemm.linear(x, weight, bias, activation="gelu", residual=residual)
    assert_close(y, F.gelu(product + bias) + residual, ONE_ROUNDING)
    assert runner.launched(2)


@each_scheme
def test_any_rows_will_do(scheme):
    weight, x = weight_of(scheme), randn(6, 2 * K)
    for rows in (x[:, ::2], x[:, 1 : K + 1], x.view(K, -1).T, x[0, :K], x[:1, :K].expand(3, -1)):
        expected = rounded(rows, scheme) @ exactly(weight).T
        assert_close(autogemm.linear(rows, weight), expected, ONE_ROUNDING)
        assert_close(F.linear(rows.contiguous(), weight.packed), expected, ONE_ROUNDING)
    assert autogemm.linear(x[:0, :K], weight).shape == (0, N)


@each_scheme
def test_gated_linear(scheme, runner):
    x = randn(7, K, where=runner.where)
    gate, up = (weight_of(scheme, seed=seed, where=runner.where) for seed in (0, 1))
    expected = F.silu(rounded(x, scheme) @ exactly(gate).T) * (rounded(x, scheme) @ exactly(up).T)
    assert_close(autogemm.gated_linear(x, gate, up), expected, 1.25 * ONE_ROUNDING)
    assert runner.launched(2 if scheme == "blocks" else 1)


@each_scheme
def test_grouped_mm(scheme, runner):
    x, bias = randn(9, K, where=runner.where), randn(3, N, where=runner.where)
    weight = weight_of(scheme, 3, N, K, where=runner.where)
    group = torch.tensor([0] * 4 + [2] * 5, device=runner.where)
    expected = (exactly(weight)[group] @ rounded(x, scheme)[..., None])[..., 0] + bias[group]
    offs = torch.tensor([4, 4, 9], dtype=torch.int32, device=runner.where)
    assert_close(autogemm.grouped_mm(x, weight, offs, bias=bias), expected, ONE_ROUNDING)
    assert runner.launched(1)


def layer_of_experts(scheme, where):
    """Its arguments, and the same layer in float64. One index chooses no expert."""
    gate_up, down = weight_of(scheme, 3, 256, K, where=where), weight_of(scheme, 3, K, 128, where=where)
    indices = torch.tensor([[0, 2], [1, 0], [2, -1], [0, 1], [2, 1]], device=where)
    biases = {"gate_up_bias": randn(3, 256, where=where), "down_bias": randn(3, K, where=where)}

    def ours(x, weights):
        return autogemm.experts(x, gate_up, down, indices, weights, **biases)

    def expected(x, weights):
        gate, up = (rounded(x, scheme) @ exactly(gate_up).mT + biases["gate_up_bias"][:, None]).chunk(2, -1)
        each = (
            rounded((F.silu(gate) * up).to(x.dtype), scheme) @ exactly(down).mT + biases["down_bias"][:, None]
        )
        shares = weights * (indices == torch.arange(3, device=where)[:, None, None])
        return (each * shares.sum(2, keepdim=True)).sum(0)

    return (randn(5, K, where=where), randn(5, 2, where=where)), ours, expected


@each_scheme
def test_experts(scheme, runner):
    arguments, ours, expected = layer_of_experts(scheme, runner.where)
    assert_close(ours(*arguments), expected(*arguments), 0.015)  # a hidden value may round the other way
    assert runner.launched(2)


@pytest.mark.parametrize(("scheme", "backend"), [*((each, None) for each in SCHEMES), ("int8", "aot_eager")])
def test_gradients_pass_straight_through_the_rounding(scheme, backend):
    weight, (arguments, *experts) = weight_of(scheme), layer_of_experts(scheme, "cpu")
    layers = (
        lambda x, bias: autogemm.linear(x, weight, bias, activation="silu"),
        lambda x, bias: F.silu(rounded(x, scheme) @ exactly(weight).T + bias),
    )
    torch.compiler.reset()
    for (ours, expected), given in ((layers, (randn(2, 3, K), randn(N))), (experts, arguments)):
        ours = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
        given = [each.requires_grad_() for each in given]
        found, wanted = (
            torch.autograd.grad(f(*given).float().square().sum(), given) for f in (ours, expected)
        )
        assert max(map(error, found, wanted)) < 0.04  # a hidden value may round the other way


@each_scheme
def test_zeros_give_the_bias_and_inf_or_nan_spoil_only_their_row(scheme, runner):
    x, bias = randn(6, K, where=runner.where), randn(N, where=runner.where)
    weight, sound = weight_of(scheme, where=runner.where), x.clone()
    x[0], x[1, 3], x[2, 200], x[3] = 0, -torch.inf, torch.nan, x[3] * 2.0**-60
    y = autogemm.linear(x, weight, bias)
    assert torch.equal(y[0], bias) and torch.equal(y[3], bias) and y[1:3].isnan().all()
    assert torch.equal(y[4:], autogemm.linear(sound, weight, bias)[4:])


def awkward_rows(k, dtype, where="cpu"):
    """A window of a wider matrix, with rows of zeros, inf, NaN, ties, and the dtype's extremes."""
    x, info = randn(8, k + 8, dtype=dtype, where=where)[:, :k], torch.finfo(dtype)
    x[0], x[1, -1], x[2, 0], x[3, 0] = 0, torch.inf, torch.nan, -info.max
    x[4], x[5] = x[4] * info.tiny, (torch.arange(k) % 255 - 127) / 2
    x[5, 0] = 127
    return x


def assert_rounded_as_defined(found, x, packing, copies):
    (values, scales), (levels, wanted) = found, activations.in_torch(x, packing, copies)
    torch.testing.assert_close(scales, wanted, rtol=0, atol=0, equal_nan=True)
    is_finite = x.isfinite().all(1)
    assert torch.equal(values.float()[is_finite], levels.float()[is_finite])


def rounding(name):
    return Packing.of(*ROUNDINGS[name], activations=ROUNDINGS[name][0])


@pytest.mark.parametrize("name", ROUNDINGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_kernel_has_the_bits_of_the_definition(name, dtype):
    packing, k = rounding(name), 384 if name == "blocks" else 300
    x = awkward_rows(k, dtype)
    values, scales = map(torch.zeros_like, activations.in_torch(x, packing, 2))
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        interpreted = triton.jit(kernel.round_rows.fn)
    constants = activations.constants(k, packing, 2).values()
    triton_interpreter._run(interpreted[(len(x),)], x, values, scales, x.stride(0), len(scales), *constants)
    assert_rounded_as_defined((values, scales), x, packing, 2)


def test_the_kernel_builds_with_no_c_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    built = kernel.build(90, "bf16", "e4m3", True, 4, **activations.constants(4096, rounding("e4m3"), 1))
    parameters = built.asm["ptx"].partition(".entry")[2].partition(")")[0].count(".param")
    assert parameters <= activations._PARAMETERS._length_ and not built.metadata.global_scratch_size
    assert "ld.global.v4" in built.asm["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ROUNDINGS)
@pytest.mark.parametrize(("k", "start", "dtype"), [(384, 1, torch.float16), (14336, 0, torch.bfloat16)])
def test_a_gpu_rounds_in_one_launch_that_can_be_captured(name, k, start, dtype, monkeypatch):
    x, packing, graph = (
        awkward_rows(k + start, dtype, "cuda")[:, start:],
        rounding(name),
        torch.cuda.CUDAGraph(),
    )
    if name != "int8" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("before sm_90, Triton rounds to fp8 in two steps or not at all")
    with monkeypatch.context() as patch, torch.cuda.graph(graph):
        patch.delattr(activations, "in_torch")
        found = activations.rounded(x, packing, 3)
    x.copy_(x.flip(0))
    graph.replay()
    assert_rounded_as_defined(found, x, packing, 3)


def test_inductor_rounds_the_rows_in_the_norms_own_kernel(where):
    weight, x = weight_of("e4m3", where=where), randn(16, K, where=where)

    def block(x):
        return autogemm.linear(F.rms_norm(x, (K,)), weight)

    torch.compiler.reset()
    with torch.no_grad():
        y, (code,) = run_and_get_code(torch.compile(block, fullgraph=True), x)
    assert_close(y, block(x), 0.015)  # it does not round the norm to 16 bits first
    assert code.count("async_compile.triton(") + code.count("async_compile.cpp_pybinding(") == 1


@pytest.mark.parametrize(
    ("scheme", "where"),
    [("int4-e4m3", "cpu"), *(pytest.param(x, "cuda", marks=pytest.mark.gpu) for x in SCHEMES)],
)
def test_the_backend_runs_it_at_any_number_of_rows(scheme, where):
    weight, bias = weight_of(scheme, where=where), randn(N, where=where)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: autogemm.linear(x, weight, bias), backend="autogemm", dynamic=True)
    with torch.no_grad():
        for x in (randn(m, K, where=where) for m in (8, 13)):
            assert_close(compiled(x), rounded(x, scheme) @ exactly(weight).T + bias, 6e-3)


@each_scheme
def test_every_way_of_saving_keeps_the_scheme(scheme):
    layer, x, file = Layer(weight_of(scheme)), randn(4, K), io.BytesIO()
    expected, state = layer(x), load(save(layer.state_dict()))
    assert not any(each.is_floating_point() for each in state.values())  # which a loader might cast
    assert json.loads(bytes(state["weight.header"].tolist()))["version"] == 2  # which 0.2.0 refuses
    other = Layer(weight_of(scheme, seed=1))
    other.load_state_dict(state)
    torch.save([layer.weight, layer.weight.packed], file)
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    copies = [
        *pickled,
        QuantizedWeight.from_state_dict(state, "weight."),
        copy.deepcopy(layer).float().weight,
    ]
    torch.export.save(torch.export.export(layer, (x,)).run_decompositions(), file := io.BytesIO())
    for each in (other, *map(Layer, copies), torch.export.load(io.BytesIO(file.getvalue())).module()):
        assert torch.equal(each(x), expected)
    assert_close(layer.half()(x.half()), expected, ONE_ROUNDING)


@each_scheme
def test_a_load_in_place_never_changes_whether_rows_are_rounded(scheme):
    only = Layer(quantize(randn(N, K), **SCHEMES[scheme] | {"activations": None}))
    assert json.loads(bytes(only.state_dict()["weight.header"].tolist())).keys().isdisjoint({"activations"})
    with pytest.raises(RuntimeError, match=r"cannot take .* by .* in place"):
        only.load_state_dict(Layer(weight_of(scheme)).state_dict())


@pytest.mark.parametrize(
    ("scheme", "part"), [("e4m3", "words"), ("int8", "row_scales"), ("blocks", "row_scales")]
)
def test_a_damaged_state_is_refused(scheme, part):
    state = weight_of(scheme).state_dict()
    with pytest.raises(InputError, match=f"{part} must be"):
        QuantizedWeight.from_state_dict(state | {part: state[part][..., 1:]})


def test_pack_keeps_a_checkpoints_values_and_scales_exactly():
    values, scales = randn(2, N, K, scale=90).to(torch.float8_e4m3fn), randn(2, 2, 2).float().abs()
    spread = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :N]
    weight = QuantizedWeight.pack(values, scales, format="e4m3", activations="e4m3")
    assert torch.equal(exactly(weight), (values.float() * spread).double())
    assert weight.packed.words.data_ptr() != values.data_ptr()  # a load writes into it
    levels, scales = randn(N, K, scale=3).clamp(-8, 7).char(), randn(N, 2, scale=1e-9).abs() + 1e-11
    weight = QuantizedWeight.pack(levels, scales, format="int4", activations="e4m3")
    assert torch.equal(exactly(weight), levels * scales.double().repeat_interleave(128, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: quantize(w, "int4", activations="e5m2"), "activations must be one of e4m3, int8"),
        (lambda w: quantize(w, "int8", activations="e4m3"), "need weights of int4 or e4m3, not int8"),
        (lambda w: quantize(w, "mxfp4", activations="int8"), "need weights of int4 or int8, not mxfp4"),
        (lambda w: quantize(w, "int8", 64, activations="int8"), "group size of int8 by int8 is -1"),
        (lambda w: quantize(w[:, :200], "e4m3", 128, activations="e4m3"), "128 does not divide K = 200"),
        (
            lambda w: QuantizedWeight.pack(
                w.to(torch.float8_e4m3fn), w[:, :2], format="e4m3", activations="e4m3"
            ),
            "or for each block of 128×128",
        ),
        (lambda w: autogemm.linear(w, packed(w, "e4m3"), w[0, :3]), "bias is 3"),
        (lambda w: autogemm.linear(w[:, :128], packed(w, "int8")), r"must be \(..., K\) and \(N, K\)"),
        (lambda _: Problem(8, N, K, weights="e4m3", dtype="e4m3"), "needs no packing"),
        (lambda _: Problem(8, N, K, weights="int4", dtype="e4m3", scaling="row"), "belong to scaled_mm"),
        (lambda _: Problem(8, N, K, weights="int4", dtype="int8", norm="rms"), "dtype with a norm"),
    ],
)
def test_bad_input_gets_one_clear_line(make, message):
    with pytest.raises(InputError, match=message):
        make(randn(N, K))
