"""The `aten` family: the calls that a user of eager torch would make for the same work."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import ScalingType

from autogemm.gemm.epilogue import ACC, UP, Apply, Epilogue, Expr, Input, Scalar
from autogemm.gemm.problem import Problem
from autogemm.gemm.signature import GROUPS, SCALE_BLOCK
from autogemm.runtime import packing, stock
from autogemm.runtime.evaluate import evaluate
from autogemm.runtime.operands import Operands

SCALE_PADDING = 4  # cuBLAS wants the 128×128 blocks along K to be a multiple of this
_ADDMM = Scalar(0) * ACC


def run(operands: Operands) -> tuple[Tensor, ...]:
    """Gives the outputs. They are those of `operands` where torch writes in place, and else new tensors."""
    signature, a, out = operands.signature, normalized(operands, operands["a"]), operands["out0"]
    epilogue, bs, inputs = signature.expression, _plain_bs(operands), operands.having("input")
    known: dict[Expr, Tensor]
    if signature.grouped:
        offs = operands["offsets"].flatten()
        known = {ACC: grouped_mm(a[0], bs[0], offs)[None]}
        inputs = [
            for_each_row(x[:, 0], offs, a.shape[1])[None] if GROUPS in slot.axes else x
            for slot, x in zip(signature.having("input"), inputs, strict=True)
        ]
    elif signature.scaling:
        known = _scaled(operands)
    elif signature.gated:
        known = {ACC: _product(a, bs[0], out.dtype), UP: _product(a, bs[1], out.dtype)}
    elif len(bs) > 1:
        known = {ACC: torch.cat([_product(a, b, out.dtype) for b in bs], dim=2)}
    elif (added := _added_by_gemm(epilogue, inputs, a.dtype)) and out.dtype == a.dtype:
        node, c, scaled = added
        alpha, beta = operands.scalars[:2] if scaled else (1, 1)
        known = {node: _addmm(c, a, bs[0], alpha, beta, out if epilogue.outputs == (node,) else None)}
    else:
        known = {ACC: _product(a, bs[0], out.dtype, out if epilogue.is_identity else None)}
    return tuple(value.to(out.dtype) for value in evaluate(epilogue, known, inputs, operands.scalars, out))


def normalized(operands: Operands, a: Tensor) -> Tensor:
    """In the dtype of `a`."""
    if not (norm := operands.signature.norm):
        return a
    function = torch.nn.functional.rms_norm if norm == "rms" else torch.nn.functional.layer_norm
    vectors = (vector[0, 0].to(a.dtype) for vector in operands.having("norm"))
    return function(a, a.shape[2:], *vectors, eps=operands.signature.norm_eps)  # type: ignore[misc, arg-type]


def _plain_bs(operands: Operands) -> list[Tensor]:
    a, bs, how = operands["a"], operands.having("b"), operands.signature.b.packing
    if how is None:
        return bs
    pairs = zip(bs, operands.having("scale"), strict=True)
    return [packing.dequantize(b, scales[:, 0], how, a.shape[2], a.dtype).mT for b, scales in pairs]


def _added_by_gemm(
    epilogue: Epilogue, inputs: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Expr, Tensor, bool] | None:
    """The `acc + c` or `s0 * acc + s1 * c` that holds every use of acc, its c, and which of the two it is."""
    for c in (c for c in epilogue.inputs if inputs[c.index].dtype == dtype):
        for node, scaled in ((ACC + c, False), (_ADDMM + Scalar(1) * c, True)):
            uses = [x for output in epilogue.outputs for x in output.walk() if x in (ACC, node)]
            if uses.count(node) == uses.count(ACC):
                return node, inputs[c.index], scaled
    return None


def _product(a: Tensor, b: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    if a.dtype == torch.int8:
        products = [int_mm(x, y)[None] for x, y in zip(a, b, strict=True)] or [traceable_int_matmul(a, b)]
        exact = torch.cat(products) if len(products) > 1 else products[0]
        return exact if dtype == torch.int32 else exact.float()
    if dtype != a.dtype:
        return stock.bmm(a, b, out_dtype=dtype) if a.is_cuda else stock.bmm(a.to(dtype), b.to(dtype))
    if len(a) == 1:
        return stock.mm(a[0], b[0], out=None if out is None else out[0])[None]
    return stock.bmm(a, b, out=out)


def _addmm(c: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float, out: Tensor | None) -> Tensor:
    if len(a) != 1:
        return stock.baddbmm(c, a, b, alpha=alpha, beta=beta, out=out)
    is_bias = c.shape[1] == 1 or (c.stride(1) == 0 and c.numel())  # cuBLASLt fuses only a 1-D one
    return stock.addmm(
        c[0, 0] if is_bias else c[0], a[0], b[0], alpha=alpha, beta=beta, out=None if out is None else out[0]
    )[None]


def _scaled(operands: Operands) -> dict[Expr, Tensor]:
    signature, inputs = operands.signature, [tensor[0] for tensor in operands.having("input")]
    scale_a, scale_b = (
        operands[slot.name][0, *(slice(None if varies else 1) for varies in slot.varies)]
        for slot in signature.having("scale")
    )
    node: Expr = ACC
    dtype, bias = operands["out0"].dtype, None
    added = _added_by_gemm(signature.expression, inputs, dtype) if dtype != torch.float32 else None
    if added and isinstance(added[0], Apply) and isinstance(c := added[0].args[1], Input) and c.kind == "row":
        node, bias = added[0], added[1][0]
    product = scaled_mm(
        operands["a"][0],
        operands["b0"][0],
        scale_a,
        scale_b,
        signature.scaling,
        bias,
        dtype,
        signature.fast_accum,
    )
    return {node: product[None]}


# torch's own calls for the three operations below refuse many sizes, strides and devices. Each has a
# plain formula behind it, so that "goes to torch" holds for everything.
_REFUSALS = (RuntimeError, NotImplementedError, ValueError)


def _reraise_if_out_of_memory(error: Exception) -> None:
    if isinstance(error, torch.OutOfMemoryError):
        raise error


def int_mm(a: Tensor, b: Tensor) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    if not a.is_cuda or not m * n * k:
        return traceable_int_matmul(a, b)
    if (
        m > 16
        and k % 16 == 0
        and n % 8 == 0
        and all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in (a, b.mT))
    ):
        return stock.int_mm(a, b)
    padded_a, padded_b = (x.new_zeros(max(32, len(x) + -len(x) % 8), k + -k % 16) for x in (a, b.mT))
    padded_a[:m, :k], padded_b[:n, :k] = a, b.mT
    return stock.int_mm(padded_a, padded_b.mT)[:m, :n].contiguous()


def traceable_int_matmul(a: Tensor, b: Tensor) -> Tensor:
    """torch.matmul's shapes, in operations that AOTAutograd, vmap and subclasses can follow."""
    if a.is_cuda and a.dim() > 1 and b.dim() == 2 and a.numel() and b.numel():
        rows = a.flatten(0, -2)
        if rows.shape[0] > 16 and b.shape[0] % 16 == 0 and b.shape[1] % 8 == 0:
            # cuBLAS takes other layouts than this one only at some sizes.
            rows = rows if _is_row_major(rows) else rows.contiguous()
            b = b if _is_row_major(b.mT) else b.mT.contiguous().mT
            if rows.storage_offset() % 16 == b.storage_offset() % 16 == 0:
                return stock.int_mm(rows, b).view(*a.shape[:-1], -1)
    return stock.matmul(a.double(), b.double()).long().int()  # exact, and it wraps as int32 sums do


def _is_row_major(matrix: Tensor) -> bool:
    return matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1] and matrix.stride(0) % 16 == 0


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    scaling: str | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    try:
        if scaling == "block":
            return _block_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, fast_accum)
        return stock.scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype, fast_accum)
    except _REFUSALS as error:
        _reraise_if_out_of_memory(error)
    return dequantized_mm(a, b, scale_a, scale_b, scaling, bias, out_dtype)


def needs_padded_scales(problem: Problem) -> bool:
    return problem.scaling == "block" and math.ceil(problem.k / SCALE_BLOCK) % SCALE_PADDING != 0


def _block_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    """cuBLAS reads each column of B's scales as padded. torch._scaled_mm hands them over as they are."""
    columns = scale_b.mT
    if padding := -len(scale_b) % SCALE_PADDING:
        columns = torch.nn.functional.pad(columns, (0, padding))
    scales_a, recipe_a = [scale_a.mT.contiguous().mT], [ScalingType.BlockWise1x128.value]
    scales_b, recipe_b = [columns.contiguous().mT], [ScalingType.BlockWise128x128.value]
    return stock.scaled_mm_v2(
        a, b, scales_a, recipe_a, [], scales_b, recipe_b, [], bias, out_dtype, [], fast_accum
    )


def dequantized_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    scaling: str | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        if scaling == "block":
            product = stock.mm(_unblocked(a, scale_a, 1), _unblocked(b, scale_b, SCALE_BLOCK))
        else:  # scaled afterwards, since TF32 holds fp8 values exactly
            product = stock.mm(a.float(), b.float()) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return (product if bias is None else product + bias).to(out_dtype)


def _unblocked(matrix: Tensor, scales: Tensor, block_rows: int) -> Tensor:
    spread = scales.repeat_interleave(block_rows, 0).repeat_interleave(SCALE_BLOCK, 1)
    return matrix.float() * spread[: matrix.shape[0], : matrix.shape[1]]


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """Outside bf16, torch reads the offsets on the host, which a capture forbids."""
    if a.is_cuda and a.dtype == torch.bfloat16:
        # With a column-major A, a group of other than 8n rows trips an assertion that ends the context.
        a = a if a.stride(1) == 1 else a.clone(memory_format=torch.contiguous_format)
        try:
            return stock.grouped_mm(a, b, offs).contiguous()
        except _REFUSALS as error:
            _reraise_if_out_of_memory(error)
    if a.is_cuda and torch.cuda.is_current_stream_capturing():
        return masked_grouped_mm(a, b, offs)
    out = a.new_zeros(len(a), b.shape[2])
    ends = offs.tolist()
    for weights, start, end in zip(b, [0, *ends], ends, strict=False):
        out[start:end] = stock.mm(a[start:end], weights)
    return out


def masked_grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """Multiplies every row by every group's matrix: slow, but it never reads the offsets on the host."""
    groups = _groups(offs, len(a))[:, None]
    out = a.new_zeros(len(a), b.shape[2])
    for group, weights in enumerate(b):
        out = torch.where(groups == group, stock.mm(a, weights), out)
    return out


def for_each_row(vectors: Tensor, offs: Tensor, rows: int) -> Tensor:
    """The vector of each row's group. Rows past the last offset get zeros."""
    return torch.nn.functional.pad(vectors, (0, 0, 0, 1))[_groups(offs, rows)]


def _groups(offs: Tensor, rows: int) -> Tensor:
    return torch.bucketize(
        torch.arange(rows, dtype=offs.dtype, device=offs.device), offs.contiguous(), right=True
    )
