"""The structures of templates/include/autogemm.h."""

import ctypes
import functools
import itertools
import struct
from collections import Counter
from collections.abc import Callable

from autogemm.epilogue.expression import MAX_OUTPUTS
from autogemm.kernel import ABI_VERSION, Knobs
from autogemm.problem import Problem
from autogemm.problem.signature import FIRST_OUTPUTS, Signature
from autogemm.runtime.operands import Placement

UNSUPPORTED, WRONG_VERSION, FAILED = -1, -2, -3
STARTS_EARLY, LOADS_EARLY = 1, 2
MAX_B, MAX_INPUTS, MAX_SCALARS = 3, 8, 4

_ROOM = {
    "a": 1,
    "b": MAX_B,
    "inputs": MAX_INPUTS,
    "out": FIRST_OUTPUTS,
    "more_out": MAX_OUTPUTS - FIRST_OUTPUTS,
}


class Strides(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("batch", "row", "col"))


class Plan(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("version", "m", "n", "k", "batch")),
        ("b_widths", ctypes.c_int32 * MAX_B),
        *(
            (name, ctypes.c_int32)
            for name in ("splits", "swizzle", "raster", "prefetch", "blocks", "overlap")
        ),
        ("workspace_bytes", ctypes.c_int64),
        ("a", Strides),
        *((name, Strides * _ROOM[name]) for name in ("b", "out", "inputs", "more_out")),
    )


def make_plan(problem: Problem, knobs: Knobs, placement: Placement, version: int = ABI_VERSION) -> Plan:
    """New fields are appended, so a library of an earlier `version` reads those that it knows."""
    sizes = problem.m, problem.n, problem.k, problem.batch, *(*problem.b_widths, 0, 0)[:MAX_B]
    tuned = knobs.splits, knobs.swizzle, knobs.raster, knobs.prefetch
    layout, order = _plan_layout(placement.signature)
    strides = itertools.chain.from_iterable(map(placement.strides.__getitem__, order))
    return Plan.from_buffer_copy(layout.pack(version, *sizes, *tuned, 0, placement.overlap, 0, *strides))


@functools.cache
def call_packer(signature: Signature) -> Callable[..., bytes]:
    """Packs an autogemm_call from the stream, the workspace, the address of each slot, and the scalars."""
    scalars, pointers = signature.expression.scalar_count, _arrays(signature, ("a", "b", "inputs", "out"), 1)
    appended = _arrays(signature, ("more_out",), 1)
    pack = struct.Struct(f"=2Q{pointers}{scalars}f{4 * (MAX_SCALARS - scalars)}x{appended}").pack
    start, end = 2 + len(signature.arguments) + FIRST_OUTPUTS, 2 + len(signature.slots)
    return pack if start >= end else lambda *given: pack(*given[:start], *given[end:], *given[start:end])


@functools.cache
def _plan_layout(signature: Signature) -> tuple[struct.Struct, list[int]]:
    """Packs an autogemm_plan, which has the slots' strides in this order."""
    arrays, slots = ("a", "b", "out", "inputs", "more_out"), list(signature.slots.values())
    order = sorted(range(len(slots)), key=lambda place: arrays.index(slots[place].array))
    return struct.Struct(f"={Plan.workspace_bytes.offset // 4}iq{_arrays(signature, arrays, 3)}"), order


def _arrays(signature: Signature, names: tuple[str, ...], words: int) -> str:
    """The format of arrays with so many 8-byte words for each slot, and zeros in their unused room."""
    used = Counter(slot.array for slot in signature.slots.values())
    return "".join(f"{words * used[name]}q{8 * words * (_ROOM[name] - used[name])}x" for name in names)
