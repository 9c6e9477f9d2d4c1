"""Reduces a call's tensors to a key for their layout, and the one size that may differ within that layout.

This runs at every new size, so it makes no view and no object that it can avoid.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from autogemm.problem.problem import MAX_SIZE
from autogemm.problem.signature import BATCH, Signature, Slot
from autogemm.problem.span import SIZES, Size

# Of a shape: the dimensions that hold the size, and the others.
_Split = tuple[slice, slice]
_ROWS: _Split = slice(-1), slice(-1, None)
_COLUMNS: _Split = slice(1, None), slice(1)
_MATRICES: _Split = slice(-2), slice(-2, None)
_WHOLE: _Split = slice(None), slice(0)


class Layout(NamedTuple):
    key: tuple[Hashable, ...]  # calls with equal keys differ only in their size and their addresses
    varies: Size | None  # None where broadcasting decides the sizes, and the key has them all
    size: int
    dims: tuple[int, ...]  # that hold the size in a tensor of the call


class LayoutReader:
    """For one signature. `weights` says that each B comes as (N, K)."""

    def __init__(self, signature: Signature, weights: bool) -> None:
        self._top = signature.top
        self._splits = {
            size: [_split(slot, size) for slot in signature.slots.values()] for size in (*SIZES, None)
        }
        self._scales = [slot.role == "scale" for slot in signature.slots.values()]
        is_by_rows = signature.grouped or signature.scaling or signature.b.packing or signature.norm
        self._known: Size | None = "k" if signature.along_k else "m" if is_by_rows else None
        self._may_sum_tokens = not weights

    def read(self, tensors: Sequence[Tensor]) -> Layout:
        """`tensors` are the arguments, and then any outputs."""
        a = tensors[0]
        varies = self._known or self._varying(a, tensors[1])
        splits = self._splits[varies]
        dims = own = a.shape[splits[0][0] if varies else slice(0)]  # type: ignore[index]
        if self._top:
            dims = type(own)([own.numel() * self._top])
        size = dims.numel()
        strides: Hashable
        # A lone row has no strides to speak of, and no kernel takes a size past the most.
        key: list[Hashable] = [varies, len(own), min(own.numel(), 2), size > MAX_SIZE]
        for x, split, is_scale in zip(tensors, splits, self._scales, strict=False):
            shape, pointer = x.shape, x.data_ptr()
            if not split:
                extents, strides = shape, x.stride()
            elif (held := shape[split[0]]) != (own if x is a else dims):
                # If it is broadcast only in part, A's dimensions decide whether it fits, and folds.
                extents, strides = shape, (x.stride(), held.numel() == 1 or own)
            elif x.is_contiguous():
                extents, strides = shape[split[1]], None
            elif len(own) != 1:  # whether its dimensions fold depends on their sizes
                extents, strides = shape, x.stride()
            else:
                extents, strides = shape[split[1]], x.stride()
                strides = "by columns" if is_scale and strides == (1, size) else strides  # as blocks' are
            is_unreadable = not pointer or x.is_neg() or x._is_zerotensor()
            key += extents, strides, x.dtype, x.device, None if is_unreadable else pointer & 15
        return Layout(tuple(key), varies, size, dims)

    def _varying(self, a: Tensor, b: Tensor) -> Size | None:
        """As `span.varying_sizes` has it, from the tensors of a dense GEMM."""
        if b.dim() != 2:
            return "batch" if a.dim() > 2 and a.shape[:-2] == b.shape[:-2] else None
        is_transposed = self._may_sum_tokens and a.dim() == 2 and a.stride(0) == b.stride(1) == 1
        return "k" if is_transposed and a.shape[0] > 1 and b.shape[1] > 1 else "m"


def _split(slot: Slot, size: Size | None) -> _Split | None:
    """How a slot's tensor holds a size. None for one that is the same at every value of it."""
    if size is None:
        return None
    if size == "batch":
        return _MATRICES if slot.axes[0] == BATCH else None
    if size == "k":
        return {"a": _COLUMNS, "b": _ROWS}.get(slot.role)
    if slot.role == "input" and slot.axes[0] == BATCH:  # even a row vector may come expanded
        return _ROWS
    if slot.axes[1].size != "m" or not slot.varies[0]:
        return None
    return _WHOLE if slot.role == "groups" else _ROWS
