"""Which kernel wins at each value of a size that varies: tables/<GPU model>/<key>.json."""

from __future__ import annotations

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from autogemm import cache
from autogemm.cache import binaries, schema
from autogemm.cache.results import TORCH, Result, Trial
from autogemm.cache.schema import KEY, MODEL
from autogemm.kernel import Failure, digest
from autogemm.problem.problem import MAX_SIZE, Problem
from autogemm.problem.span import Size, Span, cells

TABLE = re.compile(rf"tables/({MODEL})/{KEY}\.json")

_Time = Annotated[float, Meta(gt=0, le=1e12)]


@dataclass(frozen=True)
class Probe:
    """A race at one size."""

    size: Annotated[int, Meta(ge=1, le=MAX_SIZE)]
    kernel_us: _Time | None  # of the range's kernel, or of the one that came nearest; None where none ran
    torch_us: _Time | None  # None where its call is wrong


@dataclass(frozen=True)
class Range:
    """The sizes from its first probe to its last."""

    kernel: Trial | None  # None: none had a margin over torch at every probe
    probes: tuple[Probe, ...]

    @property
    def first(self) -> int:
        return self.probes[0].size

    @property
    def last(self) -> int:
        return self.probes[-1].size


@dataclass(frozen=True)
class Table:
    problem: Problem
    varies: Size
    gpu: str
    arch: str
    ranges: tuple[Range, ...] = ()  # in order; none crosses the edge of a cell
    searched: Mapping[str, str] = field(default_factory=dict)
    toolchain: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def span(self) -> Span:
        return Span(self.problem, self.varies, self.ranges[0].first, self.ranges[-1].last)

    def range_of(self, size: int) -> Range | None:
        index = bisect.bisect_left(self.ranges, size, key=lambda each: each.last)
        return next((each for each in self.ranges[index : index + 1] if each.first <= size), None)

    def lacks(self, span: Span) -> list[tuple[int, int]]:
        """The cells of `span` that its ranges do not fill."""

        def filled(first: int, last: int) -> int:
            return sum(each.last - each.first + 1 for each in self.ranges if first <= each.first <= last)

        return [
            (first, last)
            for first, last in cells(span.first, span.last)
            if filled(first, last) <= last - first
        ]

    def result(self, of: Range) -> Result:
        """The race at the range's last size, with what serves the range as its winner."""
        probe = of.probes[-1]
        kernel = (replace(of.kernel, time_us=probe.kernel_us),) if of.kernel else ()
        torch = (Trial(TORCH, time_us=probe.torch_us),) if probe.torch_us else ()
        failed = () if torch else (Trial(TORCH, failure=Failure("wrong", "it differs from the reference")),)
        problem = self.span.at(probe.size)
        return Result(problem, self.gpu, self.arch, kernel + torch, failed, self.searched, self.toolchain)

    def results(self) -> list[Result]:
        return list(map(self.result, self.ranges))

    def with_ranges(self, new: list[Range]) -> Table:
        """`new` are one cell, and take the place of any that it had."""
        kept = [each for each in self.ranges if each.last < new[0].first or each.first > new[-1].last]
        return replace(self, ranges=tuple(sorted(kept + new, key=lambda each: each.first)))

    def less(self, is_unfit: Callable[[Trial], bool]) -> Table:
        """Without the ranges of such kernels."""
        return replace(self, ranges=tuple(r for r in self.ranges if not (r.kernel and is_unfit(r.kernel))))

    def usable(self) -> Table:
        """Without the ranges whose binaries the cache has lost."""
        return self.less(lambda trial: not binaries.is_present(trial.binary))

    def to_json(self) -> dict[str, Any]:
        """As `autogemm tune --json` prints it."""

        def described(each: Range) -> dict[str, Any]:
            winner = each.kernel or Trial(TORCH)
            names = {"family": winner.family, "kernel": str(winner.candidate)}
            return {"first": each.first, "last": each.last, **names, "probes": list(map(asdict, each.probes))}

        where = {"problem": self.problem.to_json(), "varies": self.varies, "gpu": self.gpu, "arch": self.arch}
        return {**where, "ranges": list(map(described, self.ranges))}


class _Range(Struct):
    kernel: dict[str, Any] | None
    probes: Annotated[tuple[Probe, ...], Meta(min_length=1)]


class _Table(Struct):
    problem: dict[str, Any]
    varies: Size
    gpu: str
    arch: str
    ranges: Annotated[list[_Range], Meta(min_length=1)]
    searched: dict[str, Literal["quick", "default", "full"]]
    toolchain: dict[str, str | None]


def encode(table: Table) -> dict[str, Any]:
    ranges = [
        {"kernel": each.kernel and schema.encode_trial(each.kernel), "probes": list(map(asdict, each.probes))}
        for each in table.ranges
    ]
    tools = {"searched": dict(table.searched), "toolchain": dict(table.toolchain)}
    return {**table.to_json(), "ranges": ranges, **tools}


def decode(data: object, _entry: bytes = b"") -> Table:
    """Raises ValueError or TypeError for one that is damaged."""
    read = msgspec.convert(data, _Table)
    ranges = tuple(Range(schema.decode_trial(r.kernel) if r.kernel else None, r.probes) for r in read.ranges)
    probes = [(each, probe) for each in ranges for probe in each.probes]
    if any(before.size >= after.size for (_, before), (_, after) in itertools.pairwise(probes)):
        raise ValueError("the ranges of a table are out of order")
    if not all(probe.kernel_us if each.kernel else probe.torch_us for each, probe in probes):
        raise ValueError("a range of a table has no time for its winner")
    problem = Problem.from_json(read.problem)
    return Table(problem, read.varies, read.gpu, read.arch, ranges, read.searched, read.toolchain)


def key(problem: Problem, varies: Size) -> str:
    return digest(varies, schema.without(problem, varies))


def path(model: str, problem: Problem, varies: Size) -> Path:
    return cache.root() / f"tables/{model}/{key(problem, varies)}.json"


def lock_key(model: str, problem: Problem, varies: Size) -> str:
    return digest(model, key(problem, varies))


def save(model: str, table: Table) -> None:
    cache.write_entry(path(model, table.problem, table.varies), encode(table))


def load(model: str, problem: Problem, varies: Size) -> Table | None:
    """Parsed once for each version of the file, since a server looks at it for every new size."""
    file = path(model, problem, varies)
    return _read_version(file, version) if (version := cache.version(file)) else None


def everything() -> Iterator[tuple[str, Table]]:
    """Each with its GPU model."""
    for file in sorted(cache.root().glob("tables/*/*.json")):
        if table := schema.read(file, decode):
            yield file.parent.name, table


@functools.lru_cache(256)
def _read_version(file: Path, _version: object) -> Table | None:
    return schema.read(file, decode)
