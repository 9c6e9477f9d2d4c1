"""Other libraries' weights, against their makers' own dequantization or their written format."""

import pytest
import torch
from closeness import assert_close, randn
from quantized_checkpoints import words

from autogemm import QuantizedWeight
from autogemm.errors import InputError

N, K, GROUP = 128, 256, 64


def drawn(bits):
    generator = torch.manual_seed(bits)
    values, zeros = (torch.randint(1 << bits, (rows, N), generator=generator) for rows in (K, K // GROUP))
    return values, zeros, randn(K // GROUP, N, dtype=torch.float16).abs()


@pytest.mark.parametrize("is_reordered", [False, True])
@pytest.mark.parametrize(("bits", "version"), [(4, "gptq"), (4, "gptq_v2"), (8, "gptq")])
def test_gptq(bits, version, is_reordered):
    values, zeros, scales = drawn(bits)
    zeros = zeros if bits == 4 else torch.full_like(zeros, 128)
    groups = (torch.randperm(K) if is_reordered else torch.arange(K)) // GROUP
    stored = (zeros - int(version == "gptq")) % (1 << bits)
    tensors = words(values.T, bits).T, words(stored, bits), scales, groups.int()
    weight = QuantizedWeight.from_gptq(*tensors, bits=bits, checkpoint_format=version, quantizer="auto-gptq")
    assert torch.equal(weight.dequantize().T, (values - zeros[groups]) * scales[groups])
    assert (weight.packed.order is not None) == is_reordered


@pytest.mark.parametrize("quantizer", ["gptqmodel:2.2.0", "autogptq"])
def test_a_zero_point_of_0_is_read_as_its_writer_stored_it_or_refused(quantizer):
    values, zeros, scales = drawn(4)
    assert not zeros.all()
    stored = words(zeros, 4) - 0x11111111 if "model" in quantizer else words((zeros - 1) % 16, 4)
    tensors, groups = (words(values.T, 4).T, stored, scales), torch.arange(K) // GROUP
    weight = QuantizedWeight.from_gptq(*tensors, quantizer=quantizer)
    assert torch.equal(weight.dequantize().T, (values - zeros[groups]) * scales[groups])
    with pytest.raises(InputError, match="name the checkpoint's quantizer"):
        QuantizedWeight.from_gptq(*tensors)
    plain = QuantizedWeight.from_gptq(tensors[0], words(zeros.clamp_min(1) - 1, 4), scales)
    assert torch.equal(plain.dequantize().T, (values - zeros.clamp_min(1)[groups]) * scales[groups])


@pytest.mark.parametrize(("k", "size"), [(192, 128), (384, 256), (160, 64), (192, 96)])
def test_a_short_last_group_is_read_as_declared_and_never_guessed(k, size):
    values, scales = randn(8, k, scale=9).char(), randn(8, -(-k // size))
    tensors, expected = (
        {"weight": values, "weight_scale": scales},
        values * scales[:, torch.arange(k) // size],
    )
    for declared in ({"group_size": size}, {"block_structure": [1, size]}):
        assert torch.equal(
            QuantizedWeight.from_compressed_tensors(tensors, **declared).dequantize(), expected
        )
    with pytest.raises(InputError, match="name the group_size"):
        QuantizedWeight.from_compressed_tensors(tensors)


@pytest.mark.parametrize("is_reordered", [False, True])
def test_g_idx_tells_of_a_short_last_group(is_reordered):
    (values, zeros, scales), k = drawn(4), 192
    values, zeros, scales = values[:k], zeros[:2], scales[:2]
    groups = (torch.randperm(k) if is_reordered else torch.arange(k)) // 128
    tensors = words(values.T, 4).T, words(zeros, 4), scales, groups.int()
    weight = QuantizedWeight.from_gptq(*tensors, checkpoint_format="gptq_v2")
    assert torch.equal(weight.dequantize().T, (values - zeros[groups]) * scales[groups])


def test_a_last_group_that_is_too_short_is_named():
    tensors = {"weight": randn(8, 144).char(), "weight_scale": randn(8, 2)}
    with pytest.raises(InputError, match="K = 144 in groups of 128 ends in a group of 16"):
        QuantizedWeight.from_compressed_tensors(tensors, group_size=128)


def test_blocks_have_the_rows_that_are_declared():
    values, scales = randn(192, 128, scale=9).char(), randn(2, 1)
    weight = QuantizedWeight.from_compressed_tensors(
        {"weight": values, "weight_scale": scales}, block_structure=[96, 128]
    )
    assert torch.equal(weight.dequantize(), values * scales.repeat_interleave(96, 0))


def test_one_zero_point_for_the_whole_tensor():
    levels, scale = torch.randint(-8, 8, (N, K), generator=torch.manual_seed(0)), randn(1)
    tensors = {
        "weight_packed": words(levels + 8, 4),
        "weight_shape": torch.tensor([N, K]),
        "weight_scale": scale,
    }
    weight = QuantizedWeight.from_compressed_tensors(
        tensors | {"weight_zero_point": torch.tensor([-3]).char()}
    )
    assert torch.equal(weight.dequantize(), (levels + 3) * scale)


def test_awq():
    values, zeros, scales = drawn(4)
    places = [(0, 2, 4, 6, 1, 3, 5, 7).index(column) for column in range(8)]
    weight = QuantizedWeight.from_awq(words(values, 4, places), words(zeros, 4, places), scales)
    groups = torch.arange(K) // GROUP
    assert torch.equal(weight.dequantize().T, (values - zeros[groups]) * scales[groups])


@pytest.mark.parametrize(
    "scheme",
    ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"],
)
def test_compressed_tensors(scheme):
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    layer, preset = (
        torch.nn.Linear(K, N, bias=False, dtype=torch.bfloat16),
        preset_name_to_scheme(scheme, ["Linear"]),
    )
    initialize_module_for_quantization(layer, preset)
    rows, groups = (*layer.weight_scale.shape, 1)[:2]
    blocks = layer.weight.detach().view(rows, N // rows, groups, -1)
    if whole := hasattr(layer, "weight_global_scale") or None:
        whole = layer.weight_global_scale.data = generate_gparam(blocks.min(), blocks.max())
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), preset.weights, whole)
    layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
    layer.weight_zero_point.data.copy_(zeros.view_as(layer.weight_zero_point))
    compress_module(layer)
    weight = QuantizedWeight.from_compressed_tensors(layer.state_dict())
    decompress_module(layer)
    assert_close(weight.dequantize(), layer.weight.detach(), 3e-3)


def torchao_weight(config, where="cpu"):
    from torchao.quantization import quantize_

    model = torch.nn.Sequential(torch.nn.Linear(K, N, dtype=torch.bfloat16, device=where))
    quantize_(model, config)
    return model[0].weight


def test_torchao():
    from torchao import quantization as q
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    plain, grouped = randn(N, K), {"granularity": q.PerGroup(GROUP)}
    asymmetric = {"weight_dtype": torch.int4, "mapping_type": q.MappingType.ASYMMETRIC, **grouped}
    configs = (
        q.Int8WeightOnlyConfig(),
        q.Int8WeightOnlyConfig(**grouped),
        q.IntxWeightOnlyConfig(**asymmetric),
    )
    for tensor in (
        *map(torchao_weight, (*configs, q.Float8WeightOnlyConfig())),
        MXTensor.to_mx(plain, torch.float4_e2m1fn_x2),
        NVFP4Tensor.to_nvfp4(plain, per_tensor_scale=torch.tensor(0.002), is_swizzled_scales=True),
    ):
        assert_close(QuantizedWeight.from_torchao(tensor).dequantize(), tensor.dequantize(), 3e-3)
    with pytest.raises(InputError, match="not weight-only"):
        QuantizedWeight.from_torchao(torchao_weight(q.Int8DynamicActivationInt8WeightConfig()))


def test_torchaos_plain_int4():
    """Its quantizer is another package's, so this follows the layout that the class describes."""
    from torchao.quantization import Int4Tensor

    (values, _, scales), offsets, groups = drawn(4), randn(K // GROUP, N), torch.arange(K) // GROUP
    signed, scales = values.T - 8, scales.bfloat16()
    data = (signed[:, ::2] & 15 | signed[:, 1::2] << 4).to(torch.int8).contiguous()
    weight = QuantizedWeight.from_torchao(Int4Tensor(data, scales, offsets, [1, GROUP], torch.Size((N, K))))
    assert torch.equal(
        weight.dequantize(), (signed * scales[groups].T.float() + offsets[groups].T).bfloat16()
    )


@pytest.mark.gpu
def test_torchaos_int4_in_tiles():
    from torchao.quantization import Int4WeightOnlyConfig

    tensor = torchao_weight(Int4WeightOnlyConfig(GROUP, int4_packing_format="tile_packed_to_4d"), "cuda")
    theirs = torch.nn.functional.linear(torch.eye(K, dtype=torch.bfloat16, device="cuda"), tensor).T
    assert torch.equal(QuantizedWeight.from_torchao(tensor).dequantize(), theirs)


def test_what_is_not_such_a_checkpoint_is_named():
    values, zeros, scales = drawn(4)
    gptq = words(values.T, 4).T, words(zeros, 4), scales
    with pytest.raises(InputError, match="4 or 8 bits"):
        QuantizedWeight.from_gptq(*gptq, bits=3)
    with pytest.raises(InputError, match="groups of one size"):
        QuantizedWeight.from_gptq(*gptq, torch.zeros(K).int(), checkpoint_format="gptq_v2")
    with pytest.raises(InputError, match="not AWQ's GEMM version"):
        QuantizedWeight.from_awq(*gptq)
    with pytest.raises(InputError, match="expected weight_scale"):
        QuantizedWeight.from_compressed_tensors({"weight": scales})
    with pytest.raises(InputError, match="Tensor is none of torchao's"):
        QuantizedWeight.from_torchao(scales)
