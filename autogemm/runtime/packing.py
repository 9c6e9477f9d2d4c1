"""Packs and unpacks quantized weights in torch, on any device. This is the reference for every kernel.

Each function takes any leading dimensions.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autogemm.problem.formats import RECORD_DEPTH, SLAB_ROWS, E4m3, Format, Packing
from autogemm.problem.signature import SCALE_BLOCK
from autogemm.runtime.host import torch_dtype

# A slab's row is (warp, half, line), and a place along a record's K is (step, side, lane, element). A thread
# is (warp, line, lane), and holds its pairs in the order (step, side, half), as an MMA's left operand does.
_ROW, _DEPTH = (4, 2, 8), (8, 2, 4, 2)
_BY_THREAD = (0, 4, 1, 3, 7, 5, 6, 2, 8)  # of (slab, *_ROW, record, *_DEPTH)
# An MMA of 8 bits gives a thread four neighbours: there, a place along K is (step, lane, element, side).
_DEPTH_BY_8_BITS, _BY_THREAD_BY_8_BITS = (8, 4, 2, 2), (0, 4, 1, 3, 6, 5, 8, 2, 7)
_BY_LINE = (0, 4, 1, 3, 5, 2)  # of (slab, *_ROW, record, group)
_BY_VECTOR = (0, 1, 3, 2, 4, 6, 5)  # of (slab, record, thread, vector, word, pair, element)
_THREADS = 128


class Unpacked(NamedTuple):
    codes: Tensor  # (N, K) in uint8
    scales: Tensor | None  # (N, groups): the activations' dtype, a pair of it as an int32, or uint8
    zeros: Tensor | None  # (N, groups) in uint8


def levels(format: Format, where: torch.device) -> Tensor:
    """By code."""
    values: Tensor = format.level(torch.arange(1 << format.bits, device=where))
    return values.float()


def nearest_codes(values: Tensor, format: Format) -> Tensor:
    """Of the nearest levels. A tie goes to the even code, as in torch's own casts."""
    table = levels(format, values.device)
    usable = (table.abs() <= format.largest + 1) & (table.signbit() <= (table != 0))
    ordered, order = table[usable].sort()
    codes, middles = usable.nonzero()[order, 0].byte(), (ordered[1:] + ordered[:-1]) / 2
    below, above = (
        codes[torch.bucketize(values.contiguous(), middles, right=side, out_int32=True)]
        for side in (False, True)
    )
    return below.where(below % 2 == 0, above)


def pack(weight: Unpacked, packing: Packing) -> Tensor:
    """Gives (slabs, words) in int32; or a bytewise weight itself."""
    if packing.is_bytewise:
        return weight.codes.clone(memory_format=torch.contiguous_format).view(torch_dtype(packing.name))
    *leading, n, k = weight.codes.shape
    slabs, records, bits = -(-n // SLAB_ROWS), -(-k // RECORD_DEPTH), packing.format.bits

    def tiled(x: Tensor, width: int, split: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
        x = F.pad(x, (0, records * width - x.shape[-1], 0, slabs * SLAB_ROWS - n))
        return x.reshape(-1, *_ROW, records, *split).permute(order).flatten(2)

    codes = tiled(weight.codes, RECORD_DEPTH, *_along_k(packing)).unflatten(2, _words(bits))
    codes = codes.permute(_BY_VECTOR).flatten(2).unflatten(2, (-1, 8 // bits))
    merged = sum((codes[..., i] << i * bits for i in range(1, 8 // bits)), codes[..., 0])
    sections = [_moved(merged, list(enumerate(packing.format.places)))]
    for each in (weight.scales, weight.zeros):
        if each is not None:
            each = each.expand(*leading, n, records) if each.shape[-1] == 1 == packing.record_groups else each
            by_line = tiled(each, packing.record_groups, (packing.record_groups,), _BY_LINE)
            sections.append(by_line.contiguous().view(torch.uint8))
    packed = F.pad(torch.cat(sections, 2), (0, packing.record_bytes - sum(packing.sections)))
    return packed.view(torch.int32).reshape(*leading, slabs, -1)


def unpack(words: Tensor, packing: Packing, n: int, k: int, dtype: torch.dtype) -> Unpacked:
    *leading, slabs, _ = words.shape
    bits, groups = packing.format.bits, packing.record_groups
    records = words.view(torch.uint8).reshape(-1, -(-k // RECORD_DEPTH), packing.record_bytes)
    codes, scales, zeros = records[..., : sum(packing.sections)].split(packing.sections, 2)

    def untiled(x: Tensor, split: tuple[int, ...], order: tuple[int, ...], width: int) -> Tensor:
        x = _undone(x, (len(x), *_ROW, x.shape[1], *split), order)
        return x.reshape(*leading, slabs * SLAB_ROWS, -1)[..., :n, :width]

    def by_group(x: Tensor) -> Tensor:
        return untiled(x, (groups,), _BY_LINE, packing.groups_in(k))

    codes = _moved(codes, [(place, bit) for bit, place in enumerate(packing.format.places)])
    codes = torch.stack([codes >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 3)
    codes = _undone(codes, (*codes.shape[:2], *_words(bits)), _BY_VECTOR)
    stored = {1: torch.uint8, 2: scale_dtype(packing, dtype), 4: torch.int32}.get(packing.scale_bytes)
    return Unpacked(
        untiled(codes, *_along_k(packing), k),
        by_group(scales.view(stored)) if stored else None,
        by_group(zeros) if packing.zero_points else None,
    )


def decode(words: Tensor, packing: Packing, n: int, k: int, dtype: torch.dtype) -> Tensor:
    """What a kernel multiplies by: the (N, K) weight, short of its rows' scales. By 8 bits, it is exact."""
    dtype = torch.float32 if packing.activations else dtype
    codes, scales, zeros = unpack(words, packing, n, k, dtype)
    table = levels(packing.format, words.device).to(dtype)
    values: Tensor = table[codes.int()].unflatten(-1, (packing.groups_in(k), -1))
    if zeros is not None:
        values = values - table[zeros.int()][..., None]
    if scales is not None and packing.format.scale == "affine":
        factors, offsets = scales[..., None].contiguous().view(dtype).float().split(1, -1)
        values = (values * factors + offsets).to(dtype)
    elif scales is not None:
        values = values * widened(scales, packing.format).to(dtype)[..., None]
    return values.flatten(-2)


def dequantize(words: Tensor, row_scales: Tensor, packing: Packing, k: int, dtype: torch.dtype) -> Tensor:
    if packing.has_blocks:
        scales = row_scales.repeat_interleave(SCALE_BLOCK, -2)[..., : words.shape[-2], :, None]
        groups: Tensor = words.float().unflatten(-1, (-1, SCALE_BLOCK))
        return (groups * scales).flatten(-2).to(dtype)
    values = words.float() if packing.is_bytewise else decode(words, packing, row_scales.shape[-1], k, dtype)
    return (values * row_scales[..., None]).to(dtype)


def scale_dtype(packing: Packing, dtype: torch.dtype) -> torch.dtype:
    """Of groups' scales in 16 bits, for activations of `dtype`."""
    return torch.float16 if packing.activations else dtype


def widened(scales: Tensor, format: Format) -> Tensor:
    """Groups' scales as they are stored, in fp32."""
    if format.scale == "half":
        return scales.float()
    if format.scale == "e8m0":
        return (scales.int() << 23).view(torch.float32)
    wide: Tensor = E4m3.level(scales.int()).float() / 256
    return wide


def narrowed(scales: Tensor, format: Format, dtype: torch.dtype, offsets: Tensor | None = None) -> Tensor:
    """As they are stored. e8m0 rounds up, so that no weight is clipped."""
    if offsets is not None:
        scales = scales.to(dtype)
        pairs = torch.stack([scales, _exactly_summable(offsets.to(dtype), scales)], -1)
        return pairs.view(torch.int32)[..., 0]
    if format.scale == "e8m0":
        return ((scales.float().view(torch.int32) + (1 << 23) - 1) >> 23).byte()
    return (
        scales.to(dtype)
        if format.scale == "half"
        else (256 * scales).to(torch.float8_e4m3fn).view(torch.uint8)
    )


def _exactly_summable(offsets: Tensor, scales: Tensor) -> Tensor:
    """Less the bits of a tiny offset that fp32 would lose from `level * scale + offset`.

    They could break a tie in a kernel's one rounding to 16 bits, and not in a rounding by way of fp32.
    """
    unit = (scales.float().view(torch.int32) & 0x7F800000).view(torch.float32).double() / 2**19
    return ((offsets / unit).round() * unit).to(offsets.dtype).where(unit > 0, offsets)


def _moved(codes: Tensor, moves: list[tuple[int, int]]) -> Tensor:
    """Bytes, with the bits of each half word moved from and to these places."""
    if not moves:
        return codes
    words = codes.contiguous().view(torch.int32)
    bits = ((words >> source & 0x10001) << target for source, target in moves)
    return functools.reduce(Tensor.bitwise_or_, bits).view(torch.uint8)


def _along_k(packing: Packing) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (_DEPTH_BY_8_BITS, _BY_THREAD_BY_8_BITS) if packing.activations else (_DEPTH, _BY_THREAD)


def _words(bits: int) -> tuple[int, ...]:
    """A record's threads, their vectors, a vector's words, a word's pairs, and a pair's elements."""
    return _THREADS, bits // 2, 4, 16 // bits, 2


def _undone(x: Tensor, shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    """The tensor of this shape that gave `x` when it was permuted."""
    return x.reshape([shape[axis] for axis in order]).permute([order.index(i) for i in range(len(order))])
