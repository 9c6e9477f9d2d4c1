"""Picks the kernel for a call, once for each combination of shapes, strides and alignments."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor

from autogemm import families, settings
from autogemm.cache import binaries, lookup
from autogemm.cache.results import Result
from autogemm.device import Device
from autogemm.errors import LaunchError, MissingBinaryError, NotTunedError, UnsupportedError
from autogemm.kernel import Kernel
from autogemm.log import logger, or_torch, warn_once
from autogemm.problem import Problem
from autogemm.problem.signature import Signature
from autogemm.runtime import abi, aten, host, invariance, journal, launchers, ranges, stock
from autogemm.runtime.operands import Operands, arrange, new_outputs, out_shape

Tuner = Callable[[Problem, Device], None]
Order = Literal["early", "fence", "steady"]

_MAX_ROUTES = 1 << 14  # a server sees at most a few thousand values of M


@dataclass(frozen=True, slots=True)
class _Route:
    launch: launchers.Launch | None  # None: torch's call is the fastest, or the only one
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    device_index: int = -1
    copies: bool = False  # the kernel reads copies of some tensors, which each call has to make
    kernel: str = ""
    lacks_fence: bool = False


_TORCH = _Route(None)
_TORCH_THIS_ONCE = _Route(None)

_retired: set[str] = set()  # the symbols of kernels that this process cannot load or launch


class Gemm:
    """Runs one signature at any size. Its tensors are as runtime/operands.py describes.

    `tuner` is offered each problem that no finished search serves, unless a capture is under way.
    `check` sees the tensors of each new combination first, and raises if they do not fit together.
    `weights` says that each B comes as (N, K), which spares the caller a view.
    `order` is its place in a compiled graph, after a kernel that lets it start early. After a "fence", no
    kernel from before that call is in flight; "steady" promises that none since has written the B.
    """

    _all: ClassVar[weakref.WeakSet[Gemm]] = weakref.WeakSet()

    def __init__(
        self,
        signature: Signature,
        tuner: Tuner | None,
        check: Callable[..., None] | None = None,
        weights: bool = False,
        order: Order | None = None,
    ) -> None:
        self._order = order
        self.signature, self.tuner, self._check, self._weights = signature, tuner, check, weights
        self._two_outputs = len(signature.having("out")) == 2
        self._is_plain = signature == Signature()
        self._routes: dict[Hashable, _Route] = {}
        self.declined: set[Hashable] = set()  # a caller's own keys for calls that went to torch
        self._all.add(self)

    def run(
        self, tensors: Sequence[Tensor], scalars: Sequence[float] = (), outs: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """The outputs, from a kernel or else from torch. `outs` must not overlap `tensors`."""
        if launched := self.launch(tensors, scalars, outs):
            return launched
        tensors = self._oriented(tensors)
        if self._is_plain and not outs and tensors[0].is_floating_point() and not host.any_autocast():
            with torch.no_grad():  # this spares the host a dozen views
                return [stock.matmul(*tensors).contiguous()]
        operands, shape = arrange(self.signature, tensors, outs, scalars), out_shape(self.signature, tensors)
        with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
            values = [value.reshape(shape) for value in aten.run(operands)]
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
        traits: list[Hashable] = [
            first.dtype is torch.float32 and host.allows_tf32(),
            settings.batch_invariant(),
        ]
        for tensor in (*tensors, *outs):
            pointer = tensor.data_ptr()
            pointers.append(pointer)
            traits += (
                tensor.shape,
                tensor.stride(),
                tensor.dtype,
                tensor.device,
                pointer & 15 if pointer else None,
                tensor.is_neg() or tensor._is_zerotensor(),
            )
        key = tuple(traits)
        route = self._routes.get(key) or self._learn(key, tensors, scalars, outs)
        if route.lacks_fence or (route.launch is None and self._order == "fence"):
            first.new_zeros(1)  # a plain launch waits for all before it
        if route.launch is None:
            return ()
        results = outs
        if not outs:
            results = (first.new_empty(*route.shape, dtype=route.dtype),)  # torch parses a tuple more slowly
            pointers.append(results[0].data_ptr())
            if self._two_outputs:
                results = (*results, torch.empty_like(results[0]))
                pointers.append(results[1].data_ptr())
        if route.copies:
            operands = arrange(self.signature, self._oriented(tensors), results)  # alive until the launch
            pointers = operands.addresses
        try:
            if route.device_index < 0 or route.device_index == host.current_device():
                route.launch(pointers, scalars)
            else:
                with torch.cuda.device(route.device_index):
                    route.launch(pointers, scalars)
        except LaunchError as error:
            _retire(route.kernel, error)
            self._routes.pop(key, None)
            return self.launch(tensors, scalars, outs)
        return results

    def _oriented(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        slots = self.signature.arguments
        return [
            x.mT if self._weights and slot.role == "b" else x for slot, x in zip(slots, tensors, strict=True)
        ]

    def _learn(
        self, key: Hashable, tensors: Sequence[Tensor], scalars: Sequence[float], outs: Sequence[Tensor]
    ) -> _Route:
        if self._check:
            self._check(*tensors)
        with torch.no_grad():
            route = self._find(self._oriented(tensors), scalars, outs)
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        if route is not _TORCH_THIS_ONCE:
            self._routes[key] = route
        return route

    def _find(self, tensors: Sequence[Tensor], scalars: Sequence[float], outs: Sequence[Tensor]) -> _Route:
        device = host.device_of(tensors[0].device)
        if device is None or not all(map(_is_in_memory, tensors)):
            return _TORCH
        if not families.any_serves(device.kind):
            invariance.forbid_torch(tensors[0], "AUTOGEMM_FAMILIES leaves no family", "unset it")
            return _TORCH
        outs = outs or new_outputs(self.signature, tensors)
        operands = arrange(self.signature, tensors, outs, scalars)
        problem = operands.problem()
        copied = [x.data_ptr() != at for x, at in zip((*tensors, *outs), operands.addresses, strict=True)]
        if problem is None or any(copied[len(tensors) :]):
            if settings.batch_invariant() and all(x.numel() for x in (*tensors, *outs)):
                raise invariance.broken(
                    f"no kernel takes {tensors[0].dtype} that lies so",
                    "use dense tensors of a GEMM's usual dtypes",
                )
            return _TORCH
        if self._order and not any(copied):
            operands = replace(
                operands, overlap=abi.LOADS_EARLY if self._order == "steady" else abi.STARTS_EARLY
            )
        index = tensors[0].get_device()
        with torch.cuda.device(index) if index >= 0 else contextlib.nullcontext():
            result, is_capturing = _serving(problem, device), host.is_capturing(device)
            if self.tuner and not is_capturing and not (result and result.is_finished):
                self.tuner(problem, device)
                result = stored_result(problem, device)
            if problem.batch_invariant and (result is None or result.winner.is_torch):
                result = lookup.any_size(device.model, problem)
            bound = result and _bind_fastest(result, problem, operands)
        if bound:
            launch, kernel = bound
            lacks_fence = self._order == "fence" and not getattr(
                families.registry().get(kernel.family), "is_a_fence", False
            )
            return _Route(
                launch, tuple(outs[0].shape), outs[0].dtype, index, any(copied), kernel.symbol, lacks_fence
            )
        if problem.batch_invariant:
            raise invariance.untuned(problem, device)
        if result:
            return _TORCH
        if settings.mode() == "strict":
            raise NotTunedError(f"{problem} is not tuned for {device.name}, and AUTOGEMM_MODE is strict")
        logger().info("%s is not tuned: torch runs it", problem)
        journal.note(journal.Entry(problem, "torch", reason=journal.why_torch(None)))
        return _TORCH_THIS_ONCE if self.tuner and is_capturing and settings.tunes_or_records() else _TORCH

    @classmethod
    def forget_routes(cls) -> None:
        """Makes the next calls look at the store again."""
        for gemm in list(cls._all):
            gemm._routes.clear()
            gemm.declined.clear()
        _retired.clear()
        ranges.forget()
        launchers.forget()


def stored_result(problem: Problem, device: Device) -> Result | None:
    """The result that would serve `problem` now, among the families that the settings allow."""
    allowed = families.select(device_kind=device.kind) if settings.families() else None
    with or_torch("use the cache"):
        result = lookup.lookup(device.model, problem).result
        if result is None:
            return None
        if allowed is not None:
            if settings.mode() == "tune" and not set(allowed) & set(result.searched):
                return None
            result = result.among(allowed)
        if binaries.is_present(result.winner.binary):
            return result
    return None


def _serving(problem: Problem, device: Device) -> Result | None:
    with or_torch("use the cache"):
        if result := ranges.recall(problem, device):
            return result
        if result := stored_result(problem, device):
            ranges.remember(problem, device, result)
        return result
    return None


def _is_in_memory(tensor: Tensor) -> bool:
    """Not so for a gradient that autograd knows to be zero, or for a weight whose storage was freed."""
    return not tensor._is_zerotensor() and tensor.data_ptr() != 0


def _bind_fastest(
    result: Result, problem: Problem, operands: Operands
) -> tuple[launchers.Launch, Kernel] | None:
    """The launch and the kernel, of the first finalist that takes the call."""
    for trial in itertools.takewhile(lambda trial: not trial.is_torch, result.finalists):
        if (symbol := trial.candidate.kernel.symbol) in _retired:
            continue
        try:
            launch = launchers.bind(trial, problem, operands)
        except (UnsupportedError, MissingBinaryError):
            continue
        except Exception as error:
            _retire(symbol, error)
            continue
        logger().info(
            "%s runs on %s %s, tuned at M=%d", problem, trial.family, trial.candidate, result.problem.m
        )
        speedup = result.baseline_us / trial.time_us if result.baseline_us and trial.time_us else None
        journal.note(journal.Entry(problem, f"{trial.family} {trial.candidate}", speedup))
        return launch, trial.candidate.kernel
    if problem.batch_invariant:
        return None
    if result.is_torch_wrong:
        raise LaunchError(f"no kernel takes {problem}, and torch's own call gave wrong values for it")
    logger().info("%s runs on torch", problem)
    journal.note(journal.Entry(problem, "torch", reason=journal.why_torch(result)))
    return None


def _retire(symbol: str, error: Exception) -> None:
    if settings.mode() == "strict":
        raise error
    warn_once(f"cannot run a tuned kernel, so another or torch's own code runs: {error}")
    _retired.add(symbol)
