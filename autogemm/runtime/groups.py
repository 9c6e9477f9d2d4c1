"""Grouped GEMMs in torch's own operations. None reads its groups on the host in a capture or a trace."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from autogemm.runtime import stock


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """(M, K) by (groups, K, N) gives (M, N)."""
    if a.is_cuda and a.dtype == torch.bfloat16:  # outside bf16, torch reads the offsets on the host
        # With a column-major A, a group of other than 8n rows trips an assertion that ends the context.
        a = a if a.stride(1) == 1 else a.clone(memory_format=torch.contiguous_format)
        with stock.unless_refused():
            return stock.grouped_mm(a, b, in_range(offs, a.shape[0])).contiguous()
    return one_by_one(
        lambda group, rows: stock.mm(a[rows], b[group]), offs, a.new_zeros(a.shape[0], b.shape[2])
    )


def one_by_one(product: Callable[[int, slice], Tensor], offs: Tensor, out: Tensor) -> Tensor:
    """Fills `out` with each group's `product` of its rows.

    Where the offsets cannot be read, every row meets every group's matrix, which is slow.
    """
    if _is_readable(offs):
        for group, rows in enumerate(runs(offs)):
            if len(out[rows]):
                out[rows] = product(group, rows)
        return out
    indices = indices_of(offs, out.shape[0])[:, None]
    for group in range(offs.shape[0]):
        out = product(group, slice(None)).where(indices == group, out)
    return out


def grouped_along_k(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """(M, K) by (K, N) gives (groups, M, N)."""
    if a.is_cuda and a.dtype == torch.bfloat16 and min(a.stride(1), b.stride(0)) > 1:
        with stock.unless_refused():
            product = stock.grouped_mm(a, b, ends := in_range(offs, b.shape[0]))
            # torch leaves the output of an empty group as it finds it.
            return product.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    if _is_readable(offs):
        return torch.stack([stock.mm(a[:, run], b[run]) for run in runs(offs)])
    masks = indices_of(offs, b.shape[0]) == torch.arange(offs.shape[0], device=a.device)[:, None]
    return torch.stack([stock.mm(a.where(mask, 0), b.where(mask[:, None], 0)) for mask in masks])


def routed(
    multiply: Callable[[Tensor, Tensor, Tensor], Tensor], a: Tensor, indices: Tensor, groups: int, top: int
) -> Tensor:
    """Row i is `a[i // top]` times the B of `indices[i]`, or zeros for an index that no B has.

    `multiply` is a grouped GEMM. It is given the sorted rows, their offsets, and the order of that sort.
    """
    order, offs = sort(indices, groups)
    product = multiply(a[order // top], offs, order)
    return torch.empty_like(product).index_copy(0, order, product).where(is_routed(indices, groups), 0)


def routed_mm(a: Tensor, b: Tensor, indices: Tensor, top: int) -> Tensor:
    return routed(lambda rows, offs, _: grouped_mm(rows, b, offs), a, indices, len(b), top)


def sort(indices: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """The rows in the order of their groups, and the offsets. Rows of no group come last."""
    keys, order = indices.int().where(is_routed(indices, groups)[:, 0], groups).sort(stable=True)
    wanted = torch.arange(groups, dtype=torch.int32, device=indices.device)
    return order, torch.searchsorted(keys, wanted, right=True, out_int32=True)


def is_routed(indices: Tensor, groups: int) -> Tensor:
    """A column that says whether each index chooses a group."""
    return ((indices >= 0) & (indices < groups))[:, None]


def for_each_row(vectors: Tensor, indices: Tensor) -> Tensor:
    """The vector of each row's group. Rows of no group get zeros."""
    count = vectors.shape[0]
    return vectors[indices.clamp(0, count - 1)].where(is_routed(indices, count), 0)


def in_range(offs: Tensor, rows: int) -> Tensor:
    """The offsets as our kernels read them: none falls, or passes the rows.

    torch's kernels assert that on the device, which ends the CUDA context.
    """
    return offs.clamp(0, rows).cummax(0).values


def indices_of(offs: Tensor, rows: int) -> Tensor:
    """The group of each row."""
    return torch.bucketize(
        torch.arange(rows, dtype=offs.dtype, device=offs.device), in_range(offs, rows), right=True
    )


def runs(offs: Tensor) -> Iterator[slice]:
    """The rows of each group, read on the host. Offsets that fall make empty groups, as in our kernels."""
    ends = itertools.accumulate(offs.tolist(), max, initial=0)
    return itertools.starmap(slice, itertools.pairwise(ends))


def _is_readable(offs: Tensor) -> bool:
    return not (is_fake(offs) or (offs.is_cuda and torch.cuda.is_current_stream_capturing()))
