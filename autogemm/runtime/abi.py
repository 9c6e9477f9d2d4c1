"""The structures of templates/include/autogemm.h."""

import ctypes
import struct

from autogemm.gemm.kernel import Knobs
from autogemm.gemm.problem import Problem
from autogemm.runtime.operands import Operands, form_of

VERSION = 1
UNSUPPORTED, WRONG_VERSION, FAILED = -1, -2, -3
MAX_B, MAX_OUTPUTS, MAX_INPUTS, MAX_SCALARS = 3, 2, 8, 4


class Strides(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("batch", "row", "col"))


class Plan(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("version", "m", "n", "k", "batch")),
        ("b_widths", ctypes.c_int32 * MAX_B),
        *(
            (name, ctypes.c_int32)
            for name in ("splits", "swizzle", "raster", "prefetch", "blocks", "reserved")
        ),
        ("workspace_bytes", ctypes.c_int64),
        ("a", Strides),
        ("b", Strides * MAX_B),
        ("out", Strides * MAX_OUTPUTS),
        ("inputs", Strides * MAX_INPUTS),
    )


def make_plan(problem: Problem, knobs: Knobs, operands: Operands) -> Plan:
    plan = Plan(VERSION, problem.m, problem.n, problem.k, problem.batch, problem.b_widths)
    plan.splits, plan.swizzle, plan.raster = knobs.splits, knobs.swizzle, knobs.raster
    plan.prefetch = knobs.prefetch
    plan.a = form_of(operands.a, problem.layout[0]).strides
    plan.b = tuple(form_of(b, problem.layout[1]).strides for b in operands.bs)
    plan.out = tuple(form_of(out, problem.layout[2]).strides for out in operands.outs)
    plan.inputs = tuple(form_of(tensor, problem.layout[2]).strides for tensor in operands.inputs)
    return plan


def call_layout(operands: Operands) -> struct.Struct:
    """Packs an autogemm_call from the stream, the workspace, `operands.tensors` and the scalars."""
    counts = (
        (len(operands.bs), MAX_B),
        (len(operands.inputs), MAX_INPUTS),
        (len(operands.outs), MAX_OUTPUTS),
    )
    pointers = "".join(f"{used}Q{8 * (room - used)}x" for used, room in counts)
    return struct.Struct(f"=3Q{pointers}{len(operands.scalars)}f{4 * (MAX_SCALARS - len(operands.scalars))}x")
