"""The schemes with 8-bit activations, and what a product in one means, in float64."""

import torch

import autogemm

# By name: the arguments of `quantize`.
SCHEMES = {
    "e4m3": {"format": "e4m3", "activations": "e4m3"},
    "blocks": {"format": "e4m3", "group_size": 128, "activations": "e4m3"},
    "int8": {"format": "int8", "activations": "int8"},
    "int4-e4m3": {"format": "int4", "activations": "e4m3"},
    "int4-int8": {"format": "int4", "group_size": 64, "zero_points": True, "activations": "int8"},
}


def packed(weight, scheme):
    return autogemm.quantize(weight, **SCHEMES[scheme])


def rounded(x, scheme):
    """The values that the rows stand for once they are rounded, with the gradient of `x` itself."""
    largest = 127 if SCHEMES[scheme]["activations"] == "int8" else 448
    groups = x.detach().float().unflatten(-1, (-1, 128 if scheme == "blocks" else x.shape[-1]))
    scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) * (1 / largest)
    levels = groups * (1 / scales)
    levels = levels.round() if largest == 127 else levels.to(torch.float8_e4m3fn)
    return (levels.double() * scales).flatten(-2) + (x - x.detach()).double()


def exactly(weight):
    """Unlike `dequantize()`, it is not rounded to 16 bits."""
    return weight.packed.encoded._replace(dtype=torch.float32).dequantize(torch.float64)
