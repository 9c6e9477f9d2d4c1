"""The one way into a launch. A call checks its layout, finds its range of the table, and launches."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Size as Shape
from torch import Tensor

from autogemm import families, settings
from autogemm.cache.results import Trial
from autogemm.errors import LaunchError
from autogemm.problem import Problem
from autogemm.problem.signature import Signature
from autogemm.runtime import abi, host, invariance, journal, launchers, ranges, routes
from autogemm.runtime.fallback import Fallback
from autogemm.runtime.layouts import Guard, Layout, LayoutReader
from autogemm.runtime.operands import arrange, new_outputs
from autogemm.runtime.ranges import Dear, Pending, Tuner
from autogemm.runtime.routes import UNBOUND, Bound, Route

# A call's place in a compiled graph, after a kernel that lets it start early. After a "fence", no kernel from
# before that call is in flight; "steady" promises that none since has written the B.
LaunchOrder = Literal["early", "fence", "steady"]

# Of a call that torch ran: the count of its tensors, their test and device, and what to `Pending.note`.
_Torchs = tuple[int, Callable[..., bool], int, Pending | None, int, int]

_MOST_LAYOUTS = 1 << 12  # only calls in which several sizes vary, as attention's do, ever come near it
_MOST_RECENT = 16  # more than the shapes of a model's layers
_address = Tensor.data_ptr


class Gemm:
    """Runs one signature at any size. Its tensors are as runtime/operands.py describes.

    tuner:   is offered each problem that no finished search serves.
    check:   sees the tensors of each new layout first, and raises if they do not fit together.
    weights: each plain B comes as (N, K), which spares the caller a view.
    gain:    for a compiled graph's fusion, over the code that it replaced.
    """

    _all: ClassVar[weakref.WeakSet[Gemm]] = weakref.WeakSet()

    def __init__(
        self,
        signature: Signature,
        tuner: Tuner | None,
        check: Callable[..., None] | None = None,
        weights: bool = False,
        order: LaunchOrder | None = None,
        gain: float = 0,
        dear: Dear = "none",
    ) -> None:
        self.signature, self.check, self.weights = signature, check, weights and not signature.b.packing
        self.fallback = Fallback(signature, self.weights)
        self.oriented = self.fallback.oriented
        self._tuner, self._order, self._gain, self._dear = tuner, order, gain, dear
        self._read = LayoutReader(signature, self.weights).read
        self._output_count = 0 if signature.expression.is_extended else len(signature.expression.outputs)
        self._routes: dict[Hashable, Route | None] = {}  # by layout. None: only torch takes such tensors.
        self._recent: tuple[tuple[int, Callable[..., bool], Guard, Route | None], ...] = ()
        self._torchs: dict[tuple[Shape, Shape], _Torchs] = {}  # by A and B
        self.shortcuts: dict[Hashable, Any] = {}  # what callers have made of `bound_for`
        self._all.add(self)

    def run(
        self, tensors: Sequence[Tensor], scalars: Sequence[float] = (), outs: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """The outputs, from a kernel or else torch, with no gradient. `outs` must not overlap `tensors`."""
        if launched := self.launch(tensors, scalars, outs):
            return launched
        return self.run_on_torch(tensors, scalars, outs)

    def run_on_torch(
        self, tensors: Sequence[Tensor], scalars: Sequence[float], outs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        if host.needs_grad(tensors):
            tensors = [x.detach() for x in tensors]
        values = self.fallback(tensors, scalars, outs)
        if not outs:
            return [x.contiguous().detach() if x._is_view() else x.contiguous() for x in values]
        for out, value in zip(outs, values, strict=True):
            if value is not out:
                out.copy_(value)
        return outs

    def launch(
        self,
        tensors: Sequence[Tensor],
        scalars: Sequence[float] = (),
        outs: Sequence[Tensor] = (),
        if_known: bool = False,
    ) -> Sequence[Tensor] | None:
        """The outputs; or none, having done nothing, where the caller should use `fallback`.

        This is the host's whole cost of a tuned call. With `if_known` the tensors may be any but nested ones,
        and the result is None unless a recent call had their like.
        """
        given = (*tensors, *outs) if outs else tensors
        count, dims = len(given), None
        is_alike: Callable[..., bool] | None
        for its_count, is_alike, guard, route in self._recent:  # noqa: B007
            if its_count == count and is_alike(*given) and (dims := guard.dims(given)) is not None:
                break
        if dims is None and if_known:
            return None
        try:
            pointers = list(map(_address, given))
        except RuntimeError:  # the wrappers of `is_grads_batched` look plain, but lack storage
            return ()
        is_aligned = math.gcd(16, *pointers) == 16 and 0 not in pointers
        if dims is None or not is_aligned:
            route, dims = self._recognize(tensors, outs, is_aligned)
            is_alike = None
        _, _, _, launch, kernel, out, saved_us = bound = route.at(dims) if route else UNBOUND
        if self._order == "fence" and not _is_a_fence(kernel):
            tensors[0].new_zeros(1)  # a plain launch waits for all before it
        if not (launch and route and kernel):
            if route and is_alike:
                if len(self._torchs) > _MOST_RECENT:
                    self._torchs.clear()
                pending, version = (met.pending, met.version) if (met := bound.met) else (None, 0)
                recent = count, is_alike, route.device_index, pending, bound.size, version
                self._torchs[given[0].shape, given[1].shape] = recent
            return ()
        if (device_index := route.device_index) >= 0 and device_index != host.current_device():
            with torch.cuda.device(device_index):
                return self.launch(tensors, scalars, outs)
        results = outs
        if not outs:
            empty = host.empty_cuda if device_index >= 0 else host.empty_cpu
            if count := self._output_count:  # of those that are all alike
                results = (empty(*out),) if count == 1 else (empty(*out), empty(*out))
            else:
                results = new_outputs(self.signature, self.oriented(tensors))
            pointers += map(_address, results)
        if route.copies:
            operands = arrange(self.signature, self.oriented(tensors), results)  # alive until the launch
            pointers = operands.addresses
        try:
            launch(pointers, scalars)
        except LaunchError as error:
            route.retire(kernel, error)
            return self.launch(tensors, scalars, outs)
        journal.totals.saved_us += saved_us
        return results

    def is_torchs(self, given: Sequence[Tensor]) -> bool:
        """Whether a recent call of just such tensors went to `fallback`, as this one then may.

        That is right for any tensors, so this spares most of the checks, and costs a fifth of `launch`.
        It overlooks alignment, which may differ between layers, so their checkpoints must not ask.
        A capture is always told no.
        """
        recent = self._torchs and self._torchs.get(shapes := (given[0].shape, given[1].shape))
        if not recent or settings.batch_invariant():
            return False
        count, is_alike, index, pending, size, version = recent
        if count == len(given) and is_alike(*given):
            if index >= 0 and host.is_capturing_on(index):
                return False
            if not pending or pending.note(size, version, True):
                return True
        self._torchs.pop(shapes, None)  # or each call of a winner would come this far
        return False

    def bound_for(self, tensors: Sequence[Tensor], calls: int = 1) -> Bound | None:
        """What runs such tensors where they are aligned, if a recent call had their like and copied none."""
        for count, is_alike, guard, route in self._recent:
            if count == len(tensors) and is_alike(*tensors) and (dims := guard.dims(tensors)) is not None:
                return route.at(dims, calls) if route and not route.copies else None
        return None

    def has_kernel(self, tensors: Sequence[Tensor]) -> bool:
        """Whether `launch` would run one on these aligned tensors, which need hold no values yet."""
        if (bound := self.bound_for(tensors)) is None:
            route, dims = self._recognize(tensors, (), True)
            bound = route.at(dims) if route else UNBOUND
        return bound.launch is not None

    def _recognize(
        self, tensors: Sequence[Tensor], outs: Sequence[Tensor], is_aligned: bool
    ) -> tuple[Route | None, Shape]:
        """For a call that is like none of the recent ones. It joins them, if a guard could know it."""
        given = (*tensors, *outs)
        layout = self._read(given)
        is_tf32 = tensors[0].dtype is torch.float32 and host.allows_tf32()
        key = layout.key, settings.batch_invariant(), host.restriction(), is_tf32
        if (route := self._routes.get(key)) is None and key not in self._routes:
            if self.check:
                self.check(*tensors)
            with torch.no_grad():
                route = self._new_route(layout, self.oriented(tensors), outs)
            if len(self._routes) >= _MOST_LAYOUTS:
                self._routes.clear()
            self._routes[key] = route
        if is_aligned and len(set(map(id, given))) == len(given):  # no guard passes one tensor given twice
            guard = Guard(layout, given, self.signature.top)
            self._recent = ((len(given), guard.is_alike, guard, route), *self._recent[: _MOST_RECENT - 1])
        return route, layout.dims

    def _new_route(self, layout: Layout, tensors: Sequence[Tensor], outs: Sequence[Tensor]) -> Route | None:
        device = host.device_of(tensors[0].device)
        if device is None or not all(map(_is_in_memory, tensors)):
            return None
        if not families.any_serves(device.kind):
            invariance.forbid_torch(tensors[0], "AUTOGEMM_FAMILIES leaves no family", "unset it")
            return None
        outs = outs or new_outputs(self.signature, tensors)
        operands = arrange(self.signature, tensors, outs)
        problem = operands.problem()
        copied = [x.data_ptr() != at for x, at in zip((*tensors, *outs), operands.addresses, strict=True)]
        is_misshapen = problem and layout.varies and getattr(problem, layout.varies) != layout.dims.numel()
        if problem is None or is_misshapen or any(copied[len(tensors) :]):
            if settings.batch_invariant() and all(x.numel() for x in (*tensors, *outs)):
                raise invariance.broken(
                    f"no kernel takes a {tensors[0].dtype} tensor with strides {tensors[0].stride()} here",
                    "use dense tensors of a GEMM's usual dtypes",
                )
            return None
        if not (problem := _as_torch_allows(problem)):
            return None
        overlap = abi.LOADS_EARLY if self._order == "steady" else abi.STARTS_EARLY
        placement = operands.placement(overlap if self._order and not any(copied) else 0)
        table = ranges.ranges_of(problem, layout.varies, device, self._tuner, self._dear)
        return Route(table, layout, placement, outs[0], any(copied), self._gain)

    @classmethod
    def forget_routes(cls) -> None:
        """Makes the next calls look at the store again."""
        for gemm in list(cls._all):
            gemm._routes.clear()
            gemm._torchs.clear()
            gemm.shortcuts.clear()
            gemm._recent = ()
        ranges.forget()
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


def _is_in_memory(tensor: Tensor) -> bool:
    """Whether the tensor has memory that a kernel can read. A zero gradient has none, nor a freed weight."""
    return not tensor._is_zerotensor() and tensor.data_ptr() != 0


def _is_a_fence(kernel: Trial | None) -> bool:
    family = kernel and families.registry().get(kernel.family)
    return bool(family and family.is_a_fence)
