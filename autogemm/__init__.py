"""An autotuning GEMM code generator. Importing it does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from autogemm.errors import AutogemmError
from autogemm.inductor.hooks import autoload as _autoload
from autogemm.integrations import autoload as _integrations
from autogemm.problem import Problem
from autogemm.version import VERSION as __version__

if TYPE_CHECKING:
    from autogemm.inductor.backend import options
    from autogemm.integrations.accelerated import accelerate
    from autogemm.integrations.accelerated.saving import packed_state_dict
    from autogemm.integrations.loss import fuse_loss
    from autogemm.ops import (
        PackedTensor,
        QuantizedWeight,
        addmm,
        experts,
        gated_linear,
        grouped_mm,
        linear,
        linear_cross_entropy,
        matmul,
        quantize,
        scaled_grouped_mm,
        scaled_mm,
    )
    from autogemm.runtime.journal import summary
    from autogemm.tuning.api import tune
    from autogemm.tuning.beside.cells import wait
    from autogemm.upgrade import check_upgrade

__all__ = [
    "AutogemmError",
    "PackedTensor",
    "Problem",
    "QuantizedWeight",
    "__version__",
    "accelerate",
    "addmm",
    "check_upgrade",
    "experts",
    "fuse_loss",
    "gated_linear",
    "grouped_mm",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "options",
    "packed_state_dict",
    "quantize",
    "scaled_grouped_mm",
    "scaled_mm",
    "summary",
    "tune",
    "wait",
]

# All others are in autogemm.ops.
_HOMES = {
    "accelerate": "autogemm.integrations.accelerated",
    "check_upgrade": "autogemm.upgrade",
    "fuse_loss": "autogemm.integrations.loss",
    "options": "autogemm.inductor.backend",
    "packed_state_dict": "autogemm.integrations.accelerated.saving",
    "summary": "autogemm.runtime.journal",
    "tune": "autogemm.tuning.api",
    "wait": "autogemm.tuning.beside.cells",
}

_autoload.install()
_integrations.install()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'autogemm' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES.get(name, "autogemm.ops")), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
