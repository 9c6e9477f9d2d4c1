"""An epilogue, computed by torch."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autogemm.epilogue import OPERATIONS, Apply, Const, Epilogue, Expr, Input, Scalar

# Each primitive, and each other operation that torch computes in one kernel.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in ("add", "sub", "mul", "div", "maximum", "minimum")},
    **{op: getattr(torch, op) for op in ("neg", "abs", "exp", "erf", "tanh", "sigmoid")},
    "normal_cdf": torch.special.ndtr,
    "bf16": lambda x: x.bfloat16().to(x.dtype),
    "fp16": lambda x: x.half().to(x.dtype),
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu_grad": lambda g, x: torch.where(x <= 0, 0, g),
    "gelu_grad": torch.ops.aten.gelu_backward,
    "gelu_tanh_grad": functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "silu_grad": torch.ops.aten.silu_backward,
}
# The usual last steps of an epilogue, in the form that takes `out`.
WRITING: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "mul": torch.mul,
    "relu": functools.partial(torch.clamp_min, min=0),
    "silu": torch.ops.aten.silu.out,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu_grad": lambda g, x, out: torch.ops.aten.silu_backward.grad_input(g, x, grad_input=out),
    "gelu_grad": lambda g, x, out: torch.ops.aten.gelu_backward.grad_input(g, x, grad_input=out),
    "gelu_tanh_grad": lambda g, x, out: torch.ops.aten.gelu_backward.grad_input(
        g, x, approximate="tanh", grad_input=out
    ),
}
_TAKE_NUMBERS = ("add", "sub", "mul", "div")


def evaluate(
    epilogue: Epilogue,
    known: Mapping[Expr, Tensor],
    inputs: Sequence[Tensor],
    scalars: Sequence[float],
    out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """In the dtype of the `known` values, which are the accumulators, or expressions that hold them.

    The first output is written to `out`, where that spares the caller a copy.
    """
    values, last = _Values(known, inputs, scalars), epilogue.outputs[0]
    if out is not None and isinstance(last, Apply) and last.op in WRITING and last not in known:
        arguments = [values[arg] for arg in last.args]
        fit = all(isinstance(x, Tensor) and x.dtype == out.dtype for x in arguments)
        fit &= out.is_cuda or out.is_contiguous()  # oneDNN's gelu ignores the strides of its output
        needed = all if last.op.endswith("_grad") else any  # torch's gradients do not broadcast
        if fit and needed(x.shape == out.shape for x in arguments):
            values[last] = WRITING[last.op](*arguments, out=out)
    results, shape = map(values.tensor, epilogue.outputs), values.like.shape
    return tuple(x if x.shape == shape else x.expand(shape) for x in results)


class _Values(dict[Expr, Any]):
    """Computes each node once. Closures that recurse would hold every tensor until the next collection."""

    def __init__(
        self, known: Mapping[Expr, Tensor], inputs: Sequence[Tensor], scalars: Sequence[float]
    ) -> None:
        super().__init__(known)
        self.like, self._inputs, self._scalars = next(iter(known.values())), inputs, scalars

    def __missing__(self, node: Expr) -> Any:
        return self.setdefault(node, self._compute(node))

    def tensor(self, node: Expr) -> Tensor:
        return x if isinstance(x := self[node], Tensor) else self.like.new_full((), x)

    def _compute(self, node: Expr) -> Any:
        if isinstance(node, Const | Scalar):
            return node.value if isinstance(node, Const) else self._scalars[node.index]
        if isinstance(node, Input):
            return self._inputs[node.index]
        assert isinstance(node, Apply)
        if node.op in _TAKE_NUMBERS and any(isinstance(self[arg], Tensor) for arg in node.args):
            return getattr(operator, node.op.replace("div", "truediv"))(*(self[arg] for arg in node.args))
        if function := FUNCTIONS.get(node.op):
            tensors = list(map(self.tensor, node.args))
            are_unlike = node.op.endswith("_grad") and tensors[0].shape != tensors[1].shape
            return function(*torch.broadcast_tensors(*tensors) if are_unlike else tensors)
        definition = OPERATIONS[node.op].definition
        assert definition
        return self[definition(*node.args)]
