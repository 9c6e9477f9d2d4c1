"""Other libraries' quantized weights, packed with their values as they are."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autogemm.errors import InputError
from autogemm.ops import checks
from autogemm.ops.quantized.encoding import Encoded, exact, nibbles
from autogemm.settings import one_of

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # that hold a word's eight columns
_PROBED_AT_ONCE = 1024


def gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    bits: int = 4,
    checkpoint_format: str = "gptq",
    group_size: int | None = None,
    quantizer: str | None = None,
) -> Encoded:
    """From a layer's tensors. The keywords are those of the checkpoint's `quantization_config`.

    qweight:   (K / codes in a word, N).
    quantizer: "gptqmodel" or "autogptq", which wrote it; the config's `meta` names the first.
    """
    if bits not in (4, 8) or checkpoint_format not in ("gptq", "gptq_v2"):
        raise InputError(
            f"GPTQ needs 4 or 8 bits and the format gptq or gptq_v2, not {bits} and {checkpoint_format!r}"
        )
    _require_words((2,), qweight=qweight, qzeros=qzeros)
    zeros = _fields(qzeros, bits) if checkpoint_format == "gptq_v2" else _first_zeros(qzeros, bits, quantizer)
    return _in_order(_fields(qweight.mT, bits), scales.mT, zeros.mT, bits, group_size, g_idx)


def _first_zeros(qzeros: Tensor, bits: int, quantizer: str | None) -> Tensor:
    """The first format stores each zero point less one, which its writers do differently for a 0.

    GPTQModel subtracts from the whole word, so a 0 borrows from its neighbour. In AutoGPTQ it wraps alone.
    """
    ones = sum(1 << shift for shift in range(0, 32, bits))
    readings = {
        "gptqmodel": _fields(qzeros + ones, bits),
        "autogptq": _fields(qzeros, bits) + 1 & (1 << bits) - 1,
    }
    if quantizer is not None:
        return readings[one_of("quantizer", re.sub("[-_]|:.*", "", str(quantizer)), tuple(readings))]
    if not torch.equal(*readings.values()):
        raise InputError(
            "qzeros has a zero point of 0, which GPTQModel and AutoGPTQ store differently; "
            "name the checkpoint's quantizer, which its config has in meta"
        )
    return readings["autogptq"]


def awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None = None) -> Encoded:
    """From a layer's tensors in the GEMM version, in which qweight is (K, N / 8); or from stacks of them."""
    _require_words((2, 3), qweight=qweight, qzeros=qzeros)
    if scales.shape[-1] != 8 * qweight.shape[-1]:
        raise InputError(
            f"qweight is {checks.shape_of(qweight)} and scales are {checks.shape_of(scales)}, "
            "which is not AWQ's GEMM version"
        )
    values, zeros = (
        nibbles(x).unflatten(-1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2).mT for x in (qweight, qzeros)
    )
    return exact(values, scales.mT, zeros, format="int4", group_size=group_size)


def compressed_tensors(
    tensors: Mapping[str, Tensor],
    *,
    group_size: int | None = None,
    block_structure: Sequence[int] | None = None,
    num_bits: int | None = None,
    activations: str | None = None,
) -> Encoded:
    """From a layer's tensors by their last names, as `weight_scale`. The keywords are its scheme's.

    They tell its format by their names, dtypes and shapes; but a `weight` of int8 may hold 4-bit values.
    """
    if "weight_scale" not in tensors or tensors.keys().isdisjoint(("weight", "weight_packed")):
        raise InputError(
            f"expected weight_scale, and weight or weight_packed, among {', '.join(tensors) or 'no tensors'}"
        )
    scales, zeros, groups = tensors["weight_scale"], *map(tensors.get, ("weight_zero_point", "weight_g_idx"))
    if (packed := tensors.get("weight_packed")) is None:
        values = tensors["weight"]
        if values.dtype not in (torch.int8, torch.float8_e4m3fn):
            raise InputError(f"a weight of {values.dtype} is not a compressed one that we take")
        if block_structure:
            (rows, group_size), n = block_structure, values.shape[-2]
            scales = scales.repeat_interleave(rows, -2)[..., :n, :]
            zeros = None if zeros is None else zeros.repeat_interleave(rows, -2)[..., :n, :]
        if values.dtype != torch.int8:
            return exact(values, scales, format="e4m3", group_size=group_size, activations=activations)
        return _in_order(values, scales, zeros, 4 if num_bits == 4 else 8, group_size, groups, activations)
    if packed.dtype == torch.uint8:
        pack = functools.partial(exact, nibbles(packed), scales, activations=activations)
        if (whole := tensors.get("weight_global_scale")) is None:
            return pack(format="mxfp4", group_size=32)
        return pack(format="nvfp4", group_size=16, tensor_scale=1 / whole.float())
    if "weight_shape" not in tensors:
        raise InputError("a weight_packed of integers needs its weight_shape")
    n, k = tensors["weight_shape"].tolist()[-2:]
    bits = next((bits for bits in (4, 8) if -(-k * bits // 32) == packed.shape[-1]), None)
    if bits is None:
        raise InputError(
            f"weight_packed has {32 * packed.shape[-1] / k:.3g} bits for each weight, not 4 or 8"
        )
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _fields(zeros.mT, bits)[..., :n].mT
    else:  # a tensor's own is not packed, and is signed
        zeros = (torch.zeros_like(scales) if zeros is None else zeros).int() + (1 << bits - 1)
    values = _fields(packed, bits)[..., :k]
    return _in_order(values, scales, zeros, bits, group_size, groups, activations)


def torchao(tensor: Any) -> Encoded:
    """From the weight of a layer that torchao has quantized, but not its activations."""
    kind = type(tensor).__name__
    if kind not in _TORCHAO:
        raise InputError(f"{kind} is none of torchao's that we take: {', '.join(_TORCHAO)}")
    for name in ("act_quant_kwargs", "activation_quantization", "act_pre_scale"):
        if getattr(tensor, name, None) is not None:
            raise InputError(f"this {kind} changes the activations too ({name}), so it is not weight-only")
    if getattr(tensor, "activation_dtype", torch.bfloat16) != torch.bfloat16 or tensor.qdata.stride(-1) != 1:
        raise InputError(f"this {kind} is transposed, or for activations in fp8")
    block = getattr(tensor, "block_size", None)
    size = block[-1] if isinstance(block, Sequence) and block[-1] < tensor.shape[-1] else None
    return _TORCHAO[kind](tensor, size)


def _bytes(tensor: Any, size: int | None) -> Encoded:
    """Those that have a byte for each weight."""
    is_int4 = str(getattr(tensor, "target_dtype", "")) in [f"torch.int{bits}" for bits in (1, 2, 3, 4)]
    format = "e4m3" if tensor.qdata.is_floating_point() else "int4" if is_int4 else "int8"
    zeros = None if format == "e4m3" else tensor.zero_point
    return exact(tensor.qdata, tensor.scale, zeros, format=format, group_size=size, dtype=tensor.dtype)


def _int4(tensor: Any, size: int | None) -> Encoded:
    parts = (nibbles(tensor.qdata) ^ 8).char() - 8, tensor.scale.mT, tensor.zero_point.mT
    return exact(*parts, format="int4", group_size=size, dtype=tensor.dtype)


def _int4_tiles(tensor: Any, _: int | None) -> Encoded:
    """Their order is the secret of torch's kernel, so that kernel reads them: times an identity, unscaled."""
    (n, k), size, pairs = tensor.shape, tensor.block_size[-1], tensor.scale_and_zero
    unscaled = torch.tensor([1, 0], dtype=pairs.dtype, device=pairs.device).expand_as(pairs).contiguous()
    depth = torch.arange(len(pairs) * size, device=pairs.device)
    columns = [
        torch._weight_int4pack_mm(
            (rows[:, None] == depth).to(pairs.dtype), tensor.qdata, size, unscaled
        ).char()
        for rows in depth[:k].split(_PROBED_AT_ONCE)
    ]
    scales, offsets = pairs[: -(-k // size), :n].permute(2, 1, 0)
    values = torch.cat(columns).mT[:n]
    return exact(values, scales, offsets, format="int4", group_size=size, dtype=tensor.dtype)


def _fp4(tensor: Any, _: int | None) -> Encoded:
    from torchao.prototype.mx_formats.utils import from_blocked

    if tensor.qdata.shape[-1] * 2 != tensor.shape[-1]:
        raise InputError(f"an MXTensor must hold fp4, not {tensor.elem_dtype}")
    values, size = nibbles(tensor.qdata), tensor.block_size
    rows, groups, scales = values.shape[:-1], values.shape[-1] // size, tensor.scale.view(torch.uint8)
    scales = from_blocked(scales, rows.numel(), groups) if tensor.is_swizzled_scales else scales
    format = "nvfp4" if type(tensor).__name__ == "NVFP4Tensor" else "mxfp4"
    scales, whole = scales.reshape(*rows, groups), getattr(tensor, "per_tensor_scale", None)
    whole = 1 if whole is None else whole
    return exact(values, scales, format=format, group_size=size, dtype=tensor.dtype, tensor_scale=whole)


_TORCHAO = {
    "Int8Tensor": _bytes,
    "IntxUnpackedToInt8Tensor": _bytes,
    "Float8Tensor": _bytes,
    "Int4Tensor": _int4,
    "Int4TilePackedTo4dTensor": _int4_tiles,
    "MXTensor": _fp4,
    "NVFP4Tensor": _fp4,
}


def _fields(words: Tensor, bits: int) -> Tensor:
    """Unsigned, and the lowest first."""
    return nibbles(words) if bits == 4 else words.contiguous().view(torch.uint8)


def _in_order(
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    group_size: int | None,
    groups: Tensor | None,
    activations: str | None = None,
) -> Encoded:
    """With activation order, `groups` has that of each place along K. Sorting makes each group one run."""
    pack = functools.partial(exact, scales=scales, zeros=zeros, format=f"int{bits}", activations=activations)
    if groups is None or (groups == -1).all():
        return pack(values, group_size=group_size)
    count = scales.shape[-1]
    ordered, order = groups.long().sort(stable=True)
    places = torch.arange(values.shape[-1], device=groups.device)
    size = max(1, int((groups == 0).sum()))
    if -(-len(places) // size) != count or not torch.equal(ordered, places // size):
        raise InputError(
            f"g_idx must put the {len(places)} inputs into {count} groups of one size; the last may be short"
        )
    moved = None if torch.equal(order, places) else order
    return pack(values[..., order], group_size=size if count > 1 else None, order=moved)


def _require_words(ranks: tuple[int, ...], **named: Tensor) -> None:
    checks.tensors(**named)
    for name, tensor in named.items():
        if tensor.dtype != torch.int32 or tensor.dim() not in ranks:
            raise InputError(
                f"{name} must be a matrix of int32, not {checks.shape_of(tensor)} of {tensor.dtype}"
            )
