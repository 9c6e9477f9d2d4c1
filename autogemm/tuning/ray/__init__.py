"""Building and timing on a Ray cluster. Importing this does not import Ray."""

import contextlib
import importlib.util
from collections.abc import Iterator

from autogemm.errors import InputError, ToolchainError
from autogemm.tuning.machines import HERE, Machines


@contextlib.contextmanager
def machines_at(ray: str | None, arch: str | None = None, *, times: bool = True) -> Iterator[Machines]:
    """This machine, or the Ray cluster that `ray` names. If `times`, that keeps its GPUs of `arch` for us."""
    if ray is None:
        yield HERE
        return
    if not isinstance(ray, str) or not ray.strip():
        raise InputError(f"ray must be auto, local or HOST:PORT, not {ray!r}")
    if importlib.util.find_spec("ray") is None:
        raise ToolchainError("Ray is not installed; pip install 'autogemm[ray]'")
    from autogemm.tuning.ray.cluster import open_cluster

    with open_cluster(ray.strip(), arch, times) as cluster:
        yield cluster
