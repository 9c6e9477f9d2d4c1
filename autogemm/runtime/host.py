"""What a call asks of torch before each launch.

The public spellings of these take several microseconds together, as much as the launch itself.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from autogemm import dtypes, settings
from autogemm.device import CPU, Device, gpus

# CPU builds of torch lack these two, and never call them.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
backward_pass: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside one
in_a_layer = ContextVar("in_a_layer", default=False)  # of an accelerated model
_dispatch_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_has_functorch = torch._C._are_functorch_transforms_active
_is_fwd_grad_enabled = torch._C._is_fwd_grad_enabled
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
is_overridden: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled

# What Dynamo and Inductor use around each compiled graph. These allocate on the current device.
_native: Any = torch._C._dynamo.guards
empty_cuda: Callable[..., Tensor] = _native._empty_strided_cuda
empty_cpu: Callable[..., Tensor] = _native._empty_strided_cpu


def guards(
    tensors: Sequence[Tensor], sizes: Sequence[Sequence[int | None]], strides: Sequence[Sequence[int | None]]
) -> tuple[Callable[..., bool], Callable[[], bool]]:
    """Tests of whether later tensors are like these, with such sizes and strides (None is any), and of
    whether torch's settings are the same, but for `other_settings`. They keep no tensor alive."""
    alike = _native.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return alike.check, _native.GlobalStateGuard().check


def exact_guards(tensors: Sequence[Tensor]) -> tuple[Callable[..., bool], Callable[[], bool]]:
    """`guards`, for just the sizes and strides that these have."""
    return guards(tensors, [[*x.shape] for x in tensors], [[*x.stride()] for x in tensors])


_carved_out: Any = torch._C._get_sm_carveout_experimental
_preferred_blas: Any = torch._C._get_blas_preferred_backend


def other_settings() -> tuple[int | None, int, str | None]:
    return _carved_out(), _preferred_blas().value, settings.batch_invariant()


def is_intercepted() -> bool:
    """Whether something records or transforms torch's operations, and would miss a launch of ours."""
    return bool(
        _dispatch_modes()
        or is_overridden()
        or _has_functorch()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def is_transformed() -> bool:
    """Whether functorch or forward-mode autograd is at work. Both know only torch's own operations."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_grad(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return False


def may_be_recomputed() -> bool:
    """Whether this may be a pass of an activation checkpoint, which must give the same bits in both.

    A reentrant checkpoint runs first within a Function's forward, which turns both modes of autograd off,
    and then within the backward pass. The other sort runs under hooks for saved tensors.
    """
    return (
        backward_pass() >= 0
        or not (_is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        or _saved_tensor_hooks(True) is not None
    )


def has_saved_tensor_hooks() -> bool:
    return _saved_tensor_hooks(True) is not None


# Where torch cannot say which library it takes by default, that is cuBLAS.
_USUAL_BLAS = getattr(torch._C, "_get_blas_default_backend", lambda: torch._C._BlasBackend.Cublas)()
ABOUT_BITS = ("torch.use_deterministic_algorithms is on", "torch.backends.cuda.matmul forbids a split of K")


def restriction() -> str | None:
    """The setting of torch's, if any, that a kernel which was chosen by timing would not honour."""
    if torch._C._get_deterministic_algorithms():
        return ABOUT_BITS[0]
    if not (
        torch._C._get_cublas_allow_bf16_reduced_precision_reduction()[1]
        and torch._C._get_cublas_allow_fp16_reduced_precision_reduction()[1]
    ):
        return ABOUT_BITS[1]
    if torch._C._get_sm_carveout_experimental():
        return "SMs are carved out for other work"
    if torch._C._get_blas_preferred_backend() != _USUAL_BLAS:
        return "torch.backends.cuda.preferred_blas_library is set"
    return None


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and not settings.forbids_tf32()


def is_capturing(device: Device) -> bool:
    return device.kind == "cuda" and is_capturing_on(device.index or 0)


def is_capturing_on(index: int) -> bool:
    """The default stream never is, which takes a tenth of the time to see."""
    return bool(current_stream(index)) and torch.cuda.is_current_stream_capturing()


def device_of(where: torch.device) -> Device | None:
    if where.type == "cuda" and (where.index or 0) < len(gpus()):
        return gpus()[where.index or 0]
    return CPU if where.type == "cpu" else None


def torch_device(device: Device) -> torch.device:
    return torch.device("cpu") if device.kind == "cpu" else torch.device("cuda", device.index or 0)


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, dtypes.DTYPES[name].torch_name)
    return dtype
