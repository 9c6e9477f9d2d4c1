"""Unpacks a quantized weight for a backward pass, with the kernels that multiply by it.

Each record of a packed weight, 128 deep, is a weight of its own. So a grouped GEMM of identity matrices,
with a group for each, gives the plain values exactly. It is tuned and verified as any other is.
"""

import contextlib

import torch
from torch import Tensor

from autogemm.errors import NotTunedError
from autogemm.ops.eligibility import is_ours
from autogemm.ops.gemms import gemm_of
from autogemm.problem.formats import RECORD_DEPTH, Packing
from autogemm.runtime import packing as bits


def unpacked(words: Tensor, row_scales: Tensor, packing: Packing, k: int, dtype: torch.dtype) -> Tensor:
    """As `packing.dequantize`, whose many steps a compiler fuses, and which runs until a kernel is tuned."""
    if is_ours((words, row_scales)):
        gemm, (*leading, n) = gemm_of(op="grouped_mm", **packing.keywords), row_scales.shape
        with contextlib.suppress(NotTunedError):  # strict mode is about the program's own GEMMs
            if outs := gemm.launch(_operands(words, row_scales, -(-k // RECORD_DEPTH), dtype)):
                return outs[0].view(*leading, -1, n)[..., :k, :].mT
    return bits.dequantize(words, row_scales, packing, k, dtype)


def _operands(words: Tensor, row_scales: Tensor, records: int, dtype: torch.dtype) -> list[Tensor]:
    *leading, n = row_scales.shape
    groups = words.unflatten(-1, (records, -1)).transpose(-2, -3).contiguous().flatten(0, -3)
    scales = row_scales.unsqueeze(-2).expand(*leading, records, n).contiguous().view(-1, n)
    identities = torch.eye(RECORD_DEPTH, dtype=dtype, device=words.device).repeat(len(groups), 1)
    ends = torch.arange(
        RECORD_DEPTH, len(identities) + 1, RECORD_DEPTH, dtype=torch.int32, device=words.device
    )
    return [identities, groups, scales, ends]
