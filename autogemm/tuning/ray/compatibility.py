"""Whether a node would build and time as the caller does. Results carry the caller's versions.

A node with another autogemm, nvcc, CUTLASS, Triton, NVCC_*_FLAGS or kind of processor does nothing. One with
no nvcc or Triton only times. One with another torch or cuBLASLt, or too old a driver, only builds.
"""

import platform
from collections.abc import Mapping, Sequence
from typing import Any

from autogemm import families, settings, templates
from autogemm.device import Device, driver
from autogemm.tuning import toolchain
from autogemm.version import VERSION

Tools = Mapping[str, str | None]  # None for one that is missing


def tools(device: Mapping[str, Any]) -> Tools:
    """This machine's tool versions. Plain data comes in and goes out, so that any release can answer."""
    code = templates.tree_digest(templates.TEMPLATES.parent, "*.py")
    return {
        "autogemm": f"{VERSION}+{code[:8]}",
        "processor": platform.machine(),
        **toolchain.current(Device(**device)),
        "nvcc flags": " ".join(settings.nvcc_flags()) or "none",
        "driver": ".".join(map(str, driver.cuda_version() or ())) or None,
        **_libraries(),
    }


def _libraries() -> Tools:
    """The library families and their versions. Unlike those that give source, a timing node needs them."""
    found: dict[str, str | None] = {}
    for name, family in families.registry().items():
        if isinstance(family, families.LibraryFamily):
            found |= {f"the family {name}": "installed", **family.toolchain()}
    return found


def conflict(ours: Tools, theirs: Tools) -> str | None:
    """Why a node can do nothing for us."""
    only_to_time = {"torch", "driver", *_libraries()}
    return _misfit([tool for tool in ours if theirs.get(tool) and tool not in only_to_time], ours, theirs)


def cannot_build(ours: Tools, theirs: Tools) -> str | None:
    return _misfit(("nvcc", "triton"), ours, theirs)


def cannot_time(ours: Tools, theirs: Tools) -> str | None:
    nvcc, cuda = ours["nvcc"], theirs["driver"]
    if nvcc and cuda and int(nvcc.partition(".")[0]) > int(cuda.partition(".")[0]):
        return f"its driver, for CUDA {cuda}, cannot run the kernels of nvcc {nvcc}"
    return _misfit(("torch", *_libraries()), ours, theirs)


def _misfit(names: Sequence[str], ours: Tools, theirs: Tools) -> str | None:
    for tool in filter(ours.get, names):
        if not theirs.get(tool):
            return f"it lacks {tool}"
        if theirs[tool] != ours[tool]:
            return f"it has {tool} {theirs[tool]}, and this machine has {ours[tool]}"
    return None
