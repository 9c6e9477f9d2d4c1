"""The parameters of a Triton kernel."""

import itertools
from collections.abc import Collection

from autogemm import dtypes
from autogemm.problem.signature import GROUPS, Signature, Slot

_TYPES = {"tf32": "fp32", "e4m3": "fp8e4nv", "e5m2": "fp8e5", "int8": "i8", "int32": "i32"}


class Tensor:
    """A slot's pointer and the strides that come with it. Its methods spell addresses."""

    def __init__(self, slot: Slot, signature: Signature) -> None:
        dtype, self.alignment = slot.operand.dtype, slot.operand.alignment
        self.name, self.role, self.kind, self.form = slot.name, slot.role, slot.kind, slot.form
        self.field, self.is_sum = slot.field, slot.is_sum
        self.pointer_type = "*" + _TYPES.get(dtype, dtype)
        self.vector = max(1, self.alignment // dtypes.size(dtype))  # how many elements its alignment spans
        unit = self.alignment and ("col" if slot.operand.order == "r" else "row")  # compiled in
        has_many = slot.axes[0] == GROUPS or not signature.grouped
        varying = itertools.compress(("batch", "row", "col"), (has_many, *slot.varies))
        self.strides = tuple(axis for axis in varying if axis != unit)
        self.multiples = {f"{self.field}.{axis}": self.vector for axis in self.strides if self.vector > 1}

    @property
    def start(self) -> str:
        """Of its share of the batch, or of the groups."""
        return f"{self.name} + matrix * {self.name}_batch" if "batch" in self.strides else self.name

    def step(self, axis: str, count: str) -> str:
        return f"{count} * {self.name}_{axis}" if axis in self.strides else count

    def at(self, rows: str, cols: str) -> str:
        return (
            f"{self.start} + {self.step('row', rows + '[:, None]')} + {self.step('col', cols + '[None, :]')}"
        )


def parameters(
    signature: Signature, tensors: Collection[Tensor], has_workspace: bool
) -> dict[str, tuple[str, str]]:
    """Each parameter's Triton type and its field in autogemm.h. Those of each call come first."""
    sums = "*i32" if signature.top or (signature.a.dtype == "int8" and not signature.b.packing) else "*fp32"
    parts = signature.b_count if "parts" in signature.features else 0
    return {
        **{tensor.name: (tensor.pointer_type, tensor.field) for tensor in tensors},
        **{f"s{i}": ("fp32", f"scalars.{i}") for i in range(signature.scaled_expression.scalar_count)},
        **({"workspace": (sums, "workspace")} if has_workspace else {}),
        **{size: ("i32", size) for size in ("m", "n", "k", "batch", "swizzle", "splits")},
        **{f"n{i}": ("i32", f"b_widths.{i}") for i in range(parts)},
        **{f"{x.name}_{axis}": ("i64", f"{x.field}.{axis}") for x in tensors for axis in x.strides},
    }
