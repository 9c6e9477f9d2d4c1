"""Lines, cells and numbers, as people and spreadsheets write them."""

import contextlib
import csv
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal

from autogemm.errors import InputError
from autogemm.problem.formats import WHOLE_ROW
from autogemm.workloads.reading import LineError, shown

MAX_LINES = 1_000_000
MAX_LINE_LENGTH = 100_000
_HEAD_LINES = 100  # how far down a title or comments may push the first line that counts
_DELIMITERS = ",\t;| "
# But "#1" may be a row's name, and "#REF!" what a spreadsheet has made of a size.
_COMMENT = re.compile(r"\s*#(?![0-9]|N/A|NAME\?|[A-Z/0]+!)")
_FLAG = re.compile(r"--?[a-zA-Z]")  # of a command line, whose -m, -n and -k are no columns
_ASIDE = re.compile(r" ?[(\[][^)\]]{0,60}[)\]]")  # as in "Shape (M, K, N)", which is one column
_END = "\0"  # no text holds it, so a cell that does has swallowed the end of the file


def lines(text: str) -> Iterator[tuple[int, str]]:
    """Every line, with its number."""
    if text.count("\n") > MAX_LINES:
        raise InputError(f"is over the limit of {MAX_LINES:,} lines; merge equal rows, or split it")
    for number, found in enumerate(re.finditer(r".*\n|.+", text), 1):
        if found.end() - found.start() > MAX_LINE_LENGTH:
            raise LineError(number, f"is over the limit of {MAX_LINE_LENGTH:,} characters")
        yield number, found[0]


def head(text: str) -> Iterator[tuple[int, str]]:
    """The first lines that are not blank, by which a format is known."""
    return itertools.islice(((n, line) for n, line in lines(text) if line.strip()), _HEAD_LINES)


def tidy(cell: str) -> str:
    """A cell without padding, invisible characters, or a spreadsheet's marks for text."""
    if not cell.isascii():
        cell = "".join(c for c in unicodedata.normalize("NFKC", cell) if unicodedata.category(c) != "Cf")
    return cell.strip().removeprefix("=").strip("\"'\u2018\u2019\u201c\u201d").strip()


def column_name(cell: str) -> str:
    """`batch_count` for "Batch Count", and `m` for "M (tokens)" or "# m"."""
    return re.sub(r"[\W_]+", "_", re.sub(r"[(\[].*", "", tidy(cell)).lower()).strip("_")


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    cells: list[str]  # as they are written
    text: str


def find_header(text: str, score: Callable[[set[str]], int]) -> Header | None:
    """The line and delimiter whose names score highest, since a title may mention M, N and K too."""
    found: dict[tuple[int, bool, bool], Header] = {}
    for number, line in head(text):
        written = _ASIDE.sub(lambda found: re.sub("[, ]+", "_", found[0].lstrip()), line)
        for delimiter in _DELIMITERS:
            _, cells = next(_split([written.lstrip("# ")], delimiter), (0, []))
            names = ["" if _FLAG.match(cell) else column_name(cell) for cell in cells]
            if points := score(set(names)):
                rank = (points, not _COMMENT.match(line), delimiter != " ")
                found.setdefault(rank, Header(number, delimiter, names, cells, line))
            elif found and delimiter != " " and sum(map(str.isdecimal, names)) > 1:  # the rows have begun
                return found[max(found)]
    return found[max(found)] if found else None


def records(text: str, header: Header) -> Iterator[tuple[int, dict[str, str]]]:
    """The line of each row below the header, and those of its cells that are not empty, by column."""
    below = ("\n" if _COMMENT.match(line) else line for number, line in lines(text) if number > header.line)
    if header.delimiter == " ":
        below = (_without_index(line, header) for line in below)
    number = header.line + 1
    try:
        for taken, raw in _split(itertools.chain(below, [_END]), header.delimiter):
            if raw == [_END]:
                return
            if raw and raw[-1].endswith(_END):
                break
            cells = list(map(tidy, raw))
            if any(cells[len(header.names) :]):
                raise LineError(
                    number,
                    f"has {len(cells)} cells under {len(header.names)} columns; "
                    f"put quotes round a cell that holds {header.delimiter!r}",
                )
            if not _holds_no_data(cells, header):
                yield number, {name: cell for name, cell in zip(header.names, cells, strict=False) if cell}
            number = header.line + taken + 1
    except csv.Error:  # a cell has outgrown the module's limit
        pass
    raise LineError(number, "a quote is not closed")


def _without_index(line: str, header: Header) -> str:
    """A line without the index that pandas prints left of the first column, under no name."""
    name, found = re.search(r"\S+", header.text), re.match(r"\s*(\S+)\s+(\S+)", line)
    is_index = name and found and found.end(1) <= name.start() and found.start(2) < name.end()
    return line[found.end(1) :] if found and is_index else line


def _split(source: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, after the number of lines taken so far."""
    if delimiter == " ":
        source = (" ".join(line.split()) for line in source)
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=delimiter != " ")
    return ((reader.line_num, row) for row in reader)


def _holds_no_data(cells: list[str], header: Header) -> bool:
    """Whether a row is empty, a Markdown rule, or the header again where files were joined."""
    if not "".join(cells).strip("-:=+ "):
        return True
    return not any(map(str.isdecimal, cells)) and list(map(column_name, cells)) == header.names


def whole_number(name: str, value: object, delimiter: str = ",") -> int:
    """Reads 4096, 4096.0, 4,096, 4 096 or 4.096e3. Semicolons between cells suggest a decimal comma."""
    cell = str(value).strip().removeprefix("+")
    if found := re.fullmatch(r"([0-9]{1,3})([.,])000", cell):
        if found[2] == "." or delimiter == ";":
            raise InputError(
                f"{name} is {cell}, which may be {found[1]} or {found[1]}000; write one of those"
            )
        return 1000 * int(found[1])
    if found := re.fullmatch(r"([0-9]{1,18})(?:[.,]0*)?", cell):
        return int(found[1])
    found = re.fullmatch(
        r"([1-9][0-9]{0,2}([,. '\u2019_])[0-9]{3}(?:\2[0-9]{3}){0,4})(?:(?!\2)[.,]0+)?", cell
    )
    if found and (found[2] != "." or delimiter != ","):
        return int(found[1].replace(found[2], ""))
    if re.fullmatch(r"[0-9](?:[.,][0-9]{1,30})?[eE]\+?0?[0-9]", cell):
        number = Decimal(cell.replace(",", "."))
        if int(number.as_tuple().exponent) > 0:
            raise InputError(f"{name} is {cell}, which a spreadsheet may have rounded; write all its digits")
        if number == int(number):
            return int(number)
    raise InputError(f"{name} must be a whole number, such as 4096, not {shown(value)}")


def group_size(name: str, value: object) -> int:
    return WHOLE_ROW if re.fullmatch(r"[-−–]1([.,]0*)?", str(value)) else whole_number(name, value)


def boolean(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise InputError(f"{name} must be true or false, not {shown(value)}")
    return word in ("true", "yes", "1")


def real_number(name: str, value: object) -> float:
    """Reads 0.5, 0,125 or 1e-6, but not 1,000, which could be two numbers."""
    with contextlib.suppress(ValueError):
        if not math.isnan(number := float(re.sub(r",(?![0-9]{3}$)|(?<=\b0),", ".", str(value)))):
            return number
    raise InputError(f"{name} must be a number, not {shown(value)}")
