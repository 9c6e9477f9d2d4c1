"""A packed weight as plain tensors, which any file format takes. docs/quantized.md describes them."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.ops import checks
from autogemm.ops.quantized.encoding import Encoded
from autogemm.problem.formats import RECORD_DEPTH, SLAB_ROWS, Packing
from autogemm.runtime.host import torch_dtype

VERSION = 1  # of the packed form, and of its header
PARTS = ("header", "words", "row_scales", "order")


class _Header(msgspec.Struct):
    version: int
    format: str
    group_size: int
    zero_points: bool
    k: int
    dtype: Annotated[str, msgspec.Meta(pattern="^(bf16|fp16)$")]


def write(encoded: Encoded, prefix: str = "") -> dict[str, Tensor]:
    """The row scales are stored as the bits of fp32, which no cast of a checkpoint rounds."""
    words, row_scales, packing, k, dtype, order = encoded
    header = _Header(VERSION, packing.name, packing.group_size, packing.zero_points, k, dtypes.parse(dtype))
    text = torch.tensor(list(msgspec.json.encode(header)), dtype=torch.uint8, device="cpu")
    tensors = text, words, row_scales.view(torch.int32), order
    return {prefix + name: x for name, x in zip(PARTS, tensors, strict=True) if x is not None}


def read(state: Mapping[str, Tensor], prefix: str = "") -> Encoded:
    """From what `state_dict` gave, whose keys may start with a `prefix` such as "proj.weight."."""
    try:
        text, words, row_scales = (state[prefix + name] for name in ("header", "words", "row_scales"))
        fields = msgspec.json.decode(bytes(text.tolist()), type=dict[str, Any])
        if fields["version"] > VERSION:
            raise InputError(
                f"this weight has version {fields['version']} of the packed form; upgrade autogemm"
            )
        header = msgspec.convert(fields, _Header)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, msgspec.MsgspecError) as error:
        raise InputError(
            f"{prefix or 'this '}header and the tensors beside it are no QuantizedWeight: {error!r}"
        ) from None
    packing = Packing.of(header.format, header.group_size, header.zero_points)
    *leading, n = row_scales.shape or (0,)
    wanted = (*leading, -(-n // SLAB_ROWS), -(-header.k // RECORD_DEPTH) * packing.record_bytes // 4)
    if words.shape != wanted or not words.dtype == row_scales.dtype == torch.int32:
        raise InputError(
            f"{prefix}words must be {wanted} of int32, not {checks.shape_of(words)} of {words.dtype}"
        )
    encoded = Encoded(words, row_scales.view(torch.float32), packing, header.k, torch_dtype(header.dtype))
    return encoded.in_order(state.get(f"{prefix}order"))
