"""Picks the kernel for a call, once for each combination of shapes, strides and alignments."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from autogemm import families, settings, store
from autogemm.compiler import binaries
from autogemm.device import Device
from autogemm.errors import NotTunedError, UnsupportedError
from autogemm.log import logger
from autogemm.problem import Problem
from autogemm.results import Result
from autogemm.runtime import aten, host, launchers
from autogemm.runtime.operands import Operands
from autogemm.runtime.recipe import Recipe

Tuner = Callable[[Problem, Device], Result | None]

_MAX_ROUTES = 1 << 14  # a server sees at most a few thousand values of M


@dataclass(frozen=True, slots=True)
class _Route:
    launch: launchers.Launch | None  # None: torch's call is the fastest, or the only one
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    device_index: int = -1
    copies: bool = False  # the kernel reads copies of some tensors, which each call has to make


_TORCH = _Route(None)
_TORCH_THIS_ONCE = _Route(None)


class Gemm:
    """Runs one Recipe at any size.

    `tuner` is called for a problem with no usable result, where the mode and the stream allow it.
    `check` sees the tensors of each new combination first, and raises if they do not fit together.
    """

    _all: ClassVar[weakref.WeakSet[Gemm]] = weakref.WeakSet()

    def __init__(self, recipe: Recipe, tuner: Tuner | None, check: Callable[..., None] | None = None) -> None:
        self.recipe, self.tuner, self._check = recipe, tuner, check
        self._two_outputs = len(recipe.expression.outputs) == 2
        self._routes: dict[Hashable, _Route] = {}
        self._all.add(self)

    def run(
        self, tensors: Sequence[Tensor], scalars: Sequence[float] = (), outs: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """The outputs, from a kernel or else from torch. `outs` must not overlap `tensors`."""
        if launched := self.launch(tensors, scalars, outs):
            return launched
        operands = self.recipe.arrange(tensors, outs or self.recipe.new_outputs(tensors), scalars)
        with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
            values = [
                value.reshape(self.recipe.out_shape(tensors)) for value in aten.run(self.recipe, operands)
            ]
            if not outs:
                return [value.contiguous().detach() for value in values]
            return [
                out if out.data_ptr() == value.data_ptr() else out.copy_(value)
                for out, value in zip(outs, values, strict=True)
            ]

    def launch(
        self, tensors: Sequence[Tensor], scalars: Sequence[float] = (), outs: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """The outputs; or nothing, having done nothing, where the caller should use torch.

        This is the host's whole cost of a tuned call, so it makes no view and no object that it can avoid.
        """
        first = tensors[0]
        pointers = []
        signature: list[Hashable] = [first.dtype is torch.float32 and host.allows_tf32()]
        for tensor in (*tensors, *outs):
            pointer = tensor.data_ptr()
            pointers.append(pointer)
            signature += (
                tensor.shape,
                tensor.stride(),
                tensor.dtype,
                tensor.device,
                pointer & 15,
                tensor.is_neg(),
            )
        key = tuple(signature)
        route = self._routes.get(key) or self._learn(key, tensors, scalars, outs)
        if route.launch is None:
            return ()
        if not outs:
            outs = (first.new_empty(route.shape, dtype=route.dtype),)
            pointers.append(outs[0].data_ptr())
            if self._two_outputs:
                outs = (*outs, torch.empty_like(outs[0]))
                pointers.append(outs[1].data_ptr())
        if route.copies:
            operands = self.recipe.arrange(tensors, outs)
            pointers = launchers.addresses(operands)
        if route.device_index < 0 or route.device_index == host.current_device():
            route.launch(pointers, scalars)
        else:
            with torch.cuda.device(route.device_index):
                route.launch(pointers, scalars)
        return outs

    def _learn(
        self, key: Hashable, tensors: Sequence[Tensor], scalars: Sequence[float], outs: Sequence[Tensor]
    ) -> _Route:
        if self._check:
            self._check(*tensors)
        with torch.no_grad():
            route = self._find(tensors, scalars, outs)
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        if route is not _TORCH_THIS_ONCE:
            self._routes[key] = route
        return route

    def _find(self, tensors: Sequence[Tensor], scalars: Sequence[float], outs: Sequence[Tensor]) -> _Route:
        device = host.device_of(tensors[0].device)
        if device is None or not families.any_serves(device.kind):
            return _TORCH
        outs = outs or self.recipe.new_outputs(tensors)
        operands = self.recipe.arrange(tensors, outs, scalars)
        problem = self.recipe.problem(operands)
        copied = [
            x.data_ptr() != y.data_ptr() for x, y in zip((*tensors, *outs), operands.tensors, strict=True)
        ]
        if problem is None or any(copied[len(tensors) :]):
            return _TORCH
        index = tensors[0].get_device()
        with torch.cuda.device(index) if index >= 0 else contextlib.nullcontext():
            result = stored_result(problem, device)
            if result is None:
                if settings.mode() == "strict":
                    raise NotTunedError(
                        f"{problem} is not tuned for {device.name}, and AUTOGEMM_MODE is strict"
                    )
                if self.tuner is None or settings.mode() == "frozen":
                    return _TORCH
                if host.is_capturing(device):
                    logger().info("%s is not tuned, and a capture is under way: torch runs it", problem)
                    return _TORCH_THIS_ONCE
                if index >= 0:
                    torch.cuda.synchronize()  # the caller's own work would disturb the timings
                result = self.tuner(problem, device)
            launch = _bind_fastest(result, problem, operands) if result else None
        return _Route(launch, tuple(outs[0].shape), outs[0].dtype, index, any(copied))

    @classmethod
    def forget_routes(cls) -> None:
        """Makes the next calls look at the store again."""
        for gemm in list(cls._all):
            gemm._routes.clear()


def stored_result(problem: Problem, device: Device) -> Result | None:
    """The result that would serve `problem` now, among the families that the settings allow."""
    allowed = families.select(device_kind=device.kind) if settings.families() else None
    result = store.nearest(device.model, problem)
    if result is None:
        return None
    if allowed is not None:
        if settings.mode() == "tune" and not set(allowed) & set(result.searched):
            return None
        result = result.among(allowed)
    is_lost = result.winner.binary and not isinstance(binaries.load(result.winner.binary), binaries.Binary)
    return None if is_lost else result


def _bind_fastest(result: Result, problem: Problem, operands: Operands) -> launchers.Launch | None:
    for trial in result.finalists:
        if trial.binary is None:
            break
        if isinstance(binary := binaries.load(trial.binary), binaries.Binary):
            with contextlib.suppress(UnsupportedError):
                launch = launchers.bind(binary, problem, trial.candidate.knobs, operands)
                logger().info(
                    "%s runs on %s %s, tuned at M=%d",
                    problem,
                    trial.family,
                    trial.candidate,
                    result.problem.m,
                )
                return launch
    logger().info("%s runs on torch", problem)
    return None
