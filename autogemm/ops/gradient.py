"""The gradient of a GEMM, derived from its signature."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from autogemm.epilogue import ACC, ACTIVATIONS, OPERATIONS, Apply, Const, Epilogue, Expr, Input, Scalar, call
from autogemm.ops.eligibility import is_ours
from autogemm.ops.gemms import gemm_for
from autogemm.ops.shortcut import Shortcut, as_rows
from autogemm.ops.unpacking import unpacked
from autogemm.problem.signature import Signature
from autogemm.runtime import groups, host
from autogemm.runtime.dispatch import Gemm
from autogemm.runtime.evaluate import evaluate

Product = Callable[[Gemm, Sequence[Tensor]], Tensor]  # runs a GEMM of the backward pass

_MATMUL, _LINEAR = (gemm_for(Signature(), None, weights, "libraries") for weights in (False, True))
_MOST_SHORTCUTS = 16  # more than the shapes of a model's layers
_ALONG_K = gemm_for(Signature(grouped=True, along_k=True))


def is_derivable(signature: Signature) -> bool:
    """Whether its products have a gradient here. For all others, autograd follows torch's own operations."""
    others = {"groups along K", "low rank", "norm", "parts", "int8"}
    return signature.features.isdisjoint(others) and not signature.a.scaling


@functools.cache
def for_training(signature: Signature) -> Signature | None:
    """The signature to run where a gradient is needed. With an activation, it keeps that one's argument too.

    None for an epilogue that has to run as steps of its own, since its gradient needs more than that.
    """
    outputs = signature.expression.outputs
    if not signature.epilogue:
        return signature
    activations = [node for node in outputs[0].walk() if isinstance(node, Apply) and not _is_linear(node)]
    if signature.grouped or signature.gated or len(outputs) > 1 or activations[1:]:
        return None
    if not activations:
        return signature
    if activations[0].op not in ACTIVATIONS:
        return None
    return replace(signature, epilogue=str(Epilogue((outputs[0], activations[0].args[0]))))


def _is_linear(node: Apply) -> bool:
    return node.op == "add" or (node.op == "mul" and isinstance(node.args[0], Scalar))


class Gradient(torch.autograd.Function):
    """Joins outputs that have been computed to their tensors, for a signature that `for_training` gave.

    The activation's argument is an output too, so that the backward pass can itself be differentiated.
    """

    @staticmethod
    def forward(
        ctx: Any, done: tuple[Gemm, Sequence[float], Sequence[Tensor], Product], *tensors: Tensor
    ) -> Any:
        gemm, scalars, outs, product = done
        (a, b, *rest), needs = tensors, ctx.needs_input_grad
        rest = rest and rest[len(gemm.signature.expression.inputs) :]
        ctx.save_for_backward(a if needs[2] else None, b if needs[1] else None, *rest, *outs[1:])
        ctx.call = gemm, scalars, product, a.shape[-1], b.shape, bool(b.stride(-1) == 1)
        if len(outs) > 1:
            ctx.set_materialize_grads(False)
        return outs[0] if len(outs) == 1 else tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """Autograd itself sums each gradient over the dimensions that were broadcast."""
        (gemm, scalars, product, k, b_shape, is_b_row_major), (a, b, *rest) = ctx.call, ctx.saved_tensors
        grad, key = grads[0], None
        if gemm.fallback.is_layer and grad is not None and not (is_compiling() or host.is_intercepted()):
            key = grad.shape, b_shape, a is None, b is None
            if (shortcut := _MATMUL.shortcuts.get(key)) and (both := shortcut(grad, a, b)):
                return (None, *both, grad) if gemm.signature.epilogue else (None, *both)
        signature, needs = gemm.signature, ctx.needs_input_grad[1:]
        found: list[Tensor | None] = [None] * len(needs)
        if signature.epilogue:
            leaves = _through_epilogue(signature.expression, grads, rest[-1] if grads[1:] else None, scalars)
            for node in signature.expression.inputs:
                found[2 + node.index] = leaves.get(node) if needs[2 + node.index] else None
            grad = leaves.get(ACC)
        if grad is None:
            return None, *found
        grad = grad.contiguous()
        if needs[0]:
            weights = gemm.weights
            if packed := signature.b.packing:
                b, weights = unpacked(b, rest[0], packed, k, grad.dtype), True
            if signature.grouped:
                found[0] = of_grouped_a(signature.top, grad, b if weights else b.mT, rest[-1], product)
            else:
                found[0] = product(_MATMUL if weights else _LINEAR, (grad, b))
        if needs[1]:
            # It comes out laid as B itself is.
            swaps = gemm.weights == is_b_row_major
            if signature.grouped:
                of_b = _of_grouped_b(signature, a, grad, rest[-1], b_shape[0], swaps, product)
            else:
                left, right = (as_rows(a), as_rows(grad)) if len(b_shape) == 2 else (a, grad)
                of_b = product(_MATMUL, (right.mT, left) if swaps else (left.mT, right))
            found[1] = of_b if is_b_row_major else of_b.mT
        if key and is_b_row_major and len(b_shape) == 2 and not torch.is_grad_enabled():
            _keep_shortcut(key, grad, a, b)
        return None, *found


def _keep_shortcut(key: Hashable, grad: Tensor, a: Tensor | None, b: Tensor | None) -> None:
    given = [each for each in (grad, a, b) if each is not None]
    is_plain = len(given) > 1 and is_ours(given) and not host.any_autocast()
    if is_plain and all(torch._C._has_storage(each) and each.is_contiguous() for each in given):
        if len(_MATMUL.shortcuts) > _MOST_SHORTCUTS:
            _MATMUL.shortcuts.clear()
        if (shortcut := Shortcut(_MATMUL, grad, a, b)).is_open:
            _MATMUL.shortcuts[key] = shortcut


def _through_epilogue(
    epilogue: Epilogue, grads: Sequence[Tensor | None], kept: Tensor | None, scalars: Sequence[float]
) -> dict[Expr, Tensor]:
    """The gradient of each node, from those of the outputs. `kept` is the activation's argument."""
    found = {node: grad for node, grad in zip(epilogue.outputs, grads, strict=True) if grad is not None}
    for node in reversed(list(epilogue.outputs[0].nodes)):
        if not isinstance(node, Apply) or (grad := found.get(node)) is None:
            continue
        if isinstance(factor := node.args[0], Scalar) and node.op == "mul":
            grad = grad if scalars[factor.index] == 1 else grad * scalars[factor.index]
        elif node.op != "add":
            assert kept is not None
            grad = _through_activation(node.op, grad, kept)
        for arg in node.args:
            if not isinstance(arg, Scalar | Const):
                found[arg] = found[arg] + grad if arg in found else grad
    return found


def _through_activation(activation: str, grad: Tensor, argument: Tensor) -> Tensor:
    name, operands = f"{activation}_grad", (ACC, Input("full", 0))
    # torch's fused silu_backward has no derivative of its own, which a double backward needs.
    definition = OPERATIONS[name].definition if activation == "silu" and torch.is_grad_enabled() else None
    formula = definition(*operands) if definition else call(name, *operands)
    return evaluate(Epilogue((formula,)), {ACC: grad}, [argument], ())[0]


def of_grouped_a(top: int, grad: Tensor, b: Tensor, chosen: Tensor, product: Product) -> Tensor:
    """The gradient of a grouped GEMM's rows. `b` is (groups, N, K)."""
    rows = product(gemm_for(Signature(grouped=True, top=min(top, 1))), (grad, b, chosen))
    if top:
        return rows if top == 1 else rows.reshape(-1, top, rows.shape[1]).sum(1)
    is_written = torch.arange(rows.shape[0], device=rows.device) < chosen.max()
    return rows.where(is_written[:, None], 0)


def _of_grouped_b(
    signature: Signature, a: Tensor, grad: Tensor, chosen: Tensor, count: int, swaps: bool, product: Product
) -> Tensor:
    """(groups, K, N); or if it `swaps` them, (groups, N, K)."""
    if signature.top:
        order, offs = groups.sort(chosen, count)
        a, grad = a[order // signature.top], grad[order]
    else:
        a, offs = a.contiguous(), groups.in_range(chosen, a.shape[0])
    return product(_ALONG_K, (grad.mT, a, offs) if swaps else (a.mT, grad, offs))
