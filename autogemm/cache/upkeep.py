"""Measures, prunes and clears the cache.

AUTOGEMM_CACHE_DIR may name a folder that holds other things, even a `results` of the user's own. So a
file is deleted only if its whole path is one that autogemm makes, and no symlink is ever followed.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from autogemm import cache
from autogemm.cache import ASIDE, binaries, locks, migrations, store
from autogemm.cache.schema import KEY, MODEL
from autogemm.errors import CacheError

_OWN_FILES = (
    *migrations.OLDER_FILES,
    rf"tables/{MODEL}/{KEY}/({store.NAME}|{ASIDE})",
    rf"races/{MODEL}/({KEY}\.json|{ASIDE})",
    rf"binaries/({KEY}\.(json|so|cu|cubin|py)|{ASIDE})",
    rf"catalogs/({KEY}\.json|{ASIDE})",
    rf"links/{KEY}/(cutlass_library|{ASIDE})",
    rf"wheels/{KEY}/.+",
    rf"toolchains/({KEY}\.json|{ASIDE})",
    r"scratch/tmp\w{8}/.+",
    rf"locks/{KEY}\.lock",
)
SECTIONS = tuple(dict.fromkeys(pattern.partition("/")[0] for pattern in _OWN_FILES))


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
    return _delete(lambda: list(_files(*SECTIONS)), dry_run)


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


def _files(*sections: str) -> Iterator[Path]:
    """A symlink counts as a file, whatever it points to."""
    root, own = cache.root(), re.compile("|".join(_OWN_FILES), re.S)
    tops = (root / section for section in sections if not (root / section).is_symlink())
    for parent, folders, names in itertools.chain(*map(os.walk, tops)):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for path in (Path(parent, name) for name in (*names, *links)):
            if own.fullmatch(path.relative_to(root).as_posix()):
                yield path


def _remove_empty_folders(deleted: Iterable[Path]) -> None:
    root = cache.root()
    folders = {folder for path in deleted for folder in path.relative_to(root).parents[:-1]}
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):  # it holds something else
            (root / folder).rmdir()


def _unneeded() -> list[Path]:
    """A runner-up that beat torch serves where the winner declines a nearby M, or its family is left out.

    A search that was interrupted keeps all that it has tried, so that it can resume.
    """
    serving = {
        trial.binary for _, x in store.everything() for trial in (x.kernels if x.measured else x.trials)
    }
    built = binaries.found(path.stem for path in _files("binaries") if path.suffix == ".json")
    files = {binary.file for binary in built if binary.key in serving}
    # The other kernels of a library that stays cost nothing to keep.
    kept = {
        path
        for binary in built
        if binary.file in files
        for path in (binary.path, binary.source_path, binaries.entry_path(binary.key))
    }
    leftovers = [path for path in _files(*SECTIONS) if re.fullmatch(ASIDE, path.name)]
    unused = [path for path in _files("binaries") if path not in kept]
    return list(dict.fromkeys([*unused, *leftovers, *_files("scratch", "locks")]))
