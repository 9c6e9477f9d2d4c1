"""Whether a node would build and time as the caller does. Results carry the caller's versions."""

import platform
from collections.abc import Mapping
from typing import Any

from autogemm import families, settings
from autogemm.hardware import driver
from autogemm.hardware.device import Device
from autogemm.templates import headers
from autogemm.tuning import toolchain
from autogemm.version import VERSION

Tools = Mapping[str, str | None]  # None for one that is missing

_COMPILERS = ("nvcc", "triton")
_ONLY_TO_TIME = ("torch", "driver")
_FAMILY = "the family "


def tools(device: Mapping[str, Any]) -> Tools:
    """Of this machine. Plain data comes in and goes out, so that any other release can answer."""
    code = headers.tree_digest(headers.TEMPLATES.parent, "*.py")
    # A family that gives source is needed only by the caller. A library's launchers run beside the GPU.
    libraries = [
        name for name, each in families.registry().items() if isinstance(each, families.LibraryFamily)
    ]
    return {
        "autogemm": f"{VERSION}+{code[:8]}",
        "processor": platform.machine(),
        **toolchain.current(Device(**device)),
        "driver": ".".join(map(str, driver.cuda_version() or ())) or None,
        "nvcc flags": " ".join(settings.nvcc_flags()) or "none",
        **{_FAMILY + name: "installed" for name in libraries},
    }


def conflict(ours: Tools, theirs: Tools) -> str | None:
    """Why a node can do nothing for us."""
    return next(
        filter(None, (_other(tool, ours, theirs) for tool in ours if tool not in _ONLY_TO_TIME)), None
    )


def cannot_build(ours: Tools, theirs: Tools) -> str | None:
    return _lack(_COMPILERS, ours, theirs)


def cannot_time(ours: Tools, theirs: Tools) -> str | None:
    nvcc, cuda = ours["nvcc"], theirs["driver"]
    if nvcc and cuda and int(nvcc.partition(".")[0]) > int(cuda.partition(".")[0]):
        return f"its driver, for CUDA {cuda}, cannot run the kernels of nvcc {nvcc}"
    needed = ("torch", *(tool for tool in ours if tool.startswith(_FAMILY)))
    return _other("torch", ours, theirs) or _lack(needed, ours, theirs)


def _other(tool: str, ours: Tools, theirs: Tools) -> str | None:
    if ours.get(tool) and theirs.get(tool) and ours[tool] != theirs[tool]:
        return f"it has {tool} {theirs[tool]}, and this machine has {ours[tool]}"
    return None


def _lack(needed: tuple[str, ...], ours: Tools, theirs: Tools) -> str | None:
    return next((f"it lacks {tool}" for tool in needed if ours.get(tool) and not theirs.get(tool)), None)
