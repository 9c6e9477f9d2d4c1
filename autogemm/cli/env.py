"""autogemm env"""

import os
import platform
import shutil
import sys
from collections import Counter
from collections.abc import Callable

from autogemm import cache, device, families, settings
from autogemm.cli import options, output
from autogemm.cli.output import Styled
from autogemm.errors import AutogemmError, CacheError, ToolchainError
from autogemm.version import VERSION


def env(as_json: options.Json = False) -> None:
    """Print what was found, what is missing, and how to mend it."""
    checks: dict[str, Callable[[], str]] = {
        "autogemm": lambda: f"{VERSION}, on Python {platform.python_version()} at {sys.executable}",
        "gpu": _gpus,
        "torch": _torch,
        "triton": lambda: _package("triton"),
        "nvcc": _nvcc,
        "c++": _host_compiler,
        "cutlass": _cutlass,
        "families": lambda: ", ".join([*families.select(), families.ATEN]),
        "cache": _cache,
        "settings": _settings,
    }
    findings = {name: _run(check) for name, check in checks.items()}
    if as_json:
        listed = [{"name": name, "ok": ok, "detail": detail} for name, (ok, detail) in findings.items()]
        output.as_json({"checks": listed})
        return
    rows = [
        (name, Styled("ok", "green") if ok else Styled("problem", "red"), detail)
        for name, (ok, detail) in findings.items()
    ]
    output.table(("part", "state", "detail"), rows)


def _run(check: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, check()
    except AutogemmError as error:
        return False, str(error)


def _gpus() -> str:
    models = Counter(f"{gpu.name} ({gpu.arch}, {gpu.sm_count} SMs)" for gpu in device.gpus())
    if not models:
        raise ToolchainError(
            "none was found, so kernels are compiled but not timed; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    return ", ".join(f"{count} × {model}" for model, count in models.items())


def _package(name: str) -> str:
    from autogemm.compiler.backends import package_version

    if version := package_version(name):
        return version
    raise ToolchainError(f"not installed; pip install {name}")


def _torch() -> str:
    version = _package("torch")
    if version.endswith("+cpu"):
        raise ToolchainError(f"{version} cannot run on a GPU; install a CUDA build of torch to tune")
    return version


def _nvcc() -> str:
    from autogemm.compiler import nvcc

    found = nvcc.find()
    return f"{found.version} at {found.path}"


def _host_compiler() -> str:
    if path := shutil.which(os.environ.get("NVCC_CCBIN") or "g++"):
        return path
    raise ToolchainError("nvcc needs g++, which is not on PATH; install it, as with apt install g++")


def _cutlass() -> str:
    from autogemm.cutlass_bridge import locate

    found = locate()
    return f"{found.version} at {found.generator}"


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
