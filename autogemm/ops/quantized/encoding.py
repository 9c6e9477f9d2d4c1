"""From a plain weight, or from values and scales, to the parts of a packed one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from autogemm.errors import InputError
from autogemm.ops import checks
from autogemm.problem.formats import SLAB_ROWS, WHOLE_ROW, Format, Packing
from autogemm.problem.signature import SCALE_BLOCK
from autogemm.runtime import packing as bits

HALF = (torch.bfloat16, torch.float16)

_PIECES = 16  # that a weight is rounded in: a piece's temporaries take a dozen times its size
_LEAST_PIECE = 1 << 16  # weights
_OFF_LEVEL = 1 / 8  # of a step: 16 bits keep a rounded value well within this of its level
_TINY = torch.finfo(torch.float32).tiny


class Encoded(NamedTuple):
    """A packed weight of (N, K) or (groups, N, K), for activations of `dtype`.

    If its packing is bytewise, `words` is that very matrix, and `row_scales` may be those of its blocks.
    """

    words: Tensor
    row_scales: Tensor
    packing: Packing
    k: int
    dtype: torch.dtype
    order: Tensor | None = None  # the input that each column multiplies

    @property
    def rows(self) -> torch.Size:
        """Its shape, less K."""
        return self.words.shape[:-1] if self.packing.is_bytewise else self.row_scales.shape

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (self.words, self.row_scales, self.order) if x is not None]

    def map(self, function: Callable[[Tensor], Tensor]) -> Encoded:
        words, row_scales, *order = map(function, self.tensors)
        return Encoded(words, row_scales, self.packing, self.k, self.dtype, *order)

    def in_order(self, order: Tensor | None) -> Encoded:
        """With an `order` from outside, which is checked."""
        if order is not None and not order.is_meta:
            is_permutation = torch.equal(order.sort().values.cpu(), torch.arange(self.k, device="cpu"))
            if self.words.dim() != 2 or not is_permutation:
                raise InputError(f"order must be a permutation of the {self.k} inputs of a single matrix")
            order = order.to(self.words.device, torch.int32)
        return self._replace(order=order)

    def gathered(self, x: Tensor) -> Tensor:
        """With its last dimension in the order of the packed columns."""
        return x if self.order is None else x.index_select(-1, self.order)

    def halves(self) -> list[Encoded]:
        """Of the rows of each matrix in a stack. They must part between slabs."""
        parts = zip(self.words.chunk(2, 1), self.row_scales.chunk(2, 1), strict=True)
        return [self._replace(words=words, row_scales=scales) for words, scales in parts]

    def can_pair(self, other: Encoded) -> bool:
        """Whether one kernel can take both, as a gate and its up projection."""
        is_alike = self.packing == other.packing and self.rows == other.rows
        return is_alike and self.words.dim() == 2 and self.order is other.order is None

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        plain = bits.dequantize(self.words, self.row_scales, self.packing, self.k, self.dtype).to(dtype)
        return plain if self.order is None else plain[..., self.order.argsort()]

    def __str__(self) -> str:
        return f"{self.packing}{'' if self.order is None else ' in activation order'}"


@torch.no_grad()
def rounded(weight: Tensor, packing: Packing) -> Encoded:
    """Each weight goes to its nearest level. It works in pieces, within about the weight's own memory."""
    _require_matrices("weight", weight)
    if not weight.is_floating_point():
        raise InputError(f"weight must hold floats, not {weight.dtype}; QuantizedWeight.pack takes integers")
    dtype, format = weight.dtype if weight.dtype in HALF else torch.bfloat16, packing.format
    if weight.dim() == 3:
        words, of_rows, *_ = zip(*(rounded(each, packing) for each in weight), strict=True)
        return Encoded(torch.stack(words), torch.stack(of_rows), packing, weight.shape[2], dtype)
    (n, k), count = weight.shape, packing.groups_in(weight.shape[1])
    unit = SCALE_BLOCK if packing.has_blocks else SLAB_ROWS
    step = unit * math.ceil(max(n / _PIECES, _LEAST_PIECE / k) / unit)
    pieces = weight.split(step)
    _require_finite("weight", *pieces)
    largest = torch.stack([piece.float().abs().amax() for piece in pieces]).amax() / format.largest

    def round_piece(piece: Tensor) -> tuple[Tensor, Tensor]:
        groups = piece.float().unflatten(1, (count, -1))
        low, high = groups.aminmax(dim=2)
        offsets = zeros = None
        if format.scale == "affine":
            scales, offsets = (high - low) / 15, (low + (high - low) * (8 / 15)).to(dtype)
            groups = groups - offsets[..., None]
        elif packing.zero_points:
            span = high.clamp_min(0) - low.clamp_max(0)
            scales = _former_scales(groups, span / 15, span / 14, span / 15)
        else:
            most = torch.maximum(high, -low)
            scales = most / format.largest
            if format.name == "int4":  # whose `largest` lies between two levels
                scales = _former_scales(groups, scales, torch.maximum(high / 7, -low / 8), most / 7)
        if packing.has_blocks:
            scales = torch.cat([block.amax(0).expand_as(block) for block in scales.split(SCALE_BLOCK)])
        stored, row_scales = _split(scales, packing, dtype, offsets, largest)
        if stored is not None:
            used = bits.widened(stored, format) if offsets is None else scales.to(dtype)
            scales = used * row_scales[:, None]
        steps = scales.clamp_min(_TINY)
        levels = groups / steps[..., None]
        if packing.zero_points:
            zeros = (-low.clamp_max(0) / steps).round().clamp(0, 15).byte()
            levels += zeros[..., None] - 8.0
        codes = bits.nearest_codes(levels.flatten(1), format)
        return bits.pack(bits.Unpacked(codes, stored, zeros), packing), row_scales

    words, of_rows = zip(*map(round_piece, pieces), strict=True)
    return Encoded(torch.cat(words), torch.cat(of_rows), packing, k, dtype)


def _former_scales(groups: Tensor, usual: Tensor, *guesses: Tensor) -> Tensor:
    """Where a group's values are already multiples of about one of the guesses, the scale that gave them.

    Such a weight was saved as plain values, and the usual scale would cost it as much as its first rounding.
    """
    for guess in guesses:
        steps = groups / guess[..., None]
        levels = steps.round()
        fitted = guess * ((steps * levels).sum(2) / levels.square().sum(2))
        usual = fitted.where((steps - levels).abs().amax(2) < _OFF_LEVEL, usual)
    return usual


@torch.no_grad()
def exact(
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    format: str,
    group_size: int | None = None,
    dtype: torch.dtype | None = None,
    tensor_scale: Tensor | float = 1,
    order: Tensor | None = None,
    activations: str | None = None,
) -> Encoded:
    """`(values - zeros) * scales * tensor_scale`. Zeros that are floats are added after `scales` instead.

    values: (N, K) or (groups, N, K): integers, or the format's own dtype, or its codes in uint8.
    scales: (N, K / group_size); or one for each row, each block of 128×128, or the whole matrix.
    dtype:  of the activations; by default that of the scales, or bfloat16.
    order:  column i of `values` multiplies input `order[i]`.
    activations: as `quantize` takes it.
    """
    _require_matrices("values", values)
    checks.tensors(values=values, scales=scales, **({} if zeros is None else {"zeros": zeros}))
    kind = _format_for(Packing.of(format).format, zeros)
    dtype = dtype or (scales.dtype if scales.dtype in HALF else torch.bfloat16)
    if dtype not in HALF:
        raise InputError(f"the activations' dtype is bfloat16 or float16, not {dtype}")
    if values.dtype == torch.float4_e2m1fn_x2:
        values = nibbles(values.view(torch.uint8))
    size = _group_size(values, scales, group_size)
    stored_size = _stored_size(values.shape[-1], size, kind)
    wide = _spread("scales", _as_floats(scales, kind), values, size, stored_size)
    _require_finite("scales", wide)
    zeros = None if zeros is None else _spread("zeros", zeros, values, size, stored_size)
    offsets, zeros = (zeros, None) if kind.scale == "affine" else (None, zeros)
    codes, zeros = (_integer_codes if kind.is_integer else _float_codes)(values, zeros, kind)
    packing = Packing.of(kind.name, stored_size, zeros is not None, activations)
    stored, row_scales = _split(wide, packing, dtype, offsets, wide.new_tensor(448))  # e4m3 stays as it is
    each = torch.as_tensor(tensor_scale, dtype=torch.float32, device=values.device)
    if each.numel() not in (1, values.shape[:-2].numel()):
        raise InputError(f"tensor_scale is {checks.shape_of(each)}, and must have one number for each matrix")
    _require_finite("tensor_scale", each)
    row_scales = row_scales * each.reshape(-1, *[1] * (1 + packing.has_blocks)).squeeze(0)
    words = bits.pack(bits.Unpacked(codes, stored, zeros), packing)
    return Encoded(words, row_scales.contiguous(), packing, values.shape[-1], dtype).in_order(order)


def converted(old: Encoded, dtype: torch.dtype) -> Encoded:
    """For activations of another dtype, to which its groups' scales are rounded."""
    if dtype == old.dtype or old.packing.scale_bytes < 2 or old.packing.activations or old.words.is_meta:
        return old._replace(dtype=dtype)
    words, (start, length, _) = old.words.clone(), old.packing.sections
    records = words.view(torch.int16).view(-1, old.packing.record_bytes // 2)
    section = records[:, start // 2 : (start + length) // 2]
    scales = section.view(old.dtype).to(dtype)
    if dtype == torch.float16 and not is_fake(scales):
        _require_finite(f"scales in {dtype}", scales)
    section.copy_(scales.view(torch.int16))
    return old._replace(words=words, dtype=dtype)


def with_zero_points(old: Encoded) -> Encoded:
    """The same values, in the packing that other weights of an asymmetric checkpoint would need."""
    if (packing := old.packing).zero_points:
        return old
    if packing.format.zero is None:
        raise InputError(f"{packing.name} has no zero points")
    codes, scales, _ = bits.unpack(old.words, packing, old.rows[-1], old.k, old.dtype)
    zeros = codes.new_full((*old.rows, packing.groups_in(old.k)), packing.format.zero)
    packing = replace(packing, zero_points=True)
    return old._replace(words=bits.pack(bits.Unpacked(codes, scales, zeros), packing), packing=packing)


def nibbles(packed: Tensor) -> Tensor:
    """Each byte's low half, then its high one."""
    data = packed.contiguous().view(torch.uint8)
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def _split(
    scales: Tensor, packing: Packing, dtype: torch.dtype, offsets: Tensor | None, largest: Tensor
) -> tuple[Tensor | None, Tensor]:
    """Into the groups' scales as they are stored, and the rows'. In e4m3, `largest` is stored as 448."""
    format, most = packing.format, scales.abs().amax(-1).clamp_min(_TINY)
    if not packing.scale_bytes:
        return None, scales[..., 0].contiguous()
    if packing.has_blocks:
        blocks = scales[..., ::SCALE_BLOCK, :].contiguous()
        if not torch.equal(blocks.repeat_interleave(SCALE_BLOCK, -2)[..., : most.shape[-1], :], scales):
            raise InputError("e4m3 by e4m3 takes a scale for each row, or for each block of 128×128")
        return None, blocks
    if format.is_integer and not packing.activations:
        _require_finite(f"scales in {dtype}", most.to(dtype))
        rows = torch.ones_like(most)
    elif format.scale == "e4m3":
        rows = (largest.clamp_min(_TINY) * (256 / 448)).expand_as(most).contiguous()
    else:
        rows = (most.view(torch.int32) >> 23 << 23).view(torch.float32)
    return bits.narrowed(scales / rows[..., None], format, bits.scale_dtype(packing, dtype), offsets), rows


def _format_for(named: Format, zeros: Tensor | None) -> Format:
    """int4 with zeros that are floats is a format of its own."""
    if zeros is None or not zeros.is_floating_point():
        if named.scale == "affine":
            raise InputError("int4_affine needs zeros that are floats, which are added after scaling")
        return named
    if not named.name.startswith("int4"):
        raise InputError(f"only int4 takes zeros that are floats, not {named.name}")
    _require_finite("zeros", zeros)
    return Format.known["int4_affine"]


def _group_size(values: Tensor, scales: Tensor, named: int | None) -> int:
    """The one that is named; or else the only usual one that gives so many scales."""
    k, count = values.shape[-1], scales.shape[-1] if scales.dim() == values.dim() else 1
    if named is not None:
        if not isinstance(named, int) or (named != WHOLE_ROW and named < 1):
            raise InputError(f"the group size must be a positive whole number or -1, not {named!r}")
        return WHOLE_ROW if named > k else named
    if count == 1:
        return WHOLE_ROW
    power_of_two = 1 << (math.ceil(k / count) - 1).bit_length()
    if k % count or (power_of_two != k // count and math.ceil(k / power_of_two) == count):
        raise InputError(
            f"scales are {checks.shape_of(scales)}, which does not tell how {count} groups share K = {k}; "
            "name the group_size"
        )
    return k // count


def _stored_size(k: int, size: int, format: Format) -> int:
    """Groups that the format lacks, or whose last is short, are each cut into smaller ones that divide K."""
    if size in format.groups and k % size == 0:
        return size
    common = k if size == WHOLE_ROW else math.gcd(k, size)
    fitting = [each for each in format.groups if each != WHOLE_ROW and common % each == 0]
    if k % size and not fitting:
        raise InputError(
            f"K = {k} in groups of {size} ends in a group of {k % size}, which {format.name} lacks"
        )
    return max(fitting, default=size)


def _spread(name: str, tensor: Tensor, values: Tensor, size: int, stored_size: int) -> Tensor:
    """To one for each stored group of each row, from one for each group of `size`, row, block or matrix."""
    *leading, n, k = values.shape
    size, stored_size = (k if each == WHOLE_ROW else each for each in (size, stored_size))
    wanted = (*leading, n, count := math.ceil(k / size))
    if count == 1 and tensor.numel() == 1:
        tensor = tensor.reshape(()).expand(wanted)
    elif count == 1 and tensor.shape in ((*leading, n), (*leading, 1, 1)):
        tensor = tensor.reshape(*leading, -1, 1).expand(wanted)
    elif size == SCALE_BLOCK and tensor.shape == (*leading, math.ceil(n / SCALE_BLOCK), count):
        tensor = tensor.repeat_interleave(SCALE_BLOCK, -2)[..., :n, :]
    if tensor.shape != wanted:
        raise InputError(
            f"{name} are {checks.shape_of(tensor)}, and must be {'×'.join(map(str, wanted))}: "
            "one for each group of each row. "
            "For blocks other than 128×128, from_compressed_tensors takes their block_structure"
        )
    return tensor[..., torch.arange(0, k, stored_size, device=tensor.device) // size]


def _as_floats(scales: Tensor, format: Format) -> Tensor:
    own = {"e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn}.get(format.scale)
    if own and scales.dtype == torch.uint8:
        scales = scales.view(own)
    if not scales.is_floating_point():
        raise InputError(f"scales must hold floats, not {scales.dtype}")
    wide = scales.float()
    if own and ((wide < 0) | ((wide.to(own).float() != wide) & wide.isfinite())).any():
        raise InputError(f"the scales of {format.name} must be positive values of {format.scale}")
    return wide


def _integer_codes(values: Tensor, zeros: Tensor | None, format: Format) -> tuple[Tensor, Tensor | None]:
    """Zero points that leave every value a level, as a symmetric checkpoint's do, are not stored."""
    if values.is_floating_point():
        raise InputError(f"the values of {format.name} must be integers, not {values.dtype}")
    half, each, zeros = 1 << format.bits - 1, values.int(), None if zeros is None else zeros.int()
    levels = (
        each if zeros is None else (each.unflatten(-1, (zeros.shape[-1], -1)) - zeros[..., None]).flatten(-2)
    )
    if -half <= levels.min() and levels.max() < half:
        by_level = bits.levels(format, values.device).argsort().byte()
        return by_level[levels + half], None
    if zeros is None or format.zero is None:
        less = "" if zeros is None else ", less their zeros,"
        raise InputError(f"the values of {format.name}{less} must be from {-half} to {half - 1}")
    shift = half if min(each.min(), zeros.min()) < 0 else 0
    if not all(-shift <= x.min() and x.max() < 2 * half - shift for x in (each, zeros)):
        raise InputError(
            f"the values and zeros of {format.name} must be from 0 to {2 * half - 1}, or both signed"
        )
    return (each + shift).byte(), (zeros + shift).byte()


def _float_codes(values: Tensor, zeros: Tensor | None, format: Format) -> tuple[Tensor, None]:
    if zeros is not None and zeros.any():
        raise InputError(f"{format.name} has no zero points")
    if values.dtype == torch.uint8 or (values.dtype, format.bits) == (torch.float8_e4m3fn, 8):
        codes = values.view(torch.uint8)
        usable = bits.levels(format, values.device).abs() <= format.largest
        if int(codes.max()) >= len(usable) or not usable[codes.int()].all():
            raise InputError(f"values has NaN, or other codes that {format.name} lacks")
        return codes, None
    raise InputError(
        f"the values of {format.name} must be its own dtype, or its codes in uint8, not {values.dtype}"
    )


def _require_matrices(name: str, tensor: Tensor) -> None:
    checks.tensors(**{name: tensor})
    if tensor.dim() not in (2, 3) or not tensor.numel():
        raise InputError(
            f"{name} is {checks.shape_of(tensor)}, and must be (N, K) or (groups, N, K), and not empty"
        )


def _require_finite(name: str, *pieces: Tensor) -> None:
    if flawed := sum(int((~piece.float().isfinite()).sum()) for piece in pieces):
        raise InputError(f"{name} must be finite, but {flawed} are NaN or infinite")
