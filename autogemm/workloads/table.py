"""A table with columns m, n and k, and a list of MxNxK lines."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from autogemm.errors import InputError
from autogemm.gemm import dtypes
from autogemm.gemm.problem import Problem
from autogemm.gemm.signature import SCALINGS
from autogemm.gemm.span import SIZES, Size
from autogemm.settings import one_of
from autogemm.workloads import calls, cells
from autogemm.workloads.reading import LineError, Reading, UnservedError, shown
from autogemm.workloads.values import Row

_SIZES = ("m", "n", "k")
_DTYPES = ("dtype", "b_dtype", "out_dtype")
_WORDS = ("op", "layout", "epilogue", "scaling")
_COLUMNS = (
    *_SIZES,
    *_DTYPES,
    *_WORDS,
    "shape",
    "batch",
    "fast_accum",
    "alignment",
    "parts",
    "count",
    "varies",
)
_ALIASES = {
    "mxnxk": "shape",
    "m_n_k": "shape",
    "batch_count": "batch",
    "batch_size": "batch",
    "b": "batch",
    "data_type": "dtype",
    "datatype": "dtype",
    "operation": "op",
    "calls": "count",
}
_SCALED = (*dtypes.FP8, "int8")
_NOTHING = ("-", "–", "none", "null", "nan", "na", "n/a")
_PLAIN_OPS = ("mm", "bmm", "gemm")
_TOTALS = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?", re.IGNORECASE)
_TIMES = re.compile("[xX×*✕]")
_SHAPE = re.compile(rf"[0-9]+(?:\s*{_TIMES.pattern}\s*[0-9]+){{2}}")
_STARTS_AS_SHAPE = re.compile(rf"[0-9][0-9,. ]*{_TIMES.pattern}[0-9,. ]+(?:$|{_TIMES.pattern})")


def is_table(text: str) -> bool:
    return _header(text) is not None


def read_table(text: str, reading: Reading) -> Iterator[Row]:
    header = _header(text)
    assert header
    columns = [_column(name, header.names) for name in header.names]
    if twice := [name for name in _COLUMNS if columns.count(name) > 1]:
        raise LineError(header.line, f"two columns are named {twice[0]}; rename one")
    if labels := [name for name in columns if name and name not in _COLUMNS]:
        reading.note(f"columns that are only labels: {', '.join(labels)}")
    if any(line.strip(",;\t\n ") for number, line in cells.head(text) if number < header.line):
        reading.note(f"the header is at line {header.line}, and what is above it is taken for a title")
    has_m = "m" in columns or ("shape" in columns and "n" not in columns)
    tokens = () if has_m else reading.take_tokens(f"the header at line {header.line} has no column m")
    column_of = dict(zip(header.names, columns, strict=True))

    @functools.cache
    def problem(*given: tuple[str, str]) -> Problem:
        return _problem(dict(given), header.delimiter, reading.defaults)

    for line, record in cells.records(text, header):
        named = {column_of[name]: cell for name, cell in record.items() if name}
        given = {c: cell for c, cell in named.items() if c in _COLUMNS and cell.lower() not in _NOTHING}
        others = {column: cell for column, cell in named.items() if column not in _COLUMNS}
        with reading.row(line):
            if _TOTALS.fullmatch(next(iter(record.values()))) and not given.keys() & {"op", "dtype"}:
                raise UnservedError("the row sums up others")
            if not given.keys() & {*_SIZES, "shape"}:
                raise UnservedError("the row has no sizes")
            count = cells.whole_number("count", given.pop("count", "1"), header.delimiter)
            if not count:
                raise UnservedError("the count is 0")
            varies = _varies(given.pop("varies", ""))
            for rows in [{"m": str(m)} for m in tokens] or [{}]:
                yield Row(problem(*(given | rows).items()), count, others, varies)


def is_shape_list(text: str) -> bool:
    return any(_STARTS_AS_SHAPE.match(_bare(line)) for _, line in cells.head(text))


def read_shape_list(text: str, reading: Reading) -> Iterator[Row]:
    @functools.cache
    def problem(shape: str) -> Problem:
        return _problem({"shape": shape}, ",", reading.defaults)

    has_begun = False
    for number, line in cells.lines(text):
        shape = _bare(line)
        has_begun = has_begun or _STARTS_AS_SHAPE.match(shape) is not None
        if shape and has_begun:
            with reading.row(number):
                yield Row(problem(shape))
        elif shape:
            reading.title(number, line)


def _varies(cell: str) -> Size | None:
    word = one_of("varies", cell, SIZES) if cell else None
    return next((size for size in SIZES if size == word), None)


def _bare(line: str) -> str:
    return cells.tidy(line.partition("#")[0].strip().strip(",;"))


def _header(text: str) -> cells.Header | None:
    def score(names: set[str]) -> int:
        columns = {_ALIASES.get(name, name) for name in names}
        has_sizes = {"n", "k"} <= columns or ("shape" in columns and len(columns) > 1)
        return len(columns & set(_COLUMNS)) if has_sizes else 0

    header = cells.find_header(text, score)
    if header is None or (header.delimiter != " " and not {"n", "k"} <= set(header.names)):
        return header
    # Above bare shapes, "one shape a line" and "Sizes (M, N, K)" are titles.
    return None if any(_SHAPE.fullmatch(_bare(line)) for _, line in cells.head(text)) else header


def _column(name: str, names: list[str]) -> str:
    """An alias is only a label where the table has the real thing too."""
    column = _ALIASES.get(name, name)
    if column == "shape" and {"n", "k"} <= set(names):
        return f"{name}_label"
    return name if column in names else column


def _problem(given: dict[str, str], delimiter: str, defaults: Mapping[str, Any]) -> Problem:
    if shape := given.pop("shape", None):
        sizes = _TIMES.split(shape)
        if len(sizes) != 3:
            raise InputError(f"{shown(shape)} is not a shape; write MxNxK, as in 4096x4096x4096")
        given |= zip(_SIZES, sizes, strict=True)
    if missing := [name for name in _SIZES if name not in given]:
        raise InputError(f"{missing[0]} is missing")
    numbers = {
        name: cells.whole_number(name, given[name], delimiter) for name in (*_SIZES, "batch") if name in given
    }
    fields: dict[str, Any] = {name: calls.dtype_named(given[name]) for name in _DTYPES if name in given}
    if 0 in numbers.values():
        raise UnservedError("a matrix is empty")
    fields |= numbers | {name: given[name].lower() for name in _WORDS if name in given}
    fields |= {
        name: tuple(map(int, re.findall("[0-9]{1,18}", given[name])))
        for name in ("alignment", "parts")
        if name in given
    }
    if "fast_accum" in given:
        fields["fast_accum"] = cells.boolean("fast_accum", given["fast_accum"])
    if "op" in fields:
        _split_op(fields)
    calls.check_each(fields)
    try:
        return calls.problem_for(**_applicable(defaults, fields) | fields)
    except InputError as error:  # each cell is sound, but no kernel takes them together
        raise UnservedError(str(error)) from None


def _split_op(fields: dict[str, Any]) -> None:
    """`linear+bias+gelu` and `scaled_mm+row` say more than the operation."""
    op, *steps = (word.strip() for word in fields["op"].split("+"))
    fields["op"] = "matmul" if op in _PLAIN_OPS else re.sub(r"[\s-]+", "_", op)
    if fields["op"] == "linear":
        fields.setdefault("layout", "rcr")
    scalings, steps = [s for s in steps if s in SCALINGS], [s for s in steps if s not in SCALINGS]
    for name, words in (("scaling", scalings), ("epilogue", steps)):
        if words and fields.setdefault(name, "+".join(words)).replace(",", "+") != "+".join(words):
            raise InputError(f"both op and the {name} column give the {name}; keep one")


def _applicable(defaults: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """The flags, less those that make no sense for this row: --scaling in a table of fp8 and bf16, say."""
    op, dtype = fields.get("op"), fields.get("dtype")
    if op == "scaled_mm" or dtype in dtypes.FP8:
        unwanted = ["layout", "batch", *(["dtype"] if defaults.get("dtype") not in _SCALED else [])]
    else:
        is_plain = dtype not in (None, "int8") or (op and defaults.get("dtype") not in dtypes.FP8)
        unwanted = ["scaling", "fast_accum"] if is_plain else []
        unwanted += ["epilogue"] if op == "grouped_mm" else []
    return {name: value for name, value in defaults.items() if name not in unwanted}
