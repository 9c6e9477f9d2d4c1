"""Reduces a call's tensors to their layout: all about them but their addresses and one size."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from torch import Size as Shape
from torch import Tensor

from autogemm.problem.microscaling import TILE_LINES
from autogemm.problem.problem import MAX_SIZE
from autogemm.problem.signature import BATCH, Signature, Slot
from autogemm.problem.span import SIZES, Size
from autogemm.runtime import host

# Of a shape: the dimensions that hold the size, and the others.
_Split = tuple[slice, slice]
_ROWS: _Split = slice(-1), slice(-1, None)
_COLUMNS: _Split = slice(1, None), slice(1)
_MATRICES: _Split = slice(-2), slice(-2, None)
_WHOLE: _Split = slice(None), slice(0)


class Layout(NamedTuple):
    key: tuple[Hashable, ...]  # calls with equal keys differ only in their size and their addresses
    varies: Size | None  # None where broadcasting decides the sizes, and the key has them all
    dims: Shape  # that hold the size in a tensor of the call. The size is their product.
    holders: Mapping[int, slice]  # those tensors by place, with where they have it; none if it is not free


class Guard:
    """Knows the later calls of a layout, at any size, in a tenth of the time that it takes to read one.

    `is_alike` is torch's own test of all that the size leaves as it is. `dims` tests the rest.
    """

    def __init__(self, layout: Layout, tensors: Sequence[Tensor], top: int) -> None:
        self._holders, self._top = layout.holders, top
        # With several dimensions that vary, so do the strides.
        self._dense = [place for place, held in self._holders.items() if len(tensors[place].shape[held]) > 1]
        sizes, strides = [[*x.shape] for x in tensors], [[*x.stride()] for x in tensors]
        for place, held in self._holders.items():
            free = [None] * len(sizes[place][held])
            sizes[place][held] = free
            if place in self._dense:
                strides[place][held] = free  # type: ignore[assignment]
        self.is_alike, self._has_settings = host.guards(tensors, sizes, strides)
        self._modes = host.other_settings()
        self._last = [tensors[place].shape for place in self._holders], layout.dims

    def dims(self, tensors: Sequence[Tensor]) -> Shape | None:
        """`Layout.dims` for tensors that are alike; None if their layout or a setting differs after all."""
        if not self._has_settings() or host.other_settings() != self._modes:
            return None
        for place in self._dense:
            if not tensors[place].is_contiguous():
                return None
        shapes, (last, dims) = [tensors[place].shape for place in self._holders], self._last
        if shapes == last:
            return dims
        own, *others = map(Shape.__getitem__, shapes, self._holders.values())
        dims = _of_others(own, self._top)
        if not _is_free(own, dims) or others.count(dims) < len(others):
            return None
        self._last = shapes, dims
        return dims


class LayoutReader:
    """For one signature. `weights` says that each B comes as (N, K)."""

    def __init__(self, signature: Signature, weights: bool) -> None:
        self._top = signature.top
        self._splits = {
            size: [_split(slot, size) for slot in signature.slots.values()] for size in (*SIZES, None)
        }
        self._slots = list(signature.slots.values())
        of_a_layer = signature.b.packing or signature.norm or signature.low_rank
        is_by_rows = signature.grouped or signature.scaling or of_a_layer
        self._known: Size | None = "k" if signature.along_k else "m" if is_by_rows else None
        self._may_sum_tokens = not weights

    def read(self, tensors: Sequence[Tensor]) -> Layout:
        """`tensors` are the arguments, and then any outputs."""
        a = tensors[0]
        varies = self._known or self._varying(a, tensors[1])
        splits = self._splits[varies]
        own = a.shape[splits[0][0] if varies else slice(0)]  # type: ignore[index]
        dims, holders = _of_others(own, self._top), {}
        is_free = _is_free(own, dims)
        strides: Hashable
        key: list[Hashable] = [varies, len(own), min(own.numel(), 2), is_free]
        for place, (x, split, slot) in enumerate(zip(tensors, splits, self._slots, strict=False)):
            shape, pointer = x.shape, x.data_ptr()
            extents, strides = shape, x.stride()
            if split and slot.is_swizzled:  # its length must go on fitting M, which no guard would see to
                strides, is_free = (strides, -(-dims.numel() // TILE_LINES)), False
            elif split and (held := shape[split[0]]) != (dims if place else own):
                # If it is broadcast only in part, A's dimensions decide whether it fits, and folds.
                strides = strides, held.numel() == 1 or own
                is_free &= held.numel() == 1
            elif split:
                holders[place], extents = split[0], shape[split[1]]
                if x.is_contiguous():
                    strides = None
                elif len(own) != 1:  # whether its dimensions fold depends on their sizes
                    extents, is_free = shape, False
                elif slot.role == "scale" and strides == (1, dims.numel()):  # as those of blocks are
                    strides, is_free = "by columns", False
            is_unreadable = not pointer or x.is_neg() or x._is_zerotensor()
            key += extents, strides, x.dtype, x.device, None if is_unreadable else pointer & 15
        return Layout(tuple(key), varies, dims, holders if is_free else {})

    def _varying(self, a: Tensor, b: Tensor) -> Size | None:
        """As `span.varying_sizes` has it, from the tensors of a dense GEMM."""
        if b.dim() != 2:
            return "batch" if a.dim() > 2 and a.shape[:-2] == b.shape[:-2] else None
        is_transposed = self._may_sum_tokens and a.dim() == 2 and a.stride(0) == b.stride(1) == 1
        return "k" if is_transposed and a.shape[0] > 1 and b.shape[1] > 1 else "m"


def _of_others(own: Shape, top: int) -> Shape:
    """The dimensions that hold the size, from those of A. A routed GEMM has `top` rows for each of A's."""
    return Shape([own.numel() * top]) if top else own


def _is_free(own: Shape, dims: Shape) -> bool:
    """A lone row has no strides to speak of, and no kernel takes a size past the most."""
    return own.numel() > 1 and dims.numel() <= MAX_SIZE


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
