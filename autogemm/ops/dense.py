"""matmul, addmm, linear and gated_linear.

Each takes its commonest form straight to `Gemm.launch`, which checks the tensors only when it has not
seen their like. Inside torch.compile they are plain torch operations, which the backend then tunes.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from autogemm.epilogue import ACTIVATIONS
from autogemm.errors import InputError
from autogemm.ops import checks
from autogemm.ops.affine import Terms, affine, epilogue_of, prepare
from autogemm.ops.routing import PLAIN, autocast, gemm, is_ours, kind_of, needs_grad
from autogemm.runtime import aten
from autogemm.runtime.dispatch import Gemm
from autogemm.runtime.host import any_autocast
from autogemm.runtime.recipe import Recipe

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_REAL = (int, float)
_MATMUL = gemm(Recipe(), checks.matmul)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As torch.matmul. int8 operands give the exact product in int32."""
    if is_compiling():
        return _torch_matmul(a, b, out)
    if out is None and any_autocast():
        a, b = autocast((a, b))
    ours = is_ours((a, b))
    if ours and out is None and a.dim() > 1 and b.dim() > 1 and not needs_grad((a, b)):
        if outs := _MATMUL.launch((a, b)):
            return outs[0]
        if a.dtype != torch.int8:
            return torch.matmul(a, b)
    checks.matmul(a, b)
    if out is not None:
        _fit(out, torch.int32 if a.dtype == torch.int8 else a.dtype, a, b)
    if not ours or a.dtype not in (*_FLOATS, torch.int8):
        return _torch_matmul(a, b, out)
    if a.dim() > 1 and b.dim() > 1:
        return affine(a, b) if out is None else _into(out, a, b, None, Terms())
    matrices = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    product = affine(*matrices).view(checks.product_shape(a, b))
    return product if out is None else out.copy_(product)


def addmm(
    c: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1, beta: float = 1, out: Tensor | None = None
) -> Tensor:
    """`beta * c + alpha * a @ b`, as torch.addmm; or as torch.baddbmm, for 3-D a and b."""
    if not is_compiling():
        if out is None and any_autocast():
            c, a, b = autocast((c, a, b))
        are_real = isinstance(alpha, _REAL) and isinstance(beta, _REAL)
        ours = is_ours((a, b, c)) and a.dtype in _FLOATS and are_real and alpha != 0
        if ours and out is None and beta and not needs_grad((a, b, c)):
            scalars = () if alpha == beta == 1 else (alpha, beta)
            if outs := _addmm(kind_of(c), bool(scalars)).launch((a, b, c), scalars):
                return outs[0]
        else:
            checks.addmm(a, b, c)
            checks.scalars(alpha=alpha, beta=beta)
            if out is not None:
                _fit(out, a.dtype, a, b, c)
            if ours:
                terms = Terms(alpha, beta)
                return affine(a, b, c, None, terms) if out is None else _into(out, a, b, c, terms)
    return (torch.addmm if a.dim() == 2 else torch.baddbmm)(c, a, b, alpha=alpha, beta=beta, out=out)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`, in one kernel.

    activation: "relu", "gelu", "gelu_tanh", "silu" or None.
    """
    if activation is not None:
        _check_activation(activation)
    if not is_compiling():
        tensors: tuple[Tensor, ...] = (x, weight) if bias is None else (x, weight, bias)
        if any_autocast():
            tensors = tuple(autocast(tensors))
            x, weight, bias = tensors[0], tensors[1], None if bias is None else tensors[2]
        if residual is not None:
            if not _is_fusable(residual, x, weight):
                return _add_residual(linear(x, weight, bias, activation=activation), residual)
            tensors = (*tensors, residual)
        if not is_ours(tensors) or weight.dim() != 2 or x.dtype not in _FLOATS:
            checks.linear(*tensors)
        elif needs_grad(tensors) or x.dim() < 2 or (bias is not None and bias.dim() != 1):
            checks.linear(*tensors)
            y = affine(x if x.dim() > 1 else x[None], weight.mT, bias, residual, Terms(activation=activation))
            return y if x.dim() > 1 else y[0]
        elif outs := _linear(bias is not None, activation, residual is not None).launch(tensors):
            return outs[0]
    y = F.linear(x, weight, bias)
    y = _ACTIVATIONS[activation](y) if activation else y
    return y if residual is None else y + residual


def gated_linear(x: Tensor, gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    """`activation(x @ gate.T) * (x @ up.T)`, in one kernel. The weights may be the halves of a merged one."""
    _check_activation(activation)
    if not is_compiling():
        if any_autocast():
            x, gate, up = autocast((x, gate, up))
        tensors = (x, gate, up)
        if not is_ours(tensors) or needs_grad(tensors):
            # The backward pass needs both products, so there is nothing to save by fusing them.
            checks.gated_linear(x, gate, up)
            return linear(x, gate, activation=activation) * linear(x, up)
        if outs := _gated_linear(activation).launch(tensors):
            return outs[0]
    return _ACTIVATIONS[activation](F.linear(x, gate)) * F.linear(x, up)


def _torch_matmul(a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    if a.dtype != torch.int8:
        return torch.matmul(a, b, out=out)
    return aten.traceable_int_matmul(a, b) if out is None else out.copy_(aten.traceable_int_matmul(a, b))


@functools.cache
def _addmm(c_kind: str, is_scaled: bool) -> Gemm:
    return gemm(Recipe(epilogue=epilogue_of(c_kind, is_scaled, None, None, False)), checks.addmm)


@functools.cache
def _linear(has_bias: bool, activation: str | None, has_residual: bool) -> Gemm:
    bias, residual = "row" if has_bias else None, "full" if has_residual else None
    fused = epilogue_of(bias, False, activation, residual, False)
    return gemm(Recipe(epilogue=fused, weights=True), checks.linear)


@functools.cache
def _gated_linear(activation: str) -> Gemm:
    recipe = Recipe("gated_linear", f"{activation}(acc) * up", b_count=2, weights=True)
    return gemm(recipe, checks.gated_linear)


def _check_activation(activation: object) -> None:
    if activation not in ACTIVATIONS:
        raise InputError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")


def _is_fusable(residual: Tensor, x: Tensor, weight: Tensor) -> bool:
    """One of another dtype or shape would promote or broadcast the output."""
    return (
        type(x) in PLAIN
        and type(weight) in PLAIN
        and type(residual) in PLAIN
        and not (x.is_nested or residual.is_nested)
        and residual.dtype is x.dtype
        and residual.shape == (*x.shape[:-1], *weight.shape[:-1])
    )


def _add_residual(y: Tensor, residual: Tensor) -> Tensor:
    checks.tensors(x=y, residual=residual)
    try:
        torch.broadcast_shapes(y.shape, residual.shape)
    except RuntimeError:
        checks.addend("residual", residual, y.shape)
    return y + residual


def _fit(out: Tensor, dtype: torch.dtype, a: Tensor, b: Tensor, *addends: Tensor) -> None:
    """Checks `out`. An empty one is resized, as in torch."""
    checks.tensors(a=a, out=out)
    shape = checks.product_shape(a, b)
    if out.dtype != dtype:
        raise InputError(f"out is {out.dtype}, but the product is {dtype}")
    if needs_grad((out, a, b, *addends)):
        raise InputError("out= does not work with autograd; leave it out, or use torch.no_grad()")
    if out.shape != shape:
        if out.numel():
            raise InputError(f"out is {checks.shape_of(out)}, but the product is {'×'.join(map(str, shape))}")
        out.resize_(shape)
    if out.numel() and any(size > 1 and not step for size, step in zip(shape, out.stride(), strict=True)):
        raise InputError("out is a broadcast view, whose elements share memory; pass a tensor of its own")


def _into(out: Tensor, a: Tensor, b: Tensor, c: Tensor | None, terms: Terms) -> Tensor:
    kernel, inputs, scalars = prepare(c, None, terms)
    tensors = (a, b, *inputs)
    is_apart = is_ours((out,)) and all(
        x.untyped_storage().data_ptr() != out.untyped_storage().data_ptr() for x in tensors
    )
    if not is_apart:  # a kernel would read what it has already overwritten
        return out.copy_(kernel.run(tensors, scalars)[0])
    kernel.run(tensors, scalars, (out,))
    torch.autograd.graph.increment_version(out)
    return out
