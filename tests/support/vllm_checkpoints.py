"""Writes a small Mixtral whose experts alone are in fp8, in the formats that vLLM reads."""

import json

import torch
import transformers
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


def fp8_experts(folder, scheme):
    """Gives the plain model that the checkpoint stands for. No two experts' scales are alike."""
    sizes = {"intermediate_size": 2 * BLOCK, "hidden_size": 2 * BLOCK, "initializer_range": 0.05}
    build("mixtral", torch.bfloat16, **sizes).save_pretrained(folder)
    plain, stored = (load_file(folder / "model.safetensors") for _ in range(2))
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
    save_file(plain, folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, disable_mmap=True)
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": SCHEMES[scheme]}))
    return model
