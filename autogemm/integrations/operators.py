"""`torch.ops.autogemm`: the one operator `gemm`, and for torch.export a name for each tensor function.

They are defined once both torch and autogemm are imported. The first call imports what runs them.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

SCHEMAS = {
    "matmul": "Tensor a, Tensor b",
    "addmm": "Tensor c, Tensor a, Tensor b, *, float alpha=1, float beta=1",
    "linear": "Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? residual=None",
    "gated_linear": "Tensor x, Tensor gate, Tensor up, *, str activation='silu'",
    "scaled_mm": "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, *, "
    "ScalarType? out_dtype=None, bool use_fast_accum=False",
    "grouped_mm": "Tensor a, Tensor b, Tensor offs, Tensor? bias=None",
    "scaled_grouped_mm": "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor offs, *, "
    "ScalarType? out_dtype=None",
    "experts": "Tensor x, Tensor gate_up, Tensor down, Tensor indices, Tensor weights, "
    "Tensor? gate_up_bias=None, Tensor? down_bias=None, *, str activation='silu'",
}

_GEMM_KERNELS = {"CompositeExplicitAutograd": "run", "Meta": "fake", "Autograd": "autograd"}

_libraries: list[object] = []  # one that is collected takes its operators with it


def define(torch: ModuleType) -> None:
    library, tags = torch.library.Library("autogemm", "FRAGMENT"), (torch.Tag.needs_exact_strides,)
    library.define("gemm(Tensor[] tensors, str signature, float[] scalars=[]) -> Tensor", tags=tags)
    for key, kernel in _GEMM_KERNELS.items():
        library.impl("gemm", functools.partial(_call, "operator", kernel), key)
    for name, arguments in SCHEMAS.items():
        library.define(f"{name}({arguments}) -> Tensor", tags=tags)
        library.impl(name, functools.partial(_call, "documented", name), "CompositeImplicitAutograd")
    _libraries.append(library)


def _call(module: str, function: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(_imported(module), function)(*args, **kwargs).contiguous()


@functools.cache
def _imported(module: str) -> ModuleType:
    return importlib.import_module(f"autogemm.ops.{module}")
