"""Tells a file's format by its content, and gathers what that format's reader finds.

To add a format, write a module with two functions, and add them to `FORMATS` before any format with a wider
test. Both take the file as text, unpacked and decoded. The first says whether it is of that format. The
second also takes a `Reading`, and yields a `Row` for each GEMM.

Inside `reading.row`, an `UnservedError` skips and tallies the row, and any other `InputError` gains the file
and line. `reading.note` tells the user of an assumption. Build problems with `calls.problem_for` for dense
operands, or `calls.posed` where the file has strides, and compare them with real calls in
tests/workloads/test_calls.py. No format records addresses, so tensors are taken to begin on 16 bytes.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.problem.formats import Packing
from autogemm.problem.problem import Problem
from autogemm.problem.span import Span
from autogemm.workloads import (
    calls,
    cells,
    cutlass,
    folders,
    huggingface,
    jsontext,
    source,
    table,
    trace,
    tunableop,
)
from autogemm.workloads.reading import LineError, Reading, Row, Tokens, Workload, shown


@dataclass(frozen=True)
class Format:
    recognises: Callable[[str], object]  # true for a text of this format
    read: Callable[[str, Reading], Iterator[Row]]
    flags: tuple[str, ...] | None = None  # the defaults that can matter to it; None for all
    packs: bool = False  # whether it applies --weights itself, knowing which layers to spare


# The first that recognises a text reads it, so a narrower test stands before a wider one.
FORMATS = (
    Format(trace.is_trace, trace.read_trace, ("dtype", "layout")),
    Format(jsontext.is_object, huggingface.read_config, ("dtype", "scaling"), packs=True),
    Format(jsontext.is_array, cutlass.read_problem_list, ("dtype", "scaling")),
    Format(cutlass.profile_header, cutlass.read_profile, ("dtype", "scaling")),
    Format(tunableop.is_tunableop, tunableop.read_tunableop, ("dtype", "fast_accum")),
    Format(table.header_of, table.read_table),
    Format(table.is_shape_list, table.read_shape_list),
)


def read(
    path: str | os.PathLike[str],
    *,
    tokens: Iterable[int | Tokens] = (),
    tp: int = 1,
    defaults: Mapping[str, Any] | None = None,
) -> Workload:
    """The distinct problems in a file of any format, a model's folder, or a Hub id given as a str.

    tokens:   the values of M, or the ends of its ranges, for a model's config or a table with no such column.
    tp:       the number of GPUs that a config's weights are split over.
    defaults: keywords of Problem, for what the file does not say. `weights` packs its 16-bit weights.
    """
    reading = _reading(tokens, tp, defaults or {})
    counts: Counter[Problem] = Counter()
    spans: dict[Span, None] = {}  # an ordered set
    for row in rows(path, reading):
        if row.varies:
            spans[Span(row.problem, row.varies, row.first, getattr(row.problem, row.varies))] = None
        else:
            counts[row.problem] += row.count
    if not counts and not spans:
        reasons = [f"; {count} skipped: {reason}" for reason, count in reading.skipped.items()]
        raise InputError(f"{path}: holds no GEMM to tune{''.join(reasons[:5])}")
    if not reading.uses_tokens and (reading.tokens or tp > 1):
        reading.note("--tokens and --tp do not apply, since the file gives its own sizes")
    exact = set(counts if reading.uses_tokens else ())
    return Workload(counts, [], exact, list(spans), reading.skipped, list(reading.notes))


def _reading(tokens: Iterable[int | Tokens], tp: int, defaults: Mapping[str, Any]) -> Reading:
    """Checks the flags before the file is opened, so that none of its lines is blamed for them."""
    ends = tuple(dict.fromkeys(each if isinstance(each, tuple) else (each,) for each in tokens))
    flags = {name: value for name, value in defaults.items() if value not in (None, "")}
    calls.check_each(flags)
    flags |= {name: flags[name].strip().lower() for name in ("op", "layout", "scaling") if name in flags}
    if "dtype" in flags:
        flags["dtype"] = dtypes.parse(flags["dtype"])
    weights, group_size = flags.pop("weights", None), flags.pop("group_size", None)
    zero_points, activations = flags.pop("zero_points", False), flags.pop("activations", None)
    if not weights and (group_size is not None or zero_points or activations):
        flag = "--activations" if activations else "--group-size"
        raise InputError(f"{flag} needs the format of the weights, as in --weights int4")
    packing = Packing.of(weights, group_size, zero_points, activations) if weights else None
    return Reading(ends, tp, flags, packing, has_group_size=group_size is not None)


def rows(path: str | os.PathLike[str], reading: Reading) -> Iterator[Row]:
    """Each row that can be served, in turn. An error names the file."""
    try:
        reading.file = folders.file_of(path, reading)
        text = source.load(reading.file)
        found = _format_of(text)
        for name in reading.defaults:
            if found.flags is not None and name not in found.flags:
                reading.note(f"--{name} does not apply to a file of this format")
        for row in found.read(text, reading):
            yield row if found.packs else _with_weights(row, reading)
    except InputError as error:
        raise InputError(f"{path}{',' if isinstance(error, LineError) else ':'} {error}") from None
    except MemoryError:
        fix = "record fewer steps, or split it"
        raise InputError(f"{path}: is too large for the memory that is free; {fix}") from None


def _with_weights(row: Row, reading: Reading) -> Row:
    """The row with --weights applied; or as it was, with a note, if its B cannot be packed."""
    plain = row.problem
    if not reading.packing or plain.weights:
        return row
    is_linear = plain.layout == "rcr" and plain.batch == 1 and row.varies in (None, "m")
    try:
        if plain.dtype not in dtypes.HALF:
            raise InputError("they are not in 16 bits")
        if plain.along_k:
            raise InputError("they are gradients")
        if plain.op != "grouped_mm" and not is_linear:
            raise InputError("their layout, batch or varying size is not that of a linear layer")
        return replace(row, problem=calls.packed(plain, reading.packing))
    except InputError as error:
        reading.note(f"--weights leaves some problems as they are: {error}")
        return row


def _format_of(text: str) -> Format:
    for candidate in FORMATS:
        if candidate.recognises(text):
            return candidate
    for number, line in cells.head(text):
        raise LineError(
            number,
            f"{shown(line.strip())} begins no known format; give a table with the header m,n,k, lines of "
            "MxNxK, a TunableOp file, a config.json, a profiler trace or a CUTLASS problem list",
        )
    raise InputError("is empty")
