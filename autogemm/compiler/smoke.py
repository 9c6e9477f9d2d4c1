"""Builds a kernel that writes a 1, as real kernels are built, and runs it. Nothing comes from the cache."""

import ctypes
import json
import sys
from pathlib import Path

from autogemm.compiler import backends, diagnostics
from autogemm.compiler.processes import execute, python_module
from autogemm.device import Device, driver
from autogemm.errors import LaunchError
from autogemm.kernel import Source


def build(compiler: str, device: Device, folder: Path) -> None:
    """Raises ToolchainError."""
    cuda = Source("smoke", Path(__file__).with_suffix(".cu").read_text())
    source = cuda if compiler == "nvcc" else backends.TRITON_CONTROL
    status, log = backends.build(backends.for_compiler(compiler, device), [source], folder)
    if status:
        raise diagnostics.broken_machine(compiler, log, status)


def run(compiler: str, device: Device, folder: Path) -> None:
    """What `build` left in `folder`, in a process of its own. Raises LaunchError."""
    status, log = execute(python_module(__name__, compiler, str(device.index), str(folder)))
    if status:
        raise LaunchError(f"{compiler}'s kernel does not run on {device.name}: {diagnostics.last_line(log)}")


def main() -> None:
    compiler, index, folder = sys.argv[1:]
    result = ctypes.c_int()
    try:
        if compiler == "triton":
            _run_cubin(Path(folder), int(index), result)
        elif status := ctypes.CDLL(f"{folder}/kernels.so").smoke(int(index), ctypes.byref(result)):
            raise LaunchError(driver.error_name(status))
    except OSError as error:
        sys.exit(f"{error}; set AUTOGEMM_CACHE_DIR to a disk that may hold programs")
    except LaunchError as error:
        sys.exit(f"{error}; check in nvidia-smi that the GPU is free, and its driver as new as the compiler")
    if result.value != 1:
        sys.exit(f"it wrote {result.value} in place of 1; check the GPU with nvidia-smi -q")


def _run_cubin(folder: Path, index: int, result: ctypes.c_int) -> None:
    launch = json.loads((folder / "launch.json").read_text())
    module, function, out, null = (ctypes.c_void_p() for _ in range(4))
    size = ctypes.c_size_t(ctypes.sizeof(result))
    driver.start()
    driver.use_device(index)
    driver.call("cuModuleLoadData", ctypes.byref(module), (folder / "kernel.cubin").read_bytes())
    driver.call("cuModuleGetFunction", ctypes.byref(function), module, launch["function"].encode())
    driver.call("cuMemAlloc_v2", ctypes.byref(out), size)
    parameters = [out, *[null] * launch["hidden_parameters"]]
    table = (ctypes.c_void_p * len(parameters))(*map(ctypes.addressof, parameters))
    driver.launch(index, function, 1, 1, 1, launch["threads"], 1, 1, 0, None, table, None)
    driver.call("cuMemcpyDtoH_v2", ctypes.byref(result), out, size)
