"""Keeps a graph out of Inductor's caches when its tuning was left undone.

A hit runs none of our compile-time code. So a graph that went without our kernels, for a full disk or a spent
budget, would stay that way long after the cause had gone. Its key is made before that is known.
"""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._guards import CompileContext
from torch._inductor.codecache import FxGraphCache

from autogemm.log import or_torch

_INCOMPLETE = "autogemm_is_incomplete"  # an attribute of the compile's context
_OUTSIDE_DYNAMO = types.SimpleNamespace()


def leave_uncached() -> None:
    """Says that the compile under way lacks work of ours which a later one could do."""
    _guard_saves()
    setattr(CompileContext.try_get() or _OUTSIDE_DYNAMO, _INCOMPLETE, True)


@contextlib.contextmanager
def or_stock(work: str) -> Iterator[None]:
    """As `or_torch`, and the graph is then not cached."""
    with or_torch(work):
        try:
            yield
        except Exception:
            leave_uncached()
            raise


@functools.cache
def _guard_saves() -> None:
    for cache, name in ((FxGraphCache, "_save_graph"), (AOTAutogradCache, "save")):
        setattr(cache, name, staticmethod(functools.partial(_save, getattr(cache, name))))


def _save(theirs: Any, *args: Any, **kwargs: Any) -> Any:
    is_incomplete = hasattr(CompileContext.try_get() or _OUTSIDE_DYNAMO, _INCOMPLETE)
    return None if is_incomplete else theirs(*args, **kwargs)
