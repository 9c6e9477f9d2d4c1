"""Turns what earlier releases stored into the present format. No other module knows those formats.

Format 1 is that of 0.1.0 and 0.2.0. Every function here only reads, so a read-only cache serves as it is.
"""

import contextlib
import functools
import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from autogemm import cache
from autogemm.cache import ASIDE, schema
from autogemm.cache.results import TORCH, WRONG_TORCH, Trial
from autogemm.cache.schema import KEY, MODEL
from autogemm.kernel import Failure, digest
from autogemm.problem import Problem
from autogemm.problem.span import SIZES, Size

Fields = dict[str, Any]

# Format 1 has a file for each search at exact sizes, and one for all the ranges over a size.
OLDER_TABLE = re.compile(rf"(?:results|tables)/({MODEL})/{KEY}(?:/[0-9]+)?\.json")
OLDER_FILES = rf"results/{MODEL}/{KEY}/([0-9]+\.json|{ASIDE})", rf"tables/{MODEL}/({KEY}\.json|{ASIDE})"


def graph_call(fields: Fields) -> Fields:
    """The fields of a call in a compiled graph. 0.1.0 listed the values of a dynamic M that it had tuned."""
    rows = fields.pop("other_rows", None)
    return fields | {"dynamic": ["m", 1, max(fields["m"], *rows)]} if rows else fields


def signature_keywords(fields: Fields) -> Fields:
    """The keywords in the text of `autogemm::gemm`. 0.2.0 gave a packed weight's three as a list."""
    packing = dict(zip(("weights", "group_size", "zero_points"), fields.pop("how", ()), strict=False))
    return {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()} | packing


def packed_children(children: dict[str, Any], names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Takes the weights out of an unpickled layer's children. 0.2.0 held a packed one there, as a module."""
    return ((name, children.pop(name)) for name in names if name in children)


def binary(entry: cache.Entry) -> Fields | None:
    """A binary's fields. None for a failed build of 0.1.0, which did not rule out the machine as a cause."""
    fields = entry.fields
    if entry.format > 1:
        return fields
    if "failure" in fields:
        return fields if fields.get("control_built") else None
    checksum = digest(fields.get("file"), fields.get("symbol"), fields.get("launch", {}))
    return {"abi": 1, "checksum": checksum} | fields


def ranges(entry: cache.Entry) -> list[Fields]:
    """The ranges in a file of a table. Raises ValueError or TypeError for one that is damaged."""
    fields = entry.fields
    if entry.format > 1:
        return [fields]
    if "ranges" in fields:
        table = msgspec.convert(fields, _Table)
        return [fields | _range(table, each) for each in table.ranges]
    return [fields if fields.get("vetted") else _reopened(fields)]


class _Range(Struct):
    kernel: Fields | None
    probes: Annotated[list[Fields], Meta(min_length=1)]


class _Table(Struct):
    problem: Fields
    varies: Size
    ranges: Annotated[list[_Range], Meta(min_length=1)]


def _range(table: _Table, of: _Range) -> Fields:
    """The race at the range's last size, with what serves the range as its winner."""
    last = of.probes[-1]
    kernel = [of.kernel | {"time_us": last.get("kernel_us")}] if of.kernel else []
    torch = schema.encode_trial(Trial(TORCH)) | {"time_us": last.get("torch_us")}
    return {
        "problem": table.problem | {table.varies: last.get("size")},
        "finalists": [*kernel, torch] if torch["time_us"] else kernel,
        "trials": [] if torch["time_us"] else [schema.encode_trial(WRONG_TORCH)],
        "earlier": [],
        "probes": of.probes,
    }


def _reopened(result: Fields) -> Fields:
    """0.1.0 stored failures that a broken machine may have caused, so its searches are left unfinished.

    The next search tries such a kernel again, since its trial no longer names the binary that failed.
    """

    def is_doubted(trial: Fields) -> bool:
        failure = msgspec.convert(trial.get("failure"), Failure | None)
        return failure is not None and failure.cause not in ("wrong", "unsupported")

    trials = msgspec.convert(result.get("trials"), list[Fields])
    if not any(map(is_doubted, trials)):
        return result
    return result | {"trials": [x | {"binary": None} if is_doubted(x) else x for x in trials], "searched": {}}


def all_older_files(model: str) -> Iterator[tuple[str, Path]]:
    """The tables' files of format 1, each with its GPU model. `model` may be a wildcard."""
    root = cache.root()
    for name in (*_glob(root, f"results/{model}/*/*.json"), *_glob(root, f"tables/{model}/*.json")):
        if found := OLDER_TABLE.fullmatch(name):
            yield found[1], root / name


def older_folders(model: str) -> tuple[Path, Path]:
    """Where format 1 keeps searches at exact sizes, and where it keeps ranges."""
    root = cache.root()
    return root / "results" / model, root / "tables" / model


def older_files(model: str, problem: Problem) -> list[Path]:
    """The files of format 1 that belong to the table of `problem`."""
    wanted = schema.key(problem.to_json(), SIZES)
    return [
        file
        for folder, pattern in zip(older_folders(model), ("*", "*.json"), strict=True)
        for name in _names_by_table(folder, pattern, cache.version(folder)).get(wanted, ())
        for file in _files_at(folder / name)
    ]


@functools.lru_cache(16)
def _names_by_table(folder: Path, pattern: str, _version: object) -> Mapping[str | None, list[str]]:
    """Lists a folder once for each version of it, since it has an entry for every GEMM in the cache."""
    names = defaultdict(list)
    for name in _glob(folder, pattern):
        names[_tables.get(name) or _learn_table(folder / name)].append(name)
    return names


class _Head(Struct):
    problem: Fields


_tables: dict[str, str] = {}  # for each key of format 1, the present one: it covers less


def _learn_table(path: Path) -> str | None:
    """The present key of an older file or folder, which only its contents can tell."""
    for file in _files_at(path):
        with contextlib.suppress(OSError, ValueError, RecursionError):
            _tables[path.name] = schema.key(msgspec.json.decode(file.read_bytes(), type=_Head).problem, SIZES)
            return _tables[path.name]
    return None


def _files_at(path: Path) -> list[Path]:
    return [path] if path.suffix == ".json" else [path / name for name in _glob(path, "*.json")]


def _glob(folder: Path, pattern: str) -> list[str]:
    """The names that match. Path.glob would raise if another process moved a table meanwhile."""
    return glob.glob(pattern, root_dir=folder)
