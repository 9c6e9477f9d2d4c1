"""From a cache into a bundle, and from a bundle into a cache."""

from dataclasses import dataclass, replace

from autogemm import cache
from autogemm.cache import binaries, locks, races, store, tables
from autogemm.cache.binaries import Binary
from autogemm.cache.bundle.contents import Bundle
from autogemm.cache.results import Result
from autogemm.cache.tables import Table


@dataclass
class Merged:
    """How many of a bundle's results and tables met each fate."""

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    declined: int = 0  # the cache has another result for the problem, which stays


def collect() -> tuple[Bundle, list[Result]]:
    """Every result that can serve; and those that cannot, being unfinished or without their binary."""
    results, left_out = [], []
    for model, result in store.everything():
        if _can_serve(result):
            results.append((model, replace(result, earlier=()) if result.earlier else result))
        else:
            left_out.append(result)
    tabled = []
    for model, table in tables.everything():
        whole = table.usable()
        left_out += [table.result(each) for each in table.ranges if each not in whole.ranges]
        tabled += [(model, whole)] * bool(whole.ranges)
    bundle = Bundle(results, {}, {}, races.everything(), tabled)
    keys = {result.winner.binary for _, result in bundle.served}
    winners = {binary.key: binary for key in keys if key and (binary := _binary(key))}
    files = {path.name: path.read_bytes() for path in {binary.path for binary in winners.values()}}
    return replace(bundle, binaries=winners, files=files), left_out


def merge(bundle: Bundle, replace_local: bool = False) -> Merged:
    """A local result that gives way stays in its record, as an earlier one."""
    for model, result in bundle.results:  # an entry that cannot be read stops us before any change
        store.load(model, result.problem)
    for model, table in bundle.tables:
        tables.load(model, table.problem, table.varies)

    def install(result: Result) -> None:
        """Before its result is stored, so that none ever lacks its binary."""
        if (binary := bundle.binary(result)) and binary.key in absent:
            _install(binary, bundle.files[binary.file])
            absent.remove(binary.key)

    local_races, merged = races.everything(), Merged()
    with locks.adding():
        absent = {key for key in bundle.binaries if not _binary(key)}  # no prune can add to these now
        for name, race in bundle.races.items():
            if replace_local or name not in local_races:
                cache.write_entry(cache.root() / name, race)
        for model, result in bundle.results:
            with locks.entry(store.lock_key(model, result.problem)):
                local = store.load(model, result.problem)
                if local and local.finalists == result.finalists:
                    install(result)
                    merged.unchanged += 1
                elif local and _can_serve(local) and not replace_local:
                    merged.declined += 1
                else:
                    install(result)
                    earlier = local.reopened(None).earlier if local else ()
                    store.save(
                        model, replace(result, earlier=earlier) if earlier else result, is_a_copy=not local
                    )
                    merged.replaced += local is not None
                    merged.added += local is None
        for model, table in bundle.tables:
            with locks.entry(tables.lock_key(model, table.problem, table.varies)):
                ours = tables.load(model, table.problem, table.varies)
                joined = _joined(ours, table, replace_local) if ours else table
                for each in set(joined.ranges) & set(table.ranges):
                    install(table.result(each))
                if joined != ours:
                    tables.save(model, joined)
                merged.added += ours is None
                merged.replaced += ours is not None and joined != ours
                merged.unchanged += joined == ours and set(table.ranges) <= set(joined.ranges)
                merged.declined += joined == ours and not set(table.ranges) <= set(joined.ranges)
    return merged


def _joined(ours: Table, theirs: Table, prefers_theirs: bool) -> Table:
    """One of the two, with the other's ranges in the cells that it lacks."""
    ours = ours.usable()
    table, other = (theirs, ours) if prefers_theirs or not ours.ranges else (ours, theirs)
    for first, last in table.lacks(other.span) if other.ranges else ():
        if (first, last) not in other.lacks(other.span):
            table = table.with_ranges([each for each in other.ranges if first <= each.first <= last])
    return table


def _binary(key: str) -> Binary | None:
    found = binaries.load(key)
    return found if isinstance(found, Binary) else None


def _can_serve(result: Result) -> bool:
    return result.measured and binaries.is_present(result.winner.binary)


def _install(binary: Binary, content: bytes) -> None:
    if not binary.path.is_file() or binary.path.read_bytes() != content:
        cache.write_bytes(binary.path, content)
    binaries.save(binary.key, binary)
