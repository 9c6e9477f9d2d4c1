"""JSON with line numbers. An array is read an item at a time, since a whole trace as objects is huge."""

import json
import re
from collections.abc import Iterator
from typing import Any

from autogemm.workloads.reading import LineError

_DECODER = json.JSONDecoder(strict=False)  # the profiler leaves control characters in kernel names
_GAP = re.compile(r"[\s,]*")

# Whether a text begins as an object, or as an array of objects.
is_object = re.compile(r"\s*\{\s*[\"'}/]").match
is_array = re.compile(r"\s*\[\s*[{\]]").match


def document(text: str) -> dict[str, Any]:
    """The one object that the text holds."""
    value, end = _value(text, text.index("{"))
    _require_end(text, end)
    return dict(value)


def items(text: str, start: int, is_last: bool = False) -> Iterator[tuple[int, Any]]:
    """The line and value of each item, in the array whose bracket is at `start`."""
    line, counted, position = 1, 0, start + 1
    while not text.startswith("]", position := _skip(text, position)):
        line, counted = line + text.count("\n", counted, position), position
        value, position = _value(text, position)
        yield line, value
    if is_last:
        _require_end(text, position + 1)


def _skip(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _value(text: str, position: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated") or _skip(text, error.pos) == len(text):
            raise LineError(error.lineno, "the JSON stops midway; copy or record the file again") from None
        raise LineError(error.lineno, f"bad JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError):
        line = text.count("\n", 0, position) + 1
        raise LineError(line, "the JSON is nested too deeply, or holds too long a number") from None


def _require_end(text: str, position: int) -> None:
    if (extra := _skip(text, position)) < len(text):
        raise LineError(text.count("\n", 0, extra) + 1, "more follows the JSON; give each its own file")
