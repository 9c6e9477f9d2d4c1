"""When to take part in a compile, and how to leave one without harming it."""

import importlib
import pkgutil

import torch
from torch._inductor import config
from torch._inductor.virtualized import V

from autogemm import settings
from autogemm.errors import InputError
from autogemm.log import warn_once
from autogemm.runtime import host, invariance

BACKEND = "AUTOGEMM"
OLDEST, NEWEST = (2, 11), (2, 16)

_OBSTACLES = {
    "cpp_wrapper": "cpp_wrapper cannot call our kernels",
    "fx_wrapper": "fx_wrapper cannot call our kernels",
    "pipeline_max_autotune_gemm": "pipelined autotuning cannot call our kernels",
    "distributed_max_autotune_gemm": "distributed autotuning cannot call our kernels",
    "deterministic": "Inductor's deterministic mode forbids choices that are made by timing",
}

# In a torch after NEWEST, importing these proves every name that the backend imports from it.
_MODULES = ("passes", "hooks.stock", "select.choices")

# What they look up only in the middle of a compile, below torch._inductor.
_NEEDS = (
    "autotune_process:TritonBenchmarkRequest.make_run_fn",
    "codecache:FxGraphCache._save_graph",
    "config:coordinate_descent_tuning",
    "config:max_autotune_gemm",
    "config:max_autotune_gemm_backends",
    "config:post_grad_custom_post_pass",
    "ir:ExternKernel.realize_input",
    "ir:ExternKernel.require_stride_order",
    "ir:FixedLayout",
    "ir:FlexibleLayout.as_fixed",
    "ir:FlexibleLayout.contiguous_strides",
    "ir:MutationOutput",
    "ir:NoneLayout",
    "ir:TensorBox.create",
    "ir:as_storage_and_layout",
    "ir:get_stride_order",
    "select_algorithm:AlgorithmSelectorCache.make_precompile_fn",
    "select_algorithm:add_preprocessing_fn",
    "select_algorithm:extern_kernels",
    "select_algorithm:get_algorithm_selector_cache",
    "sizevars:SizeVarAllocator.optimization_hints",
)


def backends(listed: str) -> list[str]:
    """The names in a value of `max_autotune_gemm_backends`."""
    names = [name.strip() for name in listed.upper().split(",") if name.strip()]
    if BACKEND in names and "ATEN" not in names:
        raise InputError(
            f"max_autotune_gemm_backends is {listed!r}, but {BACKEND} races against ATen and falls back "
            "to it; add ATEN to the list"
        )
    return names


def is_listed() -> bool:
    return BACKEND in backends(config.max_autotune_gemm_backends)


def is_autotuning() -> bool:
    return bool(config.max_autotune or config.max_autotune_gemm)


def steps_aside() -> bool:
    """Whether Inductor's present settings, or its version, rule us out. The log says why."""
    reason = _version_obstacle() or _setting_obstacle()
    if reason and settings.batch_invariant():
        raise invariance.broken(reason, "compile without that")
    if reason:
        warn_once(f"torch.compile runs without autogemm: {reason}")
    return bool(reason)


def _version_obstacle() -> str | None:
    version = tuple(map(int, torch.__version__.split(".")[:2]))
    if version < OLDEST:
        return f"it needs torch {OLDEST[0]}.{OLDEST[1]} or later, not {torch.__version__}"
    if version <= NEWEST:
        return None
    if lacking := [f"torch._inductor.{name}" for name in _NEEDS if not _exists(name)]:
        return f"this torch lacks {', '.join(lacking).replace(':', '.')}"
    try:
        for module in _MODULES:
            importlib.import_module(f"autogemm.inductor.{module}")
    except Exception as error:
        return f"this torch lacks what it needs: {error}"
    return None


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(f"torch._inductor.{name}")
    except (ImportError, AttributeError):
        return False
    return True


def _setting_obstacle() -> str | None:
    if V.aot_compilation is True:
        return "AOTInductor cannot call our kernels"
    harmless = "deterministic" if settings.batch_invariant() else None
    found = (why for name, why in _OBSTACLES.items() if name != harmless and getattr(config, name, False))
    return next(found, None if settings.batch_invariant() else host.restriction())
