"""What a machine needs to load a bundle's binaries. It is read from them, so it is known of any bundle."""

import ctypes
import functools
import platform
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from autogemm.cache.bundle.contents import Bundle
from autogemm.device import driver

Version = tuple[int, ...]

_NUMBER = rb"(\d{1,4}(?:\.\d{1,4}){1,3})"
_CUDA = rb"Cuda compilation tools, release " + _NUMBER  # a note in device code, from CUDA 13 on
_GLIBC = rb"\0GLIBC_" + _NUMBER  # the versions of the symbols that a library asks for
_GLIBCXX = rb"\0GLIBCXX_" + _NUMBER


def unmet(bundle: Bundle) -> list[str]:
    """The needs that this machine fails, each with what it has."""
    return [f"{need}, and this machine has {instead}" for need, instead in needs(bundle) if instead]


def require_loadable(bundle: Bundle) -> None:
    """Raises ValueError, with the reason, unless it is sound and this machine meets its needs."""
    bundle.check()
    if lacks := unmet(bundle):
        raise ValueError(f"they need {lacks[0]}")


def needs(bundle: Bundle) -> Iterator[tuple[str, str | None]]:
    """The oldest driver and libraries that will do, each with what this machine has if that is older."""
    on_gpu = [bundle.binary(result) for _, result in bundle.results if result.arch != "cpu"]
    if device_code := [bundle.files[name] for name in {binary.file for binary in on_gpu if binary}]:
        major, cuda = max(_newest(_CUDA, device_code), driver.OLDEST_CUDA)[0], driver.cuda_version()
        # A machine with no driver, such as where an image is built, is not asked for one.
        yield driver.needed_for(major), f"one for CUDA {_dotted(cuda)}" if cuda and cuda[0] < major else None
    if glibc := _newest(_GLIBC, bundle.files.values()):
        own = _parse(platform.libc_ver()[1])
        yield f"glibc {_dotted(glibc)} or later", _dotted(own) or "another C library" if own < glibc else None
    if glibcxx := _newest(_GLIBCXX, bundle.files.values()):
        own = _own_glibcxx()
        lacking = (_dotted(own) or "none") if own < glibcxx else None
        yield f"a libstdc++ with GLIBCXX_{_dotted(glibcxx)}", lacking


@functools.cache
def _own_glibcxx() -> Version:
    try:
        ctypes.CDLL("libstdc++.so.6")
        loaded = [Path(part.path) for part in psutil.Process().memory_maps() if "/libstdc++.so" in part.path]
        return _newest(_GLIBCXX, (path.read_bytes() for path in loaded))
    except OSError:
        return ()


def _newest(pattern: bytes, files: Iterable[bytes]) -> Version:
    return max((_parse(found.decode()) for file in files for found in re.findall(pattern, file)), default=())


def _parse(text: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", text)))


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
