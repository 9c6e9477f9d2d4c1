"""Finds an nvcc that suits the GPU and its driver, and says how to call it."""

import functools
import glob
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from autogemm import cache, settings
from autogemm import device as devices
from autogemm.device import Device, driver
from autogemm.device.driver import OLDEST_CUDA
from autogemm.errors import ToolchainError
from autogemm.kernel import digest

TOOLKIT_PARENTS = (Path("/usr/local"), Path("/opt"))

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
    archs: tuple[str, ...] = ()  # that it builds for, such as "sm_90"; empty if it does not say

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")[:2]))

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


def find(device: Device | None = None) -> Nvcc:
    """AUTOGEMM_NVCC, or else the first one installed that suits `device`: by default, the first GPU."""
    device = device or devices.target()
    problems = []
    for path in _places():
        try:
            return _require_fit(_probe(path, _fingerprint(path)), device)
        except ToolchainError as error:
            problems.append(str(error))
    if settings.nvcc():
        raise ToolchainError(f"AUTOGEMM_NVCC cannot be used: {problems[0]}; correct it or unset it")
    raise ToolchainError(f"{'; '.join(problems) or 'nvcc was not found'}; {_remedy(device)}")


def remembered_version(device: Device | None = None) -> str | None:
    """The version that `find` gives, without running an nvcc that this cache has seen before."""
    device = device or devices.target()
    try:
        key = digest([_fingerprint(path) for path in _places()], device.arch, _driver_version(device))
        return cache.remembered("nvcc", key, lambda: find(device).version)
    except ToolchainError:
        return None


def _driver_version(device: Device) -> tuple[int, int] | None:
    """None where the kernels will not run on a GPU of this machine, so that its driver has no say."""
    return driver.cuda_version() if device.kind == "cuda" and device.index is not None else None


def _require_fit(nvcc: Nvcc, device: Device) -> Nvcc:
    """Libraries hold machine code and no PTX, so a driver runs those of a later minor version too."""
    runs = _driver_version(device)
    if nvcc.release < OLDEST_CUDA:
        misfit = f"and autogemm needs {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]} or later"
    elif runs and nvcc.release[0] > runs[0]:
        misfit = f"whose kernels this driver, for CUDA {runs[0]}.{runs[1]}, cannot run"
    elif device.kind == "cuda" and nvcc.archs and device.arch.removesuffix("a") not in nvcc.archs:
        misfit = f"which cannot build for {device.arch}"
    else:
        return nvcc
    raise ToolchainError(f"{nvcc.path} is CUDA {nvcc.version}, {misfit}")


def _remedy(device: Device) -> str:
    runs = _driver_version(device)
    if runs is None or runs[0] >= 13:
        return "pip install 'autogemm[nvcc]' ([nvcc12] beside a torch built for CUDA 12), or set CUDA_HOME"
    upgrade = f"install {driver.needed_for(13)}"
    if runs[0] < OLDEST_CUDA[0]:
        return upgrade
    # NVIDIA's wheels for CUDA 12 hold ptxas, but no nvcc.
    return f"set CUDA_HOME to a CUDA 12 toolkit, such as conda-forge's cuda-nvcc=12, or {upgrade}"


def _places() -> list[Path]:
    if chosen := settings.nvcc():
        if not (found := shutil.which(os.path.expanduser(chosen))):
            raise ToolchainError(f"AUTOGEMM_NVCC is {chosen}, which is not a program; correct it or unset it")
        return [Path(found).absolute()]
    distinct: dict[str, Path] = {}
    for folder in _folders():
        if found := shutil.which(folder.absolute() / "nvcc"):
            distinct.setdefault(os.path.realpath(found), Path(found))
    return list(distinct.values())


def _folders() -> Iterator[Path]:
    """Where an nvcc may be, in the order of preference."""
    if home := settings.cuda_home():
        yield home / "bin"
    yield from map(Path, os.get_exec_path())
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        yield from sorted(Path(folder).glob("*/bin"), reverse=True)
    yield Path(sys.prefix, "bin")  # a conda environment that is not activated
    for parent in TOOLKIT_PARENTS:
        yield parent / "cuda/bin"
        yield from sorted(map(Path, glob.glob(f"{parent}/cuda-*/bin")), reverse=True)


def _fingerprint(path: Path) -> str:
    try:
        status = path.stat()
    except OSError as error:
        raise ToolchainError(f"{path} cannot be read: {error.strerror}") from None
    return digest(str(path.resolve()), status.st_size, status.st_mtime_ns)


@functools.cache
def _probe(path: Path, _fingerprint: str) -> Nvcc:
    def ask(flag: str) -> str:
        try:
            return subprocess.run([path, flag], capture_output=True, errors="replace", timeout=60).stdout
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ToolchainError(f"{path} does not run: {error}") from None

    if not (found := re.search(r"V(\d+\.\d+\.\d+)", ask("--version"))):
        raise ToolchainError(f"{path} --version names no CUDA version")
    return Nvcc(path, found[1], tuple(re.findall(r"sm_\d+", ask("--list-gpu-code"))))
