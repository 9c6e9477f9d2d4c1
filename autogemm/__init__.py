"""An autotuning GEMM code generator. Importing it does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from autogemm.errors import AutogemmError
from autogemm.gemm.problem import Problem
from autogemm.inductor.hooks import autoload as _autoload
from autogemm.version import VERSION as __version__

if TYPE_CHECKING:
    from autogemm.inductor.backend import options
    from autogemm.ops import addmm, gated_linear, grouped_mm, linear, matmul, scaled_mm
    from autogemm.runtime.journal import summary
    from autogemm.tuning.api import tune
    from autogemm.upgrade import check_upgrade

__all__ = [
    "AutogemmError",
    "Problem",
    "__version__",
    "addmm",
    "check_upgrade",
    "gated_linear",
    "grouped_mm",
    "linear",
    "matmul",
    "options",
    "scaled_mm",
    "summary",
    "tune",
]

_HOMES = {
    "addmm": "autogemm.ops",
    "check_upgrade": "autogemm.upgrade",
    "gated_linear": "autogemm.ops",
    "grouped_mm": "autogemm.ops",
    "linear": "autogemm.ops",
    "matmul": "autogemm.ops",
    "options": "autogemm.inductor.backend",
    "scaled_mm": "autogemm.ops",
    "summary": "autogemm.runtime.journal",
    "tune": "autogemm.tuning.api",
}

_autoload.install()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'autogemm' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
