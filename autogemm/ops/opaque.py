"""The kernels of `torch.ops.autogemm`, for each of the dispatcher's keys."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autogemm import ops
from autogemm.errors import InputError
from autogemm.ops import checks, grouped, products, routing
from autogemm.runtime.operands import new_outputs

_AUTOCASTING = ("matmul", "addmm", "linear", "gated_linear", "experts")
_NEVER_CAST = ("residual", "weights")
_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(
    torch._C.DispatchKey.AutocastCUDA
)


def run(name: str, *args: Any, **kwargs: Any) -> Tensor:
    if name == "gemm":
        return products.from_text(args[1]).run(args[0])[0]
    return _function(name, *args, **kwargs).contiguous()


def fake(name: str, *args: Any, **kwargs: Any) -> Tensor:
    first: Tensor = args[0]
    second = args[1]
    if name == "gemm":
        return new_outputs(products.from_text(second).signature, args[0])[0]
    if name == "experts":
        return first.new_empty(first.shape)
    if name in ("scaled_mm", "grouped_mm", "scaled_grouped_mm"):
        if (first.dim(), second.dim()) != (2, 2 if name == "scaled_mm" else 3):
            raise InputError(
                f"the operator {name} takes no {checks.shape_of(first)} by {checks.shape_of(second)}"
            )
        dtype = first.dtype if name == "grouped_mm" else kwargs.get("out_dtype") or torch.bfloat16
        return first.new_empty(first.shape[0], second.shape[-1], dtype=dtype)
    if name == "matmul":
        checks.matmul(first, second)
        dtype = torch.int32 if first.dtype == torch.int8 else first.dtype
        return first.new_empty(checks.product_shape(first, second), dtype=dtype)
    like = _function(name, *args, **kwargs)
    return like.new_empty(like.shape)


def autocast(name: str, *args: Any, **kwargs: Any) -> Tensor:
    """Casts as the function would, but where a tracer sees it."""
    if name in _AUTOCASTING:
        cast = routing.autocast(args)
        args = tuple(
            old if key in _NEVER_CAST else new
            for key, old, new in zip(_names(name), args, cast, strict=False)
        )
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
        return _operator(name)(*args, **kwargs)


def autograd(name: str, *args: Any, **kwargs: Any) -> Tensor:
    """With gradients, an eager call is its function, whose own steps autograd records."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    if not routing.needs_grad(tensors):
        with torch._C._AutoDispatchBelowAutograd():
            return _operator(name)(*args, **kwargs)
    if routing.is_ours(tensors):
        return _function(name, *args, **kwargs).contiguous()
    result: Tensor = _Opaque.apply(name, kwargs, *args)  # type: ignore[no-untyped-call]
    return result


class _Opaque(torch.autograd.Function):
    """Stays one operator in a traced graph. Its gradient is that of the function, which is run again.

    A compiler drops whatever of that second run the gradient does not need.
    """

    @staticmethod
    def forward(ctx: Any, name: str, kwargs: dict[str, Any], *args: Any) -> Tensor:
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in args))
        ctx.call = name, [None if isinstance(x, Tensor) else x for x in args], kwargs
        return _operator(name)(*args, **kwargs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (name, others, kwargs), needs, is_recorded = (
            ctx.call,
            ctx.needs_input_grad[2:],
            torch.is_grad_enabled(),
        )
        with torch.enable_grad(), torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
            # Views, so that a tensor that is passed twice gets each gradient once.
            args = [
                other if x is None else x.view_as(x)
                for x, other in zip(ctx.saved_tensors, others, strict=True)
            ]
            wanted = [x for x, is_needed in zip(args, needs, strict=True) if is_needed]
            # Under a tracer, the function grouped_mm would read the offsets on the host.
            y = grouped.product(*args) if name == "grouped_mm" else _function(name, *args, **kwargs)
            grads = iter(torch.autograd.grad(y, wanted, grad, create_graph=is_recorded, allow_unused=True))
        return None, None, *(next(grads) if is_needed else None for is_needed in needs)


@functools.cache
def _operator(name: str) -> Callable[..., Tensor]:
    operator: Callable[..., Tensor] = getattr(torch.ops.autogemm, name).default
    return operator


@functools.cache
def _names(name: str) -> list[str]:
    return [argument.name for argument in getattr(torch.ops.autogemm, name).default._schema.arguments]


def _function(name: str, *args: Any, **kwargs: Any) -> Tensor:
    """A schema has no tensor that is only a keyword, as the functions do."""
    given = dict(zip(_names(name), args, strict=False)) | kwargs
    result: Tensor = getattr(ops, name)(**{key: value for key, value in given.items() if value is not None})
    return result
