"""Joins Inductor when Inductor is imported, so that `import autogemm` need not import it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from autogemm.imports import when_imported
from autogemm.log import warn_once

# Lowering imports this module, and so does generated code that comes from Inductor's cache.
_SELECTOR = "torch._inductor.select_algorithm"


def install() -> None:
    when_imported(_SELECTOR, _join)


def _join(selector: ModuleType) -> None:
    """Runs in the middle of Inductor's own imports, so what it registers imports ours only when called."""

    def offer(choices: list[Any]) -> list[Any]:
        from autogemm.inductor.hooks import support

        if not (support.is_autotuning() and support.is_listed()) or support.steps_aside():
            return choices
        from autogemm.inductor.hooks import stock

        return stock.offer(choices)

    def first_call(*tensors: Any, **keywords: Any) -> Any:
        from autogemm.inductor.codegen.call import run

        selector.extern_kernels.autogemm = run
        return run(*tensors, **keywords)

    try:
        selector.extern_kernels.autogemm = first_call
        _add_preprocessing(selector, offer)
    except AttributeError as error:
        warn_once(f"torch.compile runs without autogemm: this torch lacks {_SELECTOR}.{error.name}")


def _add_preprocessing(selector: ModuleType, ours: Callable[[list[Any]], list[Any]]) -> None:
    """Without making Inductor's selector before its time: that hashes Triton, and starts CUDA."""
    kind, add = selector.AlgorithmSelectorCache, selector.add_preprocessing_fn
    theirs = getattr(kind, "_register_default_preprocessing_fns", None)
    if theirs and getattr(selector, "_ALGORITHM_SELECTOR_CACHE", True) is None:
        kind._register_default_preprocessing_fns = lambda made: (
            theirs(made),
            made.add_preprocessing_fn(ours),
        )
    else:
        add(ours)
