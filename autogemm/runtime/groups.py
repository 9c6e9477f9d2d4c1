"""Grouped GEMMs in torch's own operations. None reads its groups on the host while a graph is captured."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from autogemm.runtime import stock


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    if a.is_cuda and a.dtype == torch.bfloat16:  # outside bf16, torch reads the offsets on the host
        # With a column-major A, a group of other than 8n rows trips an assertion that ends the context.
        a = a if a.stride(1) == 1 else a.clone(memory_format=torch.contiguous_format)
        with stock.unless_refused():
            return stock.grouped_mm(a, b, offs).contiguous()
    if is_capturing(a):
        return masked_grouped_mm(a, b, offs)
    out = a.new_zeros(len(a), b.shape[2])
    for weights, rows in zip(b, runs(offs), strict=True):
        out[rows] = stock.mm(a[rows], weights)
    return out


def masked_grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """Multiplies every row by every group's matrix: slow, but it never reads the offsets on the host."""
    groups = indices_of(offs, len(a))[:, None]
    out = a.new_zeros(len(a), b.shape[2])
    for group, weights in enumerate(b):
        out = torch.where(groups == group, stock.mm(a, weights), out)
    return out


def grouped_along_k(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """(M, K) by (K, N) gives (groups, M, N)."""
    if a.is_cuda and a.dtype == torch.bfloat16 and min(a.stride(1), b.stride(0)) > 1:
        with stock.unless_refused():
            product = stock.grouped_mm(a, b, offs)
            # torch leaves the output of an empty group as it finds it.
            return product.masked_fill_((offs.diff(prepend=offs.new_zeros(1)) <= 0)[:, None, None], 0)
    if not is_capturing(a):
        return torch.stack([stock.mm(a[:, run], b[run]) for run in runs(offs)])
    masks = indices_of(offs, len(b)) == torch.arange(len(offs), device=a.device)[:, None]
    return torch.stack([stock.mm(a.where(mask, 0), b.where(mask[:, None], 0)) for mask in masks])


def routed_mm(a: Tensor, b: Tensor, indices: Tensor, top: int) -> Tensor:
    """Row i is `a[i // top] @ b[indices[i]]`, or zeros for an index that no B has."""
    order, offs = sort(indices, len(b))
    product = grouped_mm(a[order // top], b, offs)
    return torch.empty_like(product).index_copy_(0, order, product).where(is_routed(indices, len(b)), 0)


def sort(indices: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """The rows in the order of their groups, and the offsets. Rows of no group come last."""
    keys, order = indices.int().where(is_routed(indices, groups)[:, 0], groups).sort(stable=True)
    wanted = torch.arange(groups, dtype=torch.int32, device=indices.device)
    return order, torch.searchsorted(keys, wanted, right=True, out_int32=True)


def is_routed(indices: Tensor, groups: int) -> Tensor:
    """As a column."""
    return ((indices >= 0) & (indices < groups))[:, None]


def for_each_row(vectors: Tensor, indices: Tensor) -> Tensor:
    """The vector of each row's group. Rows of no group get zeros."""
    return vectors[indices.clamp(0, len(vectors) - 1)].where(is_routed(indices, len(vectors)), 0)


def indices_of(offs: Tensor, rows: int) -> Tensor:
    """The group of each row."""
    each = torch.arange(rows, dtype=offs.dtype, device=offs.device)
    return torch.bucketize(each, offs.contiguous(), right=True)


def runs(offs: Tensor) -> Iterator[slice]:
    """Offsets that fall make empty groups, as in our kernels."""
    ends = itertools.accumulate(offs.tolist(), max, initial=0)
    return itertools.starmap(slice, itertools.pairwise(ends))


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
