"""matmul, addmm, linear and gated_linear.

Each hands a call that is not ours to torch's operations. The functions that end in `_by` are the rest, which
`torch.ops.autogemm` calls too. A Gemm checks the tensors only when it has not seen their layout.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from autogemm.ops import checks, composite
from autogemm.ops.eligibility import PLAIN, autocast, defer, hand_over, is_ours, is_proxy
from autogemm.ops.gemms import gemm_for
from autogemm.ops.operator import call_eagerly, known_linear
from autogemm.ops.quantized import Encoded, PackedTensor, QuantizedWeight, Weight, as_tensor, eight_bit
from autogemm.problem.formats import Packing
from autogemm.problem.layout import addend_kind, epilogue_of
from autogemm.problem.signature import Operand, Signature
from autogemm.runtime.dispatch import Gemm
from autogemm.runtime.evaluate import FUNCTIONS
from autogemm.runtime.host import any_autocast

Call = Callable[[Gemm, Sequence[Tensor], Sequence[float]], Tensor]  # `operator.call`, or `call_eagerly`

_REAL = (int, float)
_PACKED = (QuantizedWeight, PackedTensor)
_MATMUL = gemm_for(Signature(), checks.matmul)


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As torch.matmul. int8 operands give the exact product in int32."""
    if not (is_ours((a, b) if out is None else (a, b, out)) and a.dtype in checks.MULTIPLIED):
        return defer(matmul, composite.matmul, a, b, out=out)
    if out is None:
        return matmul_by(call_eagerly, a, b)
    checks.matmul(a, b)
    _fit(out, torch.int32 if a.dtype == torch.int8 else a.dtype, a, b)
    if a.dim() > 1 and b.dim() > 1:
        return _into(out, _MATMUL, (a, b), ())
    with torch._C._DisableAutocast():
        return out.copy_(matmul_by(call_eagerly, a, b))


def matmul_by(call: Call, a: Tensor, b: Tensor) -> Tensor:
    if any_autocast():
        a, b = autocast((a, b))
    if a.dim() > 1 and b.dim() > 1:
        return call(_MATMUL, (a, b), ())
    checks.matmul(a, b)
    matrices = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    return call(_MATMUL, matrices, ()).view(checks.product_shape(a, b))


def addmm(
    c: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1, beta: float = 1, out: Tensor | None = None
) -> Tensor:
    """`beta * c + alpha * a @ b`, as torch.addmm; or as torch.baddbmm, for 3-D a and b."""
    are_real = isinstance(alpha, _REAL) and isinstance(beta, _REAL) and alpha != 0
    if not (is_ours((a, b, c) if out is None else (a, b, c, out)) and are_real and a.dtype in checks.FLOATS):
        return defer(addmm, composite.addmm, c, a, b, alpha=alpha, beta=beta, out=out)
    if out is None:
        c, a, b = autocast((c, a, b)) if any_autocast() else (c, a, b)
        return addmm_by(call_eagerly, c, a, b, alpha, beta)
    checks.addmm(a, b, c)
    _fit(out, a.dtype, a, b, c)
    return addmm_by(functools.partial(_into, out), c, a, b, alpha, beta)


def addmm_by(call: Call, c: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
    """As in BLAS, a beta of 0 hides a NaN in c."""
    if not beta:
        checks.addmm(a, b, c)
        return call(_addmm(None, alpha != 1), (a, b), () if alpha == 1 else (alpha,))
    scalars = () if alpha == beta == 1 else (alpha, beta)
    return call(_addmm(addend_kind(c.shape, c.stride()), bool(scalars)), (a, b, c), scalars)


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`, in one kernel.

    activation: "relu", "gelu", "gelu_tanh", "silu" or None.
    """
    if activation is None and residual is None:
        y = known_linear(BARE, (x, weight)) if bias is None else known_linear(BIASED, (x, weight, bias))
        if y is not None:
            return y
    others: tuple[Tensor, ...] = (x,) if bias is None else (x, bias)
    others = others if residual is None else (*others, residual)
    if type(weight) not in PLAIN and isinstance(weight, _PACKED):
        if is_proxy(x):
            return hand_over(linear, x, weight, bias, activation=activation, residual=residual)
        weight = as_tensor(x, "weight", weight)
        if is_ours(others) and (y := packed_linear(x, weight, bias, activation, residual)) is not None:
            return y
        x = x.contiguous()  # or torch would multiply by a batch of copies of the weight
    elif is_ours((*others, weight)) and weight.dim() == 2 and x.dtype in checks.FLOATS:  # type: ignore[arg-type, operator]
        return linear_by(call_eagerly, x, weight, bias, activation, residual)  # type: ignore[arg-type]
    return defer(linear, composite.linear, x, weight, bias, activation=activation, residual=residual)


def linear_by(
    call: Call,
    x: Tensor,
    weight: Tensor | Encoded,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    if any_autocast():
        x, weight, bias = autocast((x, weight, bias))
    if activation is not None:
        checks.activation(activation)
    is_odd = x.dim() < 2 or (bias is not None and bias.dim() != 1)
    if is_odd or (residual is not None and not _is_fusable(residual, x, weight)):
        return _linear_in_steps(call, x, weight, bias, activation, residual)
    addends: tuple[Tensor, ...] = () if bias is None else (bias,)
    addends = addends if residual is None else (*addends, residual)
    if isinstance(weight, Encoded):
        if weight.packing.activations:
            if bias is not None:
                checks.linear(x, _like(x, weight.words, weight.rows), bias)
            epilogue = _epilogue(bias is not None, activation, residual is not None)
            return eight_bit.product(x, (weight,), addends, epilogue)
        gemm = linear_gemm(bias is not None, activation, residual is not None, weight.packing)
        return call(gemm, (weight.gathered(x), weight.words, *addends, weight.row_scales), ())
    return call(
        linear_gemm(bias is not None, activation, residual is not None, None), (x, weight, *addends), ()
    )


def packed_linear(
    x: Tensor,
    weight: PackedTensor,
    bias: Tensor | None,
    activation: str | None = None,
    residual: Tensor | None = None,
    is_transposed: bool = False,
) -> Tensor | None:
    """`linear` for tensors that are ours, and a weight that may be (K, N). None if no kernel takes it."""
    if any_autocast():
        x, weight, bias = autocast((x, weight, bias))
    encoded = weight.for_kernels(x, is_transposed)
    if encoded is None or encoded.words.dim() != 2:
        return None
    return linear_by(call_eagerly, x, encoded, bias, activation, residual)


def gated_linear(x: Tensor, gate: Weight, up: Weight, *, activation: str = "silu") -> Tensor:
    """`activation(x @ gate.T) * (x @ up.T)`, in one kernel. The weights may be the halves of a merged one."""
    if type(gate) in PLAIN or not isinstance(gate, _PACKED):
        if isinstance(up, _PACKED):
            checks.both_quantized()
        if is_ours((x, gate, up)) and x.dtype in checks.FLOATS:  # type: ignore[arg-type]
            return gated_linear_by(call_eagerly, x, gate, up, activation)  # type: ignore[arg-type]
        return defer(gated_linear, composite.gated_linear, x, gate, up, activation=activation)
    if is_proxy(x):
        return hand_over(gated_linear, x, gate, up, activation=activation)
    if not isinstance(up, _PACKED):
        checks.both_quantized()
    gate, up = as_tensor(x, "gate", gate), as_tensor(x, "up", up)
    if is_ours((x,)):
        x, gate, up = autocast((x, gate, up)) if any_autocast() else (x, gate, up)
        first, second = gate.for_kernels(x), up.for_kernels(x)
        if first and second and first.can_pair(second) and x.dim() > 1:
            if first.packing.activations:
                checks.activation(activation)
                return eight_bit.product(x, (first, second), (), f"{activation}(acc) * up")
            tensors = x, first.words, second.words, first.row_scales, second.row_scales
            return call_eagerly(_gated_linear(activation, first.packing), tensors)
    return defer(gated_linear, composite.gated_linear, x.contiguous(), gate, up, activation=activation)


def gated_linear_by(call: Call, x: Tensor, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if any_autocast():
        x, gate, up = autocast((x, gate, up))
    if x.dim() > 1:
        return call(_gated_linear(activation, None), (x, gate, up), ())
    checks.gated_linear(x, gate, up)
    return gated_linear_by(call, x[None], gate, up, activation)[0]


@functools.cache
def _addmm(c_kind: str | None, is_scaled: bool) -> Gemm:
    return gemm_for(Signature(epilogue=epilogue_of(c_kind, is_scaled)), checks.addmm if c_kind else None)


@functools.cache
def _epilogue(has_bias: bool, activation: str | None, has_residual: bool) -> str:
    return epilogue_of("row" if has_bias else None, False, activation, has_residual)


@functools.cache
def linear_gemm(has_bias: bool, activation: str | None, has_residual: bool, packing: Packing | None) -> Gemm:
    def check(x: Tensor, weight: Tensor, *rest: Tensor) -> None:
        checks.linear(x, _like(x, weight, rest[-1].shape) if packing else weight, *rest[:has_bias])

    epilogue = _epilogue(has_bias, activation, has_residual)
    return gemm_for(Signature(b=Operand(order="c", packing=packing), epilogue=epilogue), check, weights=True)


BARE, BIASED = (linear_gemm(has_bias, None, False, None) for has_bias in (False, True))


def _gated_linear(activation: str, packing: Packing | None) -> Gemm:
    checks.activation(activation)
    return gated_gemm(activation, packing)


@functools.cache
def gated_gemm(activation: str, packing: Packing | None) -> Gemm:
    signature = Signature(epilogue=f"{activation}(acc) * up", b_count=2)
    if packing:
        return gemm_for(replace(signature, b=replace(signature.b, packing=packing)))
    return gemm_for(signature, checks.gated_linear, weights=True)


def _like(x: Tensor, words: Tensor, rows: Sequence[int]) -> Tensor:
    """Stands for a packed weight in a check. `for_kernels` has seen to its K and its dtype."""
    return words.new_empty((), dtype=x.dtype).expand(rows[0], x.shape[-1])


def _is_fusable(residual: Tensor, x: Tensor, weight: Tensor | Encoded) -> bool:
    """Whether a residual is just like the output. Any other would promote or broadcast it."""
    n = (weight.rows if isinstance(weight, Encoded) else weight.shape)[0]
    return residual.dtype is x.dtype and residual.device == x.device and residual.shape == (*x.shape[:-1], n)


def _linear_in_steps(
    call: Call,
    x: Tensor,
    weight: Tensor | Encoded,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    """For a vector x, a bias that is no vector, or a residual that is unlike the output."""
    checks.linear(x, _like(x, weight.words, weight.rows) if isinstance(weight, Encoded) else weight, bias)
    if bias is not None and bias.dim() != 1:
        y = linear_by(call, x, weight, None, None, None) + bias
        y = FUNCTIONS[activation](y) if activation else y
    elif x.dim() == 1:
        y = linear_by(call, x[None], weight, bias, activation, None)[0]
    else:
        y = linear_by(call, x, weight, bias, activation, None)
    return y if residual is None else composite.add_residual(y, residual)


def _fit(out: Tensor, dtype: torch.dtype, a: Tensor, b: Tensor, *addends: Tensor) -> None:
    checks.out(out, dtype, a, b, *addends)
    if out.shape != (shape := checks.product_shape(a, b)):
        out.resize_(shape)


def _into(out: Tensor, gemm: Gemm, tensors: Sequence[Tensor], scalars: Sequence[float]) -> Tensor:
    if any(x.untyped_storage().data_ptr() == out.untyped_storage().data_ptr() for x in tensors):
        # A kernel would read what it has already overwritten.
        return out.copy_(gemm.run(tensors, scalars)[0])
    gemm.run(tensors, scalars, (out,))
    torch.autograd.graph.increment_version(out)
    return out
