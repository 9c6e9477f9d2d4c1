"""What a machine needs to load a bundle's binaries. It is read from them, so it is known of any bundle."""

import ctypes
import functools
import platform
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from autogemm.cache.bundle.contents import Bundle
from autogemm.device import driver

Version = tuple[int, ...]

_NUMBER = rb"(\d{1,4}(?:\.\d{1,4}){1,3})"
_CUDA = rb"Cuda compilation tools, release " + _NUMBER  # a note in device code, from CUDA 13 on
_GLIBC = rb"\0GLIBC_" + _NUMBER  # the versions of the symbols that a library asks for
_GLIBCXX = rb"\0GLIBCXX_" + _NUMBER


@dataclass(frozen=True)
class Needs:
    """The oldest versions that will do. What is not needed at all is 0, or empty."""

    cuda: int
    glibc: Version
    glibcxx: Version

    def __str__(self) -> str:
        return ", ".join(self._words().values())

    def _words(self) -> dict[str, str]:
        words = {
            "cuda": driver.needed_for(self.cuda),
            "glibc": f"glibc {_dotted(self.glibc)} or later",
            "glibcxx": f"a libstdc++ with GLIBCXX_{_dotted(self.glibcxx)}",
        }
        return {name: text for name, text in words.items() if getattr(self, name)}

    def unmet(self) -> list[str]:
        """By this machine. One with no driver, such as where an image is built, is not asked for one."""
        here = {}
        if (cuda := driver.cuda_version()) and cuda[0] < self.cuda:
            here["cuda"] = f"one for CUDA {_dotted(cuda)}"
        if (glibc := _parse(platform.libc_ver()[1])) < self.glibc:
            here["glibc"] = _dotted(glibc) or "another C library"
        if self.glibcxx and (glibcxx := _own_glibcxx()) < self.glibcxx:
            here["glibcxx"] = _dotted(glibcxx) or "none"
        return [f"{self._words()[name]}, and this machine has {found}" for name, found in here.items()]


def needs(bundle: Bundle) -> Needs:
    on_gpu = [bundle.binary(result) for _, result in bundle.results if result.arch != "cpu"]
    device_code = [bundle.files[name] for name in {binary.file for binary in on_gpu if binary}]
    cuda = max(_newest(_CUDA, device_code), driver.OLDEST_CUDA)[0] if device_code else 0
    return replace(library_needs(bundle.files.values()), cuda=cuda)


def library_needs(files: Collection[bytes]) -> Needs:
    """Of the C and C++ libraries alone."""
    return Needs(0, _newest(_GLIBC, files), _newest(_GLIBCXX, files))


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
