"""What torch runs where generated code calls us at an M that no kernel serves."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from autogemm.epilogue import ACTIVATIONS
from autogemm.ops.affine import epilogue_of
from autogemm.problem import Problem
from autogemm.runtime import stock
from autogemm.runtime.dispatch import Gemm

# Takes a call's tensors, its scalars and its outputs.
Fallback = Callable[[Sequence[Tensor], Sequence[float], Sequence[Tensor]], object]

_ONE_ADDEND = ("acc + row0", "acc + col0", "acc + full0")

# Eager torch rounds between the steps of these too, and none has a step that could overflow by itself.
_SAFE_IN_16_BITS = {
    *itertools.starmap(
        epilogue_of,
        itertools.product(
            (None, "row", "col", "full"), (False, True), (None, *ACTIVATIONS), (None, "full"), (False, True)
        ),
    ),
    *(f"{name}(acc) * up" for name in ACTIVATIONS),
    *(f"{name}_grad(acc, full0)" for name in ACTIVATIONS),
}


def fallback(problem: Problem, gemm: Gemm) -> Fallback:
    """A plain GEMM is one call of torch's, which costs the host far less than `Gemm.run` does."""
    is_plain = problem.op == "matmul" and not (problem.parts or problem.weights or problem.norm)
    if is_plain and problem.out_dtype == problem.dtype.replace("tf32", "fp32"):
        if not problem.epilogue:
            return _product
        if problem.epilogue in _ONE_ADDEND:
            return _affine
    return gemm.run if problem.epilogue in _SAFE_IN_16_BITS else _in_fp32(gemm)


def _product(tensors: Sequence[Tensor], _: Sequence[float], outs: Sequence[Tensor]) -> None:
    a, b = tensors
    (stock.mm if a.dim() == 2 else stock.bmm)(a, b, out=outs[0])


def _affine(tensors: Sequence[Tensor], _: Sequence[float], outs: Sequence[Tensor]) -> None:
    a, b, c = tensors
    (stock.addmm if a.dim() == 2 else stock.baddbmm)(c, a, b, out=outs[0])


def _in_fp32(gemm: Gemm) -> Fallback:
    """A chain has lost its casts, and the model may have widened a value so that it cannot overflow."""
    signature = gemm.signature
    wide = Gemm(replace(signature, out=replace(signature.out, dtype="fp32")), tuner=None)

    def run(tensors: Sequence[Tensor], scalars: Sequence[float], outs: Sequence[Tensor]) -> None:
        widened = [
            x.float() if slot.kind else x for slot, x in zip(signature.arguments, tensors, strict=True)
        ]
        for out, value in zip(outs, wide.run(widened, scalars), strict=True):
            out.copy_(value)

    return run
