"""Measures, prunes and clears the cache.

AUTOGEMM_CACHE_DIR may name a folder that holds other things, even a `results` of the user's own. So a
file is deleted only if its whole path is one that autogemm makes, and no symlink is ever followed.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from autogemm import cache
from autogemm.cache import ASIDE, binaries, locks, migrations, store
from autogemm.cache.results import Result
from autogemm.cache.schema import KEY
from autogemm.errors import CacheError

# Each subfolder, and the paths of our files within it.
_OWN_FILES = {
    "tables": rf"[a-z0-9-]+/{KEY}/({store.NAME}|{ASIDE})",
    "races": rf"[a-z0-9-]+/({KEY}\.json|{ASIDE})",
    "binaries": rf"{KEY}\.(json|so|cu|cubin|py)|{ASIDE}",
    "catalogs": rf"{KEY}\.json|{ASIDE}",
    "links": rf"{KEY}/(cutlass_library|{ASIDE})",
    "wheels": rf"{KEY}/.+",
    "toolchains": rf"{KEY}\.json|{ASIDE}",
    "scratch": r"tmp\w{8}/.+",
    "locks": rf"{KEY}\.lock",
}
SECTIONS = migrations.with_older_files(_OWN_FILES)


@dataclass(frozen=True)
class Usage:
    files: int = 0
    bytes: int = 0

    @classmethod
    def of(cls, paths: Iterable[Path]) -> "Usage":
        sizes = []
        for path in paths:
            with contextlib.suppress(FileNotFoundError):  # a running tune has moved it into place
                sizes.append(path.lstat().st_size)
        return cls(len(sizes), sum(sizes))


def usage() -> dict[str, Usage]:
    return {section: Usage.of(_files(section)) for section in SECTIONS}


def prune(dry_run: bool = False) -> Usage:
    """Deletes the binaries that no result serves with, and what killed processes left."""
    return _delete(_unneeded, dry_run)


def clear(dry_run: bool = False) -> Usage:
    return _delete(lambda: [path for section in SECTIONS for path in _files(section)], dry_run)


def _delete(choose: Callable[[], list[Path]], dry_run: bool) -> Usage:
    if dry_run or not cache.root().exists():
        return Usage.of(choose())
    with locks.deleting():
        paths = choose()
        freed = Usage.of(paths)
        for path in paths:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise CacheError(f"cannot delete {path}: {error.strerror}") from None
        _remove_empty_folders(paths)
    return freed


def _files(section: str) -> Iterator[Path]:
    """A symlink counts as a file, whatever it points to."""
    top, pattern = cache.root() / section, re.compile(SECTIONS[section], re.S)
    if top.is_symlink():
        return
    for parent, folders, names in os.walk(top):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for path in (Path(parent, name) for name in (*names, *links)):
            if pattern.fullmatch(path.relative_to(top).as_posix()):
                yield path


def _remove_empty_folders(deleted: Iterable[Path]) -> None:
    root = cache.root()
    folders = {folder for path in deleted for folder in path.relative_to(root).parents[:-1]}
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):  # it holds something else
            (root / folder).rmdir()


def _unneeded() -> list[Path]:
    serving = {key for _, result in store.everything() for key in _serving_keys(result)}
    built = binaries.found(path.stem for path in _files("binaries") if path.suffix == ".json")
    files = {binary.file for binary in built if binary.key in serving}
    # The other kernels of a library that stays cost nothing to keep.
    kept = {
        path
        for binary in built
        if binary.file in files
        for path in (binary.path, binary.source_path, binaries.entry_path(binary.key))
    }
    leftovers = [path for section in SECTIONS for path in _files(section) if re.fullmatch(ASIDE, path.name)]
    unused = [path for path in _files("binaries") if path not in kept]
    return list(dict.fromkeys([*unused, *leftovers, *_files("scratch"), *_files("locks")]))


def _serving_keys(result: Result) -> Iterator[str]:
    """A runner-up that beat torch serves where the winner declines a nearby M, or its family is left out.

    A search that was interrupted keeps all that it has tried, so that it can resume.
    """
    if not result.measured:
        yield from (trial.binary for trial in result.trials if trial.binary)
    for trial in result.finalists:
        if trial.is_torch:
            return
        if trial.binary:
            yield trial.binary
