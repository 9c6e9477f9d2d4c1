"""Checks a kernel, element by element, against a float64 reference."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.epilogue import ACC, UP
from autogemm.epilogue.expression import SUMS
from autogemm.problem import Problem
from autogemm.problem.formats import SLAB_ROWS
from autogemm.problem.signature import GROUPS, SCALE_BLOCK, M, Slot
from autogemm.runtime import fallback, groups, microscaled, packing
from autogemm.runtime.evaluate import evaluate
from autogemm.runtime.host import torch_dtype
from autogemm.runtime.operands import Operands
from autogemm.tuning.samples import POISON, raw_bytes

# These keep the verifier within about 0.5 GB.
_CHUNK_ELEMENTS = 1 << 21  # of an output, in a dozen float64 temporaries
_SLAB_ELEMENTS = 1 << 24
_HELD_ELEMENTS = 1 << 25
_HASHED_LINES, _LINE_WORDS = 1 << 13, 1 << 10  # a line is shorter than the guard bytes that end a buffer

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by their bytes
_ROUNDINGS = 8  # of torch's call, between the steps of an epilogue and the splits of K
_ERRORS_ALIKE = 256  # so many terms of a sum may all err the same way; more could hide one that is missing
_FUNCTION_ERROR = 5e-5  # of an epilogue's approximations, for arguments of a few units


def accumulator_error(problem: Problem) -> float:
    """How far a sound accumulator may stray, as a share of the products' root mean square.

    Tensor cores truncate as they add, so the error grows with K. One k-step left out of K = 16384
    would be 0.03.
    """
    if problem.dtype == "int8" and not problem.weights:
        return 0
    if problem.dtype in dtypes.SCALED:  # these may add up in 14 bits, until the sum is promoted
        return 6e-3 + (1.5e-5 * problem.k if problem.fast_accum else 0)
    if problem.norm:  # A is rounded after it. A few roundings can all err one way, by a large column of B.
        return (1.5 + 8 / problem.k) * torch.finfo(torch_dtype(problem.dtype)).eps + 6e-8 * problem.k
    return (8e-3 if problem.dtype == "tf32" else 2e-5) + 6e-8 * problem.k


class _Piece(NamedTuple):
    """Some rows of one output."""

    output: int
    rows: slice
    expected: Tensor
    allowed: Tensor


class Verifier:
    """For one set of operands from `samples.sample`. A large reference is remade in pieces each time."""

    def __init__(self, problem: Problem, operands: Operands) -> None:
        self._problem, self._operands = problem, operands
        self._inputs = [operands[slot.name] for slot in operands.signature.arguments]
        self._input_checksum = checksum(self._inputs)
        self._held: list[_Piece] | None = None
        self._passed: Tensor | None = None  # the hashes of the last outputs that matched the reference
        self._by_group, self._order = _sorted_by_group(operands)

    def fault(self, run: Callable[[], object]) -> str | None:
        """What is wrong with a kernel that `run` launches on the operands, or None.

        Most kernels give the same bits as the one before, and need no second look at the reference.
        """
        outs = self._operands.having("out")
        hashes = self._hashes_after(run)
        if self._passed is None or not torch.equal(hashes, self._passed):
            if problem := _mismatch([out[:, self._order] for out in outs], self._reference()):
                return problem
            self._passed = hashes
        if not torch.equal(self._hashes_after(run), hashes):
            return "two runs gave different bits"
        for out in outs:
            out.view(_INTEGERS[out.element_size()]).fill_(-1)
            if raw_bytes(out).min() != POISON:
                return "it wrote outside its output"
        return "it wrote to its inputs" if checksum(self._inputs) != self._input_checksum else None

    def torch_fault(self, outs: Sequence[Tensor]) -> str | None:
        """What is wrong with the outputs of torch's call, which rounds after each step, or None."""

        def widened(piece: _Piece) -> _Piece:
            out = outs[piece.output]
            if not out.is_floating_point() or out.element_size() == 1:  # only its last step rounds
                return piece
            size = piece.expected.abs().nan_to_num_(0, 0)
            rounding = size.add_(size.mean()).mul_(_ROUNDINGS * torch.finfo(out.dtype).eps)
            return piece._replace(allowed=rounding.add_(piece.allowed, alpha=2))

        return _mismatch([out[:, self._order] for out in outs], map(widened, self._reference()))

    def _reference(self) -> Iterable[_Piece]:
        outs = self._operands.having("out")
        if self._held is None and len(outs) * outs[0].numel() <= _HELD_ELEMENTS:
            self._held = _joined(list(_pieces(self._problem, self._by_group)))
        return _pieces(self._problem, self._by_group) if self._held is None else self._held

    def _hashes_after(self, run: Callable[[], object]) -> Tensor:
        """Poisons the outputs, runs, and hashes them. A copy to compare with would double their memory."""
        buffers = [raw_bytes(out).fill_(POISON) for out in self._operands.having("out")]
        run()
        return torch.cat([hashes for buffer in buffers for hashes in _hashed_lines(buffer)])


def _hashed_lines(buffer: Tensor) -> Iterator[Tensor]:
    """Each word has a random factor of its own, so two lines that differ agree with a chance under 2**-32."""
    lines = buffer[: len(buffer) // 4 * 4].view(torch.int32).unfold(0, _LINE_WORDS, _LINE_WORDS)
    return ((some * _factors(buffer.device)).sum(1) for some in lines.split(_HASHED_LINES))


@functools.cache
def _factors(where: torch.device) -> Tensor:
    random = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (_LINE_WORDS,), generator=random, device="cpu").to(where)


def _sorted_by_group(operands: Operands) -> tuple[Operands, Tensor | slice]:
    """Routed operands as grouped ones, and the order in which they have the output's rows."""
    if not (top := operands.signature.top):
        return operands, slice(None)
    order, offsets = groups.sort(operands["indices"].flatten(), len(operands["b0"]))
    by_row = (x for x in operands.signature.arguments if x.role in ("input", "scale") and x.axes[1] == M)
    moved = {slot.name: operands[slot.name][:, order] for slot in by_row if slot.varies[0]}
    tensors = {
        **operands.tensors,
        **moved,
        "a": operands["a"][:, order // top],
        "offsets": offsets[None, None],
    }
    signature = replace(operands.signature, top=0)
    return Operands(signature, {name: tensors[name] for name in signature.slots}, operands.scalars), order


def checksum(tensors: Sequence[Tensor]) -> list[int]:
    """Of all the bytes of their buffers. Sums of runs, so that values which change places are seen too."""
    sums = []
    for buffer in map(raw_bytes, tensors):
        cut = len(buffer) // 512 * 512
        lines, rest = buffer[:cut].view(torch.int64).view(-1, 64).sum(1), buffer[cut:].long()
        both = torch.cat([lines, rest])
        sums.append(both.mul_(torch.arange(1, 2 * len(both), 2, device=both.device)).sum())
    return torch.stack(sums).tolist()


def _mismatch(outs: Sequence[Tensor], pieces: Iterable[_Piece]) -> str | None:
    """An element for which the reference gives no finite bound may hold anything."""
    count, example = 0, ""
    for output, rows, expected, allowed in pieces:
        out = outs[output][:, rows].to(expected.dtype)
        wrong = out != expected if out.dtype == torch.int32 else ~((expected - out).abs_() <= allowed)
        if wrong.any() and wrong.logical_and_(allowed.isfinite()).any():
            line, col = divmod(int(wrong.flatten().byte().argmax()), wrong.shape[2])
            batch, row = divmod(line, wrong.shape[1])
            values = f"is {out[batch, row, col].item():.6g}, not {expected[batch, row, col].item():.6g}"
            count, example = count + int(wrong.sum()), example or f"{[batch, rows.start + row, col]} {values}"
    return f"{count} elements are wrong; {example}" if count else None


def _pieces(problem: Problem, operands: Operands) -> Iterator[_Piece]:
    """A sum may be off by the rounding of its steps, and by its terms' errors, which do not all agree."""
    forms = problem.expression.forms
    columns: dict[int, Tensor] = {}  # by output: the sums so far, and those of the squares of their errors
    for output, rows, expected, allowed in _elements(problem, operands):
        if forms[output] not in SUMS:
            yield _Piece(output, rows, expected, allowed)
            continue
        terms = torch.stack([expected, allowed.square()]).double()
        if forms[output] == "row_sum":
            yield _sum(output, rows, terms.sum(3, keepdim=True), problem.n)
        else:
            columns[output] = terms.sum(2, keepdim=True) + columns.get(output, 0)
    yield from (_sum(output, slice(0, 1), sums, problem.m) for output, sums in columns.items())


def _sum(output: int, rows: slice, sums: Tensor, terms: int) -> _Piece:
    expected, errors = sums
    return _Piece(output, rows, expected.float(), (errors * min(terms, _ERRORS_ALIKE)).sqrt().float())


def _elements(problem: Problem, operands: Operands) -> Iterator[_Piece]:
    """Of each output before any sum."""
    for rows, part in _chunks(problem, _unswizzled(problem, operands)):
        a = _dequantized(part, "a", slice(None))
        a = fallback.normalized(part.signature, a, part.having("norm"))
        products = [_product(a, part, slot.name) for slot in part.signature.having("b")]
        products = [torch.cat(products, dim=2)] if problem.parts else products
        if problem.low_rank:
            products[0] += part["factor0"].double() @ part["factor1"].double()
        if problem.out_dtype == "int32":
            exact = products[0].long().int()
            yield _Piece(0, rows, exact, exact.new_zeros(()).expand(exact.shape))
            continue
        typical = _typical(a, _dequantized(part, "b0", slice(0, 256)))
        for index, (expected, allowed) in enumerate(_outputs(problem, part, products, typical)):
            yield _Piece(index, rows, expected.float(), allowed.float())


def _unswizzled(problem: Problem, operands: Operands) -> Operands:
    """With a row of scales for each line, so that they can be cut where A and B are."""
    if not (micro := operands.signature.microscaling):
        return operands
    sides = {"scale_a": problem.m, "scale_b": problem.n}
    plain = {
        x: microscaled.unswizzled(operands[x], micro, lines, problem.k)[None] for x, lines in sides.items()
    }
    return replace(operands, tensors={**operands.tensors, **plain})


def _joined(pieces: Sequence[_Piece]) -> list[_Piece]:
    """One for each output, so that a check is a few launches however many groups there are."""
    joined = []
    for output in sorted({piece.output for piece in pieces}):
        own = [piece for piece in pieces if piece.output == output]
        expected, allowed = torch.cat([x.expected for x in own], 1), torch.cat([x.allowed for x in own], 1)
        joined.append(_Piece(output, slice(0, own[-1].rows.stop), expected, allowed))
    return joined


def _chunks(problem: Problem, operands: Operands) -> Iterator[tuple[slice, Operands]]:
    """Runs of rows, each with the operands that make it. None has rows of two groups."""
    slots, is_grouped = operands.signature.slots, operands.signature.grouped and not problem.along_k
    ends = operands["offsets"].flatten().tolist() if is_grouped else [problem.m]
    step = max(1, _CHUNK_ELEMENTS // max(len(operands["out0"]) * problem.n, problem.out_batch * problem.k))
    for group, (first, end) in enumerate(itertools.pairwise([0, *ends])):
        for start in range(first, end, step):
            cuts = {M.size: slice(start, min(start + step, end))}
            cuts |= {GROUPS.size: slice(group, group + 1)} if is_grouped else {}
            part = {
                name: x[*(cuts.get(axis.size, slice(None)) for axis in slots[name].axes)]
                for name, x in operands.tensors.items()
            }
            yield cuts[M.size], replace(operands, tensors=part)


def _product(a: Tensor, operands: Operands, name: str) -> Tensor:
    """By slabs of the B of this name, since all of it in float64 would be several times the operands."""
    b = operands[name]
    if operands.signature.along_k:
        return torch.cat([a[..., run] @ b[:, run].double() for run in groups.runs(operands["offsets"][0, 0])])
    width = max(1, _SLAB_ELEMENTS // (len(b) * a.shape[2] * SCALE_BLOCK)) * SCALE_BLOCK
    n = _width(operands, b)
    slabs = (slice(start, start + width) for start in range(0, n, width))
    return torch.cat([a @ _dequantized(operands, name, columns) for columns in slabs], dim=2)


def _width(operands: Operands, b: Tensor) -> int:
    return (
        min(SLAB_ROWS * b.shape[1], operands["out0"].shape[2]) if operands.signature.b.packing else b.shape[2]
    )


def _dequantized(operands: Operands, name: str, columns: slice) -> Tensor:
    """In float64, with the scales that vary along K. The epilogue has the others."""
    matrix = operands[name]
    if name != "a" and (how := operands.signature.b.packing):
        a, slabs = operands["a"], matrix[:, columns.start // SLAB_ROWS : columns.stop // SLAB_ROWS]
        n = min(columns.stop, _width(operands, matrix)) - columns.start
        return packing.decode(slabs, how, n, a.shape[2], a.dtype).double().mT
    if micro := operands.signature.microscaling:
        if name == "a":
            return microscaled.dequantized(matrix, operands["scale_a"], micro.block, torch.float64)
        lines, scales = matrix[..., columns].mT, operands["scale_b"][:, columns]
        return microscaled.dequantized(lines, scales, micro.block, torch.float64).mT
    wide, slot = matrix[..., columns].double(), operands.signature.scale_of(name)
    if slot is None or slot.kind:
        return wide
    first = (columns.start or 0) // slot.axes[2].block
    scales = operands[slot.name][..., first : first + math.ceil(wide.shape[2] / slot.axes[2].block)]
    return wide * _spread(slot, scales, wide.shape)


def _spread(slot: Slot, scales: Tensor, shape: Sequence[int]) -> Tensor:
    for dim, (axis, size) in enumerate(zip(slot.axes, shape, strict=True)):
        scales = scales.repeat_interleave(axis.block, dim).narrow(dim, 0, size)
    return scales


def _typical(a: Tensor, b: Tensor) -> float:
    """The root mean square of a product."""
    return math.sqrt(float(a.square().mean() * b.square().mean()) * a.shape[2])


def _outputs(
    problem: Problem, operands: Operands, products: list[Tensor], typical: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each output, and how far from it the accumulator's error and rounding can take a sound kernel."""
    epilogue = operands.signature.scaled_expression
    inputs = [operands[slot.name].double() for slot in operands.signature.epilogue_slots]
    errors = [
        accumulator_error(problem) * (typical + product.abs()) + 2**-23 * product.abs()
        for product in products
    ]

    def at(signs: tuple[Tensor | int, ...]) -> tuple[Tensor, ...]:
        moved = (product + sign * error for product, sign, error in zip(products, signs, errors, strict=True))
        return evaluate(epilogue, dict(zip((ACC, UP), moved, strict=False)), inputs, operands.scalars)

    expected = at((0,) * len(products))
    spread = [torch.zeros_like(value) for value in expected]
    directions: list[Tensor | int] = [-1, 1]
    if epilogue.head:  # errors that cancel between two columns add up if they differ in sign
        columns = torch.arange(problem.n, device=products[0].device)
        opposed = (columns + columns // max(epilogue.head // 2, 2) * (epilogue.head > 2)) % 2 * 2 - 1
        directions += [opposed, -opposed]
    for signs in itertools.product(directions, repeat=len(products)):
        spread = [
            torch.maximum(s, (x - e).abs()) for s, x, e in zip(spread, at(signs), expected, strict=True)
        ]
    slack = _FUNCTION_ERROR if problem.epilogue else 0
    for value, moved, out in zip(expected, spread, operands.having("out"), strict=True):
        info = torch.finfo(out.dtype)
        allowed = moved + info.eps * (value.abs() + info.tiny) + slack * (4 + value.abs())
        yield value, allowed.masked_fill_(value.abs() + allowed > info.max, math.inf)
