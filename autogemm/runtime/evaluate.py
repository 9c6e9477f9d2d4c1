"""An epilogue, computed by torch."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autogemm.epilogue import OPERATIONS, Apply, Const, Epilogue, Expr, Input, Scalar
from autogemm.epilogue.expression import SUMS

# Each primitive, and each other operation that torch computes in one kernel.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in ("add", "sub", "mul", "div", "maximum", "minimum")},
    **{op: getattr(torch, op) for op in ("neg", "abs", "exp", "rsqrt", "erf", "tanh", "sigmoid")},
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
# From a value for each element, with its last dimension cut into heads.
_HEADWISE: dict[str, Callable[[Tensor], Tensor]] = {
    "swap_pairs": lambda x: x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2),
    "swap_halves": lambda x: x.roll(x.shape[-1] // 2, -1),
    "head_mean": lambda x: x.mean(-1, keepdim=True).expand(x.shape),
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
    """`epilogue.values`, from those that are `known`: the accumulators, or expressions that hold them.

    They have the dtype of those. The first output is written to `out`, where that spares the caller a copy.
    """
    values, last = _Values(known, inputs, scalars, epilogue.head), epilogue.outputs[0]
    if out is not None and isinstance(last, Apply) and last.op in WRITING and last not in known:
        arguments = [values[arg] for arg in last.args]
        fit = all(isinstance(x, Tensor) and x.dtype == out.dtype for x in arguments)
        fit &= out.is_cuda or out.is_contiguous()  # oneDNN's gelu ignores the strides of its output
        needed = all if last.op.endswith("_grad") else any  # torch's gradients do not broadcast
        if fit and needed(x.shape == out.shape for x in arguments):
            values[last] = WRITING[last.op](*arguments, out=out)
    results, shape = map(values.tensor, epilogue.values), values.like.shape
    return tuple(x if x.shape == shape else x.expand(shape) for x in results)


def formed(form: str, value: Tensor) -> Tensor:
    """An output of this form, in the dtype of its value."""
    if form not in SUMS:
        return value
    return value.sum(-1, keepdim=True) if form == "row_sum" else value.reshape(-1, value.shape[-1]).sum(0)


class _Values(dict[Expr, Any]):
    """Computes each node once. Closures that recurse would hold every tensor until the next collection."""

    def __init__(
        self, known: Mapping[Expr, Tensor], inputs: Sequence[Tensor], scalars: Sequence[float], head: int
    ) -> None:
        super().__init__(known)
        self.like, self._inputs, self._scalars = next(iter(known.values())), inputs, scalars
        self._head = head

    def __missing__(self, node: Expr) -> Any:
        return self.setdefault(node, self._compute(node))

    def tensor(self, node: Expr) -> Tensor:
        return x if isinstance(x := self[node], Tensor) else self.like.new_full((), x)

    def _compute(self, node: Expr) -> Any:
        if isinstance(node, Const | Scalar):
            return node.value if isinstance(node, Const) else self._scalars[node.index]
        if isinstance(node, Input):
            x = self._inputs[node.index]
            return (
                x.expand(*x.shape[:-1], node.width).tile(self.like.shape[-1] // node.width)
                if node.width
                else x
            )
        assert isinstance(node, Apply)
        if headwise := _HEADWISE.get(node.op):
            heads = self.tensor(node.args[0]).expand(self.like.shape).unflatten(-1, (-1, self._head))
            return headwise(heads).flatten(-2)
        if node.op in _TAKE_NUMBERS and any(isinstance(self[arg], Tensor) for arg in node.args):
            return getattr(operator, node.op.replace("div", "truediv"))(*(self[arg] for arg in node.args))
        if function := FUNCTIONS.get(node.op):
            tensors = list(map(self.tensor, node.args))
            are_unlike = node.op.endswith("_grad") and tensors[0].shape != tensors[1].shape
            return function(*torch.broadcast_tensors(*tensors) if are_unlike else tensors)
        definition = OPERATIONS[node.op].definition
        assert definition
        return self[definition(*node.args)]
