"""The kernel families, by name: our own, and those of other packages."""

import functools
import importlib.metadata
import pkgutil
from collections.abc import Iterable, Set

from autogemm import settings
from autogemm.device import Device
from autogemm.errors import InputError
from autogemm.families.base import BaseFamily, Family, Launcher, LibraryFamily
from autogemm.kernel import ATEN
from autogemm.log import warn_once
from autogemm.problem.signature import Signature

__all__ = ["ATEN", "BaseFamily", "Family", "Launcher", "LibraryFamily", "any_serves", "registry", "select"]

GROUP = "autogemm.families"  # of entry points

_OWN = {
    "hopper": "autogemm.families.hopper:HopperFamily",
    "ampere": "autogemm.families.ampere:AmpereFamily",
    "triton": "autogemm.families.triton:TritonFamily",
    "cutlass": "autogemm.families.cutlass:CutlassFamily",
    "cublaslt": "autogemm.families.cublaslt:CublasLtFamily",
}


@functools.cache
def registry() -> dict[str, BaseFamily]:
    families = {name: pkgutil.resolve_name(path)() for name, path in _OWN.items()}
    for entry in importlib.metadata.entry_points(group=GROUP):
        try:
            if entry.name in (*families, ATEN):
                raise ValueError("its name is taken")
            family = entry.load()()
            if not all(isinstance(features, Set) for features in family.supports):
                raise TypeError("its `supports` must be a tuple of sets")
            families[entry.name] = family
        except Exception as error:
            warn_once(f"the family {entry.name} ({entry.value}) is left out: {error}")
    return families


def select(names: str | Iterable[str] | None = None, device_kind: str = "cuda") -> dict[str, BaseFamily]:
    """Those that serve a kind of device among `names`, or else AUTOGEMM_FAMILIES, or else all."""
    known = registry()
    names = (settings.families() or known) if names is None else names
    listed = str(names).split(",") if isinstance(names, str) or not isinstance(names, Iterable) else names
    words = [str(name).strip().lower() for name in listed]
    if unknown := [word for word in words if word not in (*known, ATEN)]:
        raise InputError(f"unknown family {unknown[0]!r}; the families are {', '.join((*known, ATEN))}")
    return {
        name: family for name, family in known.items() if name in words and family.device_kind == device_kind
    }


def to_search(device: Device, names: str | Iterable[str] | None = None) -> dict[str, BaseFamily]:
    """As `select`. But one that another outclasses on this device is worth its builds only if it is named."""
    is_named, chosen = names is not None or settings.families(), select(names, device.kind)
    return {name: x for name, x in chosen.items() if is_named or device.arch not in x.outclassed_on}


def allowed(device_kind: str) -> dict[str, BaseFamily] | None:
    """Those that AUTOGEMM_FAMILIES leaves. None where it is not set, and a result of any family may serve."""
    return select(device_kind=device_kind) if settings.families() else None


def any_supports(signature: Signature, device_kind: str) -> bool:
    return any(x.takes(signature) for x in select(device_kind=device_kind).values())


def any_serves(device_kind: str) -> bool:
    """Ours serve CUDA, so a server's first call need not import them or scan the installed packages."""
    return (device_kind == "cuda" and not settings.families()) or bool(select(device_kind=device_kind))
