"""CUTLASS's two lists of problems: the profiler's CSV, and the JSON that its heuristics take."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.problem import Problem
from autogemm.problem.layout import addend_kind
from autogemm.workloads import calls, cells, jsontext
from autogemm.workloads.reading import Reading, Row, UnservedError, shown

_LETTERS = {"row": "t", "t": "t", "column": "n", "col": "n", "n": "n"}
_TYPES = ("dtype_a", "dtype_b", "dtype_d", "dtype_c")


def read_profile(text: str, reading: Reading) -> Iterator[Row]:
    """Reads the profiler's CSV. A problem has a row for each kernel that ran it, and counts once."""
    header = profile_header(text)
    assert header
    seen: set[Problem] = set()
    for line, record in cells.records(text, header):
        with reading.row(line):
            given = _as_listed({name: cell.lower() for name, cell in record.items()})
            if (problem := _problem(given, reading, header.delimiter)) not in seen:
                seen.add(problem)
                yield Row(problem)


def read_problem_list(text: str, reading: Reading) -> Iterator[Row]:
    for line, item in jsontext.items(text, text.index("["), is_last=True):
        with reading.row(line):
            if not isinstance(item, dict):
                raise InputError(f"a problem is an object with m, n and k, not {shown(item)}")
            given = {cells.column_name(key): value for key, value in item.items() if value is not None}
            yield Row(_problem(given, reading))


def profile_header(text: str) -> cells.Header | None:
    def score(names: set[str]) -> int:
        has_operands = {"a", "b"} <= names and bool({"c", "d"} & names)
        return {"n", "k"} <= names and (has_operands or "operationkind" in names)

    return cells.find_header(text, score)


def _as_listed(record: dict[str, str]) -> dict[str, Any]:
    """A row of the profiler's, as the problem list would have it."""
    for kind in (record.get("operationkind", "gemm"), record.get("gemm_kind", "gemm")):
        if kind not in ("gemm", "universal"):
            raise UnservedError(f"the operation {shown(kind)} is not supported")
    _require(record, "m", "n", "k", "a", "b", "d" if "d" in record else "c")
    record = {"d": record.get("c", ""), "c": "void:row"} | record  # 2.x has no D
    types, orders = zip(*(_operand(name, record[name]) for name in "abdc"), strict=True)
    if record.get("op_class") == "tensorop" and types[:2] == ("f32", "f32"):
        types = ("tf32", "tf32", *types[2:])
    is_fast = "fastaccum" in record.get("operation", "")
    listed = {"operation": "gemm", "layout": "".join(orders[:3]), "use_fast_acc": is_fast}
    return record | listed | dict(zip(_TYPES, types, strict=True))


def _operand(name: str, cell: str) -> tuple[str, str]:
    dtype, _, order = (word.strip() for word in cell.partition(":"))
    if re.fullmatch("[nt]k[0-9]+", order):
        raise UnservedError("interleaved layouts are not supported")
    if order not in _LETTERS:
        raise InputError(f"{name.upper()} must be a type and an order, as in f16:row, not {shown(cell)}")
    return dtype, _LETTERS[order]


def _require(given: Mapping[str, Any], *names: str) -> None:
    if missing := [name for name in names if name not in given]:
        raise InputError(f"{missing[0]} is missing; a CUTLASS problem needs {', '.join(names)}")


def _problem(given: Mapping[str, Any], reading: Reading, delimiter: str = ",") -> Problem:
    if str(given.get("operation", "gemm")).lower() != "gemm":
        raise UnservedError(f"the operation {shown(given['operation'])} is not supported")
    _require(given, "m", "n", "k", *_TYPES[:3], "layout")
    if not re.fullmatch("[nt]{3}", letters := str(given["layout"]).strip().lower()):
        raise InputError(f"layout is t or n for each of A, B and D, as in tnt, not {shown(given['layout'])}")
    layout = letters.replace("t", "r").replace("n", "c")
    m, n, k, batch = (cells.whole_number(x, given.get(x, 1), delimiter) for x in (*"mnk", "batch_count"))
    is_fast = cells.boolean("use_fast_acc", given.get("use_fast_acc", True))
    a, b = (reading.operand_dtype(calls.dtype_named(given[name])) for name in _TYPES[:2])
    out = calls.dtype_named(given["dtype_d"]).replace("tf32", "fp32")
    fields = {"fast_accum": is_fast, "scaling": reading.defaults.get("scaling")} if a in dtypes.FP8 else {}
    if a in dtypes.FP8 and layout == "rcc":
        reading.note("fp8 with a column-major output is read transposed, as torch runs it: M and N swap")
        m, n, a, b, layout = n, m, b, a, "rcr"
    alpha, beta = (cells.real_number(name, given.get(name, x)) for name, x in (("alpha", 1), ("beta", 0)))
    c = given.get("dtype_c", given["dtype_d"])
    addend = calls.addend(addend_kind((m, n), (n, 1)), calls.dtype_named(c)) if beta and c != "void" else None
    epilogue = calls.affine(addend, alpha, beta)
    return calls.posed(calls.dense(layout, m, n, k, batch), a, b, out, epilogue=epilogue, **fields)
