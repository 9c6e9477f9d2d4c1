"""Which calls are ours to launch at all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from autogemm import families, settings
from autogemm.device import Device
from autogemm.problem import Problem
from autogemm.problem.layout import addend_kind
from autogemm.problem.signature import Signature
from autogemm.runtime import host
from autogemm.runtime.dispatch import Gemm

PLAIN = (Tensor, torch.nn.Parameter)


def is_ours(tensors: Sequence[Tensor]) -> bool:
    """Not so for subclasses and sparse tensors, under tracing or vmap, or on a device with no family."""
    if is_compiling() or host.is_intercepted():
        return False
    for tensor in tensors:
        if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
            return False
    first = tensors[0]
    return first.is_cuda or (first.is_cpu and _serves_cpu())


def _serves_cpu() -> bool:
    return any(family.device_kind == "cpu" for family in families.registry().values())


def needs_grad(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return False


def autocast(tensors: Sequence[Any]) -> Sequence[Any]:
    """As torch casts the arguments of a GEMM."""
    kind = tensors[0].device.type if isinstance(tensors[0], Tensor) else "meta"
    if kind not in ("cuda", "cpu") or not torch.is_autocast_enabled(kind):
        return tensors
    dtype, eligible = torch.get_autocast_dtype(kind), (torch.float32, torch.float16, torch.bfloat16)
    return [t.to(dtype) if isinstance(t, Tensor) and t.dtype in eligible else t for t in tensors]


@functools.cache
def gemm(signature: Signature, check: Callable[..., None] | None = None, weights: bool = False) -> Gemm:
    return Gemm(signature, _tune, check, weights)


def _tune(problem: Problem, device: Device) -> None:
    if settings.tunes_or_records():
        from autogemm.tuning import on_demand  # not at the top: a frozen server never needs the tuner

        on_demand.first_call(problem, device)


def kind_of(addend: Tensor) -> str:
    """One row of a matrix looks like a vector, so batch-invariant mode takes every matrix as a full one."""
    if addend.dim() < 2:
        return "row"
    return "full" if settings.batch_invariant() else addend_kind(addend.shape, addend.stride())
