"""The two compilers, behind one interface: a command to run, and the binaries that it leaves."""

import functools
import importlib.metadata
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from autogemm import settings, templates
from autogemm.cache import binaries
from autogemm.cache.binaries import Binary
from autogemm.compiler import diagnostics, nvcc
from autogemm.compiler.processes import execute, python_module
from autogemm.device import Device
from autogemm.device.arch import Arch
from autogemm.errors import ToolchainError
from autogemm.kernel import Source, digest

_TIMEOUT_SECONDS = 1800

# The least that takes every stage of each compiler. If it fails to build, no kernel is to blame.
_CUDA_CONTROL = "__global__ void autogemm_control(int* out) { *out = 1; }\n"
TRITON_CONTROL = Source(
    "autogemm_control",
    """
import triton
import triton.language as tl

PARAMETERS, ALIGNED, MULTIPLES, TILE, OPTIONS = {"out": ("*i32", "out.0")}, {}, {}, (1, 1), {}

@triton.jit
def gemm(out):
    tl.store(out, 1)
""",
    "triton",
)


@functools.cache
def package_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


class NvccBackend:
    largest_batch = 8

    def __init__(self, device: Device) -> None:
        self._nvcc, self._flags = nvcc.find(device), nvcc.flags(device.arch)
        self._tree_digest = functools.cache(templates.tree_digest)

    def key(self, source: Source) -> str:
        """Changes with anything that could change the binary."""
        text = source.preamble + source.text
        included = templates.own_headers(text), list(map(self._tree_digest, source.include_dirs))
        return digest(text, self._flags, source.flags, self._nvcc.version, *included, *settings.nvcc_flags())

    def prepare(self, sources: Sequence[Source], folder: Path) -> list[str]:
        """Writes the sources into `folder`, and gives the command that builds them there."""
        first = sources[0]
        # Each kernel gets its own file name in diagnostics, which tells whose error spoiled a batch.
        texts = [f'#line 1 "{source.symbol}.cu"\n{source.text}' for source in sources]
        (folder / "kernels.cu").write_text("\n".join([first.preamble, *texts]))
        includes = (templates.INCLUDE, *first.include_dirs)
        return self._nvcc.command(
            Path("kernels.cu"), Path("kernels.so"), (*self._flags, *first.flags), includes
        )

    def collect(self, sources: Sequence[Source], folder: Path, log: str) -> list[Binary]:
        """Moves what the command built into the cache."""
        library, text = (folder / "kernels.so").read_bytes(), (folder / "kernels.cu").read_text()
        file = binaries.add_file(library, ".so", text)
        return [Binary(self.key(s), file, s.symbol, diagnostics.resources(log, s.symbol)) for s in sources]

    def control(self, sources: Sequence[Source]) -> Source:
        """A source with the same headers and flags, that builds wherever the machine is in order."""
        includes = re.findall(r"^#include\b.*\n", "".join(source.text for source in sources), re.M)
        return replace(sources[0], symbol="autogemm_control", text="".join([*includes, _CUDA_CONTROL]))


class TritonBackend:
    largest_batch = 1

    def __init__(self, arch: Arch) -> None:
        self._capabilities = arch.capability, arch.portable.capability
        self._version = package_version("triton")
        if self._version is None:
            raise ToolchainError("Triton is not installed; pip install triton")
        self._program = templates.tree_digest(Path(__file__).parent, "triton_aot.py")

    def key(self, source: Source) -> str:
        return digest(source.text, self._capabilities, self._version, self._program)

    def prepare(self, sources: Sequence[Source], folder: Path) -> list[str]:
        (folder / "kernel.py").write_text(sources[0].text)
        return python_module("autogemm.compiler.triton_aot", *map(str, self._capabilities))

    def collect(self, sources: Sequence[Source], folder: Path, log: str) -> list[Binary]:
        file = binaries.add_file((folder / "kernel.cubin").read_bytes(), ".cubin", sources[0].text)
        launch = json.loads((folder / "launch.json").read_text())
        symbol, resources = launch.pop("function"), diagnostics.resources(log, "")
        return [Binary(self.key(sources[0]), file, symbol, resources, launch)]

    def control(self, sources: Sequence[Source]) -> Source:
        return TRITON_CONTROL


Backend = NvccBackend | TritonBackend


def for_compiler(compiler: str, device: Device) -> Backend:
    """Raises ToolchainError where it is missing, or does not suit the device."""
    return NvccBackend(device) if compiler == "nvcc" else TritonBackend(device.facts)


def build(
    backend: Backend, sources: Sequence[Source], folder: Path, interrupt: Callable[[], None] = lambda: None
) -> tuple[int, str]:
    """The compiler's status and its log, in English. A low priority spares the worker's launches."""
    environment = {**os.environ, "TMPDIR": str(folder), "LC_ALL": "C"}
    command = backend.prepare(sources, folder)
    return execute(command, _TIMEOUT_SECONDS, interrupt, niceness=10, cwd=folder, env=environment)
