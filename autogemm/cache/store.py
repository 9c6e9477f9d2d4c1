"""The table of each GEMM on disk: tables/<GPU model>/<key>/ holds a file for each range of sizes.

A search adds its range by writing one file. The files' names give their sizes, so a look-up reads few.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from autogemm import cache
from autogemm.cache import locks, migrations, schema
from autogemm.cache.results import Result
from autogemm.kernel import digest
from autogemm.problem import Problem
from autogemm.problem.span import SIZES, Ends, Size, Span

NAME = r"\.".join(rf"{size}([0-9]+)(?:-([0-9]+))?" for size in SIZES) + r"\.json"
_TICK_NS = 2 * 10**9  # two changes of a folder that are closer in time may leave it the same version


class Extent(NamedTuple):
    """The sizes of one range, as its file's name has them: m17-32.k4096.batch1.json."""

    m: Ends
    k: Ends
    batch: Ends
    varies: Size | None = None  # None for a search at exact sizes

    @classmethod
    def of(cls, span: Span) -> Extent:
        m, k, batch = span.problem.m, span.problem.k, span.problem.batch
        ends = {"m": (m, m), "k": (k, k), "batch": (batch, batch), span.varies: (span.first, span.last)}
        return cls(**ends, varies=None if span.exact else span.varies)

    @classmethod
    @functools.lru_cache(4096)
    def parse(cls, name: str) -> Extent | None:
        if not (found := re.fullmatch(NAME, name)):
            return None
        firsts, lasts = found.groups()[::2], found.groups()[1::2]
        m, k, batch = ((int(first), int(last or first)) for first, last in zip(firsts, lasts, strict=True))
        return cls(m, k, batch, next((size for size, last in zip(SIZES, lasts, strict=True) if last), None))

    @property
    def name(self) -> str:
        lasts = {self.varies: f"-{self.along(self.varies)[1]}"} if self.varies else {}
        return "".join(f"{size}{self.along(size)[0]}{lasts.get(size, '')}." for size in SIZES) + "json"

    def along(self, size: Size) -> Ends:
        return self[SIZES.index(size)]  # type: ignore[return-value]

    def meets(self, other: Extent, ignoring: Size | None = None) -> bool:
        """Whether the two have a problem in common, or would if the size `ignoring` were left aside."""
        for size, ours, theirs in zip(SIZES, self[:3], other[:3], strict=True):
            if (ours[1] < theirs[0] or theirs[1] < ours[0]) and size != ignoring:
                return False
        return True


class Table:
    """The stored ranges of one GEMM, at any M, K and batch, on one model of GPU."""

    def __init__(self, model: str, problem: Problem) -> None:
        settled = time.time_ns() - _TICK_NS
        folder = path(model, Span.exactly(problem)).parent
        # These first, since whoever moves one writes its new files before it deletes the old.
        older = migrations.older_files(model, problem)
        self._older = {Extent.of(result.span): result for file in older for result in read(file)}
        names = glob.glob("*.json", root_dir=folder)
        self._files = {extent: f"{folder}/{name}" for name in names if (extent := Extent.parse(name))}
        # In the order in which they serve: exact sizes, and then ranges over M, K and the batch.
        self.extents = sorted(self._older | self._files, key=lambda x: ((None, *SIZES).index(x.varies), x))

        folders = {folder, *migrations.older_folders(model), *(file.parent for file in older)}
        self._versions = {str(each): cache.version(each) for each in folders}
        self._is_settled = all(version.changed_ns < settled for version in self._versions.values() if version)

    def is_current(self) -> bool:
        """Whether reading it again would give the same."""
        return self._is_settled and all(cache.version(x) == then for x, then in self._versions.items())

    def get(self, extent: Extent) -> Result | None:
        """None where its file is missing or damaged."""
        stored = read(self._files[extent]) if extent in self._files else ()
        return next((x for x in stored if Extent.of(x.span) == extent), self._older.get(extent))


_tables: dict[tuple[object, ...], Table] = {}


def table(model: str, problem: Problem) -> Table:
    """The table of `problem` for a look-up, which is listed again only when its folders have changed."""
    key = cache.root(), model, problem.signature.text, problem.n, problem.parts
    if key not in _tables or not _tables[key].is_current():
        _tables[key] = Table(model, problem)
    return _tables[key]


def path(model: str, span: Span) -> Path:
    return cache.root() / f"tables/{model}/{schema.key(span.problem.to_json(), SIZES)}/{Extent.of(span).name}"


def series(problem: Problem, varies: Size = "m") -> str:
    """A key that problems share if they differ only in this size."""
    return schema.key(problem.to_json(), [varies])


def lock_key(model: str, span: Span) -> str:
    """A key that spans share if their searches would write the same ranges."""
    return digest(model, span.varies, series(span.problem, span.varies), span.exact and span.last)


def ranges(model: str, span: Span) -> list[Result]:
    """What searches like that of `span` have stored, in order: its own result, or each range of its size."""
    table, asked = Table(model, span.problem), Extent.of(span)
    if span.exact:
        return list(filter(None, [table.get(asked)]))
    alike = (x for x in table.extents if x.varies == span.varies and x.meets(asked, ignoring=span.varies))
    return list(filter(None, map(table.get, alike)))


def load(model: str, problem: Problem) -> Result | None:
    """The result of a search at exactly these sizes."""
    return next(iter(ranges(model, Span.exactly(problem))), None)


def within(cell: Span, results: Iterable[Result]) -> list[Result]:
    """Those that have some of its sizes. Only a brief search gives a range that outruns a cell."""
    return [result for result in results if result.span.first <= cell.last and cell.first <= result.span.last]


def undivided(span: Span, results: Sequence[Result]) -> list[Span]:
    """The cells of `span`, each widened to the whole of the ranges that it meets."""
    parts: dict[Ends, Span] = {}
    for cell in span.cells():
        met = [cell, *(result.span for result in within(cell, results))]
        first, last = min(x.first for x in met), max(x.last for x in met)
        parts[first, last] = replace(cell, first=first, last=last)
    return list(parts.values())


def lacking(span: Span, results: list[Result], is_fit: Callable[[Result], bool]) -> list[Span]:
    """The cells of `span` that `results`, which are in order, do not fill with ranges that are fit."""

    def is_filled(cell: Span) -> bool:
        inside = within(cell, results)
        ends = [cell.first - 1, *(min(result.span.last, cell.last) for result in inside)]
        starts = [*(max(result.span.first, cell.first) for result in inside), cell.last + 1]
        return starts == [end + 1 for end in ends] and all(map(is_fit, inside))

    return [cell for cell in span.cells() if not is_filled(cell)]


def save(model: str, *results: Result, is_a_copy: bool = False) -> None:
    """Adds the ranges of one cell to their table, in the place of those that they overlap."""
    _move_older_files(model, problem := results[0].problem)
    for result in results:
        cache.write_bytes(path(model, result.span), encode(result), is_a_copy)
    new = [Extent.of(result.span) for result in results]
    for old in Table(model, problem).extents if results[0].varies else ():
        if old not in new and any(old.varies == extent.varies and old.meets(extent) for extent in new):
            _delete(path(model, results[0].span).with_name(old.name))


def remove(model: str, result: Result) -> None:
    _move_older_files(model, result.problem)
    _delete(path(model, result.span))


def _delete(file: Path) -> None:
    with cache.writing(file):
        file.unlink(missing_ok=True)


def _move_older_files(model: str, problem: Problem) -> None:
    """Rewrites a table's older files before it changes. A kill leaves a range twice, and never loses one."""
    for file in migrations.older_files(model, problem):
        with locks.entry(digest(model, file.parts[-2:])):
            for result in read(file):
                if not read(new := path(model, result.span)):
                    cache.write_bytes(new, encode(result))
            _delete(file)
        with contextlib.suppress(OSError):  # the folder holds more
            file.parent.rmdir()


def files(model: str = "*") -> Iterator[tuple[str, Path]]:
    """Each file of each table, with its GPU model. Of two that hold one range, the later counts."""
    yield from migrations.all_older_files(model)
    for file in sorted(cache.root().glob(f"tables/{model}/*/*.json")):
        yield file.parts[-3], file


def everything(is_wanted: Callable[[Extent], bool] = lambda _: True) -> list[tuple[str, Result]]:
    """Each stored range with its GPU model. Files whose names show that they are not wanted stay unread."""
    found = {
        (model, schema.key(result.problem.to_json(), SIZES), extent[:3], extent.name): result
        for model, file in files()
        if not (named := Extent.parse(file.name)) or is_wanted(named)
        for result in read(file)
        if is_wanted(extent := Extent.of(result.span))
    }
    return [(key[0], found[key]) for key in sorted(found)]


def encode(result: Result) -> bytes:
    return result.entry or cache.entry_of(schema.encode(result))


def decode(entry: cache.Entry) -> tuple[Result, ...]:
    """The ranges in a file of any format. Raises ValueError or TypeError for one that is damaged."""
    results = tuple(map(schema.decode, migrations.ranges(entry)))
    if entry.format == cache.FORMAT:
        object.__setattr__(results[0], "entry", entry.content)
    return results


def read(file: Path | str) -> tuple[Result, ...]:
    """The ranges in a file, parsed once for each version of it. It has none if it is missing or damaged."""
    return _read_version(str(file), version) if (version := cache.version(file)) and version.is_file else ()


@functools.lru_cache(1024)
def _read_version(file: str, _version: object) -> tuple[Result, ...]:
    return cache.read(Path(file), decode) or ()
