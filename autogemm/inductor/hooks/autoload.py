"""Joins Inductor when Inductor is imported, so that `import autogemm` need not import it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from autogemm.inductor.hooks import probe
from autogemm.log import warn_once

# Lowering imports this module, and so does generated code that comes from Inductor's cache.
_SELECTOR = "torch._inductor.select_algorithm"


def install() -> None:
    if _SELECTOR in sys.modules:
        _join(sys.modules[_SELECTOR])
    else:
        sys.meta_path.insert(0, _Watcher())


def _join(selector: ModuleType) -> None:
    """Runs in the middle of Inductor's own imports, so what it registers imports ours only when called."""

    def offer(choices: list[Any]) -> list[Any]:
        from autogemm.inductor.hooks import support

        if not (support.is_autotuning() and support.is_listed()) or support.steps_aside():
            return choices
        from autogemm.inductor.hooks import stock

        return stock.offer(choices)

    def first_call(*tensors: Any, **keywords: Any) -> None:
        from autogemm.inductor.codegen.call import run

        selector.extern_kernels.autogemm = run
        run(*tensors, **keywords)

    try:
        selector.extern_kernels.autogemm = first_call
        selector.add_preprocessing_fn(offer)
    except AttributeError as error:
        warn_once(f"torch.compile runs without autogemm: {probe.lacks(f'select_algorithm:{error.name}')}")


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _SELECTOR or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and spec.loader:
            spec.loader = _Joining(spec.loader)  # type: ignore[assignment]
        return spec


class _Joining:
    def __init__(self, loader: importlib.abc.Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _join(module)
