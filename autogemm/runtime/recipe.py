"""From the tensors that a caller holds to Operands, and the Problem that they pose."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autogemm.errors import InputError
from autogemm.gemm import dtypes
from autogemm.gemm.epilogue import Epilogue, Expr, Input, parse
from autogemm.gemm.problem import STRIDED, Problem
from autogemm.runtime import host
from autogemm.runtime.operands import Operands, form_of


@dataclass(frozen=True)
class Recipe:
    """What a GEMM computes, whatever the sizes. Its tensors come in this order:

    a       (..., M, K). Leading dimensions fold into M if B is 2-D, and are the batch otherwise.
    b       (..., K, N), `b_count` times; (..., N, K) if `weights`.
    inputs  those of the epilogue, each broadcastable to the output.
    then    scale_a and scale_b as torch._scaled_mm takes them, or offs as torch._grouped_mm does.
    """

    op: str = "matmul"
    epilogue: str = ""  # an expression; inputs take their dtypes from the tensors
    b_count: int = 1
    weights: bool = False
    out_dtype: str = ""
    scaling: str | None = None
    fast_accum: bool = False

    @property
    def expression(self) -> Epilogue:
        return parse(self.epilogue)

    def out_shape(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        a, bs = tensors[0], tensors[1 : 1 + self.b_count]
        widths = [b.shape[-2 if self.weights else -1] for b in bs]
        n = widths[0] if self.op == "gated_linear" else sum(widths)
        if bs[0].dim() == 2 or self.op == "grouped_mm":
            return (*a.shape[:-1], n)
        return (*torch.broadcast_shapes(a.shape[:-2], bs[0].shape[:-2]), a.shape[-2], n)

    def output_dtype(self, a: Tensor) -> torch.dtype:
        if self.out_dtype:
            return host.torch_dtype(self.out_dtype)
        if a.dtype == torch.int8 and not self.epilogue:
            return torch.int32
        return torch.bfloat16 if a.element_size() == 1 else a.dtype

    def new_outputs(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        shape, dtype = self.out_shape(tensors), self.output_dtype(tensors[0])
        return tuple(tensors[0].new_empty(shape, dtype=dtype) for _ in self.expression.outputs)

    def arrange(
        self, tensors: Sequence[Tensor], outs: Sequence[Tensor], scalars: Sequence[float] = ()
    ) -> Operands:
        """Views where they exist; copies where leading dimensions do not fold, as in torch.matmul."""
        a, bs, rest = tensors[0], tensors[1 : 1 + self.b_count], tensors[1 + self.b_count :]
        inputs, extras = rest[: len(self.expression.inputs)], rest[len(self.expression.inputs) :]
        shape = self.out_shape(tensors)
        if bs[0].dim() == 2 or self.op == "grouped_mm":
            batch, m = 1, math.prod(shape[:-1])
        else:
            batch, m = math.prod(shape[:-2]), shape[-2]

        def rows(tensor: Tensor, width: int) -> Tensor:
            return tensor.expand(*shape[:-1], width).reshape(batch, m, width)

        def matrices(b: Tensor) -> Tensor:
            b = b.mT if self.weights else b
            if self.op == "grouped_mm":
                return b
            return b[None] if b.dim() == 2 else b.expand(*shape[:-2], -1, -1).reshape(batch, *b.shape[-2:])

        if self.scaling in ("tensor", "row"):
            inputs, extras = [*inputs, *(x.reshape(()) if x.numel() == 1 else x for x in extras)], []
        return Operands(
            rows(a, a.shape[-1]),
            tuple(map(matrices, bs)),
            (*(rows(x, shape[-1]) for x in inputs), *(x[(None,) * (3 - x.dim())] for x in extras)),
            tuple(rows(out, shape[-1]) for out in outs),
            tuple(scalars),
        )

    def problem(self, operands: Operands) -> Problem | None:
        """None for what only torch takes: an empty matrix, float64, and the like."""
        a, bs, outs = operands.a, operands.bs, operands.outs
        names = [dtypes.lookup(tensor.dtype) for tensor in operands.tensors]
        if None in names or any(x.is_neg() for x in operands.tensors) or not self._inputs_fit(operands):
            return None
        if names[0] == "fp32" and a.device.type != "cpu" and host.allows_tf32():
            names[: 1 + len(bs)] = ["tf32" if name == "fp32" else name for name in names[: 1 + len(bs)]]
        groups = [[form_of(x, order) for x in group] for group, order in (([a], "r"), (bs, "c"), (outs, "r"))]
        alignment = tuple(
            min(form.alignment if form.order == forms[0].order else STRIDED for form in forms)
            for forms in groups
        )
        if alignment[2] == STRIDED or len({b.dtype for b in bs}) > 1:
            return None

        def typed(node: Expr) -> Expr:
            if not isinstance(node, Input):
                return node
            return Input(node.kind, node.index, names[1 + len(bs) + node.index])

        try:
            return Problem(
                a.shape[1],
                outs[0].shape[2],
                a.shape[2],
                op=self.op,
                dtype=str(names[0]),
                layout="".join(forms[0].order for forms in groups),
                batch=bs[0].shape[0],
                epilogue=str(self.expression.rewrite(typed)),
                out_dtype=str(names[-1]),
                b_dtype=str(names[1]),
                scaling=self.scaling,
                fast_accum=self.fast_accum,
                alignment=alignment,
                parts=tuple(b.shape[2] for b in bs) if self.op == "matmul" else (),
            )
        except InputError:
            return None

    def _inputs_fit(self, operands: Operands) -> bool:
        """A kernel reads a vector once for all rows or columns, so it must really be one."""
        constant_along = {"row": (1,), "col": (2,), "one": (1, 2), "full": ()}
        return all(
            tensor.stride(dim) == 0 or tensor.shape[dim] == 1
            for node, tensor in zip(self.expression.inputs, operands.inputs, strict=False)
            for dim in constant_along[node.kind]
        )
