"""Writes small quantized checkpoints. Each writer gives the plain model that its checkpoint stands for."""

import json

import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from safetensors.torch import save_file
from tiny_models import build

GROUP = 64


def words(fields, bits, places=None):
    """Along the last dimension: field i of a word's run goes to the place `places[i]`."""
    count = 32 // bits
    shifts = bits * torch.tensor(places or range(count))
    return (fields.long().unflatten(-1, (-1, count)) << shifts).sum(-1).to(torch.int32)


def compressed_checkpoint(folder, scheme, kind="llama", **changes):
    model, plain = build(kind, torch.bfloat16, **changes), build(kind, torch.bfloat16, **changes).float()
    compressor = compress(model, plain, scheme)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return plain


@torch.no_grad()
def compress(model, plain, scheme):
    """By compressed-tensors itself, for one of its presets, or for "fp8" weights alone."""
    fp8 = quantization.QuantizationArgs(num_bits=8, type="float", strategy="channel")
    group = (
        quantization.QuantizationScheme(targets=["Linear"], weights=fp8) if scheme == "fp8" else ["Linear"]
    )
    config = quantization.QuantizationConfig(config_groups={scheme: group}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            arguments, whole = layer.quantization_scheme.weights, getattr(layer, "weight_global_scale", None)
            rows, columns = (*layer.weight_scale.shape, 1)[:2]
            blocks = layer.weight.data.view(rows, -1, columns, layer.in_features // columns)
            ends = blocks.amin((1, 3)), blocks.amax((1, 3))
            if whole is not None:
                whole.data.fill_(1024)  # vLLM needs one for all the layers that it merges
            scales, zeros = quantization.utils.calculate_qparams(*ends, arguments, whole)
            layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
            layer.weight_zero_point.data.copy_(zeros.view_as(layer.weight_scale))
            if hasattr(layer, "input_scale"):
                layer.input_scale.data.fill_(0.25)
            stored = layer.weight_scale, layer.weight_zero_point, arguments
            plain.get_submodule(name).weight.copy_(
                quantization.fake_quantize(layer.weight, *stored, global_scale=whole)
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def written(weight, method, bits=4, desc_act=False):
    """Its tensors in the written format of "gptq", which is symmetric, or of "awq"; and their values."""
    weight, middle = weight.T.float(), 1 << bits - 1
    (k, n), random = weight.shape, torch.Generator().manual_seed(0)
    groups = (torch.randperm(k, generator=random) if desc_act else torch.arange(k)) // GROUP
    scales = (weight[groups.argsort()].unflatten(0, (-1, GROUP)).abs().amax(1) / middle).bfloat16()
    zeros = middle + torch.randint(-1, 2, (k // GROUP, n), generator=random) * (method == "awq")
    codes = ((weight / scales[groups]).round() + zeros[groups]).clamp(0, 2 * middle - 1)
    if method == "awq":
        places = (0, 4, 1, 5, 2, 6, 3, 7)
        own = {"qweight": words(codes, 4, places), "qzeros": words(zeros, 4, places)}
    else:
        own = {"qweight": words(codes.T, bits).T, "qzeros": words(zeros - 1, bits), "g_idx": groups.int()}
    tensors = {key: x.contiguous() for key, x in (own | {"scales": scales}).items()}
    return tensors, ((codes - zeros[groups]) * scales[groups]).T


def written_scheme(method, bits=4, desc_act=False):
    own = {"zero_point": True, "version": "gemm"} if method == "awq" else {"sym": True, "desc_act": desc_act}
    return {"quant_method": method, "bits": bits, "group_size": GROUP, **own}


def save_quantized(folder, state, scheme):
    """Over a plain checkpoint."""
    save_file(state, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))


@torch.no_grad()
def written_checkpoint(folder, method, kind="llama", bits=4, desc_act=False):
    plain = build(kind, torch.bfloat16)
    state = {name: x.clone() for name, x in plain.state_dict().items()}
    for name in [name.removesuffix(".weight") for name in state if name.endswith("proj.weight")]:
        tensors, values = written(state.pop(f"{name}.weight"), method, bits, desc_act)
        plain.get_submodule(name).weight.copy_(values)
        state |= {f"{name}.{key}": x for key, x in tensors.items()}
    plain.save_pretrained(folder)
    save_quantized(folder, state, written_scheme(method, bits, desc_act))
    return plain.float()
