"""Whether a torch that we do not know has what we need of it. Importing this imports no torch."""

import importlib
import pkgutil

# Importing these proves every name that the backend imports from torch.
_MODULES = ("passes", "hooks.stock", "select.choices")

# What they look up only in the middle of a compile, below torch._inductor.
NEEDS = (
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


def obstacle() -> str | None:
    """What this torch lacks, in words."""
    if lacking := [name for name in NEEDS if not _exists(name)]:
        return lacks(*lacking)
    try:
        for module in _MODULES:
            importlib.import_module(f"autogemm.inductor.{module}")
    except Exception as error:
        return f"this torch lacks what it needs: {error}"
    return None


def lacks(*names: str) -> str:
    return "this torch lacks " + ", ".join(f"torch._inductor.{name.replace(':', '.')}" for name in names)


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(f"torch._inductor.{name}")
    except (ImportError, AttributeError):
        return False
    return True
