"""The short cases of fallback.py, written to their outputs as directly as Inductor's own code would."""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from autogemm.epilogue import ACC, Apply, Expr, Input
from autogemm.problem.signature import Signature
from autogemm.runtime import stock
from autogemm.runtime.evaluate import WRITING

# Takes the tensors and the outputs, and tells whether it could write them.
Writer = Callable[[Sequence[Tensor], Sequence[Tensor]], bool]

_OF_LAYERS = "", "acc + row0"


def writer(signature: Signature, added: tuple[Expr, Input] | None) -> Writer | None:
    """For torch's GEMMs and at most one step after them, which is all that most compiled calls are.

    `added` is any sum that torch's GEMM makes itself, with its addend.
    """
    if "parts" in signature.features:
        is_plain = len(signature.arguments) == 1 + signature.b_count + len(signature.expression.inputs)
        is_short = is_plain and signature.epilogue in _OF_LAYERS
        return functools.partial(side_by_side, signature.b_count) if is_short else None
    epilogue, product = signature.expression, added[0] if added else ACC
    first, *second = epilogue.outputs
    step = WRITING.get(first.op) if isinstance(first, Apply) and first != product else None
    nodes = first.args if isinstance(first, Apply) and step else (first,)
    inputs = [node for node in nodes[1:] if isinstance(node, Input) and node.kind == "full"]
    is_short = [*nodes] == [product, *inputs] and second in ([], [product] * bool(step))
    is_bare = signature.b_count == 1 and len(signature.arguments) == 2 + len(epilogue.inputs)
    if not (is_short and is_bare) or epilogue.scalar_count or any(x.dtype for x in epilogue.inputs[:-1]):
        return None

    def write(tensors: Sequence[Tensor], outs: Sequence[Tensor]) -> bool:
        a, b, out = tensors[0], tensors[1], outs[-1]
        if not (
            len(outs) > len(second) and a.dim() == b.dim() == 2 and a.dtype is out.dtype is tensors[-1].dtype
        ):
            return False
        stock.addmm(tensors[2 + added[1].index], a, b, out=out) if added else stock.mm(a, b, out=out)
        if step:
            step(out, *[tensors[2 + node.index] for node in inputs], out=outs[0])
        return True

    return write


def side_by_side(count: int, tensors: Sequence[Tensor], outs: Sequence[Tensor]) -> bool:
    """Each of `count` products goes to its own columns of the output, and then any bias is added."""
    a, bs, biases, out = tensors[0], tensors[1 : 1 + count], tensors[1 + count :], outs[0]
    if not (a.dim() == out.dim() == bs[0].dim() == 2 and a.dtype is out.dtype and out.is_contiguous()):
        return False
    for b, columns in zip(bs, out.split_with_sizes([b.shape[1] for b in bs], 1), strict=True):
        stock.mm(a, b, out=columns)
    for bias in biases:
        out.add_(bias)
    return True
