"""What a bundle holds, how it is taken from a cache, and what must be true of it to enter another."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from autogemm import cache
from autogemm.cache import binaries, locks, races, store
from autogemm.cache.binaries import FILE, Binary, checksum, is_whole
from autogemm.cache.results import Result

Fate = Literal["added", "replaced", "already there", "not taken"]  # the last, where the cache keeps its own


@dataclass(frozen=True)
class Bundle:
    """Entries on their way from one cache to another: in a zip file, or between a cluster's nodes."""

    binaries: Mapping[str, Binary]  # by key
    files: Mapping[str, bytes]  # libraries and cubins, by name
    sources: Mapping[str, bytes] = field(default_factory=dict)  # by the names of those files
    results: Sequence[tuple[str, Result]] = ()  # the ranges of the tables, each with its GPU model
    races: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by their path in a cache

    @classmethod
    def of(cls, built: Iterable[Binary], with_sources: bool = True) -> Bundle:
        """Reads their files. One that was imported has no source."""
        by_key = {binary.key: binary for binary in built}
        by_file = {binary.file: binary for binary in by_key.values()}.items()
        sourced = [(name, x) for name, x in by_file if with_sources and x.source_path.exists()]
        files = {name: binary.path.read_bytes() for name, binary in by_file}
        return cls(by_key, files, {name: binary.source_path.read_bytes() for name, binary in sourced})

    def install(self, binary: Binary) -> None:
        """Stores the file of one of its binaries, unless the cache has it."""
        if not is_whole(binary.path):
            if binary.file in self.sources:
                cache.write_bytes(binary.source_path, self.sources[binary.file])
            cache.write_bytes(binary.path, self.files[binary.file])

    def binary(self, result: Result) -> Binary | None:
        """None where torch or a library won."""
        return self.binaries[result.winner.binary] if result.winner.binary else None

    def check(self) -> None:
        """Raises ValueError, with the reason."""
        for name, content in self.files.items():
            _require(re.fullmatch(FILE, name), f"{name!r} is not the name of a binary")
            _require(name.partition(".")[0] == checksum(content), f"{name} is not named by its checksum")
        for key, binary in self.binaries.items():
            _require(binary.file in self.files, f"the file of the binary {key} is missing")
            _require(re.fullmatch(r"[A-Za-z_]\w*", binary.symbol, re.A), f"the binary {key} has a bad symbol")
            is_cubin = binary.file.endswith(".cubin")
            _require(bool(binary.launch) == is_cubin, f"the binary {key} has bad launch parameters")
        for _, result in self.results:
            _require(_is_sound(result), f"the result for {result.problem} is not valid")
            _require(
                result.winner.binary is None or result.winner.binary in self.binaries,
                f"the winning binary for {result.problem} is missing",
            )


def _require(holds: object, reason: str) -> None:
    if not holds:
        raise ValueError(reason)


def _is_sound(result: Result) -> bool:
    return (
        result.measured
        and (result.baseline_us is not None or result.is_torch_wrong)
        and not result.earlier
        and all(trial.time_us and not trial.failure for trial in result.finalists)
        and not any(trial.is_torch and trial.binary for trial in (*result.finalists, *result.trials))
    )


def collect() -> tuple[Bundle, list[Result]]:
    """Every result that can serve; and those that cannot, being unfinished or without their binary."""
    results, left_out = [], []
    for model, result in store.everything():
        if _can_serve(result):
            results.append((model, replace(result, earlier=()) if result.earlier else result))
        else:
            left_out.append(result)
    winners = Bundle.of(binaries.found({x.winner.binary for _, x in results}), with_sources=False)
    return replace(winners, results=results, races=races.everything()), left_out


def merge(bundle: Bundle, replace_local: bool = False) -> Counter[Fate]:
    """Adds a bundle to the cache. Counts the fates of its results, where the ranges over a size are one."""
    alike: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for model, result in sorted(bundle.results, key=lambda pair: pair[1].span.first):
        alike[model, store.lock_key(model, result.span)].append(result)
    for (model, _), results in alike.items():  # an entry that cannot be read stops us before any change
        store.ranges(model, results[0].span)

    def install(result: Result) -> None:
        if (binary := bundle.binary(result)) and binary.key in absent:
            bundle.install(binary)
            binaries.save(binary.key, binary)
            absent.remove(binary.key)

    local_races, fates = races.everything(), Counter[Fate]()
    with locks.adding():
        absent = {key for key in bundle.binaries if not binaries.is_present(key)}  # no prune adds to these
        for name, race in bundle.races.items():
            if replace_local or name not in local_races:
                cache.write_entry(cache.root() / name, race)
        for (model, key), results in alike.items():
            with locks.entry(key):
                fates[_merge_ranges(model, results, replace_local, install)] += 1
    return fates


def _merge_ranges(
    model: str, theirs: list[Result], replace_local: bool, install: Callable[[Result], None]
) -> Fate:
    """Takes each cell that the cache lacks. A local search that gives way is kept as an earlier one."""
    span = replace(theirs[0].span, last=theirs[-1].span.last)
    ours = store.ranges(model, span)
    fate: Fate = "already there"
    for cell in store.undivided(span, [*theirs, *ours]):
        new, old = store.within(cell, theirs), store.within(cell, ours)
        is_known = all((x.finalists, x.probes) in [(y.finalists, y.probes) for y in old] for x in new)
        is_preferred = replace_local and not store.lacking(cell, new, bool)
        if not (is_known or is_preferred or store.lacking(cell, old, _can_serve) == cell.cells()):
            fate = fate if fate == "replaced" else "not taken"
            continue
        for result in new:
            install(result)  # first, so that no stored range ever lacks its binary
        if not is_known:
            earlier = old[0].reopened(None).earlier if old and span.exact else ()
            store.save(
                model, *(replace(x, earlier=earlier) if earlier else x for x in new), is_a_copy=not old
            )
            fate = "replaced"
    return fate if ours else "added"


def _can_serve(result: Result) -> bool:
    return result.measured and binaries.can_run(result)
