"""A PyTorch profiler trace, recorded with record_shapes=True.

Each call of mm, bmm, mv, addmm, baddbmm, addmv, _addmm_activation, _int_mm, _scaled_mm and _grouped_mm counts
once, however it is wrapped. An older trace has no strides, and is read as rcr or as --layout says.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.problem import Problem
from autogemm.problem.layout import SCALING_TYPES, Matrix, addend_kind, scaling_by_shapes
from autogemm.workloads import calls, jsontext
from autogemm.workloads.reading import LineError, Reading, Row, UnservedError

_EVENTS = re.compile(r'"traceEvents"\s*:\s*\[')
_SCALAR_TYPES = {"5": "fp16", "6": "fp32", "15": "bf16"}  # c10::ScalarType


@dataclass(frozen=True)
class _Call:
    """An operator's arguments, each by its position."""

    name: str
    dims: tuple[Any, ...]
    strides: tuple[Any, ...]
    types: tuple[str, ...]
    values: tuple[str, ...]

    def is_tensor(self, index: int) -> bool:
        return index < len(self.types) and self.types[index] not in ("", "Scalar")

    def value(self, index: int, default: str = "") -> str:
        return (self.values[index] if index < len(self.values) else "") or default

    def matrix(self, index: int) -> Matrix:
        """An argument as a matrix. A vector is one column."""
        dims, strides = self.dims[index], self.strides[index]
        dims, strides = ((*dims, 1), (*strides, 1)) if len(dims) == 1 else (dims, strides)
        return Matrix((1, *dims)[-3:], (0, *strides)[-3:])

    def addend(self, index: int) -> str:
        dims = self.dims[index]
        strides = self.strides[index] if self.strides else dims
        column = (1,) if self.name == "addmv" else ()
        kind = addend_kind((*dims, *column), (*strides, *column))
        return calls.addend(kind, calls.dtype_named(self.types[index]))

    def out_dtype(self, index: int) -> str:
        if self.values and self.value(index) not in _SCALAR_TYPES:
            raise UnservedError("the output is not fp16, bf16 or fp32")
        return _SCALAR_TYPES[self.value(index, "15")]


@dataclass(frozen=True, slots=True)
class _Event:
    start: float
    duration: float
    line: int
    call: _Call


def is_trace(text: str) -> bool:
    if jsontext.is_array(text):  # before 1.9, the events were the whole file
        return '"ph"' in text[:4096]
    return bool(jsontext.is_object(text) and _EVENTS.search(text))


def read_trace(text: str, reading: Reading) -> Iterator[Row]:
    problems: dict[_Call, Problem] = {}
    for events in _threads(text):
        for event in _gemms_that_ran(events):
            with reading.row(event.line):
                if event.call not in problems:
                    problems[event.call] = _problem(event.call, reading)
                yield Row(problems[event.call])


def _threads(text: str) -> list[list[_Event]]:
    found = None if jsontext.is_array(text) else _EVENTS.search(text)
    threads: dict[str, list[_Event]] = defaultdict(list)
    shared: dict[_Call, _Call] = {}  # so that an event costs no more than its times
    for line, event in jsontext.items(text, found.end() - 1 if found else text.index("[")):
        name = str(event.get("name")).strip() if isinstance(event, dict) else ""
        name = name[6:].removesuffix("_") if name.startswith("aten::") else ""
        if name in _OPERATORS and str(event.get("cat", "cpu_op")).lower() in ("cpu_op", "operator"):
            try:
                args = {key.lower(): value for key, value in event.get("args", {}).items()}
                keys = ("input dims", "input strides", "input type", "concrete inputs")
                call = _Call(name, *(_frozen(args.get(key) or []) for key in keys))
                times = float(event.get("ts", 0)), float(event.get("dur", 0))
                thread = threads[f"{event.get('pid')} {event.get('tid')}"]
                thread.append(_Event(*times, line, shared.setdefault(call, call)))
            except (AttributeError, TypeError, ValueError, OverflowError, RecursionError):
                raise LineError(line, _malformed(name)) from None
    return list(threads.values())


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _gemms_that_ran(events: list[_Event]) -> list[_Event]:
    """One event for each GEMM. Under autocast an mm holds the real mm; on a CPU a bmm holds addmms."""
    kept: list[_Event] = []
    for event in sorted(events, key=lambda event: (event.start, -event.duration)):
        outer = kept[-1] if kept else event
        if not (event.duration < outer.duration and event.start < outer.start + outer.duration):
            kept.append(event)
        elif event.call.name == outer.call.name:
            kept[-1] = event
    return kept


def _malformed(name: str) -> str:
    return f"the arguments of aten::{name} are not as the profiler writes them; record the trace again"


def _problem(call: _Call, reading: Reading) -> Problem:
    if not call.dims:
        raise UnservedError("no shapes were recorded; profile with record_shapes=True")
    if not (read := _OPERATORS[call.name]):
        raise UnservedError(f"aten::{call.name} is not supported")
    try:
        return read(call, reading)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError):
        raise InputError(_malformed(call.name)) from None


def _pose(call: _Call, reading: Reading, first: int, out_dtype: str = "", **fields: Any) -> Problem:
    """The problem whose A and B are the arguments from `first`. Any `out=` comes last."""
    a_dims, b_dims = call.dims[first], call.dims[first + 1]
    (batch, m, k), (groups, depth, n) = (1, *a_dims)[-3:], (1, *b_dims, *[1] * (len(b_dims) == 1))[-3:]
    if k != depth:
        raise InputError(_malformed(call.name))
    a, b = (reading.operand_dtype(calls.dtype_named(name)) for name in call.types[first : first + 2])
    if call.strides:
        has_out = len(call.dims) > first + 2 and call.dims[-1] == (*a_dims[:-1], n)
        out = call.matrix(-1) if has_out else Matrix.laid_out("r", batch, m, n)
        matrices = [call.matrix(first), call.matrix(first + 1), out]
    else:
        layout = "rcr" if "scaling" in fields else reading.defaults.get("layout", "rcr")
        reading.note(f"the trace has no strides, so the layout {layout} is assumed; --layout sets another")
        matrices = calls.dense(layout, m, n, k, batch)
        matrices[1] = Matrix.laid_out(layout[1], groups, k, n)
    return calls.posed(matrices, a, b, out_dtype or dtypes.outputs(a)[0], **fields)


def _mm(call: _Call, reading: Reading) -> Problem:
    has_dtype = call.types[2:3] == ("Scalar",)
    return _pose(call, reading, 0, call.out_dtype(2) if has_dtype else "")


def _addmm(call: _Call, reading: Reading) -> Problem:
    is_activated = call.name == "_addmm_activation"
    has_dtype = call.types.count("Scalar") == 3 and not is_activated
    beta, alpha = (float(call.value(index + has_dtype, "1")) for index in (3, 4))
    epilogue = calls.affine(call.addend(0), alpha, beta)
    if is_activated:  # on a GPU, its GELU is the tanh form
        epilogue = f"{'gelu_tanh' if call.value(5) == 'True' else 'relu'}({epilogue or 'acc'})"
    return _pose(call, reading, 1, call.out_dtype(3) if has_dtype else "", epilogue=epilogue)


def _scaled_mm(call: _Call, reading: Reading) -> Problem:
    if call.name == "_scaled_mm_v2":
        recipes = re.findall("[0-9]+", f"{call.value(3)} {call.value(6)}")
        scaling, bias, out, fast = SCALING_TYPES.get(tuple(map(int, recipes))), 8, 9, 11
    else:
        (m, k), (_, n), *scales = call.dims[:4]
        scaling = scaling_by_shapes(m, n, k, *scales) if call.types[2:4] == ("float", "float") else None
        bias, out, fast = 4, 6, 7
    if scaling is None:
        raise UnservedError("the scales are not fp32 by tensor, row or 128×128 block")
    epilogue = calls.affine(call.addend(bias) if call.is_tensor(bias) else None)
    is_fast = call.value(fast) == "True"
    return _pose(
        call, reading, 0, call.out_dtype(out), epilogue=epilogue, scaling=scaling, fast_accum=is_fast
    )


def _grouped_mm(call: _Call, reading: Reading) -> Problem:
    if (len(call.dims[0]), len(call.dims[1])) != (2, 3):
        raise UnservedError("grouped_mm is supported only for rows by a stack of matrices")
    return _pose(call, reading, 0, op="grouped_mm")


# linear, matmul and einsum are absent, since each holds one of these. None is for those that we lack.
_OPERATORS: dict[str, Callable[[_Call, Reading], Problem] | None] = {
    **dict.fromkeys(("mm", "bmm", "mv", "_int_mm"), _mm),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "_addmm_activation"), _addmm),
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2"), _scaled_mm),
    "_grouped_mm": _grouped_mm,
    **dict.fromkeys(("addbmm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2", "_cslt_sparse_mm")),
    **dict.fromkeys(("_weight_int4pack_mm", "_weight_int8pack_mm")),
}
