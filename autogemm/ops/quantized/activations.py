"""Rounds the rows of a call to 8 bits: by one kernel on a GPU, and else in steps that a compiler fuses."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.device import driver, gpus
from autogemm.log import or_torch
from autogemm.ops.eligibility import is_ours
from autogemm.problem.formats import Packing
from autogemm.problem.signature import SCALE_BLOCK
from autogemm.runtime import host

_LEAST = 2.0**-100  # stands for the largest value of a row of zeros
_WIDEST = 1 << 16  # row that fits a block's registers
_PER_WARP, _MOST_WARPS = 1024, 16
# The kernel's five, and then the null pointers to scratch memory that Triton adds.
_PARAMETERS = ctypes.c_int64 * 8
_ADDRESSES = ctypes.c_void_p * 8


def rounded(x: Tensor, packing: Packing, copies: int = 1) -> tuple[Tensor, Tensor]:
    """A matrix in 8 bits, and its fp32 scales: a column, or one for each 128 of K if the weight has blocks.

    Each row of scales comes `copies` times, since a routed GEMM has one for each row of its output.
    """
    if x.is_cuda and is_ours((x,)):
        (m, k), (pitch, step), address, index = x.shape, x.stride(), x.data_ptr(), x.get_device()
        is_readable = address and m and step == 1 and not x.is_neg()
        is_aligned = address % 16 == pitch % 8 == 0
        if is_readable and (launch := _launcher(index, x.dtype, k, packing, copies, is_aligned)):
            if index == host.current_device():
                return launch(address, m, pitch)
            with torch.cuda.device(index):
                return launch(address, m, pitch)
    return in_torch(x.detach(), packing, copies)


def in_torch(x: Tensor, packing: Packing, copies: int = 1) -> tuple[Tensor, Tensor]:
    """The definition: the largest magnitude goes to the largest level. inf or NaN makes the scale NaN."""
    wide = x.float().unflatten(1, (-1, SCALE_BLOCK)) if packing.has_blocks else x.float()
    most = wide.abs().amax(-1, keepdim=True)
    scales = (most.clamp_min(_LEAST) * (1 / _largest(packing))).where(most < torch.inf, torch.nan)
    levels = (wide * scales.reciprocal()).flatten(1)
    levels = levels.round() if packing.activations == "int8" else levels
    scales = scales.flatten(1).repeat_interleave(copies, 0) if copies > 1 else scales.flatten(1)
    values = levels.to(host.torch_dtype(packing.activations)).contiguous()
    return values, scales.mT.contiguous().mT if packing.has_blocks else scales


def constants(k: int, packing: Packing, copies: int) -> dict[str, Any]:
    """The kernel's own."""
    whole = 1 << (k - 1).bit_length()
    width = SCALE_BLOCK if packing.has_blocks else whole
    sizes = {"k": k, "groups": whole // width, "width": width, "copies": copies}
    return sizes | {"largest": _largest(packing), "least": _LEAST}


def _largest(packing: Packing) -> float:
    return Packing.of(packing.activations).format.largest


@functools.cache
def _launcher(
    index: int, dtype: torch.dtype, k: int, packing: Packing, copies: int, is_aligned: bool
) -> Callable[[int, int, int], tuple[Tensor, Tensor]] | None:
    """Takes the address of the rows, their count and their pitch. None where the kernel is not to be had."""
    gpu, warps = gpus()[index], min(max(1, (1 << (k - 1).bit_length()) // _PER_WARP), _MOST_WARPS)
    if k > _WIDEST or not (packing.activations == "int8" or gpu.facts.has_fp8):
        return None
    stored, groups = host.torch_dtype(packing.activations), k // SCALE_BLOCK if packing.has_blocks else 1

    def launch(address: int, m: int, pitch: int) -> tuple[Tensor, Tensor]:
        values = host.empty_cuda((m, k), (k, 1), stored)
        scales = host.empty_cuda((m * copies, groups), (1, m * copies if groups > 1 else 1), torch.float32)
        parameters = _PARAMETERS(address, values.data_ptr(), scales.data_ptr(), pitch, m * copies)
        table = _ADDRESSES(*range(first := ctypes.addressof(parameters), first + 64, 8))
        stream = ctypes.c_void_p(host.current_stream(index))
        driver.launch(index, function, m, 1, 1, 32 * warps, 1, 1, shared, stream, table, None)
        return values, scales

    with or_torch("build the kernel that rounds activations"), torch.cuda.device(index):
        from autogemm.ops.quantized import kernel  # not at the top: it imports Triton

        types = dtypes.parse(dtype), packing.activations
        built = kernel.build(gpu.capability, *types, is_aligned, warps, **constants(k, packing, copies))
        driver.use_device(index)
        function, shared = driver.load(built.asm["cubin"], built.metadata.name), built.metadata.shared
        return launch
    return None
