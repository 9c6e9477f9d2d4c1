"""QuantizedWeight."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import astuple
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.ops import checks
from autogemm.ops.products import How
from autogemm.ops.quantized import checkpoints, encoding
from autogemm.ops.quantized.encoding import Encoded
from autogemm.problem.formats import RECORD_DEPTH, SLAB_ROWS, Packing
from autogemm.runtime import packing as bits
from autogemm.runtime.host import torch_dtype

VERSION = 1  # of the packed form, and of its header


class _Header(msgspec.Struct):
    version: int
    format: str
    group_size: int
    zero_points: bool
    k: int
    dtype: Annotated[str, msgspec.Meta(pattern="^(bf16|fp16)$")]


def quantize(
    weight: Tensor, format: str, group_size: int | None = None, *, zero_points: bool = False
) -> QuantizedWeight:
    """Rounds a weight of (N, K) or (groups, N, K) to the nearest values of a format.

    format:     "int4", "int8", "e4m3", "mxfp4" or "nvfp4".
    group_size: how many weights along K share a scale; -1 for a whole row. Each format has its usual one.
    """
    packing = Packing.of(format, group_size, zero_points)
    with torch.no_grad():
        return QuantizedWeight(encoding.rounded(weight, packing))


class QuantizedWeight(torch.nn.Module):
    """A weight for `linear`, `gated_linear`, `grouped_mm` and `experts`, packed as their kernels read it.

    It is a module, so it moves and is saved with the module that holds it. Its `dtype` is that of the
    activations. `quantize`, `pack` and the `from_` methods make one.
    """

    words: Tensor
    row_scales: Tensor  # fp32 as int32, which no cast of a model rounds
    order: Tensor | None  # of the inputs along K, as it was packed
    how: How
    k: int
    dtype: torch.dtype

    def __init__(self, encoded: Encoded, order: Tensor | None = None) -> None:
        super().__init__()
        self._hold(encoded, order)

    def _hold(self, encoded: Encoded, order: Tensor | None) -> None:
        self.how, self.k, self.dtype = astuple(encoded.packing), encoded.k, encoded.dtype
        self.register_buffer("words", encoded.words)
        self.register_buffer("row_scales", encoded.row_scales.contiguous().view(torch.int32))
        self.register_buffer("order", order)

    @classmethod
    @torch.no_grad()
    def pack(
        cls,
        values: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        format: str,
        group_size: int | None = None,
        dtype: torch.dtype | None = None,
        tensor_scale: Tensor | float = 1,
        order: Tensor | None = None,
    ) -> QuantizedWeight:
        """`(values - zeros) * scales * tensor_scale`. Zeros that are floats are added after `scales` instead.

        values: (N, K) or (groups, N, K): integers, or the format's own dtype, or its codes in uint8.
        scales: (N, K / group_size); or one for each row, each block of 128×128, or the whole matrix.
        dtype:  of the activations; by default that of the scales, or bfloat16.
        order:  column i of `values` multiplies input `order[i]`.
        """
        encoded = encoding.given(values, scales, zeros, format, group_size, dtype, tensor_scale)
        return cls(encoded, _checked_order(order, encoded))

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        bits: int = 4,
        checkpoint_format: str = "gptq",
    ) -> QuantizedWeight:
        """From a layer's tensors. The keywords are those of the checkpoint's `quantization_config`."""
        return cls.pack(**checkpoints.gptq(qweight, qzeros, scales, g_idx, bits, checkpoint_format))

    @classmethod
    def from_awq(cls, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> QuantizedWeight:
        return cls.pack(**checkpoints.awq(qweight, qzeros, scales))

    @classmethod
    def from_compressed_tensors(cls, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
        """From a layer's tensors by their last names, such as `weight_packed` and `weight_scale`."""
        return cls.pack(**checkpoints.compressed_tensors(tensors))

    @classmethod
    def from_torchao(cls, tensor: Tensor) -> QuantizedWeight:
        """From the weight of a layer that torchao has quantized, but not its activations."""
        return cls.pack(**checkpoints.torchao(tensor))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> QuantizedWeight:
        """From what `state_dict` gave, whose keys may start with a `prefix` such as "proj.weight."."""
        return cls(*_read(state, prefix))

    def dequantize(self) -> Tensor:
        """The plain weight that it stands for."""
        words, row_scales, packing, k, dtype = self._encoded
        plain = bits.dequantize(words, row_scales, packing, k, dtype)
        return plain if self.order is None else plain[..., self.order.argsort()]

    @property
    def format(self) -> str:
        return self.how[0]

    @property
    def group_size(self) -> int:
        return self.how[1]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.row_scales.shape, self.k))

    @property
    def device(self) -> torch.device:
        return self.words.device

    @property
    def _encoded(self) -> Encoded:
        return Encoded(
            self.words, self.row_scales.view(torch.float32), Packing(*self.how), self.k, self.dtype
        )

    def extra_repr(self) -> str:
        return f"{'×'.join(map(str, self.shape))}, {Packing(*self.how)}, {self.dtype}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedWeight:
        """A cast to a dtype that kernels lack leaves it as it is."""
        wanted = fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype
        if wanted != self.dtype and wanted in encoding.HALF:
            self.words, self.dtype = encoding.converted(self._encoded, wanted), wanted
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        header = msgspec.json.encode(_Header(VERSION, *self.how, self.k, dtypes.parse(self.dtype)))
        destination[f"{prefix}header"] = torch.tensor(list(header), dtype=torch.uint8, device="cpu")
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        """It takes on the stored format, and keeps its own shape, dtype and device."""
        metadata, _, missing, _, errors = rest
        if f"{prefix}header" not in state:
            missing.append(f"{prefix}header")
            return
        stored = self.from_state_dict(state, prefix)
        if stored.shape != self.shape:
            errors.append(
                f"{prefix[:-1] or 'the weight'} is {tuple(self.shape)}, but {tuple(stored.shape)} is stored"
            )
        elif metadata.get("assign_to_params_buffers"):
            self._hold(stored._encoded, stored.order)
        elif stored.to(self.dtype).how == self.how and (stored.order is None) == (self.order is None):
            for own, new in zip(self.buffers(), stored.buffers(), strict=True):
                own.copy_(new)  # in place, as a captured graph needs
        else:
            where = self.device
            self._hold(stored._apply(lambda x: x.to(where, copy=True))._encoded, stored.order)

    def __getstate__(self) -> dict[str, Tensor]:
        return dict(self.state_dict())

    def __setstate__(self, state: dict[str, Any]) -> None:
        QuantizedWeight.__init__(self, *_read(state, ""))


def _read(state: Mapping[str, Tensor], prefix: str) -> tuple[Encoded, Tensor | None]:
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
    return encoded, _checked_order(state.get(f"{prefix}order"), encoded)


def _checked_order(order: Tensor | None, encoded: Encoded) -> Tensor | None:
    if order is None or order.is_meta:
        return order
    if encoded.words.dim() != 2 or not torch.equal(
        order.sort().values.cpu(), torch.arange(encoded.k, device="cpu")
    ):
        raise InputError(f"order must be a permutation of the {encoded.k} inputs of a single matrix")
    return order.to(encoded.words.device, torch.int32)


QuantizedWeight.__module__ = "autogemm"  # as a pickle names it, wherever it comes to live
torch.serialization.add_safe_globals([QuantizedWeight])
