"""Races in the compiling process, for what the tuner's worker cannot run: Inductor's own code."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.runtime.benchmarking import benchmarker
from torch.utils._python_dispatch import _disable_current_modes

from autogemm import patching, settings
from autogemm.cache import locks, races
from autogemm.cache.races import Times
from autogemm.compiler.backends import package_version
from autogemm.device import Device
from autogemm.inductor import caching, tuning
from autogemm.kernel import digest
from autogemm.problem import Problem
from autogemm.runtime import host, serving
from autogemm.tuning import awaited, samples
from autogemm.tuning.beside import link
from autogemm.tuning.timer import Contender, Timer

_FINALISTS = 3
_SECONDS = 0.1


class RandomTensors:
    """Random tensors for the contenders of one race, in as many copies as the timer rotates over."""

    def __init__(self, problem: Problem, device: Device, copies: int) -> None:
        self.where, self._problem, self.copies = host.torch_device(device), problem, copies
        self._random = torch.Generator(self.where).manual_seed(0)  # the user's random state stays as it is

    def like(self, metas: Sequence[Tensor]) -> list[list[Tensor]]:
        """For each copy, tensors that are laid out as `metas`."""
        buffers = [self._buffer(meta) for meta in metas]
        return [
            [
                (buffer.clone() if copy else buffer).as_strided(x.shape, x.stride(), x.storage_offset())
                for buffer, x in zip(buffers, metas, strict=True)
            ]
            for copy in range(self.copies)
        ]

    def _buffer(self, meta: Tensor) -> Tensor:
        count, problem = meta.untyped_storage().nbytes() // meta.element_size(), self._problem
        is_vector = meta.dim() == 1 or (problem.top and count == problem.m)
        if problem.signature.grouped and meta.dtype == torch.int32 and is_vector:
            if count != (problem.m if problem.top else problem.batch):
                raise ValueError("the offsets or indices are part of a larger tensor")
            return samples.grouping(problem, self.where, skew=0.5).flatten()
        drawn = meta.dtype if meta.is_floating_point() and meta.element_size() > 1 else torch.bfloat16
        numbers = torch.randn(count, generator=self._random, device=self.where, dtype=drawn)
        return (numbers if meta.is_floating_point() else numbers * 20).to(meta.dtype)


def race(
    problem: Problem, device: Device, key: object, enter: Callable[[RandomTensors], Mapping[str, Contender]]
) -> Times | None:
    """The stored times for `key`, or else those of a new race. None where the mode forbids one.

    `enter` gives the contenders, with ours first. It is always among the finalists.
    """
    name = name_of(problem, key)
    times = recall(device, name)
    if times or settings.mode() != "tune":
        return times
    if host.is_capturing(device) or tuning.seconds_left() == 0:
        caching.leave_uncached()
        return None
    with tuning.spending(), locks.entry(digest(device.model, name)):
        if not (times := recall(device, name)):
            with really_running(device):
                timer = Timer(device, problem.bytes_moved, problem.flops)
                times = measure(timer, enter(RandomTensors(problem, device, timer.copies)), device)
                del timer  # it holds the contenders, and they their tensors
            remember(problem, device, name, times)
    return times


def name_of(problem: Problem, key: object) -> str:
    return digest(problem.to_json(), key)


def recall(device: Device, name: str) -> Times | None:
    return races.load(device.model, name, _tools())


def remember(problem: Problem, device: Device, name: str, times: Times) -> None:
    """The first times stand, so that all ranks agree."""
    if settings.mode() == "tune" and not recall(device, name):
        races.save(device.model, name, problem, _tools(), times)


def _tools() -> dict[str, str | None]:
    return {tool: package_version(tool) for tool in ("torch", "triton")}


def measure(timer: Timer, contenders: Mapping[str, Contender], device: Device) -> Times:
    for contender in contenders.values():
        contender(0)  # Inductor's kernels load and tune themselves, which others need not wait for
    ours, *rivals = contenders
    with awaited.holding_the_gpu(device):
        if len(rivals) > _FINALISTS:
            rivals = sorted(rivals, key=lambda name: timer.screen(contenders[name]))[:_FINALISTS]
        timings = timer.race([contenders[name] for name in (ours, *rivals)], _SECONDS)
    return {name: timing.time_us for name, timing in zip((ours, *rivals), timings, strict=True)}


@contextlib.contextmanager
def taking_turns(device: Device) -> Iterator[None]:
    """For a compile beside a tuner that has the GPU. Its timings and Inductor's would spoil each other."""
    theirs = benchmarker.benchmark_gpu

    def in_turn(*args: Any, **keywords: Any) -> Any:
        turn = locks.gpu(device) if link.to(device).listener else contextlib.nullcontext()
        with turn, patching.attribute(benchmarker, "benchmark_gpu", theirs):  # it may call itself
            return theirs(*args, **keywords)

    with patching.attribute(benchmarker, "benchmark_gpu", in_turn):
        yield


@contextlib.contextmanager
def really_running(device: Device) -> Iterator[None]:
    """A compile may be under fake tensors, autocast and another current device."""
    current = torch.cuda.device(device.index) if device.kind == "cuda" else contextlib.nullcontext()
    with (
        _disable_current_modes(),
        torch.no_grad(),
        torch.autocast(device.kind, enabled=False),
        current,
        _unnoticed(device),
    ):
        yield


@contextlib.contextmanager
def _unnoticed(device: Device) -> Iterator[None]:
    """Leaves the allocator's peak as it was, while a server is measuring that. What outlives it counts."""
    if not (serving.server and serving.server.is_measuring) or device.kind != "cuda":
        yield
        return
    peak = torch.cuda.max_memory_allocated(device.index)
    try:
        yield
    finally:
        torch.cuda.reset_peak_memory_stats(device.index)
        if (gap := peak - torch.cuda.memory_allocated(device.index)) > 0:
            torch.empty(gap, dtype=torch.uint8, device=host.torch_device(device))
