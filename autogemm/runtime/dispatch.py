"""The one way into a launch. A call checks its layout, finds its range of the table, and launches."""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from autogemm import families, settings
from autogemm.cache.results import Trial
from autogemm.errors import LaunchError
from autogemm.problem import Problem
from autogemm.problem.signature import Signature
from autogemm.runtime import abi, host, invariance, journal, launchers, routes
from autogemm.runtime.fallback import Fallback
from autogemm.runtime.layouts import Layout, LayoutReader
from autogemm.runtime.operands import arrange, new_outputs
from autogemm.runtime.routes import Bound, Route, Tuner

# A call's place in a compiled graph, after a kernel that lets it start early. After a "fence", no kernel from
# before that call is in flight; "steady" promises that none since has written the B.
LaunchOrder = Literal["early", "fence", "steady"]

_MOST_LAYOUTS = 1 << 12  # only calls in which several sizes vary, as attention's do, ever come near it
_MOST_RECENT = 16  # more than the shapes of a model's layers
_address = Tensor.data_ptr


class _Path(NamedTuple):
    route: Route | None  # None: only torch takes such tensors
    out_dims: tuple[int, ...] = ()  # those after the ones that hold the size
    has_sized_out: bool = True
    dtype: torch.dtype = torch.float32
    device_index: int = -1
    copies: bool = False  # the kernel reads copies of some tensors, which each call has to make


_TORCH = _Path(None)


class _Call(NamedTuple):
    """What a call does, which another may repeat with no look at its layout."""

    launch: launchers.Launch | None
    kernel: Trial | None
    out: tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # sizes and strides
    device_index: int
    copies: bool


_Recent = tuple[Hashable, Callable[..., bool], Callable[[], bool], _Call]  # modes, `host.guards`, the call


class Gemm:
    """Runs one signature at any size. Its tensors are as runtime/operands.py describes.

    tuner:   is offered each problem that no finished search serves.
    check:   sees the tensors of each new layout first, and raises if they do not fit together.
    weights: each plain B comes as (N, K), which spares the caller a view.
    """

    _all: ClassVar[weakref.WeakSet[Gemm]] = weakref.WeakSet()

    def __init__(
        self,
        signature: Signature,
        tuner: Tuner | None,
        check: Callable[..., None] | None = None,
        weights: bool = False,
        order: LaunchOrder | None = None,
    ) -> None:
        self.signature, self.check, self.weights = signature, check, weights and not signature.b.packing
        self.fallback = Fallback(signature, self.weights)
        self._tuner, self._order = tuner, order
        self._read = LayoutReader(signature, self.weights).read
        self._has_two_outputs = len(signature.having("out")) == 2
        self._paths: dict[Hashable, _Path] = {}
        self._recent: tuple[_Recent, ...] = ()
        self._all.add(self)

    def run(
        self, tensors: Sequence[Tensor], scalars: Sequence[float] = (), outs: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """The outputs, from a kernel or else torch, with no gradient. `outs` must not overlap `tensors`."""
        if launched := self.launch(tensors, scalars, outs):
            return launched
        if host.needs_grad(tensors):
            tensors = [x.detach() for x in tensors]
        values = self.fallback(tensors, scalars, outs)
        if outs:
            return [
                out if value is out else out.copy_(value) for out, value in zip(outs, values, strict=True)
            ]
        return [value.contiguous().detach() if value._is_view() else value.contiguous() for value in values]

    def launch(
        self, tensors: Sequence[Tensor], scalars: Sequence[float] = (), outs: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """The outputs; or nothing, having done nothing, where the caller should use `fallback`.

        This is the host's whole cost of a tuned call.
        """
        given = (*tensors, *outs) if outs else tensors
        try:
            pointers = list(map(_address, given))
        except RuntimeError:  # the wrappers of `is_grads_batched` look plain, but lack storage
            return ()
        is_aligned = math.gcd(16, *pointers) == 16 and 0 not in pointers
        modes = len(given), is_aligned, settings.batch_invariant(), host.blas_settings()
        for its_modes, has_tensors_like, has_settings, call in self._recent:  # noqa: B007
            if its_modes == modes and has_tensors_like(*given) and has_settings():
                break
        else:
            call = self._prepare(tensors, outs, modes, is_aligned)
        launch, kernel, out_layout, device_index, copies = call
        if device_index >= 0 and device_index != host.current_device():
            with torch.cuda.device(device_index):
                return self.launch(tensors, scalars, outs)
        if self._order == "fence" and not _is_a_fence(kernel):
            tensors[0].new_zeros(1)  # a plain launch waits for all before it
        if launch is None:
            return ()
        results = outs
        if not outs:
            empty = host.empty_cuda if device_index >= 0 else host.empty_cpu
            results = (empty(*out_layout),)
            pointers.append(results[0].data_ptr())
            if self._has_two_outputs:
                results = (*results, empty(*out_layout))
                pointers.append(results[1].data_ptr())
        if copies:
            operands = arrange(self.signature, self.oriented(tensors), results)  # alive until the launch
            pointers = operands.addresses
        try:
            launch(pointers, scalars)
        except LaunchError as error:
            assert kernel
            routes.retire(kernel, error)
            self._recent = ()
            return self.launch(tensors, scalars, outs)
        return results

    def oriented(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The arguments, with each B as (K, N)."""
        slots = self.signature.arguments
        return [
            x.mT if self.weights and slot.role == "b" else x for slot, x in zip(slots, tensors, strict=True)
        ]

    def _prepare(
        self, tensors: Sequence[Tensor], outs: Sequence[Tensor], modes: Hashable, is_aligned: bool
    ) -> _Call:
        """For a call that is like none of the recent ones."""
        given = (*tensors, *outs)
        layout = self._read(given)
        is_tf32 = tensors[0].dtype is torch.float32 and host.allows_tf32()
        key = layout.key, settings.batch_invariant(), host.restriction(), is_tf32
        path = self._paths.get(key) or self._add_path(key, layout, tensors, outs)
        bound = path.route.at(layout.size) if path.route else Bound(0, None)
        shape = (*(layout.dims if path.has_sized_out else ()), *path.out_dims)
        out = shape, _dense_strides(shape), path.dtype
        call = _Call(bound.launch, bound.kernel, out, path.device_index, path.copies)
        are_distinct = len(set(map(id, given))) == len(given)  # or else no guard would ever pass
        if is_aligned and are_distinct and bound.is_lasting:
            self._recent = ((modes, *host.guards(given), call), *self._recent[: _MOST_RECENT - 1])
        return call

    def _add_path(
        self, key: Hashable, layout: Layout, tensors: Sequence[Tensor], outs: Sequence[Tensor]
    ) -> _Path:
        if self.check:
            self.check(*tensors)
        with torch.no_grad():
            path = self._find_path(layout, self.oriented(tensors), outs)
        if len(self._paths) >= _MOST_LAYOUTS:
            self._paths.clear()
        return self._paths.setdefault(key, path)

    def _find_path(self, layout: Layout, tensors: Sequence[Tensor], outs: Sequence[Tensor]) -> _Path:
        device = host.device_of(tensors[0].device)
        if device is None or not all(map(_is_in_memory, tensors)):
            return _TORCH
        if not families.any_serves(device.kind):
            invariance.forbid_torch(tensors[0], "AUTOGEMM_FAMILIES leaves no family", "unset it")
            return _TORCH
        outs = outs or new_outputs(self.signature, tensors)
        operands = arrange(self.signature, tensors, outs)
        problem = operands.problem()
        copied = [x.data_ptr() != at for x, at in zip((*tensors, *outs), operands.addresses, strict=True)]
        is_misshapen = problem and layout.varies and getattr(problem, layout.varies) != layout.size
        if problem is None or is_misshapen or any(copied[len(tensors) :]):
            if settings.batch_invariant() and all(x.numel() for x in (*tensors, *outs)):
                raise invariance.broken(
                    f"no kernel takes a {tensors[0].dtype} tensor with strides {tensors[0].stride()} here",
                    "use dense tensors of a GEMM's usual dtypes",
                )
            return _TORCH
        if not (problem := _as_torch_allows(problem)):
            return _TORCH
        overlap = abi.LOADS_EARLY if self._order == "steady" else abi.STARTS_EARLY
        placement = operands.placement(overlap if self._order and not any(copied) else 0)
        route = Route(problem, layout.varies, placement, device, self._tuner)
        has_sized_out = layout.varies != "k"
        out_dims = outs[0].shape[len(layout.dims) if has_sized_out else 0 :]
        return _Path(
            route, tuple(out_dims), has_sized_out, outs[0].dtype, tensors[0].get_device(), any(copied)
        )

    @classmethod
    def forget_routes(cls) -> None:
        """Makes the next calls look at the store again."""
        for gemm in list(cls._all):
            gemm._paths.clear()
            gemm._recent = ()
        routes.retired.clear()
        launchers.forget()


def _as_torch_allows(problem: Problem) -> Problem | None:
    """Honours torch's settings for its GEMMs, which mostly means leaving the call to torch: None.

    torch is far slower on packed weights. There, kernels that never split K and all give the same bits
    honour the settings that are about bits.
    """
    restriction = host.restriction()
    if restriction is None or problem.batch_invariant:
        return problem
    if problem.weights and restriction in host.ABOUT_BITS:
        return problem.replace(batch_invariant=True)
    journal.note(journal.Entry(problem, "torch", reason=restriction))
    return None


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[::-1]


def _is_in_memory(tensor: Tensor) -> bool:
    """Whether the tensor has memory that a kernel can read. A zero gradient has none, nor a freed weight."""
    return not tensor._is_zerotensor() and tensor.data_ptr() != 0


def _is_a_fence(kernel: Trial | None) -> bool:
    family = kernel and families.registry().get(kernel.family)
    return bool(family and family.is_a_fence)
