"""`torch.ops.autogemm`: the tensor functions as opaque operators, which torch.export keeps whole.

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
    "gemm": "Tensor[] tensors, str signature",  # what quantized weights and experts leave in a graph
}

_KERNELS = {
    "CompositeExplicitAutograd": "run",
    "Meta": "fake",
    "Autograd": "autograd",
    "AutocastCPU": "autocast",
    "AutocastCUDA": "autocast",
}

_libraries: list[object] = []  # one that is collected takes its operators with it


def define(torch: ModuleType) -> None:
    library = torch.library.Library("autogemm", "FRAGMENT")
    for name, arguments in SCHEMAS.items():
        library.define(f"{name}({arguments}) -> Tensor", tags=(torch.Tag.needs_exact_strides,))
        for key, kernel in _KERNELS.items():
            library.impl(name, functools.partial(_call, kernel, name), key)
    _libraries.append(library)


def _call(kernel: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(importlib.import_module("autogemm.ops.opaque"), kernel)(name, *args, **kwargs)
