"""Lets Inductor compile a small graph while its GEMMs are tuned, on a guess at how their races will end.

The guess is that every fusion and every kernel of ours wins. It is checked once the races have run, and a
graph that would have come out otherwise is compiled again. So a graph is always the one that waiting gives,
and a wrong guess wastes only time that would have been idle.
"""

import copy
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch._inductor import config
from torch.fx import Graph, GraphModule

from autogemm import settings
from autogemm.inductor.caching import or_stock
from autogemm.log import logger
from autogemm.tuning.beside import link

MOST_NODES = 1500  # Inductor takes longer over a larger graph than the tuner does

_checks: ContextVar[list[Callable[[], bool]] | None] = ContextVar("checks", default=None)


def install(preview: Callable[[Graph], None], compile_fx: Any) -> None:
    """Given Inductor's module of that name. A torch that lacks these steps waits for the tuner.

    `preview` sees an inference graph that suits a guess, a second or more before our pass does.
    """

    def forward(theirs: Callable[..., Any], module: GraphModule, *args: Any, **keywords: Any) -> Any:
        if keywords.get("is_inference") and _suits(module):
            preview(module.graph)
        return theirs(module, *args, **keywords)

    for name, ours in (("compile_fx_forward", forward), ("fx_codegen_and_compile", _compile)):
        if theirs := getattr(compile_fx, name, None):
            setattr(compile_fx, name, functools.wraps(theirs)(functools.partial(ours, theirs)))


def may_begin() -> bool:
    """Coordinate descent is left on by our pass, so a second try would start from other settings."""
    return _checks.get() == [] and not config.coordinate_descent_tuning


def is_under_way() -> bool:
    return bool(_checks.get())


def holds_if(check: Callable[[], bool]) -> None:
    """Adds to the guess. The checks run in order, after Inductor has generated its code."""
    checks = _checks.get()
    assert checks is not None
    checks.append(check)


def _compile(theirs: Callable[..., Any], module: GraphModule, *args: Any, **keywords: Any) -> Any:
    if not _suits(module):
        return theirs(module, *args, **keywords)
    untouched, compiled = copy.deepcopy(module.graph), None
    token = _checks.set(checks := list[Callable[[], bool]]())
    try:
        compiled = theirs(module, *args, **keywords)
    except Exception:
        if not checks:  # otherwise the guess may be to blame
            raise
    except BaseException:
        link.close_all()  # the program will not keep off the GPU after all
        raise
    finally:
        _checks.reset(token)
    with or_stock("race a fusion"):
        if all(check() for check in checks) and compiled is not None:
            return compiled
    logger().info("a race has ended otherwise than was guessed, so Inductor compiles the graph again")
    module.graph = untouched
    return theirs(module, *args, **keywords)


def _suits(module: GraphModule) -> bool:
    """Inductor must time nothing meanwhile, and change nothing but the graph, which is all that is copied."""
    return (
        set(config.max_autotune_gemm_backends.split(","))
        in ({"ATEN", "AUTOGEMM"}, {"ATEN", "AUTOGEMM", "TRITON"})
        and not (config.max_autotune or config.max_autotune_gemm or config.freezing or any(module.children()))
        and len(module.graph.nodes) <= MOST_NODES
        and settings.mode() == "tune"
    )
