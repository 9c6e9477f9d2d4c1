"""The kernels of `torch.ops.autogemm`, for each of the dispatcher's keys."""

from typing import Any

import torch
from torch import Tensor

from autogemm import ops
from autogemm.ops import checks, products
from autogemm.ops.routing import needs_grad
from autogemm.runtime.operands import new_outputs


def run(name: str, *args: Any, **kwargs: Any) -> Tensor:
    if name == "gemm":
        return products.from_text(args[1]).run(args[0])[0]
    return _function(name, *args, **kwargs).contiguous()


def fake(name: str, *args: Any, **kwargs: Any) -> Tensor:
    first, second = args[:2]
    if name == "gemm":
        return new_outputs(products.from_text(second).signature, first)[0]
    if name == "experts":
        return first.new_empty(first.shape)  # type: ignore[no-any-return]
    if name in ("scaled_mm", "grouped_mm", "scaled_grouped_mm"):
        dtype = first.dtype if name == "grouped_mm" else kwargs.get("out_dtype") or torch.bfloat16
        return first.new_empty(first.shape[0], second.shape[-1], dtype=dtype)  # type: ignore[no-any-return]
    if name == "matmul":
        dtype = torch.int32 if first.dtype == torch.int8 else first.dtype
        return first.new_empty(checks.product_shape(first, second), dtype=dtype)  # type: ignore[no-any-return]
    return _function(name, *args, **kwargs).contiguous()


def autograd(name: str, *args: Any, **kwargs: Any) -> Tensor:
    """With gradients, an operator is its function, whose own steps autograd records."""
    if name != "gemm" and needs_grad([x for x in args if isinstance(x, Tensor)]):
        return _function(name, *args, **kwargs)
    with torch._C._AutoDispatchBelowAutograd():
        result: Tensor = getattr(torch.ops.autogemm, name).default(*args, **kwargs)
    return result


def _function(name: str, *args: Any, **kwargs: Any) -> Tensor:
    """A schema has no tensor that is only a keyword, as the functions do."""
    names = [argument.name for argument in getattr(torch.ops.autogemm, name).default._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    result: Tensor = getattr(ops, name)(**{key: value for key, value in given.items() if value is not None})
    return result
