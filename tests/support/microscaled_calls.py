"""Calls in MXFP8, MXFP4 and NVFP4 as torchao makes them, and a CPU kernel that reads their bytes."""

from typing import NamedTuple

import torch
from interpreted_family import InterpretedFamily, tensor_at
from torch.nn.functional import ScalingType, SwizzleType
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

from autogemm.epilogue import ACC
from autogemm.families import Launcher
from autogemm.families.base import MICROSCALED
from autogemm.kernel import Candidate, Kernel
from autogemm.runtime.evaluate import evaluate

FP4 = torch.float4_e2m1fn_x2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Quantized(NamedTuple):
    data: torch.Tensor  # a row for each line
    scales: torch.Tensor | list[torch.Tensor]
    values: torch.Tensor  # as torchao dequantizes them


def quantized(scaling, lines, k, where="cpu"):
    """Neighbouring blocks differ in size, and so in their scales."""
    sizes = torch.randint(-2, 2, (lines, k // 16)).exp2().repeat_interleave(16, 1)
    plain = torch.randn(lines, k) * sizes * k**-0.25
    whole = 0.003 + torch.rand(()) / 500 if scaling == "nvfp4_global" else None
    if scaling.startswith("nv"):
        tensor = NVFP4Tensor.to_nvfp4(plain, per_tensor_scale=whole, is_swizzled_scales=True)
    else:
        tensor = MXTensor.to_mx(
            plain, FP4 if "fp4" in scaling else torch.float8_e4m3fn, is_swizzled_scales=True
        )
    data, scales = tensor.qdata.to(where), tensor.scale.to(where)
    return Quantized(
        data.view(FP4) if "fp4" in scaling else data,
        scales if whole is None else [scales, whole.to(where)],
        tensor.dequantize(torch.float32).to(where),
    )


def torchs_call(scaling, a, b, scale_a, scale_b, bias=None, swizzle=SwizzleType.SWIZZLE_32_4_4):
    recipe = ScalingType.BlockWise1x16 if scaling.startswith("nv") else ScalingType.BlockWise1x32
    if scaling == "nvfp4_global":
        recipe, swizzle = [recipe, ScalingType.TensorWise], [swizzle, SwizzleType.NO_SWIZZLE]
    return torch.nn.functional.scaled_mm(a, b, scale_a, recipe, scale_b, recipe, swizzle, swizzle, bias)


class BytewiseFamily(InterpretedFamily):
    """It finds each scale by the strides of CUTLASS's `SfKMajorAtom`. Its other kernels have flaws."""

    supports = (MICROSCALED | {"epilogue"},)

    def candidates(self, problem, device):
        flaws = ("none", "unswizzled", "tiles go down first", "nibbles of A swapped")
        return [Candidate(Kernel("triton", flaw, {"flaw": flaw})) for flaw in flaws]

    def launcher(self, candidate, problem, matrices):
        flaw, signature, k = candidate.kernel.name, problem.signature, problem.k

        def values(data, scales, is_a):
            if data.dtype == FP4:
                codes = data.view(torch.uint8).long()
                pair = [codes & 15, codes >> 4][:: -1 if is_a and "nibbles" in flaw else 1]
                data = E2M1[torch.stack(pair, 2).flatten(1)]
            line, block = torch.arange(len(data))[:, None], torch.arange(k) // signature.microscaling.block
            down, along = len(scales), scales.shape[1] // 512
            tile = line // 128 + block // 4 * down if "down" in flaw else line // 128 * along + block // 4
            place = 512 * tile + line % 32 * 16 + line % 128 // 32 * 4 + block % 4
            return (
                data.float() * scales.float().flatten()[line * 4 * along + block if "uns" in flaw else place]
            )

        def run(_stream, _workspace, addresses, scalars):
            x = {name: tensor_at(at, matrices[name])[0] for name, at in zip(matrices, addresses, strict=True)}
            product = values(x["a"], x["scale_a"], True) @ values(x["b0"].T, x["scale_b"], False).T
            inputs = [x[slot.name].float() for slot in signature.epilogue_slots]
            x["out0"].copy_(evaluate(signature.scaled_expression, {ACC: product}, inputs, scalars)[0])

        return Launcher(run)
