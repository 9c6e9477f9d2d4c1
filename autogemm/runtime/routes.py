"""What serves the calls of one layout: at each new size, it finds the range and binds that range's kernel."""

import contextlib
from typing import NamedTuple

import torch
from torch import Size as Shape
from torch import Tensor

from autogemm import settings
from autogemm.cache.results import Trial
from autogemm.errors import LaunchError, MissingBinaryError, UnsupportedError
from autogemm.log import warn_once
from autogemm.runtime import host, invariance, journal, launchers
from autogemm.runtime.layouts import Layout
from autogemm.runtime.operands import Placement
from autogemm.runtime.ranges import Met, Ranges

retired: set[str] = set()  # the symbols of kernels that this process cannot load or launch


class Bound(NamedTuple):
    """What the calls at one size do."""

    dims: Shape | None
    met: Met | None = None
    size: int = 0
    launch: launchers.Launch | None = None  # None: torch's call is the fastest, or the only one
    kernel: Trial | None = None
    out: tuple[tuple[int, ...], tuple[int, ...], torch.dtype] = (), (), torch.float32  # sizes and strides
    saved_us: float = 0

    def holds(self, calls: int = 1) -> bool:
        """Counts so many calls. False where something better is to take over."""
        met = self.met
        return not (met and met.pending) or met.pending.note(self.size, met.version, False, calls)


UNBOUND = Bound(None)


class Route:
    """For tensors that lie as `placement` says, and an output like `out`. It keeps only its last size.

    copies: the kernel reads copies of some tensors, which each call has to make.
    gain:   what the compiler's race found for this fusion, over the code that it replaced.
    """

    def __init__(
        self, ranges: Ranges, layout: Layout, placement: Placement, out: Tensor, copies: bool, gain: float
    ) -> None:
        self._ranges, self._placement, self._gain = ranges, placement, gain
        self.device_index, self.copies = out.get_device(), copies
        self._has_sized_out = layout.varies != "k"
        self._out = tuple(out.shape[len(layout.dims) if self._has_sized_out else 0 :]), out.dtype
        self._last = UNBOUND

    def at(self, dims: Shape, calls: int = 1) -> Bound:
        """For so many calls, whose size these dimensions hold."""
        bound = self._last
        if bound.dims != dims:
            bound = self._last = self._bind(dims)
        while (met := bound.met) and met.pending and not bound.holds(calls):
            self._ranges.drop(met)
            bound = self._last = self._bind(dims)
        return bound

    def retire(self, trial: Trial, error: Exception) -> None:
        """Stops using a kernel in this process."""
        if settings.mode() == "strict":
            raise error
        warn_once(f"cannot run a tuned kernel, so another or torch's own code runs: {error}")
        retired.add(trial.candidate.kernel.symbol)
        self._last = UNBOUND

    def _bind(self, dims: Shape) -> Bound:
        size = dims.numel()
        met = self._ranges.known(size)
        if met and met.entry and not met.kernels:
            return Bound(dims, met, size)
        with self._on_device():
            return self._bind_fastest(met or self._ranges.look_up(size), dims)

    def _bind_fastest(self, met: Met, dims: Shape) -> Bound:
        """Binds the first kernel that takes the call."""
        problem, launch, kernel = self._ranges.problem_at(size := dims.numel()), None, None
        placement = self._placement.with_rows(problem.m)
        for trial in met.kernels:
            if trial.candidate.kernel.symbol in retired:
                continue
            try:
                launch, kernel = launchers.bind(trial, problem, placement), trial
                break
            except (UnsupportedError, MissingBinaryError):
                continue
            except Exception as error:
                self.retire(trial, error)
        if kernel is None and settings.batch_invariant():
            raise invariance.untuned(problem, self._ranges.device)
        if kernel is None and met.result and met.result.is_torch_wrong:
            raise LaunchError(f"no kernel takes {problem}, and torch's own call gave wrong values for it")
        if met.entry is None or kernel is not (met.kernels or (None,))[0]:
            journal.strike(met.entry)
            met.entry = journal.note_choice(problem, met.result, kernel, self._gain, bool(met.kernels))
        shape = (*dims, *self._out[0]) if self._has_sized_out else self._out[0]
        out = shape, _dense_strides(shape), self._out[1]
        return Bound(dims, met, size, launch, kernel, out, journal.saved_us(met.entry, met.result, size))

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        is_current = self.device_index < 0 or self.device_index == host.current_device()
        return contextlib.nullcontext() if is_current else torch.cuda.device(self.device_index)


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for extent in shape[:0:-1]:
        strides.append(strides[-1] * extent)
    return tuple(strides[::-1])
