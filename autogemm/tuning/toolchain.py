"""The versions that a result was tuned with."""

import functools

from autogemm import families
from autogemm.compiler import nvcc
from autogemm.compiler.backends import package_version
from autogemm.hardware.device import Device
from autogemm.templates import headers


def current(device: Device | None = None) -> dict[str, str | None]:
    """Quick: it imports no torch, and runs no nvcc that the cache has seen."""
    tools = {"nvcc": nvcc.remembered_version(device), **_installed()}
    for family in families.registry().values():
        tools |= family.toolchain()
    return tools


@functools.cache
def _installed() -> dict[str, str | None]:
    versions = {name: package_version(name) for name in ("torch", "triton")}
    return {**versions, "templates": headers.tree_digest(headers.TEMPLATES, "*.j2")[:12]}
