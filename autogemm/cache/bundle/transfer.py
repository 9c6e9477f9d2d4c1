"""From a cache into a bundle, and from a bundle into a cache."""

from dataclasses import dataclass, replace

from autogemm import cache
from autogemm.cache import binaries, locks, races, store
from autogemm.cache.binaries import Binary
from autogemm.cache.bundle.contents import Bundle
from autogemm.cache.results import Result


@dataclass
class Merged:
    """How many of a bundle's results met each fate."""

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    declined: int = 0  # the cache has another result for the problem, which stays


def collect() -> tuple[Bundle, list[Result]]:
    """Every result that can serve; and those that cannot, being unfinished or without their binary."""
    results, winners, left_out = [], {}, []
    for model, result in store.everything():
        if not _can_serve(result):
            left_out.append(result)
            continue
        results.append((model, replace(result, earlier=())))
        if binary := _local_binary(result):
            winners[binary.key] = binary
    paths = {binary.path for binary in winners.values()}
    return Bundle(
        results, winners, {path.name: path.read_bytes() for path in paths}, races.everything()
    ), left_out


def merge(bundle: Bundle, replace_local: bool = False) -> Merged:
    """A local result that gives way stays in its record, as an earlier one."""
    for model, result in bundle.results:  # an entry that cannot be read stops us before any change
        store.load(model, result.problem)
        _local_binary(result)
    local_races, merged = races.everything(), Merged()
    with locks.adding():
        for name, race in bundle.races.items():
            if replace_local or name not in local_races:
                cache.write_entry(cache.root() / name, race)
        for model, result in bundle.results:
            with locks.entry(store.lock_key(model, result.problem)):
                local = store.load(model, result.problem)
                if local and local.finalists == result.finalists:
                    _install(bundle, result)
                    merged.unchanged += 1
                elif local and _can_serve(local) and not replace_local:
                    merged.declined += 1
                else:
                    _install(bundle, result)  # first, so that a stored result never lacks its binary
                    earlier = local.reopened(None).earlier if local else ()
                    store.save(model, replace(result, earlier=earlier))
                    merged.replaced += local is not None
                    merged.added += local is None
    return merged


def _local_binary(result: Result) -> Binary | None:
    found = binaries.load(result.winner.binary) if result.winner.binary else None
    return found if isinstance(found, Binary) else None


def _can_serve(result: Result) -> bool:
    return result.measured and binaries.is_present(result.winner.binary)


def _install(bundle: Bundle, result: Result) -> None:
    binary = bundle.binary(result)
    if binary is None or _local_binary(result):
        return
    content = bundle.files[binary.file]
    if not binary.path.is_file() or binary.path.read_bytes() != content:
        cache.write_bytes(binary.path, content)
    binaries.save(binary.key, binary)
