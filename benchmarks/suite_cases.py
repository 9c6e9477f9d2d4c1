"""A problem of the suite as a user would write it: once with autogemm, once with eager torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import autogemm
from autogemm import Problem
from autogemm.ops.quantized.encoding import Encoded
from autogemm.problem.formats import Packing
from autogemm.runtime.operands import Operands

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Case:
    ours: Function
    eager: Function
    arguments: Callable[[Operands], tuple[Tensor, ...]]


def _matrices(operands: Operands) -> tuple[Tensor, ...]:
    return tuple(x.squeeze(0) for x in (operands["a"], *operands.having("b")))


def _weights(operands: Operands) -> tuple[Tensor, ...]:
    return (operands["a"][0], *(b[0].mT for b in operands.having("b")))


def _scaled(problem: Problem) -> Case:
    def arguments(operands: Operands) -> tuple[Tensor, ...]:
        a, b = (scale[0] for scale in operands.having("scale"))
        scales = {"tensor": (a[0, 0], b[0, 0]), "row": (a[:, :1], b[:1]), "block": (a, b)}
        return (*_matrices(operands), *scales[str(problem.scaling)])

    return Case(autogemm.scaled_mm, lambda *x: torch._scaled_mm(*x, out_dtype=torch.bfloat16), arguments)


def _scaled_groups(problem: Problem) -> Case:
    """torch has only row scales for groups, so beside block scales it does other work."""

    def arguments(operands: Operands) -> tuple[Tensor, ...]:
        (a, b), scale_a, scale_b = _matrices(operands), operands["scale_a"][0], operands["scale_b"]
        rows = scale_a[:, 0].contiguous(), scale_b[:, 0, :1].expand(-1, problem.n).contiguous()
        return (
            a,
            b,
            (scale_a, scale_b) if problem.scaling == "block" else rows,
            rows,
            operands["offsets"].flatten(),
        )

    return Case(
        lambda a, b, own, _, offs: autogemm.scaled_grouped_mm(a, b, *own, offs),
        lambda a, b, _, rows, offs: torch._scaled_grouped_mm(a, b, *rows, offs, out_dtype=torch.bfloat16),
        arguments,
    )


def _quantized(problem: Problem) -> Case:
    """Beside torch on the same weight in 16 bits."""
    plain = []

    def arguments(operands: Operands) -> tuple[Any, ...]:
        a, words, row_scales = operands["a"][0], operands["b0"][0], operands["scale0"][0, 0]
        weight = autogemm.QuantizedWeight(Encoded(words, row_scales, problem.packing, problem.k, a.dtype))
        plain.append(plain[0].clone() if plain else weight.dequantize())
        return a, weight, plain[-1]

    return Case(lambda x, weight, _: autogemm.linear(x, weight), lambda x, _, w: F.linear(x, w), arguments)


def with_rounded_rows(problem: Problem) -> Case:
    """A layer whose GEMM this is, from rows in 16 bits. torch has the same weight in 16 bits."""
    has_blocks, plain = problem.scaling == "block", []
    packing = problem.packing or Packing.of(
        problem.dtype, 128 if has_blocks else -1, activations=problem.dtype
    )

    def arguments(operands: Operands) -> tuple[Any, ...]:
        (a, b), dtype = _matrices(operands), operands["out0"].dtype
        of_a, of_b = (each[0] for each in operands.having("scale") or operands.having("input"))
        of_a, of_b = (of_a.repeat_interleave(128, 1), of_b.mT) if has_blocks else (of_a[:, :1], of_b[0])
        weight = autogemm.QuantizedWeight(
            Encoded(b.mT if packing.is_bytewise else b, of_b, packing, problem.k, dtype)
        )
        plain.append(plain[0].clone() if plain else weight.dequantize())
        return (a.float() * of_a).to(dtype), weight, plain[-1]

    return Case(lambda x, weight, _: autogemm.linear(x, weight), lambda x, _, w: F.linear(x, w), arguments)


def case_for(problem: Problem) -> Case:
    if problem.weights:
        return _quantized(problem)
    if problem.op == "grouped_mm" and problem.scaling:
        return _scaled_groups(problem)
    match problem.op, problem.epilogue:
        case "matmul", "":
            return Case(
                autogemm.matmul, torch._int_mm if problem.dtype == "int8" else torch.matmul, _matrices
            )
        case "matmul", "gelu(acc + row0)":
            return Case(
                lambda x, w, bias: autogemm.linear(x, w, bias, activation="gelu"),
                lambda x, w, bias: F.gelu(F.linear(x, w, bias)),
                lambda operands: (*_weights(operands), operands["input0"][0, 0]),
            )
        case "matmul", "acc + full0":
            return Case(
                lambda x, w, residual: autogemm.linear(x, w, residual=residual),
                lambda x, w, residual: F.linear(x, w) + residual,
                lambda operands: (*_weights(operands), operands["input0"][0]),
            )
        case "gated_linear", "silu(acc) * up":
            return Case(
                autogemm.gated_linear, lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u), _weights
            )
        case "scaled_mm", "":
            return _scaled(problem)
        case "grouped_mm", "":
            return Case(
                autogemm.grouped_mm,
                torch._grouped_mm,
                lambda operands: (operands["a"][0], operands["b0"], operands["offsets"].flatten()),
            )
    raise SystemExit(f"the suite has no torch code for {problem}")
