"""Lines, cells and numbers, as people and spreadsheets write them."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal

from autogemm.errors import InputError
from autogemm.workloads.reading import LineError, shown

MAX_LINES = 1_000_000
MAX_LINE_LENGTH = 100_000
_HEAD_LINES = 100  # how far down a title or comments may push the first line that counts
_DELIMITERS = ",\t;| "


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
    """Without padding, invisible characters, or the marks by which a spreadsheet keeps a cell as text."""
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


def find_header(text: str, is_header: Callable[[set[str]], bool]) -> Header | None:
    """The delimiter is whichever makes a line read as a header. A comment is one only if no other line is."""
    for number, line in sorted(head(text), key=lambda found: found[1].lstrip().startswith("#")):
        for delimiter in _DELIMITERS:
            cells = next(_split(iter([line.lstrip("# ")]), delimiter), [])
            names = list(map(column_name, cells))
            if is_header(set(names)):
                return Header(number, delimiter, names)
    return None


def records(text: str, header: Header) -> Iterator[tuple[int, dict[str, str]]]:
    """The line of each row below the header, and those of its cells that are not empty, by column."""
    below = (line for _, line in itertools.islice(lines(text), header.line, None))
    reader = _split(("\n" if re.match(r"\s*#(?![0-9])", line) else line for line in below), header.delimiter)
    number = header.line + 1
    try:
        for raw in reader:
            cells = list(map(tidy, raw))
            if any(cells[len(header.names) :]):
                raise LineError(
                    number,
                    f"has {len(cells)} cells under {len(header.names)} columns; "
                    f"put quotes round a cell that holds {header.delimiter!r}",
                )
            if not _is_furniture(cells, header):
                yield number, {name: cell for name, cell in zip(header.names, cells, strict=False) if cell}
            number = header.line + reader.line_num + 1
    except csv.Error:
        raise LineError(number, "a quote is not closed") from None


def _split(source: Iterator[str], delimiter: str) -> "csv.Reader":
    if delimiter == " ":
        source = (" ".join(line.split()) for line in source)
    return csv.reader(source, delimiter=delimiter, skipinitialspace=delimiter != " ")


def _is_furniture(cells: list[str], header: Header) -> bool:
    """An empty row, the rule under a Markdown header, or the header again where files were joined."""
    if not "".join(cells).strip("-:=+ "):
        return True
    return not any(map(str.isdecimal, cells)) and list(map(column_name, cells)) == header.names


def whole_number(name: str, cell: str, delimiter: str = ",") -> int:
    """From 4096, 4096.0, 4,096, 4 096 or 4.096e3. Semicolons between cells suggest a decimal comma."""
    cell = cell.strip().removeprefix("+")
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
    raise InputError(f"{name} must be a whole number, such as 4096, not {shown(cell)}")


def boolean(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise InputError(f"{name} must be true or false, not {shown(value)}")
    return word in ("true", "yes", "1")
