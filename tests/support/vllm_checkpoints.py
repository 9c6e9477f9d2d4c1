"""Writes small models whose experts alone are quantized, in the formats that vLLM reads."""

import copy

import torch
import transformers
from quantized_checkpoints import compress, save_quantized, written, written_scheme
from safetensors.torch import load_file, save_file
from tiny_models import build

BLOCK, LARGEST, LARGEST_INPUT = 128, 448, 64
_IGNORED = [f"model.layers.{i}.self_attn.{x}_proj" for i in range(2) for x in "qkvo"]
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": _IGNORED}
_FLOATS = {"num_bits": 8, "type": "float"}
_BY_ROWS = {
    "targets": ["Linear"],
    "weights": _FLOATS | {"strategy": "channel"},
    "input_activations": _FLOATS | {"strategy": "token", "dynamic": True},
}
SCHEMES = {
    "tensor": _FP8,
    "fixed": _FP8 | {"activation_scheme": "static"},
    "block": _FP8 | {"weight_block_size": [BLOCK, BLOCK]},
    "row": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"experts": _BY_ROWS},
        "ignore": ["lm_head", "re:.*gate$", *_IGNORED],
    },
}


def _tensors(folder, kind="mixtral", **changes):
    """Two copies of a plain checkpoint's."""
    sizes = {"intermediate_size": 2 * BLOCK, "hidden_size": 2 * BLOCK, "initializer_range": 0.05}
    build(kind, torch.bfloat16, **sizes | changes).save_pretrained(folder)
    return [copy.deepcopy(load_file(folder / "model.safetensors")) for _ in range(2)]


def _saved(folder, plain, stored, scheme):
    """Gives the plain model that the checkpoint stands for."""
    save_file({name: x.contiguous() for name, x in plain.items()}, folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, disable_mmap=True)
    save_quantized(folder, stored, scheme)
    return model


def fp8_experts(folder, scheme):
    """No two experts' scales are alike."""
    plain, stored = _tensors(folder)
    for name in [name for name in plain if ".experts." in name]:
        n, k = (weight := plain[name].float()).shape
        height, width = {"row": (1, k), "block": (BLOCK, BLOCK)}.get(scheme, (n, k))
        blocks, expert = weight.view(-1, height, k // width, width), int(name.split(".")[-3])
        scales = blocks.abs().amax((1, 3), keepdim=True) / LARGEST
        if scales.numel() == 1:  # vLLM would round again, unless the gate and the up have one scale
            scales.fill_((1 + expert) / LARGEST)
        else:
            scales *= 1 + 3 * torch.rand_like(scales)
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        plain[name], stored[name] = (codes.float() * scales).view(n, k), codes.view(n, k)
        shape = (len(scales), -1) if scales.numel() > 1 else ()
        stored[name + "_scale" + "_inv" * (scheme == "block")] = scales.view(shape)
        if scheme == "fixed":
            stored[name.replace("weight", "input_scale")] = torch.tensor(LARGEST_INPUT / LARGEST)
    return _saved(folder, plain, stored, SCHEMES[scheme])


def _compressed(weight, scheme):
    """Its tensors as compressed-tensors writes them, their values, and the scheme."""
    holder = torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype))
    holder[0].weight.data.copy_(weight)
    config = compress(holder, plain := copy.deepcopy(holder).float(), scheme).quantization_config
    return holder[0].state_dict(), plain[0].weight.data, config.model_dump(mode="json")


def packed_experts(folder, scheme, **changes):
    """In "gptq", "awq", or one of compressed-tensors' presets."""
    plain, stored = _tensors(folder, **{"intermediate_size": BLOCK} | changes)
    for name in [name for name in plain if ".experts." in name]:
        if scheme in ("gptq", "awq"):
            tensors, plain[name] = written(stored.pop(name), scheme)
            config = written_scheme(scheme) | {"modules_to_not_convert": ["self_attn", "gate"]}
        else:
            tensors, plain[name], config = _compressed(stored.pop(name), scheme)
            config["ignore"] = SCHEMES["row"]["ignore"]
        stored |= {name.removesuffix("weight") + key: x for key, x in tensors.items()}
    return _saved(folder, plain, stored, config)


def gpt_oss(folder, method):
    """As OpenAI's are. vLLM's kernels pad its width, many of its gates are clamped, and no choice can tie."""
    sizes = {"intermediate_size": 192, "hidden_size": 192, "head_dim": 64, "num_experts_per_tok": 4}
    plain, stored = _tensors(folder, "gpt_oss", **sizes)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        weight = stored.pop(name).mT * (6 if "gate_up" in name else 0.1)
        tensors, values, _ = _compressed(weight.flatten(0, 1), "MXFP4A16")
        plain[name], rows = values.view(weight.shape).mT, weight.shape[:2]
        stored[f"{name}_blocks"] = tensors["weight_packed"].view(*rows, -1, 16)
        stored[f"{name}_scales"] = tensors["weight_scale"].view(*rows, -1)
    for name in [name for name in plain if name.endswith("sinks")]:  # which vllm_worker's attention lacks
        plain[name].fill_(-100), stored[name].fill_(-100)
    return _saved(folder, plain, stored, {"quant_method": method})
