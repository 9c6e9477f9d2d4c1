"""From the tensors that a caller holds to those that a kernel sees, and the Problem that they pose.

A caller passes one tensor for each of `Signature.arguments`:

    a        (..., M, K). Leading dimensions fold into M if B is 2-D, and are the batch otherwise.
    b        (..., K, N); or the words of a packed weight
    input    broadcastable to the output, or to a head; but a grouped GEMM's row vectors are (groups, N)
    scale    as torch._scaled_mm takes them; or one for each row of a packed weight
    groups   offsets, as torch._grouped_mm takes them; or an index for each row of the output
    norm     (K,)
    factor   (M, rank), and then (rank, N)

The sums of an output's rows are (..., M, 1), and those of its columns (N,).
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.problem import Problem
from autogemm.problem.layout import Matrix, pose
from autogemm.problem.microscaling import TILE_LINES
from autogemm.problem.signature import GROUPS, N, Role, Signature, Slot
from autogemm.runtime import host


@dataclass(frozen=True)
class Placement:
    """Where the tensors of a call lie, which is all that binding a kernel needs. It keeps none alive."""

    signature: Signature
    device: torch.device
    matrices: Mapping[str, Matrix]  # by slot. Their shapes and addresses are those of one call.
    overlap: int = 0  # with the kernel before a launch, as in autogemm.h

    @cached_property
    def strides(self) -> list[tuple[int, int, int]]:
        """Of each slot, as a kernel takes them."""
        slots = self.signature.slots
        return [x.layout(slots[name].operand.order).strides for name, x in self.matrices.items()]

    @cached_property
    def addresses(self) -> list[int]:
        return [x.address for x in self.matrices.values()]

    @cached_property
    def binders(self) -> dict[Hashable, Callable[[Problem], Callable[..., None]]]:
        """What runtime/launchers.py has worked out for each kernel on such tensors."""
        return {}

    def with_rows(self, m: int) -> "Placement":
        """For another M. No strides follow it but those of A's block scales, where they lie by columns."""
        scales = self.matrices.get("scale_a")
        if scales is None or scales.strides[1:] != (1, scales.shape[1]) or scales.shape[1] in (1, m):
            return self
        resized = replace(scales, shape=(1, m, scales.shape[2]), strides=(0, 1, m))
        return replace(self, matrices={**self.matrices, "scale_a": resized})

    def matrices_of(self, problem: Problem) -> dict[str, Matrix]:
        """With the shapes that they have in this problem."""
        slots = self.signature.slots
        return {
            name: Matrix(problem.shape(slots[name]), strides, x.dtype, x.address)
            for (name, x), strides in zip(self.matrices.items(), self.strides, strict=True)
        }


@dataclass(frozen=True)
class Operands:
    """A 3-D view for each slot of `signature`, by the slot's name and in its order."""

    signature: Signature
    tensors: Mapping[str, Tensor]
    scalars: tuple[float, ...] = ()

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def having(self, role: Role) -> list[Tensor]:
        return [self.tensors[slot.name] for slot in self.signature.having(role)]

    @cached_property
    def arguments(self) -> list[Tensor]:
        """The tensors as a caller would pass them, which undoes `arrange`."""
        return [_as_passed(slot, self[slot.name]) for slot in self.signature.arguments]

    @property
    def addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self.tensors.values()]

    def matrices(self) -> dict[str, Matrix]:
        """Raises InputError for a dtype that we lack. A meta tensor stands for one with aligned storage."""

        def matrix(x: Tensor) -> Matrix:
            address = int(x.storage_offset()) * x.element_size() if x.is_meta else x.data_ptr()
            return Matrix(tuple(x.shape), x.stride(), dtypes.parse(x.dtype, tuple(dtypes.DTYPES)), address)

        return {name: matrix(tensor) for name, tensor in self.tensors.items()}

    def placement(self, overlap: int = 0) -> Placement:
        return Placement(self.signature, self["a"].device, self.matrices(), overlap)

    def problem(self) -> Problem | None:
        """None for what only torch takes: an empty matrix, float64, and the like."""
        if any(tensor.is_neg() for tensor in self.tensors.values()):
            return None
        try:
            matrices = self.matrices()
            if self["a"].device.type != "cpu" and host.allows_tf32():
                for slot in (*self.signature.having("a"), *self.signature.having("b")):
                    if matrices[slot.name].dtype == "fp32":
                        matrices[slot.name] = replace(matrices[slot.name], dtype="tf32")
            return pose(self.signature, matrices).in_mode()
        except InputError:
            return None


def _as_passed(slot: Slot, x: Tensor) -> Tensor:
    if slot.role in ("groups", "norm"):
        return x.flatten()
    x = x[:, *(slice(None if varies else 1) for varies in slot.varies)]
    if GROUPS in slot.axes:
        return x[:, 0] if slot.kind else x
    return x if len(x) > 1 else x[0, 0] if slot.kind == "row" else x[0]


def out_shape(signature: Signature, arguments: Sequence[Tensor]) -> tuple[int, ...]:
    given = dict(zip(signature.slots, arguments, strict=False))
    a, b = given["a"], given["b0"]
    sized = signature.having("scale" if signature.b.packing else "b")
    widths = [given[slot.name].shape[-1] for slot in sized if slot.scales != "a"]
    n = widths[0] if signature.gated else sum(widths)
    if signature.top:
        return (given["indices"].shape[0], n)
    if signature.along_k:
        return (given["offsets"].shape[0], a.shape[0], n)
    if b.dim() == 2 or signature.grouped:
        return (*a.shape[:-1], n)
    return (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], n)


def out_dtype(signature: Signature, of_a: torch.dtype) -> torch.dtype:
    """The dtype that the signature names for its outputs, or else the usual one for such an A."""
    name = signature.out.dtype
    if not name and (known := dtypes.lookup(of_a)) in dtypes.OPERANDS:
        name = dtypes.outputs(known, bool(signature.epilogue or signature.b.packing))[0]
    return host.torch_dtype(name) if name else of_a


def new_outputs(signature: Signature, arguments: Sequence[Tensor], first: int = 0) -> list[Tensor]:
    a = arguments[0]
    shape, dtype = out_shape(signature, arguments), out_dtype(signature, a.dtype)
    shapes = {"row_sum": (*shape[:-1], 1), "col_sum": shape[-1:]}
    forms = signature.expression.forms[first:]
    return [a.new_empty(shapes.get(form, shape), dtype=torch.float32 if form else dtype) for form in forms]


def arrange(
    signature: Signature,
    arguments: Sequence[Tensor],
    outs: Sequence[Tensor] = (),
    scalars: Sequence[float] = (),
) -> Operands:
    """Views where they exist; copies where leading dimensions do not fold, as in torch.matmul."""
    given = dict(
        zip(signature.slots, (*arguments, *(outs or new_outputs(signature, arguments))), strict=True)
    )
    *leading, n = out_shape(signature, arguments)
    has_one_b = given["b0"].dim() == 2 or signature.grouped
    batch, m = (1, math.prod(leading)) if has_one_b else (math.prod(leading[:-1]), leading[-1])

    def view(slot: Slot, x: Tensor) -> Tensor:
        if slot.name == "indices":
            return x[None, :, None]
        if signature.along_k or (signature.top and slot.role == "a"):
            return x[(None,) * (3 - x.dim())]
        if slot.is_swizzled:
            tiles = -(-(m if slot.scales == "a" else n) // TILE_LINES)
            return x.contiguous().view(1, tiles, x.numel() // max(tiles, 1))
        if slot.role == "scale" and slot.kind == "one":
            x = x.reshape(())
        if slot.kind and GROUPS in slot.axes:
            return x.expand(given["b0"].shape[0], n)[:, None].expand(-1, m, n)
        if slot.kind or (slot.role in ("a", "out") and slot.form != "col_sum"):
            width = x.shape[-1] if slot.role == "a" else n if slot.axes[2] == N else slot.axes[2].each
            return x.expand(*leading, width).reshape(batch, m, width)
        if slot.role == "b" and not has_one_b:
            return x.expand(*leading[:-1], -1, -1).reshape(batch, *x.shape[-2:])
        return x[(None,) * (3 - x.dim())]

    views = {name: view(slot, given[name]) for name, slot in signature.slots.items()}
    return Operands(signature, views, tuple(scalars))
