"""The `aten` family: the calls that a user of eager torch would make for the same work."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import ScalingType

from autogemm.epilogue import ACC, UP, Apply, Epilogue, Expr, Input, Scalar
from autogemm.problem import Problem
from autogemm.problem.signature import GROUPS, SCALE_BLOCK
from autogemm.runtime import groups, packing, stock
from autogemm.runtime.evaluate import evaluate
from autogemm.runtime.operands import Operands

SCALE_PADDING = 4  # cuBLAS wants the 128×128 blocks along K to be a multiple of this
_ADDMM = Scalar(0) * ACC
_E4M3 = torch.float8_e4m3fn
_UNPACKED_AT_ONCE = 1 << 28  # weights of experts


def run(operands: Operands) -> tuple[Tensor, ...]:
    """Gives the outputs. They are those of `operands` where torch writes in place, and else new tensors."""
    if not operands["out0"].numel():
        return tuple(operands.having("out"))
    if operands.signature.grouped:
        return _grouped(operands)
    signature, a, out = operands.signature, normalized(operands, operands["a"]), operands["out0"]
    epilogue, bs, inputs = signature.expression, _plain_bs(operands), operands.having("input")
    known: dict[Expr, Tensor]
    if signature.scaling:
        known = _scaled(operands)
    elif signature.gated:
        spare = out if len(epilogue.outputs) == 1 and out.is_contiguous() else None  # until the last step
        known = {ACC: _product(a, bs[0], out.dtype, spare), UP: _product(a, bs[1], out.dtype)}
    elif len(bs) > 1:
        known = {ACC: torch.cat([_product(a, b, out.dtype) for b in bs], dim=2)}
    elif (added := _added_by_gemm(epilogue, inputs, a.dtype)) and out.dtype == a.dtype:
        node, c, scaled = added
        alpha, beta = operands.scalars[:2] if scaled else (1, 1)
        known = {node: _addmm(c, a, bs[0], alpha, beta, out if epilogue.outputs == (node,) else None)}
    else:
        known = {ACC: _product(a, bs[0], out.dtype, out if epilogue.is_identity else None)}
    return tuple(value.to(out.dtype) for value in evaluate(epilogue, known, inputs, operands.scalars, out))


def _grouped(operands: Operands) -> tuple[Tensor, ...]:
    signature, a, out, bs = operands.signature, operands["a"][0], operands["out0"], operands.having("b")
    chosen, how = operands.having("groups")[0].flatten(), signature.b.packing
    if signature.along_k:
        return (groups.grouped_along_k(a, bs[0][0], chosen).to(out.dtype),)
    needs_indices = signature.top or how or operands.having("input")
    indices = groups.indices_of(chosen, len(a)) if needs_indices and not signature.top else chosen

    def product(b: Tensor, index: int) -> Tensor:
        if signature.scaling:
            scale_a, scale_b = operands["scale_a"][0], operands["scale_b"]
            scales = (scale_a, scale_b) if signature.scaling == "block" else (scale_a[:, 0], scale_b[:, 0])
            return scaled_grouped_mm(a, b, *scales, chosen, out.dtype)
        if not how:
            return (
                groups.routed_mm(a, b, chosen, signature.top)
                if signature.top
                else groups.grouped_mm(a, b, chosen)
            )
        total, step = a.new_zeros(out.shape[1:]), max(1, _UNPACKED_AT_ONCE // (out.shape[2] * a.shape[1]))
        for first in range(0, len(b), step):
            words, row_scales = b[first : first + step], operands[f"scale{index}"][first : first + step, 0]
            plain = packing.dequantize(words, row_scales, how, a.shape[1], a.dtype)
            total += groups.routed_mm(a, plain.mT, indices - first, signature.top or 1)
        return total

    known: dict[Expr, Tensor] = {
        name: product(b, i)[None].to(out.dtype)
        for i, (name, b) in enumerate(zip((ACC, UP), bs, strict=False))
    }
    inputs = [
        groups.for_each_row(x[:, 0], indices)[None] if GROUPS in slot.axes else x
        for slot, x in zip(signature.having("input"), operands.having("input"), strict=True)
    ]
    values = evaluate(signature.expression, known, inputs, operands.scalars, out)
    if signature.top and signature.epilogue:
        values = tuple(value.where(groups.is_routed(indices, len(bs[0])), 0) for value in values)
    return tuple(value.to(out.dtype) for value in values)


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
    bs = [torch.cat(bs, 1)] if "parts" in operands.signature.features else bs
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
        product = stock.mm(a[0], b[0], out=None if out is None else out[0])
        return product[None] if out is None else out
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
    with stock.unless_refused():
        if scaling == "block":
            return _block_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, fast_accum)
        return stock.scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype, fast_accum)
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


def scaled_grouped_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor, out_dtype: torch.dtype
) -> Tensor:
    """Row scales are (M,) and (groups, N). torch has no call for block scales."""
    if scale_a.dim() == 1 and a.is_cuda and out_dtype == torch.bfloat16 and b.dtype == a.dtype == _E4M3:
        with stock.unless_refused():
            scales = scale_a.contiguous(), scale_b.contiguous()
            return stock.scaled_grouped_mm(a, b, *scales, offs, out_dtype=out_dtype).contiguous()
    indices, out = groups.indices_of(offs, len(a))[:, None], a.new_zeros(len(a), b.shape[2], dtype=out_dtype)
    scaling, scale_a = ("block", scale_a) if scale_a.dim() == 2 else ("row", scale_a[:, None])
    runs = [slice(None)] * len(b) if groups.is_capturing(a) else groups.runs(offs)
    for group, (weights, scales, rows) in enumerate(zip(b, scale_b, runs, strict=True)):
        scales = scales if scaling == "block" else scales[None]
        if len(a[rows]):
            product = scaled_mm(a[rows], weights, scale_a[rows], scales, scaling, None, out_dtype, False)
            out[rows] = product.where(indices[rows] == group, out[rows])
    return out
