"""A packed weight as plain tensors, which any file format takes. problem/formats.py describes them."""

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
from autogemm.problem.signature import SCALE_BLOCK
from autogemm.runtime.host import torch_dtype

VERSION = 2  # of the packed form and its header. A weight for 16-bit activations is still written as 1.
PARTS = ("header", "words", "row_scales", "order")


class _Header(msgspec.Struct, omit_defaults=True):
    version: int
    format: str
    group_size: int
    zero_points: bool
    k: int
    dtype: Annotated[str, msgspec.Meta(pattern="^(bf16|fp16)$")]
    activations: str = ""


def as_integers(part: Tensor) -> Tensor:
    integers = torch.int8 if part.element_size() == 1 else torch.int32
    return part if part.dtype is integers else part.view(integers)


def write(encoded: Encoded, prefix: str = "") -> dict[str, Tensor]:
    """Floats are stored as their bits, which no cast of a checkpoint rounds."""
    words, row_scales, packing, k, dtype, order = encoded
    facts = packing.name, packing.group_size, packing.zero_points, k, dtypes.parse(dtype), packing.activations
    header = _Header(VERSION if packing.activations else 1, *facts)
    text = torch.tensor(list(msgspec.json.encode(header)), dtype=torch.uint8, device="cpu")
    tensors = text, as_integers(words), as_integers(row_scales), order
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
    packing = Packing.of(header.format, header.group_size, header.zero_points, header.activations)
    *leading, n = (words.shape[:-1] if packing.is_bytewise else row_scales.shape) or (0,)
    records = -(-n // SLAB_ROWS), -(-header.k // RECORD_DEPTH) * packing.record_bytes // 4
    scales = (-(-n // SCALE_BLOCK), packing.groups_in(header.k)) if packing.has_blocks else (n,)
    _require(f"{prefix}row_scales", row_scales, (*leading, *scales), torch.int32)
    if packing.is_bytewise:
        _require(f"{prefix}words", words, (*leading, n, header.k), torch.int8)
        words = words.view(torch_dtype(packing.name))
    else:
        _require(f"{prefix}words", words, (*leading, *records), torch.int32)
    encoded = Encoded(words, row_scales.view(torch.float32), packing, header.k, torch_dtype(header.dtype))
    return encoded.in_order(state.get(f"{prefix}order"))


def _require(name: str, x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if x.shape != shape or x.dtype != dtype:
        raise InputError(
            f"{name} must be {shape} of {dtypes.lookup(dtype)}, not {checks.shape_of(x)} of {x.dtype}"
        )
