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


@torch.no_grad()
def compressed_checkpoint(folder, scheme, kind="llama", **changes):
    """By compressed-tensors itself, for one of its presets, or for "fp8" weights alone."""
    model, plain = build(kind, torch.bfloat16, **changes), build(kind, torch.bfloat16, **changes).float()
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
            stored = layer.weight_scale, layer.weight_zero_point, arguments
            plain.get_submodule(name).weight.copy_(
                quantization.fake_quantize(layer.weight, *stored, global_scale=whole)
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return plain


@torch.no_grad()
def written_checkpoint(folder, method, kind="llama", bits=4, desc_act=False):
    """In the written format of "gptq", which is symmetric, or of "awq"."""
    plain = build(kind, torch.bfloat16)
    state, middle = {name: x.clone() for name, x in plain.state_dict().items()}, 1 << bits - 1
    for name in [name.removesuffix(".weight") for name in state if name.endswith("proj.weight")]:
        weight = state.pop(f"{name}.weight").T.float()
        (k, n), random = weight.shape, torch.Generator().manual_seed(0)
        groups = (torch.randperm(k, generator=random) if desc_act else torch.arange(k)) // GROUP
        scales = (weight[groups.argsort()].unflatten(0, (-1, GROUP)).abs().amax(1) / middle).bfloat16()
        zeros = middle + torch.randint(-1, 2, (k // GROUP, n), generator=random) * (method == "awq")
        codes = ((weight / scales[groups]).round() + zeros[groups]).clamp(0, 2 * middle - 1)
        plain.get_submodule(name).weight.copy_(((codes - zeros[groups]) * scales[groups]).T)
        if method == "awq":
            places = (0, 4, 1, 5, 2, 6, 3, 7)
            own = {"qweight": words(codes, 4, places), "qzeros": words(zeros, 4, places)}
        else:
            own = {"qweight": words(codes.T, bits).T, "qzeros": words(zeros - 1, bits), "g_idx": groups.int()}
        state |= {f"{name}.{key}": x.contiguous() for key, x in (own | {"scales": scales}).items()}
    own = {"zero_point": True, "version": "gemm"} if method == "awq" else {"sym": True, "desc_act": desc_act}
    plain.save_pretrained(folder)
    save_file(state, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "bits": bits, "group_size": GROUP, **own}
    (folder / "config.json").write_text(json.dumps(config))
    return plain.float()
