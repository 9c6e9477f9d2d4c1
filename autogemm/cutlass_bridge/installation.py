"""Finds a copy of CUTLASS, and tells one from another, without importing it."""

from __future__ import annotations

import importlib.machinery
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from autogemm import cache, settings
from autogemm.cache import locks, scratch
from autogemm.cutlass_bridge.repository import Repository, is_url
from autogemm.errors import CacheError, ToolchainError
from autogemm.kernel import digest
from autogemm.log import logger
from autogemm.templates import tree_digest

PACKAGE = "cutlass_library"

# The generator and the headers, below the root of each kind of copy.
_LAYOUTS = (
    (PACKAGE, f"{PACKAGE}/source/include"),  # a wheel
    (f"python/{PACKAGE}", "include"),  # a checkout
    ("tools/library/scripts", "include"),  # a checkout before 3.2.1
)
_COMMIT = "autogemm-commit"  # a file that we add to a copy from a repository

# Why a repository could not be fetched. A program asks for CUTLASS often, and waits for the network once.
_unfetched: dict[tuple[Repository, Path], str] = {}


@dataclass(frozen=True)
class Installation:
    path: Path
    generator: Path  # the folder of generator.py
    include: Path

    @classmethod
    def at(cls, path: Path) -> Installation | None:
        """The checkout or unpacked wheel at `path`, which may also be a wheel's cutlass_library."""
        path = path.resolve()
        root = path.parent if path.name == PACKAGE and os.path.isdir(path / "source") else path
        for generator, include in _LAYOUTS:
            if os.path.isfile(root / generator / "generator.py") and os.path.isdir(root / include):
                return cls(root, root / generator, root / include)
        return None

    @classmethod
    def kept(cls, home: Path, origin: str, fill: Callable[[Path], object]) -> Installation:
        """The copy at `home` in the cache. If there is none, one process has `fill` write it to a new folder.

        That folder is then renamed into place, so a copy in the cache is always whole.
        """
        if found := cls.at(home):
            return found
        with locks.adding(), locks.entry(home.name):
            if not cls.at(home):
                with scratch.folder() as folder, cache.writing(home):
                    fill(aside := folder / "copy")
                    if cls.at(aside):
                        shutil.rmtree(home, ignore_errors=True)
                        aside.rename(home)
            if found := cls.at(home):
                return found
        raise ToolchainError(f"{origin} holds no {PACKAGE} with headers; give a copy of CUTLASS")

    @classmethod
    def fetched(cls, repository: Repository) -> Installation:
        """Fetched once: if the tag or branch moves later, the copy stays at its commit."""

        def fill(folder: Path) -> None:
            logger().info("fetching %s", repository)
            paths = ["CMakeLists.txt", *(path for layout in _LAYOUTS for path in layout)]
            cache.write_bytes(folder / _COMMIT, repository.fetch(paths, folder).encode())

        return cls.kept(_home(repository), str(repository), fill)

    @property
    def commit(self) -> str:
        """Empty, unless we fetched it."""
        return _text(self.path / _COMMIT)

    @cached_property
    def version(self) -> str:
        """Such as "4.2.0", or "unknown". version.h exists from 3.4.1."""
        header = _text(self.include / "cutlass/version.h")
        if len(numbers := re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) +(\d+)", header)) == 3:
            return ".".join(numbers)
        wheels = " ".join(folder.name for folder in self.path.glob("nvidia_cutlass-*.dist-info"))
        cmake = _text(self.path / "CMakeLists.txt")
        found = re.search(r"(?:nvidia_cutlass-|CUTLASS VERSION )(\d+\.\d+\.\d+)", wheels + cmake)
        return found[1] if found else "unknown"

    def is_older_than(self, major: int, minor: int) -> bool:
        """A copy of unknown version counts as the newest."""
        return self.version != "unknown" and tuple(map(int, self.version.split("."))) < (major, minor)

    @cached_property
    def generator_digest(self) -> str:
        files = sorted(self.generator.glob("*.py"))
        return digest([(file.name, _text(file)) for file in files])

    @cached_property
    def content_digest(self) -> str:
        """Of the generator and the headers. Reading them all is slow, so the cache remembers the answer."""
        paths = (f"{folder}/{name}" for folder, _, names in os.walk(self.include) for name in names)
        files = {path: cache.version(path) for path in (*paths, *map(str, self.generator.glob("*.py")))}
        return cache.remembered(
            "cutlass", digest(files), lambda: digest(self.generator_digest, tree_digest(self.include))
        )

    @property
    def identity(self) -> str:
        """The version, and what tells a patched copy from the release."""
        return f"{self.version}+{self.content_digest[:8]}"

    @property
    def commit_note(self) -> str:
        """To follow the version, in what people read."""
        return f" (commit {self.commit[:12]})" if self.commit else ""


def locate() -> Installation:
    """AUTOGEMM_CUTLASS_DIR, or else the package nvidia-cutlass. Raises ToolchainError."""
    if chosen := settings.cutlass_dir():
        if is_url(chosen):
            return _from_setting(chosen)
        if found := Installation.at(Path(os.path.expanduser(chosen))):
            return found
        raise ToolchainError(
            f"AUTOGEMM_CUTLASS_DIR is {chosen}, which is neither a checkout of CUTLASS nor an unpacked "
            "nvidia-cutlass wheel; correct it or unset it"
        )
    package = importlib.machinery.PathFinder.find_spec(PACKAGE)
    for folder in (package and package.submodule_search_locations) or ():
        if found := Installation.at(Path(folder)) or Installation.at(Path(folder).parent.parent):
            return found
    raise ToolchainError("CUTLASS was not found; pip install nvidia-cutlass, or set AUTOGEMM_CUTLASS_DIR")


def _from_setting(text: str) -> Installation:
    try:
        repository = Repository.parse(text)
    except ToolchainError as error:
        raise ToolchainError(f"AUTOGEMM_CUTLASS_DIR cannot be read: {error}") from None
    if found := Installation.at(home := _home(repository)):
        return found
    if settings.mode() != "tune":  # a server builds nothing, and must not wait for the network
        raise ToolchainError(f"{repository} is not in the cache, and only AUTOGEMM_MODE=tune fetches it")
    if (repository, home) not in _unfetched:
        try:
            return Installation.fetched(repository)
        except (ToolchainError, CacheError) as error:
            _unfetched[repository, home] = str(error)
    raise ToolchainError(_unfetched[repository, home])


def _home(repository: Repository) -> Path:
    return cache.root() / "checkouts" / digest(str(repository))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
