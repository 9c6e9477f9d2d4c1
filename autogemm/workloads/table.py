"""A table with columns m, n and k, and a list of MxNxK lines."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from autogemm.problem import Problem, span
from autogemm.settings import one_of
from autogemm.workloads import cells, columns
from autogemm.workloads.columns import KNOWN, SIZES, TIMES
from autogemm.workloads.reading import LineError, Reading, Row, UnservedError

_NOTHING = ("-", "–", "none", "null", "nan", "na", "n/a")
_TOTALS = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?", re.IGNORECASE)
_SHAPE = re.compile(rf"[0-9]+(?:\s*{TIMES}\s*[0-9]+){{2}}")
_STARTS_AS_SHAPE = re.compile(rf"[0-9][0-9,. ]*{TIMES}[0-9,. ]+(?:$|{TIMES})")


def read_table(text: str, reading: Reading) -> Iterator[Row]:
    header = header_of(text)
    assert header
    meant = [_column(name, header.names) for name in header.names]
    if twice := [name for name in KNOWN if meant.count(name) > 1]:
        raise LineError(header.line, f"two columns are named {twice[0]}; rename one")
    if labels := [name for name in meant if name and name not in KNOWN]:
        reading.note(f"columns that are only labels: {', '.join(labels)}")
    if titles := [
        line for number, line in cells.head(text) if number < header.line and line.strip(",;\t\n ")
    ]:
        reading.note(f"the header is at line {header.line}, and what is above it is taken for a title")
    if "transa" in meant:
        reading.note("transA and transB are read as column-major BLAS, whose m and n are torch's N and M")
    has_m = "m" in meant or ("shape" in meant and "n" not in meant)
    tokens = () if has_m else reading.take_tokens(f"the header at line {header.line} has no column m")
    column_of = dict(zip(header.names, meant, strict=True))
    own = [cell for cell, name in zip(header.cells, meant, strict=True) if name == "shape"]
    order = columns.order_of_sizes([*own, *reversed(titles)])

    @functools.cache
    def problem(*given: tuple[str, str]) -> Problem:
        return columns.problem_of(dict(given), header.delimiter, reading, order)

    for line, record in cells.records(text, header):
        named = {column_of[name]: cell for name, cell in record.items() if name}
        given = {c: cell for c, cell in named.items() if c in KNOWN and cell.lower() not in _NOTHING}
        with reading.row(line):
            if _TOTALS.fullmatch(next(iter(record.values()))) and not given.keys() & {"op", "dtype"}:
                raise UnservedError("the row sums up others")
            if not given.keys() & {*SIZES, "shape"}:
                raise UnservedError("the row has no sizes")
            columns.refuse_doubtful({column: cell for column, cell in named.items() if column not in KNOWN})
            count = cells.whole_number("count", given.pop("count", "1"), header.delimiter)
            if not count:
                raise UnservedError("the count is 0")
            varies: Any = one_of("varies", given.pop("varies"), span.SIZES) if "varies" in given else None
            if varies == "k" and "weights" in given:
                raise UnservedError("the K of quantized weights cannot vary")
            if has_m:
                yield Row(problem(*given.items()), count, varies)
            for each in tokens:
                ends = [problem(*given.items(), ("m", str(m))) for m in each]
                yield from (Row(x, varies=varies) for x in ends) if varies else [Row.between(ends, count)]


def is_shape_list(text: str) -> bool:
    return any(_STARTS_AS_SHAPE.match(_bare(line)) for _, line in cells.head(text))


def read_shape_list(text: str, reading: Reading) -> Iterator[Row]:
    @functools.cache
    def problem(shape: str, order: tuple[str, ...]) -> Problem:
        return columns.problem_of({"shape": shape}, ",", reading, order)

    has_begun, order = False, columns.order_of_sizes([])
    for number, line in cells.lines(text):
        shape = _bare(line)
        has_begun = has_begun or _STARTS_AS_SHAPE.match(shape) is not None
        if shape and has_begun:
            with reading.row(number):
                yield Row(problem(shape, order))
            continue
        order = columns.order_of_sizes([line, "x".join(order)])  # a title or a comment may give it
        if shape:
            reading.title(number, line)


def _bare(line: str) -> str:
    return cells.tidy(line.partition("#")[0].strip().strip(",;"))


def header_of(text: str) -> cells.Header | None:
    def score(names: set[str]) -> int:
        meant = set(map(columns.meaning, names))
        has_sizes = {"n", "k"} <= meant or ("shape" in meant and len(meant) > 1)
        return len(meant & set(KNOWN)) if has_sizes else 0

    header = cells.find_header(text, score)
    if header is None or (header.delimiter != " " and not {"n", "k"} <= set(header.names)):
        return header
    # Above bare shapes, "one shape a line" and "Sizes (M, N, K)" are titles.
    return None if any(_SHAPE.fullmatch(_bare(line)) for _, line in cells.head(text)) else header


def _column(name: str, names: list[str]) -> str:
    """The column that a name stands for. An alias is only a label if the table has that column too."""
    column = columns.meaning(name)
    if column == "shape" and {"n", "k"} <= set(names):
        return f"{name}_label"
    return name if column in names else column
