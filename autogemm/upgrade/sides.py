"""Turns OLD or NEW, as the user wrote it, into a copy of CUTLASS or a snapshot."""

import os
import re
import shutil
import sys
import zipfile
import zlib
from functools import partial
from pathlib import Path

from autogemm import cache
from autogemm.cache.binaries import checksum
from autogemm.compiler.backends import package_version
from autogemm.compiler.diagnostics import last_line
from autogemm.compiler.processes import execute
from autogemm.cutlass_bridge import Installation, Repository, is_url, locate
from autogemm.errors import InputError, ToolchainError
from autogemm.kernel import digest
from autogemm.upgrade.evidence import Evidence

INSTALLED = "installed"
_VERSION = re.compile(
    r"(?:v|nvidia[-_]cutlass==)?([0-9]+(?:\.[0-9]+){1,3}(?:(?:a|b|rc|\.dev|\.post)[0-9]+)?)"
)
_DOWNLOAD_SECONDS = 600


def resolve(side: str | os.PathLike[str]) -> Installation | Evidence:
    """A path that exists wins over a version of the same spelling. Raises InputError."""
    if not isinstance(side, str | os.PathLike) or not str(side).strip():
        raise InputError(f"a version of CUTLASS is a path or a number such as '4.2.0', not {side!r}")
    try:
        return _resolve(os.fspath(side))
    except ToolchainError as error:
        raise InputError(str(error)) from None


def _resolve(side: str) -> Installation | Evidence:
    if is_url(side):
        return Installation.fetched(Repository.parse(side))
    path = Path(os.path.expanduser(side))
    if os.path.isdir(path):
        if installation := Installation.at(path):
            return installation
        raise InputError(f"{side} is neither a checkout of CUTLASS nor an unpacked nvidia-cutlass wheel")
    if os.path.exists(path):
        return _from_wheel(path) if path.suffix == ".whl" or zipfile.is_zipfile(path) else Evidence.read(path)
    if side == INSTALLED:
        return locate()
    if version := _VERSION.fullmatch(side):
        return _from_index(version[1])
    raise InputError(
        f"{side} does not exist; give a checkout, git+URL@TAG, a wheel, a snapshot, a version like 4.2.0, "
        f"or {INSTALLED}"
    )


def _from_wheel(wheel: Path) -> Installation:
    try:
        key = checksum(wheel.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {wheel}: {error.strerror}") from None
    return Installation.kept(cache.root() / "wheels" / key, wheel.name, partial(_extract, wheel))


def _from_index(version: str) -> Installation:
    return Installation.kept(
        cache.root() / "wheels" / digest("nvidia-cutlass", version),
        f"nvidia-cutlass {version}",
        lambda folder: _extract(_download(version, folder.parent), folder),
    )


def _extract(wheel: Path, folder: Path) -> None:
    """The generator, the headers and the version, without the examples and tools."""
    wanted = re.compile(r"cutlass_library/([^/]+\.py|source/include/.+)|[^/]+\.dist-info/METADATA")
    try:
        with zipfile.ZipFile(wheel) as archive:
            if escaping := [name for name in archive.namelist() if ".." in name.split("/")]:
                raise InputError(f"{wheel.name} is refused: its file {escaping[0]!r} points outside it")
            archive.extractall(folder, [name for name in archive.namelist() if wanted.fullmatch(name)])
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise InputError(f"{wheel.name} is not a whole wheel ({error}); download it again") from None


def _download(version: str, folder: Path) -> Path:
    """By pip, so that the user's index and proxy settings hold. Wheels only: nothing is built or run."""
    # Not find_spec: asked for pip, setuptools turns off its distutils, and a later torch.compile fails.
    pip = [sys.executable, "-m", "pip"] if package_version("pip") else [shutil.which("pip") or ""]
    if not pip[0]:
        raise InputError(f"pip is needed to download nvidia-cutlass {version}; install it, or give a wheel")
    options = ["--no-deps", "--only-binary=:all:", "--no-input", "--disable-pip-version-check"]
    command = [*pip, "download", *options, f"--dest={folder}", f"nvidia-cutlass=={version}"]
    status, log = execute(command, _DOWNLOAD_SECONDS)
    if not status and (wheel := next(folder.glob("*.whl"), None)):
        return wheel
    cause = last_line(log)
    raise InputError(f"cannot download nvidia-cutlass {version} ({cause}); give a wheel or a checkout")
