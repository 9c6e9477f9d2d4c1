"""Finds nvcc, and says how to call it."""

import contextlib
import functools
import importlib.util
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from autogemm import cache, settings
from autogemm.errors import CacheError, ToolchainError
from autogemm.kernel import digest

OLDEST = (12, 3)
INSTALL_HINT = (
    "pip install 'cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]>=13,<14', or set CUDA_HOME or AUTOGEMM_NVCC"
)

# A static runtime, with every symbol hidden: a library then needs only the driver, and hundreds of them
# can share a process with torch's own runtime.
_FLAGS = (
    *("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xptxas=-v"),
    *("-shared", "-cudart=static", "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing,-Wno-psabi"),
    "-Xlinker=--exclude-libs,ALL,--gc-sections,--strip-all",
)


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: str  # "13.0.88"

    def command(
        self, source: Path, library: Path, flags: Sequence[str], includes: Sequence[Path]
    ) -> list[str]:
        # NVIDIA's wheels keep their libraries in lib, where nvcc does not look.
        search = [f"-I{folder}" for folder in includes] + [f"-L{self.path.parent.parent / 'lib'}"]
        return [str(self.path), *flags, *search, str(source), "-o", str(library)]


def flags(arch: str) -> tuple[str, ...]:
    if arch == "cpu":
        return _FLAGS
    # `-arch=sm_90a` would add a plain sm_90 pass, which rejects wgmma.
    return (*_FLAGS, f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}")


def find() -> Nvcc:
    """AUTOGEMM_NVCC, or else the first that is new enough in CUDA_HOME, PATH and NVIDIA's wheels."""
    problems = []
    for path in _places():
        try:
            return _probe(path, _fingerprint(path))
        except ToolchainError as error:
            problems.append(str(error))
    raise ToolchainError(f"{problems[0] if problems else 'nvcc was not found'}; {INSTALL_HINT}")


def remembered_version() -> str | None:
    """The version that `find` gives, without running an nvcc that this cache has seen before."""
    try:
        note = cache.root() / "toolchains" / f"{digest([_fingerprint(path) for path in _places()])}.json"
        if (entry := cache.read_entry(note)) and "nvcc" in entry:
            return str(entry["nvcc"])
        version = find().version
    except ToolchainError:
        return None
    with contextlib.suppress(CacheError):
        cache.write_entry(note, {"nvcc": version})
    return version


def _places() -> Iterator[Path]:
    if chosen := settings.nvcc():
        if not (found := shutil.which(Path(chosen).expanduser())):
            raise ToolchainError(f"AUTOGEMM_NVCC is {chosen}, which is not a program; correct it or unset it")
        yield Path(found).absolute()
        return
    home, on_path, wheels = settings.cuda_home(), shutil.which("nvcc"), importlib.util.find_spec("nvidia")
    if home and (home / "bin/nvcc").is_file():
        yield home / "bin/nvcc"
    if on_path:
        yield Path(on_path).absolute()
    for folder in (wheels and wheels.submodule_search_locations) or ():
        yield from sorted(Path(folder).glob("*/bin/nvcc"), reverse=True)


def _fingerprint(path: Path) -> str:
    status = path.stat()
    return digest(str(path.resolve()), status.st_size, status.st_mtime_ns)


@functools.cache
def _probe(path: Path, _fingerprint: str) -> Nvcc:
    try:
        output = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"{path} does not run: {error}") from None
    if not (found := re.search(r"V((\d+)\.(\d+)\.\d+)", output)):
        raise ToolchainError(f"{path} --version names no CUDA version")
    if (int(found[2]), int(found[3])) < OLDEST:
        raise ToolchainError(
            f"{path} is CUDA {found[1]}, and autogemm needs {OLDEST[0]}.{OLDEST[1]} or later"
        )
    return Nvcc(path, found[1])
