"""Measures, prunes and clears the cache.

AUTOGEMM_CACHE_DIR may name a folder that holds other things, even a `results` of the user's own. So a
file is deleted only if its whole path is one that autogemm makes, and no symlink is ever followed.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from autogemm import cache
from autogemm.cache import ASIDE, binaries, locks, migrations, store
from autogemm.cache.schema import KEY, MODEL
from autogemm.errors import CacheError

_OWN_FILES = (
    *migrations.OLDER_FILES,
    rf"tables/{MODEL}/{KEY}/({store.NAME}|{ASIDE})",
    rf"races/{MODEL}/({KEY}\.json|{ASIDE})",
    rf"cards/({MODEL}\.json|{ASIDE})",
    rf"binaries/({KEY}\.(json|so|cu|cubin|py)|{ASIDE})",
    rf"catalogs/({KEY}\.json|{ASIDE})",
    rf"links/{KEY}/(cutlass_library|{ASIDE})",
    rf"wheels/{KEY}/.+",
    rf"checkouts/{KEY}/.+",
    rf"toolchains/({KEY}\.json|{ASIDE})",
    r"scratch/tmp\w{8}/.+",
    rf"locks/{KEY}\.lock",
)
SECTIONS = tuple(dict.fromkeys(pattern.partition("/")[0] for pattern in _OWN_FILES))


def sizes(paths: Iterable[Path]) -> list[int]:
    """The bytes of each file that is still there."""
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # a running tune has moved it into place
            found.append(path.lstat().st_size)
    return found


def delete(choose: Callable[[], Iterable[Path]], dry_run: bool) -> list[int]:
    """Deletes `files` or the `unneeded` ones, which it lists while no tune runs. Gives their sizes."""
    if dry_run or not cache.root().exists():
        return sizes(choose())
    with locks.deleting():
        paths = list(choose())
        freed = sizes(paths)
        for path in paths:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise CacheError(f"cannot delete {path}: {error.strerror}") from None
        _remove_empty_folders(paths)
    return freed


def files(*sections: str) -> Iterator[Path]:
    """Our files in these sections, or in all. A symlink counts as a file, whatever it points to."""
    root, own = cache.root(), re.compile("|".join(_OWN_FILES), re.S)
    tops = (root / section for section in sections or SECTIONS if not (root / section).is_symlink())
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


def unneeded() -> list[Path]:
    """The binaries that no result serves with, and what killed processes left.

    A runner-up that beat torch serves where the winner declines a nearby M, or its family is left out.
    A search that was interrupted keeps all that it has tried, so that it can resume.
    """
    serving = {
        trial.binary for _, x in store.everything() for trial in (x.kernels if x.measured else x.trials)
    }
    built = binaries.found(path.stem for path in files("binaries") if path.suffix == ".json")
    libraries = {binary.file for binary in built if binary.key in serving}
    # The other kernels of a library that stays cost nothing to keep.
    kept = {
        path
        for binary in built
        if binary.file in libraries
        for path in (binary.path, binary.source_path, binaries.entry_path(binary.key))
    }
    leftovers = [path for path in files() if re.fullmatch(ASIDE, path.name)]
    unused = [path for path in files("binaries") if path not in kept]
    return list(dict.fromkeys([*unused, *leftovers, *files("scratch", "locks")]))
