"""Lends max-autotune to the GEMMs that we take, and lowers all else as stock torch.compile would.

Inductor offers its choices only under max-autotune, whose lowerings fail on some operands that its
plain ones take: a 0-d or sliced bias, or scales of shape (1,). So that setting is on for one GEMM at a
time, and a GEMM that fails under it is lowered again without it.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch._inductor import config
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from autogemm.inductor import caching, tuning, values
from autogemm.inductor.graph import sites
from autogemm.inductor.hooks import support
from autogemm.inductor.select.choices import choose
from autogemm.log import or_torch


class _DeclinedError(Exception):
    """Ends a lowering that has max-autotune only for our sake."""


def guard(graph: Graph) -> None:
    """Has the graph's GEMMs lowered by the rule above. Those of other compiles stay as they are."""
    _wrap_lowerings()
    for node in graph.nodes:
        if node.target in sites.READERS:
            node.meta[tuning.ASKED] = support.is_autotuning()


def offer(choices: list[Any]) -> list[Any]:
    """For the GEMM that is being lowered. Inductor tunes one that we decline only if the user asked."""
    with caching.or_stock("choose a GEMM's kernel"):
        if chosen := choose(choices):
            return chosen
    if tuning.asked() is False:
        raise _DeclinedError
    return choices


@functools.cache
def _wrap_lowerings() -> None:
    for target in sites.READERS.keys() & lowerings.keys():
        lowerings[target] = _guarded(lowerings[target])


def _guarded(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def lower(*args: Any, **kwargs: Any) -> Any:
        if tuning.asked() is None:
            return theirs(*args, **kwargs)
        with or_torch("lower a GEMM under max-autotune"), contextlib.suppress(_DeclinedError):
            if lent := {"max_autotune_gemm": True} if tuning.asked() else _lent(V.graph.current_node):
                with config.patch(lent):
                    return theirs(*args, **kwargs)
        with config.patch(max_autotune=False, max_autotune_gemm=False):
            return theirs(*args, **kwargs)

    return lower


def _lent(node: Node) -> dict[str, object]:
    """The settings for a GEMM that we take; none for another."""
    site = sites.read(node)
    device = site and tuning.served_device(values.value(node).device)
    if not (site and device and site.call()):
        return {}
    backends = support.backends(config.max_autotune_gemm_backends)
    if "ATEN" in backends:  # Triton's templates can take half a minute to build for one GEMM
        backends = [name for name in backends if name != "TRITON"]
    return {"max_autotune_gemm": True, "max_autotune_gemm_backends": ",".join(backends)}
