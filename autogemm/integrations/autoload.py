"""Joins torch and transformers when they are imported. What it registers imports ours only when called."""

import functools
import pkgutil
from types import ModuleType
from typing import Any

from autogemm.imports import when_imported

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
    "linear_cross_entropy": "Tensor x, Tensor weight, Tensor target, Tensor? bias=None, *, "
    "int ignore_index=-100, str reduction='mean', float label_smoothing=0.0, float? softcap=None",
}
_HEAD = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? scales, bool[] needs, "
    "int ignore_index, float label_smoothing, float? softcap"
)

_GEMM_KERNELS = {"CompositeExplicitAutograd": "run", "Meta": "fake", "Autograd": "autograd"}

_libraries: list[object] = []  # one that is collected takes its operators with it
_imported = functools.cache(lambda function: pkgutil.resolve_name(f"autogemm.ops.{function}"))


def install() -> None:
    when_imported("torch", _define_operators)
    when_imported("torch", _trust_packed_tensors)
    when_imported("transformers.integrations.moe", _register_experts)


def _define_operators(torch: ModuleType) -> None:
    """`torch.ops.autogemm`: the one operator `gemm`, a loop over it, and a name for each tensor function."""
    library, tags = torch.library.Library("autogemm", "FRAGMENT"), (torch.Tag.needs_exact_strides,)
    library.define("gemm(Tensor[] tensors, str signature, float[] scalars=[]) -> Tensor", tags=tags)
    for key, kernel in _GEMM_KERNELS.items():
        library.impl("gemm", functools.partial(_call, f"operator:{kernel}"), key)
    library.define(f"head({_HEAD}) -> Tensor[]")
    library.impl("head", lambda *args: _imported("head.chunks:run")(*args), "CompositeExplicitAutograd")
    library.impl("head", lambda *args: _imported("head.chunks:fake")(*args), "Meta")
    for name, arguments in SCHEMAS.items():
        library.define(f"{name}({arguments}) -> Tensor", tags=tags)
        library.impl(name, functools.partial(_call, f"documented:{name}"), "CompositeImplicitAutograd")
    _libraries.append(library)


def _call(function: str, /, *args: Any, **kwargs: Any) -> Any:
    return _imported(function)(*args, **kwargs).contiguous()


def _trust_packed_tensors(torch: ModuleType) -> None:
    """Lets `torch.load` take a quantized model's state_dict."""
    torch.serialization.add_safe_globals([(_packed_tensor, "autogemm.PackedTensor")])


def _packed_tensor(*args: Any) -> Any:
    return _imported("PackedTensor")(*args)


def _register_experts(moe: ModuleType) -> None:
    if interface := getattr(moe, "ExpertsInterface", None):
        interface.register("autogemm", _experts)


def _experts(*args: Any, **kwargs: Any) -> Any:
    from autogemm.integrations import experts

    return experts.forward(*args, **kwargs)
