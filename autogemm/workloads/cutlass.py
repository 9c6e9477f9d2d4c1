"""CUTLASS's two lists of problems: the profiler's CSV, and the JSON that its heuristics take."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.problem import Problem
from autogemm.problem.layout import addend_kind
from autogemm.workloads import calls, cells, jsontext
from autogemm.workloads.reading import Reading, Row, UnservedError, shown

_ORDERS = {"row": "r", "t": "r", "column": "c", "col": "c", "n": "c"}
_SIZES = ("m", "n", "k", "batch_count")


def is_profile(text: str) -> bool:
    return _header(text) is not None


def read_profile(text: str, reading: Reading) -> Iterator[Row]:
    """Reads the profiler's CSV. A problem has a row for each kernel that ran it, and counts once."""
    header = _header(text)
    assert header
    seen: set[Problem] = set()
    for line, record in cells.records(text, header):
        with reading.row(line):
            problem = _profiled({name: cell.lower() for name, cell in record.items()}, header, reading)
            if problem not in seen:
                seen.add(problem)
                yield Row(problem)


def is_problem_list(text: str) -> bool:
    return jsontext.opens_with(text, "[")


def read_problem_list(text: str, reading: Reading) -> Iterator[Row]:
    for line, item in jsontext.items(text, text.index("["), is_last=True):
        with reading.row(line):
            if not isinstance(item, dict):
                raise InputError(f"a problem is an object with m, n and k, not {shown(item)}")
            given = {cells.column_name(key): value for key, value in item.items() if value is not None}
            yield Row(_listed(given, reading))


def _header(text: str) -> cells.Header | None:
    def score(names: set[str]) -> int:
        has_operands = {"a", "b"} <= names and bool({"c", "d"} & names)
        return {"n", "k"} <= names and (has_operands or "operationkind" in names)

    return cells.find_header(text, score)


def _profiled(record: dict[str, str], header: cells.Header, reading: Reading) -> Problem:
    for kind in (record.get("operationkind", "gemm"), record.get("gemm_kind", "gemm")):
        if kind not in ("gemm", "universal"):
            raise UnservedError(f"the operation {shown(kind)} is not supported")
    _require(record, "m", "n", "k", "a", "b", "d" if "d" in record else "c")
    record = {"batch_count": "1", "d": record.get("c", ""), "c": "void:row"} | record  # 2.x has no D
    types, orders = zip(*(_operand(name, record[name]) for name in "abdc"), strict=True)
    if record.get("op_class") == "tensorop" and types[:2] == ("f32", "f32"):
        types = ("tf32", "tf32", *types[2:])
    sizes = [cells.whole_number(name, record[name], header.delimiter) for name in _SIZES]
    is_fast = "fastaccum" in record.get("operation", "")
    return _problem(sizes, types, "".join(orders[:3]), record, is_fast, reading)


def _operand(name: str, cell: str) -> tuple[str, str]:
    dtype, _, order = (word.strip() for word in cell.partition(":"))
    if re.fullmatch("[nt]k[0-9]+", order):
        raise UnservedError("interleaved layouts are not supported")
    if order not in _ORDERS:
        raise InputError(f"{name.upper()} must be a type and an order, as in f16:row, not {shown(cell)}")
    return dtype, _ORDERS[order]


def _listed(given: dict[str, Any], reading: Reading) -> Problem:
    if str(given.get("operation", "gemm")).lower() != "gemm":
        raise UnservedError(f"the operation {shown(given['operation'])} is not supported")
    _require(given, "m", "n", "k", "dtype_a", "dtype_b", "dtype_d", "layout")
    letters = str(given["layout"]).strip().lower()
    if not re.fullmatch("[nt]{3}", letters):
        raise InputError(f"layout is t or n for each of A, B and D, as in tnt, not {shown(given['layout'])}")
    types = [given["dtype_a"], given["dtype_b"], given["dtype_d"], given.get("dtype_c", given["dtype_d"])]
    sizes = [jsontext.integer(name, given.get(name, 1)) for name in _SIZES]
    is_fast = cells.boolean("use_fast_acc", given.get("use_fast_acc", True))
    return _problem(sizes, types, "".join(_ORDERS[letter] for letter in letters), given, is_fast, reading)


def _require(given: Mapping[str, Any], *names: str) -> None:
    if missing := [name for name in names if name not in given]:
        raise InputError(f"{missing[0]} is missing; a CUTLASS problem needs {', '.join(names)}")


def _problem(
    sizes: Sequence[int],
    types: Sequence[str],
    layout: str,
    scalars: Mapping[str, Any],
    is_fast: bool,
    reading: Reading,
) -> Problem:
    """The problem of one CUTLASS GEMM. `types` are those of A, B, D and C."""
    m, n, k, batch = sizes
    a, b = (reading.operand_dtype(calls.dtype_named(name)) for name in types[:2])
    out = calls.dtype_named(types[2]).replace("tf32", "fp32")
    fields: dict[str, Any] = {}
    if a in dtypes.FP8:
        fields = {"fast_accum": is_fast, "scaling": reading.defaults.get("scaling")}
        if layout == "rcc":
            reading.note("fp8 with a column-major output is read transposed, as torch runs it: M and N swap")
            m, n, a, b, layout = n, m, b, a, "rcr"
    alpha, beta = (cells.real_number(name, scalars.get(name, x)) for name, x in (("alpha", 1), ("beta", 0)))
    kind = addend_kind((m, n), (n, 1))
    c = calls.addend(kind, calls.dtype_named(types[3])) if beta and types[3] != "void" else None
    return calls.posed(
        calls.dense(layout, m, n, k, batch), a, b, out, epilogue=calls.affine(c, alpha, beta), **fields
    )
