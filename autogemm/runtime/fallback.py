"""A GEMM in torch's own operations. It is the rival in every race, and what runs where no kernel does."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from autogemm.epilogue import ACC, ACTIVATIONS, UP, Apply, Const, Epilogue, Expr, Input, Scalar
from autogemm.problem.signature import GROUPS, Signature
from autogemm.runtime import eight_bit, groups, host, in_place, microscaled, packing, stock
from autogemm.runtime.evaluate import FUNCTIONS, WRITING, evaluate, formed
from autogemm.runtime.operands import Operands, new_outputs, out_dtype

_UNPACKED_AT_ONCE = 1 << 28  # weights of experts
_WIDENED_AT_ONCE = 1 << 24  # elements of the output. Each step of its epilogue keeps as many in fp32.
_CANNOT_OVERFLOW = {"add", *ACTIVATIONS, *(f"{name}_grad" for name in ACTIVATIONS)}

Named = Mapping[str, Tensor]  # by slot


class Fallback:
    """Computes one signature, on tensors as runtime/operands.py describes. autograd can follow it.

    `weights` says that each plain B comes as (N, K).
    """

    def __init__(self, signature: Signature, weights: bool = False) -> None:
        self._signature, self._weights, epilogue = signature, weights, signature.expression
        self._names = [slot.name for slot in signature.arguments]
        self._inputs = signature.having("input")
        self._widens = "e4m3 output" in signature.features or not _is_safe_in_16_bits(epilogue)
        self._widens_rows = self._widens and not (
            signature.grouped or signature.scaling or signature.a.scaling
        )
        self._gate = _lone_activation(epilogue) if signature.gated else None
        self._is_packed_by_8_bits = "packed weights by 8 bits" in signature.features
        is_single = signature.b_count == 1 and not (signature.grouped or self._is_packed_by_8_bits)
        self._added = _added_by_gemm(epilogue) if is_single else None
        self._out_dtype = functools.cache(functools.partial(out_dtype, signature))
        self.in_place = None if weights or self._widens else in_place.writer(signature, self._added)
        self.is_layer = weights and signature in (Signature(), Signature(epilogue="acc + row0"))
        self.as_a_model = stock.linear if self.is_layer else _as_a_model(signature, weights)

    def __call__(
        self, tensors: Sequence[Tensor], scalars: Sequence[float] = (), outs: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """The outputs. Each is the one of `outs` where torch can write there, and else a new tensor."""
        a = tensors[0]
        if host.any_autocast():
            with torch._C._DisableAutocast():
                return self(tensors, scalars, outs)
        if (
            self.as_a_model
            and not outs
            and a.dtype is not torch.int8
            and (tensors[1].dim() == 2 or not self._weights)
        ):
            is_mm = not self._weights and a.dim() == tensors[1].dim() == 2  # as matmul finds, more slowly
            return ((stock.mm if is_mm else self.as_a_model)(*tensors),)
        if outs and self.in_place and self.in_place(tensors, outs):
            return outs
        given, dtype = dict(zip(self._names, tensors, strict=True)), self._out_dtype(a.dtype)
        if outs and self._widens_rows and a.dim() == outs[0].dim() == 2 and len(a) > _rows_at_once(outs[0]):
            return self._by_rows(given, scalars, outs)
        out = outs[0] if outs else None
        if self._is_packed_by_8_bits:  # fp32 holds both operands exactly
            sums = self._products(given | {"a": a.float()}, scalars, torch.float32, None)
            return self.finish({node: x * given["scale_a"] for node, x in sums.items()}, given, scalars)
        known = self._products(given, scalars, _widened(dtype) if self._widens else dtype, out)
        if self._gate and out is not None and known[ACC] is out:
            known = {self._gate: WRITING[self._gate.op](out, out=out), UP: known[UP]}
        return self.finish(known, given, scalars, out)

    def oriented(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The arguments, with each B as (K, N)."""
        slots = self._signature.arguments
        return [
            x.mT if self._weights and slot.role == "b" else x for slot, x in zip(slots, tensors, strict=True)
        ]

    def _by_rows(self, given: Named, scalars: Sequence[float], outs: Sequence[Tensor]) -> Sequence[Tensor]:
        """A few rows at a time. A graph that had room for the code that was fused must have room for this."""
        rows, step = len(outs[0]), _rows_at_once(outs[0])
        cut = {"a", "factor0", *(x.name for x in self._inputs if given[x.name].shape[-2:-1] == (rows,))}
        bs, dtype = self._matrices(given), _widened(self._out_dtype(given["a"].dtype))
        forms = self._signature.expression.forms
        if forms[len(outs) :]:
            outs = [*outs, *new_outputs(self._signature, self.oriented(list(given.values())), len(outs))]
        for start in range(0, rows, step):
            some = ..., slice(start, start + step), slice(None)
            part = {name: x[some] if name in cut else x for name, x in given.items()}
            values = self.finish(self._products(part, scalars, dtype, None, bs), part, scalars)
            for form, out, value in zip(forms, outs, values, strict=True):
                if form == "col_sum":
                    out.add_(value) if start else out.copy_(value)
                else:
                    out[some].copy_(value)
        return outs

    def finish(
        self, known: Mapping[Expr, Tensor], given: Named, scalars: Sequence[float], out: Tensor | None = None
    ) -> list[Tensor]:
        """Applies the epilogue to the products, which are `known`."""
        signature, dtype = self._signature, self._out_dtype(given["a"].dtype)
        inputs = [given[slot.name] for slot in self._inputs]
        for index, slot in enumerate(self._inputs):
            if GROUPS in slot.axes and inputs[index].dim() == 2:
                vectors = inputs[index].expand(len(given["b0"]), -1)
                inputs[index] = groups.for_each_row(vectors, _group_of_each_row(given))
        if self._widens or (signature.epilogue and given["a"].dtype is torch.int8):
            known = {node: x.to(_widened(dtype)) for node, x in known.items()}
            inputs = [x.to(_widened(dtype)) for x in inputs]
        values = evaluate(signature.expression, known, inputs, scalars, out)
        if signature.top and (signature.epilogue or self._is_packed_by_8_bits):
            is_routed = groups.is_routed(given["indices"], given["b0"].shape[0])
            values = tuple(value.where(is_routed, 0) for value in values)
        return [
            formed(form, value) if form else value if value.dtype is dtype else value.to(dtype)
            for form, value in zip(signature.expression.forms, values, strict=True)
        ]

    def _products(
        self,
        given: Named,
        scalars: Sequence[float],
        dtype: torch.dtype,
        out: Tensor | None,
        bs: Sequence[Tensor] = (),
    ) -> dict[Expr, Tensor]:
        """acc and any up; or, where torch's GEMM can add a tensor itself, that sum. `bs` are `_matrices`."""
        signature, outputs = self._signature, self._signature.expression.outputs
        if signature.grouped:
            products = (self._grouped(given, name, dtype) for name in ("b0", "b1")[: signature.b_count])
            return dict(zip((ACC, UP), products, strict=False))
        a = normalized(signature, given["a"], [given[slot.name] for slot in signature.having("norm")])
        bs, added = bs or self._matrices(given), self._added
        c = given[f"input{added[1].index}"] if added else None
        if added and c is not None and c.dtype is dtype:
            node, is_scaled = added[0], added[0] != ACC + added[1]
            if (
                not signature.scaling
                and a.dtype is dtype
                and (bs[0].dim() == 2 or a.dim() == bs[0].dim() == 3)
            ):
                alpha, beta = scalars[:2] if is_scaled else (1, 1)
                total = _addmm(c, a, bs[0], alpha, beta, out if outputs == (node,) else None)
                return {node: _with_factors(total, given, alpha)}
            if signature.scaling and added[1].kind == "row" and not is_scaled and dtype.itemsize == 2:
                into = out if outputs == (node,) else None
                return {node: self._scaled(given, "b0", c.flatten(), dtype, into)}
        if signature.scaling:
            names, into = ("b0", "b1")[: signature.b_count], out if outputs == (ACC,) else None
            products = (self._scaled(given, name, None, dtype, into) for name in names)
            return dict(zip((ACC, UP), products, strict=False))
        if len(bs) == 1:
            return {ACC: _with_factors(_matmul(a, bs[0], dtype, out if outputs == (ACC,) else None), given)}
        # A product can lie in the output until the last step.
        spare = out if out is not None and len(outputs) == 1 and out.is_contiguous() else None
        if signature.gated:
            return {ACC: _matmul(a, bs[0], dtype, spare), UP: _matmul(a, bs[1], dtype)}
        if spare is not None and a.dtype is dtype and in_place.side_by_side(len(bs), [a, *bs], [spare]):
            return {ACC: spare}
        return {ACC: torch.cat([_matmul(a, b, dtype) for b in bs], dim=-1)}

    def _matrices(self, given: Named) -> list[Tensor]:
        """Each B as plain (K, N) values. Packed parts share their rows' scales, and so become one."""
        signature, a = self._signature, given["a"]
        bs = [given[slot.name] for slot in signature.having("b")]
        if not (packed := signature.b.packing):
            return [b.mT for b in bs] if self._weights else bs
        bs = [torch.cat(bs)] if "parts" in signature.features else bs
        scales = (given[f"scale{index}"] for index in range(len(bs)))
        return [
            packing.dequantize(b, of_rows, packed, a.shape[-1], a.dtype).mT
            for b, of_rows in zip(bs, scales, strict=True)
        ]

    def _scales(self, given: Named, name: str) -> list[Tensor]:
        return [given[slot.name] for x in ("a", name) if (slot := self._signature.scale_of(x))]

    def _scaled(
        self, given: Named, name: str, bias: Tensor | None, dtype: torch.dtype, out: Tensor | None
    ) -> Tensor:
        signature, (scale_a, scale_b) = self._signature, self._scales(given, name)
        if signature.microscaling:
            scales = [given[slot.name] for slot in signature.having("scale")]
            return microscaled.scaled_mm(given["a"], given[name], scales, str(signature.scaling), bias, dtype)
        operands = given["a"], given[name], scale_a, scale_b
        return eight_bit.scaled_mm(*operands, signature.scaling, bias, dtype, signature.fast_accum, out)

    def _grouped(self, given: Named, name: str, dtype: torch.dtype) -> Tensor:
        signature, a, b, scales = self._signature, given["a"], given[name], self._scales(given, name)
        if signature.along_k:
            return groups.grouped_along_k(a, b, given["offsets"])

        def multiply(rows: Tensor, offs: Tensor, order: Tensor | slice = slice(None)) -> Tensor:
            if signature.scaling:
                scale_a, scale_b = scales[0][order], scales[1]
                return eight_bit.scaled_grouped_mm(rows, b, scale_a, scale_b, offs, signature.scaling, dtype)
            if not (packed := signature.b.packing):
                grouped_mm = eight_bit.int_grouped_mm if a.dtype is torch.int8 else groups.grouped_mm
                return grouped_mm(rows, b, offs)
            (count, n), k = scales[-1].shape, rows.shape[1]
            total, step = rows.new_zeros(len(rows), n), max(1, _UNPACKED_AT_ONCE // (n * k))
            indices = groups.indices_of(offs, len(rows))
            for first in range(0, count, step):
                some = slice(first, first + step)
                plain = packing.dequantize(b[some], scales[-1][some], packed, k, rows.dtype)
                total = total + groups.routed_mm(rows, plain.mT, indices - first, 1)
            return total

        if not signature.top:
            return multiply(a, given["offsets"])
        return groups.routed(multiply, a, given["indices"], len(b), signature.top)


@functools.cache
def _for(signature: Signature) -> Fallback:
    return Fallback(signature)


def run(operands: Operands) -> list[Tensor]:
    """The outputs for a kernel's operands, in their shape. They are theirs where torch writes in place."""
    like = operands["out0"]
    out = like[0] if len(like) == 1 and not operands.signature.along_k else like
    values = _for(operands.signature)(operands.arguments, operands.scalars, [out])
    return [value.reshape(own.shape) for value, own in zip(values, operands.having("out"), strict=True)]


def normalized(signature: Signature, a: Tensor, vectors: Sequence[Tensor]) -> Tensor:
    """A after the signature's norm, if it has one, in the dtype of `a`."""
    if not signature.norm:
        return a
    function = torch.nn.functional.rms_norm if signature.norm == "rms" else torch.nn.functional.layer_norm
    flat = (vector.flatten().to(a.dtype) for vector in vectors)
    return function(a, a.shape[-1:], *flat, eps=signature.norm_eps)  # type: ignore[misc, arg-type]


def _as_a_model(signature: Signature, weights: bool) -> Callable[..., Tensor] | None:
    """A bare or a gated product of floats just as a model would write it, which costs the host least."""
    if signature == Signature():
        return stock.matmul
    for name in ACTIVATIONS if weights else ():
        if signature == Signature(epilogue=f"{name}(acc) * up", b_count=2):
            activation = FUNCTIONS[name]
            return lambda x, gate, up: activation(stock.linear(x, gate)) * stock.linear(x, up)
    return None


def _is_safe_in_16_bits(epilogue: Epilogue) -> bool:
    """Whether it may round after each step, as eager torch does.

    A compiled chain has lost its casts, and the model may have widened a value so that it cannot overflow.
    """

    def is_safe(node: Expr) -> bool:
        if isinstance(node, Apply) and node.op == "mul":
            return node in epilogue.outputs or isinstance(node.args[0], Scalar)
        return node.op in _CANNOT_OVERFLOW if isinstance(node, Apply) else not isinstance(node, Const)

    return all(map(is_safe, epilogue.nodes))


def _rows_at_once(out: Tensor) -> int:
    """In whole tiles, which also keeps each part of an A by columns aligned."""
    rows = max(1, _WIDENED_AT_ONCE // max(1, out.shape[1]))
    return rows - rows % 128 or rows


def _lone_activation(epilogue: Epilogue) -> Apply | None:
    """The activation that holds the only use of acc, and so may overwrite it."""
    users = [node for node in epilogue.nodes if isinstance(node, Apply) and ACC in node.args]
    return users[0] if len(users) == 1 and users[0].op in ACTIVATIONS and users[0].op in WRITING else None


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.itemsize == 1 else torch.promote_types(dtype, torch.float32)


def _added_by_gemm(epilogue: Epilogue) -> tuple[Expr, Input] | None:
    """The `acc + c` or `s0 * acc + s1 * c` that holds every use of acc, and its c."""
    for c in epilogue.inputs:
        for node in (ACC + c, Scalar(0) * ACC + Scalar(1) * c):
            uses = [x for output in epilogue.outputs for x in output.walk() if x in (ACC, node)]
            if uses.count(node) == uses.count(ACC):
                return node, c
    return None


def _group_of_each_row(given: Named) -> Tensor:
    return (
        given["indices"] if "indices" in given else groups.indices_of(given["offsets"], given["a"].shape[0])
    )


def _matmul(a: Tensor, b: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """int8 gives int32, whatever the `dtype`."""
    if a.dtype is torch.int8:
        return eight_bit.int_matmul(a, b)
    if dtype is a.dtype:
        return stock.matmul(a, b, out=out if _can_take(out, a, b) else None)
    if not a.is_cuda or a.dim() != b.dim() or a.dim() > 3 or a.shape[:-2] != b.shape[:-2]:
        return stock.matmul(a.to(dtype), b.to(dtype))
    return (stock.mm if a.dim() == 2 else stock.bmm)(a, b, out_dtype=dtype)


def _addmm(c: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float, out: Tensor | None) -> Tensor:
    out = out if _can_take(out, a, b) and a.dim() == b.dim() else None
    if b.dim() == 3:
        a, b = (x.expand(max(len(a), len(b)), -1, -1) for x in (a, b))
        return stock.baddbmm(c, a, b, alpha=alpha, beta=beta, out=out)
    if a.dim() == 2:
        return stock.addmm(c, a, b, alpha=alpha, beta=beta, out=out)
    shape = (*a.shape[:-1], b.shape[1])
    c = c if c.dim() < 2 else c.expand(shape).flatten(0, -2)
    return stock.addmm(c, a.flatten(0, -2), b, alpha=alpha, beta=beta).view(shape)


def _with_factors(product: Tensor, given: Named, alpha: float = 1) -> Tensor:
    """Adds any product of low rank into it."""
    if "factor0" not in given:
        return product
    left, right = given["factor0"], given["factor1"]
    if product.dim() == left.dim() == 2 and product.dtype is left.dtype:
        return product.addmm_(left, right, alpha=alpha)
    return product.add_(_matmul(left, right, product.dtype), alpha=alpha)


def _can_take(out: Tensor | None, a: Tensor, b: Tensor) -> bool:
    """Whether torch can write the product there. Where it folds dimensions, it may reshape a strided one."""
    return out is not None and out.dtype is a.dtype and (a.dim() == b.dim() < 4 or out.is_contiguous())
