"""Checks a kernel, element by element, against a float64 reference."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from autogemm.gemm import dtypes
from autogemm.gemm.epilogue import ACC, UP
from autogemm.gemm.problem import SCALE_BLOCK, Problem
from autogemm.runtime.evaluate import evaluate
from autogemm.runtime.operands import Operands
from autogemm.tuning.samples import POISON, raw_bytes

_CHUNK_ELEMENTS = 1 << 25  # bounds the float64 temporaries
_ROUNDINGS = 8  # of torch's call, between the steps of an epilogue and the splits of K
_FUNCTION_ERROR = 5e-5  # of an epilogue's approximations, for arguments of a few units


def accumulator_error(problem: Problem) -> float:
    """How far a sound accumulator may stray, as a share of the products' root mean square.

    Tensor cores truncate as they add, so the error grows with K. One k-step left out of K = 16384
    would be 0.03.
    """
    if problem.dtype == "int8":
        return 0
    if problem.dtype in dtypes.FP8:  # these add up in 14 bits, until the sum is promoted
        return 6e-3 + (1.5e-5 * problem.k if problem.fast_accum else 0)
    return (8e-3 if problem.dtype == "tf32" else 2e-5) + 6e-8 * problem.k


class Verifier:
    """Holds the reference for one set of operands from `samples.sample`."""

    def __init__(self, problem: Problem, operands: Operands) -> None:
        self._operands = operands
        self._checksum = self._input_checksum()
        is_exact = problem.out_dtype == "int32"
        like = operands.outs[0]
        self._expected = [
            like.new_empty(like.shape, dtype=torch.int32 if is_exact else torch.float32)
            for _ in operands.outs
        ]
        self._allowed = [torch.zeros_like(expected) for expected in self._expected]
        for rows, part in _chunks(problem, operands):
            products = _products(problem, part)
            if is_exact:
                self._expected[0][:, rows] = products[0].long()
                continue
            for index, (expected, allowed) in enumerate(_outputs(problem, part, products)):
                self._expected[index][:, rows], self._allowed[index][:, rows] = expected, allowed

    def fault(self, run: Callable[[], object]) -> str | None:
        """What is wrong with a kernel that `run` launches on the operands, or None."""
        outs = self._operands.outs
        self._poison_and(run)
        for out, expected, allowed in zip(outs, self._expected, self._allowed, strict=True):
            if problem := mismatch(out, expected, allowed):
                return problem
        first = [raw_bytes(out).clone() for out in outs]
        self._poison_and(run)
        if not all(torch.equal(raw_bytes(out), before) for out, before in zip(outs, first, strict=True)):
            return "two runs gave different bits"
        for out in outs:
            out.view(torch.int16 if out.element_size() == 2 else torch.int32).fill_(-1)
            if raw_bytes(out).min() != POISON:
                return "it wrote outside its output"
        return "it wrote to its inputs" if self._input_checksum() != self._checksum else None

    def torch_fault(self, outs: Sequence[Tensor]) -> str | None:
        """What is wrong with the outputs of torch's call, which rounds after each step, or None."""
        for out, expected, allowed in zip(outs, self._expected, self._allowed, strict=True):
            if out.is_floating_point():
                size = expected.abs().nan_to_num_(0, 0)
                allowed = (
                    size.add_(size.mean())
                    .mul_(_ROUNDINGS * torch.finfo(out.dtype).eps)
                    .add_(allowed, alpha=2)
                )
            if problem := mismatch(out, expected, allowed):
                return problem
        return None

    def relative_error(self, out: Tensor) -> float:
        """Of a first output that was computed elsewhere: ‖out − reference‖ / ‖reference‖."""
        expected = self._expected[0]
        return float((out.reshape(expected.shape) - expected).float().norm() / expected.float().norm())

    def _poison_and(self, run: Callable[[], object]) -> None:
        for out in self._operands.outs:
            raw_bytes(out).fill_(POISON)
        run()

    def _input_checksum(self) -> int:
        buffers = (raw_bytes(tensor) for tensor in self._operands.tensors[: -len(self._operands.outs)])
        return int(sum(buffer[: len(buffer) // 8 * 8].view(torch.int64).sum() for buffer in buffers))


def mismatch(out: Tensor, expected: Tensor, allowed: Tensor) -> str | None:
    """An element for which the reference gives no finite bound may hold anything."""
    wrong = out != expected if out.dtype == torch.int32 else ~((expected - out).abs_() <= allowed)
    if not wrong.any() or not wrong.logical_and_(allowed.isfinite()).any():
        return None
    line, col = divmod(int(wrong.flatten().byte().argmax()), wrong.shape[2])
    at = (*divmod(line, wrong.shape[1]), col)
    example = f"{list(at)} is {out[at].item():.6g}, not {expected[at].item():.6g}"
    return f"{int(wrong.sum())} elements are wrong; {example}"


def _chunks(problem: Problem, operands: Operands) -> Iterator[tuple[slice, Operands]]:
    """Runs of rows, each with the operands that make it."""
    step = max(1, _CHUNK_ELEMENTS // (problem.out_batch * max(problem.n, problem.k)))
    if problem.op == "grouped_mm":
        ends = operands.inputs[0].flatten().tolist()
        for start, end, b in zip([0, *ends], ends, operands.bs[0], strict=False):
            if end > start:
                yield (
                    slice(start, end),
                    replace(operands, a=operands.a[:, start:end], bs=(b[None],), inputs=()),
                )
        return
    bs = tuple(b.double() for b in operands.bs)
    by_row = len(operands.inputs) - (problem.scaling == "block")  # all but a block-scaled B's scales
    for start in range(0, problem.m, step):
        rows = slice(start, start + step)
        inputs = (*(tensor[:, rows] for tensor in operands.inputs[:by_row]), *operands.inputs[by_row:])
        yield rows, replace(operands, a=operands.a[:, rows], bs=bs, inputs=inputs)


def _products(problem: Problem, operands: Operands) -> list[Tensor]:
    """The accumulators: two for a gated GEMM, else one."""
    a, bs = operands.a.double(), [b.double() for b in operands.bs]
    if problem.scaling == "block":
        scale_a, scale_b = (scale.repeat_interleave(SCALE_BLOCK, 2) for scale in operands.inputs[-2:])
        a = a * scale_a[:, :, : problem.k]
        bs = [bs[0] * scale_b.repeat_interleave(SCALE_BLOCK, 1)[:, : problem.k, : problem.n]]
    products = [a @ b for b in bs]
    return [torch.cat(products, dim=2)] if problem.parts else products


def _outputs(problem: Problem, operands: Operands, products: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each output, and how far from it the accumulator's error and rounding can take a sound kernel."""
    epilogue, info = problem.scaled_expression, torch.finfo(operands.outs[0].dtype)
    inputs = [tensor.double() for tensor in operands.inputs[: len(epilogue.inputs)]]
    typical = float(operands.a.double().square().mean().sqrt()) * math.sqrt(problem.k)
    typical *= (
        float(operands.bs[0][..., :256].double().square().mean().sqrt())
        if problem.scaling != "block"
        else problem.k**-0.5
    )
    errors = [
        accumulator_error(problem) * (typical + product.abs()) + 2**-23 * product.abs()
        for product in products
    ]

    def at(signs: tuple[int, ...]) -> tuple[Tensor, ...]:
        moved = (product + sign * error for product, sign, error in zip(products, signs, errors, strict=True))
        return evaluate(epilogue, dict(zip((ACC, UP), moved, strict=False)), inputs, operands.scalars)

    expected = at((0,) * len(products))
    spread = [torch.zeros_like(value) for value in expected]
    for signs in itertools.product((-1, 1), repeat=len(products)):
        spread = [
            torch.maximum(s, (x - e).abs()) for s, x, e in zip(spread, at(signs), expected, strict=True)
        ]
    slack = _FUNCTION_ERROR if problem.epilogue else 0
    for value, moved in zip(expected, spread, strict=True):
        allowed = moved + info.eps * (value.abs() + info.tiny) + slack * (4 + value.abs())
        yield value, allowed.masked_fill_(value.abs() + allowed > info.max, math.inf)
