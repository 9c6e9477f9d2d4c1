"""The structures of templates/include/autogemm.h."""

import ctypes
import struct
from collections import Counter

from autogemm.kernel import ABI_VERSION, Knobs
from autogemm.problem import Problem
from autogemm.problem.signature import Signature
from autogemm.runtime.operands import Operands

UNSUPPORTED, WRONG_VERSION, FAILED = -1, -2, -3
STARTS_EARLY, LOADS_EARLY = 1, 2
MAX_B, MAX_OUTPUTS, MAX_INPUTS, MAX_SCALARS = 3, 2, 8, 4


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
        ("b", Strides * MAX_B),
        ("out", Strides * MAX_OUTPUTS),
        ("inputs", Strides * MAX_INPUTS),
    )


def make_plan(problem: Problem, knobs: Knobs, operands: Operands, version: int = ABI_VERSION) -> Plan:
    """New fields are appended, so a library of an earlier `version` reads those that it knows."""
    plan = Plan(version, problem.m, problem.n, problem.k, problem.batch, problem.b_widths)
    plan.splits, plan.swizzle, plan.raster = knobs.splits, knobs.swizzle, knobs.raster
    plan.prefetch, plan.overlap = knobs.prefetch, operands.overlap
    for name, matrix in operands.matrices().items():
        slot = problem.signature.slots[name]
        strides = matrix.layout(slot.operand.order).strides
        if slot.role == "a":
            plan.a = strides
        else:
            getattr(plan, slot.array)[slot.index] = strides
    return plan


def call_layout(signature: Signature) -> struct.Struct:
    """Packs an autogemm_call from the stream, the workspace, the address of each slot, and the scalars."""
    used, scalars = (
        Counter(slot.array for slot in signature.slots.values()),
        signature.expression.scalar_count,
    )
    room = {"a": 1, "b": MAX_B, "inputs": MAX_INPUTS, "out": MAX_OUTPUTS}
    pointers = "".join(f"{used[array]}Q{8 * (size - used[array])}x" for array, size in room.items())
    return struct.Struct(f"=2Q{pointers}{scalars}f{4 * (MAX_SCALARS - scalars)}x")
