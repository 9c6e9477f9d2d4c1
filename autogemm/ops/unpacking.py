"""Unpacks a quantized weight for a backward pass, with the kernels that multiply by it.

Each record of a packed weight, 128 deep, is a weight of its own. So a grouped GEMM of identity matrices,
with a group for each, gives the plain values exactly. It is tuned and verified as any other is.
"""

import contextlib
from collections.abc import Sequence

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
        with contextlib.suppress(NotTunedError):  # strict mode is about the program's own GEMMs
            if outs := _launch(words, row_scales, packing, -(-k // RECORD_DEPTH), dtype):
                *leading, n = row_scales.shape
                return outs[0].view(*leading, -1, n)[..., :k, :].mT
    return bits.dequantize(words, row_scales, packing, k, dtype)


def _launch(
    words: Tensor, row_scales: Tensor, packing: Packing, records: int, dtype: torch.dtype
) -> Sequence[Tensor] | None:
    """The operands stay unwritten unless a kernel will read them: one is a copy of the whole weight."""
    gemm = gemm_of(op="grouped_mm", **packing.keywords)
    by_record = words.unflatten(-1, (records, -1)).transpose(-2, -3)
    count = by_record.shape[:-2].numel()
    operands = identities, groups, scales, ends = (
        words.new_empty(count * RECORD_DEPTH, RECORD_DEPTH, dtype=dtype),
        words.new_empty(count, *by_record.shape[-2:]),
        row_scales.new_empty(count, row_scales.shape[-1]),
        words.new_empty(count, dtype=torch.int32),
    )
    if not gemm.has_kernel(operands):
        return None
    identities.view(count, RECORD_DEPTH, RECORD_DEPTH).zero_().diagonal(0, 1, 2).fill_(1)
    groups.view_as(by_record).copy_(by_record)
    scales.view(*by_record.shape[:-2], -1).copy_(row_scales.unsqueeze(-2))
    torch.arange(RECORD_DEPTH, len(identities) + 1, RECORD_DEPTH, out=ends)
    return gemm.launch(operands)
