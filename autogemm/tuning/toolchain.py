"""The versions that a result was tuned with."""

import functools
from collections.abc import Collection

from autogemm import families, templates
from autogemm.compiler import nvcc
from autogemm.compiler.backends import package_version
from autogemm.device import Device


def current(device: Device | None = None) -> dict[str, str | None]:
    """Quick: it imports no torch, and runs no nvcc that the cache has seen."""
    tools = {"nvcc": nvcc.remembered_version(device), **_installed()}
    for family in families.registry().values():
        tools |= family.toolchain()
    return tools


def owners(tools: Collection[str]) -> set[str] | None:
    """The families whose trials a change of these tools makes stale. None: all, and torch's time too."""
    own = {name: family.toolchain().keys() for name, family in families.registry().items()}
    is_shared = {*tools} - {tool for each in own.values() for tool in each}
    return None if is_shared else {name for name, each in own.items() if not each.isdisjoint(tools)}


@functools.cache
def _installed() -> dict[str, str | None]:
    return {"torch": package_version("torch"), "templates": templates.version()}
