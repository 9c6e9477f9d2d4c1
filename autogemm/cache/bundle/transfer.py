"""From a cache into a bundle, and from a bundle into a cache."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from autogemm import cache
from autogemm.cache import binaries, locks, races, store
from autogemm.cache.bundle.contents import Bundle
from autogemm.cache.results import Result

Fate = Literal["added", "replaced", "unchanged", "declined"]  # declined: the cache has its own, which stays


def collect() -> tuple[Bundle, list[Result]]:
    """Every result that can serve; and those that cannot, being unfinished or without their binary."""
    results, left_out = [], []
    for model, result in store.everything():
        if _can_serve(result):
            results.append((model, replace(result, earlier=()) if result.earlier else result))
        else:
            left_out.append(result)
    winners = {binary.key: binary for binary in binaries.found({x.winner.binary for _, x in results})}
    files = {path.name: path.read_bytes() for path in {binary.path for binary in winners.values()}}
    return Bundle(results, winners, files, races.everything()), left_out


def merge(bundle: Bundle, replace_local: bool = False) -> Counter[Fate]:
    """Adds a bundle to the cache. Counts the fates of its results, where the ranges over a size are one."""
    alike: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for model, result in sorted(bundle.results, key=lambda pair: pair[1].span.first):
        alike[model, store.lock_key(model, result.span)].append(result)
    for (model, _), results in alike.items():  # an entry that cannot be read stops us before any change
        store.ranges(model, results[0].span)

    def install(result: Result) -> None:
        if (binary := bundle.binary(result)) and binary.key in absent:
            if not binary.path.is_file() or binary.path.read_bytes() != bundle.files[binary.file]:
                cache.write_bytes(binary.path, bundle.files[binary.file])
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
    fate: Fate = "unchanged"
    for cell in span.cells():
        new, old = store.within(cell, theirs), store.within(cell, ours)
        is_known = all((x.finalists, x.probes) in [(y.finalists, y.probes) for y in old] for x in new)
        is_preferred = replace_local and not store.lacking(cell, new, bool)
        if not (is_known or is_preferred or store.lacking(cell, old, _can_serve)):
            fate = fate if fate == "replaced" else "declined"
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
