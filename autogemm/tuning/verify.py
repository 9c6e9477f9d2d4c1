"""Checks a kernel, element by element, against a float64 reference."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from autogemm.gemm import dtypes
from autogemm.gemm.epilogue import ACC, UP
from autogemm.gemm.problem import Problem
from autogemm.gemm.signature import GROUPS, M, Role, Slot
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
        like = operands["out0"]
        self._expected = [
            like.new_empty(like.shape, dtype=torch.int32 if is_exact else torch.float32)
            for _ in operands.having("out")
        ]
        self._allowed = [torch.zeros_like(expected) for expected in self._expected]
        for rows, part in _chunks(problem, operands):
            a, bs = _dequantized(part, "a")[0], _dequantized(part, "b")
            products = [a @ b for b in bs]
            products = [torch.cat(products, dim=2)] if problem.parts else products
            if is_exact:
                self._expected[0][:, rows] = products[0].long()
                continue
            for index, (expected, allowed) in enumerate(
                _outputs(problem, part, products, _typical(a, bs[0]))
            ):
                self._expected[index][:, rows], self._allowed[index][:, rows] = expected, allowed

    def fault(self, run: Callable[[], object]) -> str | None:
        """What is wrong with a kernel that `run` launches on the operands, or None."""
        outs = self._operands.having("out")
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
        for out in self._operands.having("out"):
            raw_bytes(out).fill_(POISON)
        run()

    def _input_checksum(self) -> int:
        buffers = (raw_bytes(self._operands[slot.name]) for slot in self._operands.signature.arguments)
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
    """Runs of rows, each with the operands that make it. The rows of a group are one run."""
    slots, tensors = operands.signature.slots, dict(operands.tensors)
    if operands.signature.grouped:
        ends = operands["offsets"].flatten().tolist()
    else:
        step = max(1, _CHUNK_ELEMENTS // (problem.out_batch * max(problem.n, problem.k)))
        ends = list(range(step, problem.m + step, step))
        tensors |= {slot.name: tensors[slot.name].double() for slot in operands.signature.having("b")}
    for index, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        cuts = {M: slice(start, end), GROUPS: slice(index, index + 1)}
        if end > start:
            part = {
                name: x[*(cuts.get(axis, slice(None)) for axis in slots[name].axes)]
                for name, x in tensors.items()
            }
            yield cuts[M], replace(operands, tensors=part)


def _dequantized(operands: Operands, role: Role) -> list[Tensor]:
    """In float64, with the scales that vary along K. The epilogue has the others."""
    matrices = [matrix.double() for matrix in operands.having(role)]
    slot = operands.signature.slots.get(f"scale_{role}")
    return (
        [x * _spread(slot, operands[slot.name], x.shape) for x in matrices]
        if slot and not slot.kind
        else matrices
    )


def _spread(slot: Slot, scales: Tensor, shape: Sequence[int]) -> Tensor:
    for dim, (axis, size) in enumerate(zip(slot.axes, shape, strict=True)):
        scales = scales.repeat_interleave(axis.block, dim).narrow(dim, 0, size)
    return scales


def _typical(a: Tensor, b: Tensor) -> float:
    """The root mean square of a product."""
    return math.sqrt(float(a.square().mean() * b[..., :256].square().mean()) * a.shape[2])


def _outputs(
    problem: Problem, operands: Operands, products: list[Tensor], typical: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each output, and how far from it the accumulator's error and rounding can take a sound kernel."""
    epilogue, info = operands.signature.scaled_expression, torch.finfo(operands["out0"].dtype)
    inputs = [operands[slot.name].double() for slot in operands.signature.epilogue_slots]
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
