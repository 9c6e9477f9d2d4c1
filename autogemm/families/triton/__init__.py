"""The `triton` family: kernels for any stride, alignment and GPU, which build without nvcc.

They are compiled ahead to cubins with Triton's own ptxas, and launched through the driver. They fuse no norm,
and take no swizzled scales. The name `16x32x512_w4_s5` gives the tile, the warps and the stages, and
`_persistent` marks one block on each SM. A split of K adds up its sums in a second launch, as do an
epilogue's sums, and a routed GEMM sorts its rows in a first. Start at templates/triton/gemm.py.j2.

For batch invariance this family sets the order of summation, except for what the `hopper` family takes. A GPU
that Triton's ptxas does not know gets PTX for sm_89.
"""

import math
from collections.abc import Iterator

import msgspec

from autogemm import dtypes, settings, templates
from autogemm.compiler.backends import package_version
from autogemm.device import Device, arch
from autogemm.families.base import (
    BLOCK_SCALES,
    EIGHT_BIT_LAYERS,
    EXTENDED,
    FUSIONS,
    GENERAL,
    HALF,
    LOW_RANK,
    TENSOR_CORE_TYPES,
    Family,
)
from autogemm.families.hopper import HopperFamily
from autogemm.families.triton.decoding import Decoding
from autogemm.families.triton.parameters import Tensor, parameters
from autogemm.families.triton.tiles import Space, Tile
from autogemm.kernel import BuildCost, Candidate, Kernel, Knobs, Source
from autogemm.problem import Problem
from autogemm.problem.signature import Signature


class TritonFamily(Family):
    is_a_fence = True
    supports = (
        TENSOR_CORE_TYPES | GENERAL | {"fp32", "parts", "grouped"},
        HALF | GENERAL | {"packed weights", "parts", "grouped", "routed", "groups along K"},
        HALF | EXTENDED | LOW_RANK | {"fp32", "tf32"},
        HALF | FUSIONS | {"more outputs", "grouped", "routed", "strided"},
        EIGHT_BIT_LAYERS | {"packed weights", "packed weights by 8 bits"},
        BLOCK_SCALES | GENERAL | {"e4m3", "grouped", "routed"},
    )

    def candidates(self, problem: Problem, device: Device) -> Iterator[Candidate]:
        instructions = _instructions(device)
        if device.capability < arch.OLDEST or not _can_multiply(problem, instructions):
            return
        if problem.batch_invariant and _has_hoppers_bits(problem, device):
            return
        space = Space(problem, device, instructions)
        shared: dict[str, object] = {"signature": problem.signature.stored, "multiples": _multiples(problem)}
        shared |= {} if instructions == device.facts else {"capability": instructions.capability}

        def kernel(tile: Tile) -> Kernel:
            return Kernel("triton", tile.name, shared | {"tile": dict(vars(tile))})

        if problem.batch_invariant:
            yield Candidate(kernel(space.canonical()), Knobs.of(canonical=1), is_canonical=True)
        for tile in space.tiles():
            built, tiling = kernel(tile), space.tiling(tile)
            for first, *others in space.knobs(tile):
                yield Candidate(built, first, tiling, tuple(others))

    def source(self, kernel: Kernel) -> Source:
        signature = msgspec.convert(kernel.config["signature"], Signature)
        tile = Tile(**kernel.config["tile"])
        tensors = {name: Tensor(slot, signature) for name, slot in signature.slots.items()}
        multiples = dict(kernel.config["multiples"])
        for tensor in tensors.values():
            multiples |= tensor.multiples
        text = templates.render(
            "triton/gemm.py.j2",
            title=signature.kernel_name(f"triton_{tile.name}"),
            signature=signature,
            tile=tile,
            capability=kernel.config.get("capability"),
            tensors=tensors,
            fields=parameters(
                signature, tensors.values(), tile.splits or signature.top > 0 or signature.expression.has_sums
            ),
            multiples=multiples,
            decoding=signature.b.packing and Decoding(signature.b.packing, signature.a.dtype),
        )
        return Source(kernel.symbol, text, "triton", cost=BuildCost(seconds=2, seconds_each=2))

    def toolchain(self) -> dict[str, str | None]:
        versions = {"triton": package_version("triton"), "triton templates": templates.version("triton")}
        return versions | ({"triton arch": name} if (name := settings.triton_arch()) else {})


def _instructions(device: Device) -> arch.Arch:
    """The architecture whose instructions the kernels use."""
    asked = arch.ARCHS.get(settings.triton_arch() or "")
    return asked if asked and asked.capability < device.capability else device.facts.portable


def _can_multiply(problem: Problem, instructions: arch.Arch) -> bool:
    """Without tensor cores Triton would add integers as floats, and spill a step of packed weights."""
    if problem.dtype in dtypes.FP8:
        return instructions.has_fp8
    return instructions.has_async_copy or not (problem.dtype == "int8" or problem.packing)


def _has_hoppers_bits(problem: Problem, device: Device) -> bool:
    """One family sets a signature's order of summation on each GPU, whichever families are allowed."""
    return device.arch == "sm_90a" and HopperFamily().takes(problem.signature)


def _multiples(problem: Problem) -> dict[str, int]:
    """What the sizes along unit strides divide by: a load is as wide as its mask is constant.

    A kernel that assumes this of M declines other values.
    """
    widest: dict[str, int] = {}
    matrices = (("mk", problem.dtype), ("kn", problem.b_dtype), ("mn", problem.out_dtype))
    for (axes, dtype), order, alignment in zip(matrices, problem.layout, problem.alignment, strict=True):
        axis = axes[order == "r"]
        widest[axis] = max(widest.get(axis, 1), alignment // dtypes.size(dtype))
    steps = {axis: math.gcd(getattr(problem, axis), widest[axis]) for axis in sorted(widest)}
    steps |= {f"b_widths.{i}": math.gcd(*problem.parts, widest["n"]) for i in range(len(problem.parts))}
    return {field: step for field, step in steps.items() if step > 1}
