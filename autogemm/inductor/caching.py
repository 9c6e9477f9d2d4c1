"""Keeps a graph out of Inductor's caches when its tuning was left undone.

A hit runs none of our compile-time code. So a graph that went without our kernels, for a full disk or a spent
budget, would stay that way long after the cause had gone. Its key is made before that is known.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._guards import TracingContext
from torch._inductor.codecache import FxGraphCache

from autogemm.log import or_torch

# An attribute of the compile's tracing context. A compile has one even outside Dynamo, and shares it with
# its backward graph.
_INCOMPLETE = "autogemm_is_incomplete"

listeners: set[Callable[[], None]] = set()  # of such a compile: those who keep graphs in a cache of their own


def leave_uncached() -> None:
    """Says that the compile under way, if any, lacks work of ours which a later one could do."""
    if context := TracingContext.try_get():
        _guard_saves()
        setattr(context, _INCOMPLETE, True)
        for listener in listeners:
            listener()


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
    return None if hasattr(TracingContext.try_get(), _INCOMPLETE) else theirs(*args, **kwargs)
