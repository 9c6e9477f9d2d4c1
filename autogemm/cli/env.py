"""autogemm env"""

import contextlib
import importlib.metadata
import os
import platform
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.text import Text

from autogemm import cache, device, families, settings
from autogemm.cache import scratch
from autogemm.cli import options, output
from autogemm.compiler import diagnostics, nvcc, smoke
from autogemm.compiler.backends import package_version
from autogemm.compiler.processes import execute
from autogemm.cutlass_bridge import locate
from autogemm.device import driver
from autogemm.errors import AutogemmError, CacheError, InputError, ToolchainError
from autogemm.version import VERSION

_ONLY_TO_TUNE = {"triton", "nvcc", "c++", "cutlass", "nvcc kernel", "triton kernel"}
_TORCH_KERNEL = "import torch; assert torch.ones(8, device='cuda').sum().item() == 8"


def env(as_json: options.Json = False) -> None:
    """Build and run a kernel, and print what is wrong and how to mend it.

    It exits with 1 if there is a problem, and a missing GPU is one. If AUTOGEMM_MODE is frozen or strict, the
    compilers and CUTLASS are checked but not needed. The JSON has `checks`, each with `name`, `ok`, `detail`
    and `needed`.
    """
    checks: dict[str, Callable[[], str]] = {
        "autogemm": lambda: f"{VERSION}, on Python {platform.python_version()} at {sys.executable}",
        "gpu": _gpus,
        "torch": _torch,
        "triton": lambda: _package("triton"),
        "nvcc": _nvcc,
        "c++": _host_compiler,
        "cutlass": _cutlass,
        "families": _families,
        "cache": _cache,
        "settings": _settings,
        "nvcc kernel": lambda: _kernel("nvcc"),
        "triton kernel": lambda: _kernel("triton"),
    }
    findings = [_run(name, check) for name, check in checks.items()]
    if as_json:
        output.as_json({"checks": findings})
    else:
        output.table(("part", "state", "detail"), [(x["name"], _state(x), x["detail"]) for x in findings])
    if wrong := [x["name"] for x in findings if x["needed"] and not x["ok"]]:
        raise AutogemmError(f"these checks failed: {', '.join(wrong)}")


def _families() -> str:
    installed = {entry.name for entry in importlib.metadata.entry_points(group=families.GROUP)}
    if broken := sorted(installed - families.registry().keys()):
        raise ToolchainError(f"{', '.join(broken)} cannot be loaded; mend or uninstall the package")
    return ", ".join([*families.select(), families.ATEN])


def _run(name: str, check: Callable[[], str]) -> dict[str, Any]:
    try:
        ok, detail = True, check()
    except (AutogemmError, OSError) as error:
        ok, detail = False, str(error)
    return {"name": name, "ok": ok, "detail": detail, "needed": _may_tune() or name not in _ONLY_TO_TUNE}


def _state(finding: dict[str, Any]) -> Text:
    fault = Text("problem", "red") if finding["needed"] else Text("not needed", "yellow")
    return Text("ok", "green") if finding["ok"] else fault


def _may_tune() -> bool:
    with contextlib.suppress(InputError):  # which the check of the settings reports
        return settings.mode() == "tune"
    return True


def _gpus() -> str:
    found = device.gpus() or device.find_gpus()  # the second raises what is wrong with the driver
    if not found:
        raise ToolchainError(
            "none was found, so kernels are compiled but not timed; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    models = Counter(f"{gpu.name} ({gpu.arch}, {gpu.sm_count} SMs)" for gpu in found)
    words = [f"{count} × {model}" for model, count in models.items()]
    if version := driver.cuda_version():
        words.append(f"with a driver for CUDA {version[0]}.{version[1]}")
    return ", ".join(words)


def _package(name: str) -> str:
    if version := package_version(name):
        return version
    raise ToolchainError(f"not installed; pip install {name}")


def _torch() -> str:
    version = _package("torch")
    if version.endswith("+cpu"):
        raise ToolchainError(f"{version} cannot run on a GPU; install a CUDA build of torch to tune")
    if device.gpus():
        status, log = execute([sys.executable, "-P", "-c", _TORCH_KERNEL])
        if status:
            cause = next((line for line in log.splitlines()[::-1] if "Error: " in line), log)
            raise ToolchainError(
                f"{version} cannot run on this GPU ({diagnostics.last_line(cause)}); "
                "install a build of torch that suits the GPU and its driver"
            )
    return version


def _nvcc() -> str:
    found = nvcc.find()
    return f"{found.version} at {found.path}"


def _host_compiler() -> str:
    if path := shutil.which(os.environ.get("NVCC_CCBIN") or "g++"):
        return path
    raise ToolchainError("nvcc needs g++, which is not on PATH; install it, as with apt install g++")


def _kernel(compiler: str) -> str:
    """For one GPU of each architecture; and in the cache, whose disk may forbid programs."""
    done = []
    for gpu in {gpu.arch: gpu for gpu in reversed(device.gpus())}.values() or [device.target()]:
        with scratch.folder() if _may_tune() else tempfile.TemporaryDirectory() as folder:
            smoke.build(compiler, gpu, Path(folder))
            if gpu.index is None:
                return f"built for {gpu.arch}; there is no GPU to run it"
            smoke.run(compiler, gpu, Path(folder))
        done.append(f"built for {gpu.arch}, and ran on {gpu.name}")
    return "; ".join(done)


def _cutlass() -> str:
    found = locate()
    return f"{found.version}{found.commit_note} at {found.generator}"


def _cache() -> str:
    root = cache.root()
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    if os.access(existing, os.W_OK):
        return str(root)
    if settings.mode() == "tune":
        raise CacheError(f"{root} is read-only; set AUTOGEMM_CACHE_DIR to tune, or AUTOGEMM_MODE=frozen")
    return f"{root}, read-only"


def _settings() -> str:
    settings.check()
    effort = settings.effort() or "default"
    return f"mode {settings.mode()}, effort {effort}, {settings.max_jobs()} build jobs"
