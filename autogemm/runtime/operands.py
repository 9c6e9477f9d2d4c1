"""The tensors of one GEMM, as a kernel sees them."""

from dataclasses import dataclass, replace

from torch import Tensor

from autogemm.gemm.layout import Form, form


@dataclass(frozen=True)
class Operands:
    """Each is a 3-D view, (batch, rows, columns), and `inputs` is as autogemm.h describes it."""

    a: Tensor
    bs: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outs: tuple[Tensor, ...]
    scalars: tuple[float, ...] = ()

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """In the order of autogemm_call."""
        return (self.a, *self.bs, *self.inputs, *self.outs)

    def with_outputs(self, outs: tuple[Tensor, ...]) -> "Operands":
        return replace(self, outs=outs)


def form_of(matrix: Tensor, preferred: str) -> Form:
    return form(matrix.shape, matrix.stride(), matrix.element_size(), preferred, address_of(matrix))


def address_of(tensor: Tensor) -> int:
    """A meta tensor stands for one whose storage is aligned."""
    return int(tensor.storage_offset()) * tensor.element_size() if tensor.is_meta else tensor.data_ptr()
