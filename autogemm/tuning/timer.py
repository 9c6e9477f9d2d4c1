"""The one timer, for the tuner, torch.compile and the benchmarks. docs/performance.md gives its reasons."""

import contextlib
import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from autogemm.device import Device
from autogemm.runtime import host

# Makes one call, on the copy of the operands that has this index.
Contender = Callable[[int], object]

_L2_MULTIPLE = 4
_MAX_CALLS = 96
_SAMPLE_US = 400
_MUCH_BYTES = 1 << 28
_HOPELESS = 10  # times the fastest. Such a contender is timed once, lest the race be all its own.


@dataclass(frozen=True)
class Timing:
    time_us: float  # the median, for one call and the tiny kernel after it
    noise: float  # half the interquartile range, over the median


def summarise(rounds: Sequence[Sequence[float]]) -> list[Timing]:
    """From each round's time for each contender.

    Under load the clock jumps between a few levels, and a plain median lands on either side of a jump by
    chance. So each time is first scaled by how slow its round was.
    """
    levels = [statistics.geometric_mean(times) for times in rounds]
    typical = statistics.median(levels)
    scaled = [[time * typical / level for time in times] for times, level in zip(rounds, levels, strict=True)]
    quartiles = (statistics.quantiles(times, n=4) for times in zip(*scaled, strict=True))
    return [Timing(median, (high - low) / 2 / median) for low, median, high in quartiles]


class Timer:
    """Times contenders that do the same work. The caller makes `copies` sets of random operands."""

    def __init__(self, device: Device, bytes_moved: int, flops: int, least_copies: int = 1) -> None:
        self._is_cuda = device.kind == "cuda"
        self._is_large = self._is_cuda and bytes_moved > _MUCH_BYTES // 2
        wanted = max(math.ceil(_L2_MULTIPLE * device.l2_bytes / bytes_moved), least_copies)
        self.copies = min(wanted, _MAX_CALLS) if self._is_cuda else 1
        least_us = 3 + max(bytes_moved / device.bandwidth_gbs / 1e3, flops / device.sm_count / 6e6)
        passes = min(math.ceil(_SAMPLE_US / least_us / self.copies), _MAX_CALLS // self.copies)
        self._calls = self.copies * passes if self._is_cuda else 1
        self.slow: set[Contender] = set()  # a sample of these is one call: more would take long to record
        self._recorded: dict[Contender, Callable[[], object]] = {}
        if self._is_cuda:
            where = host.torch_device(device)
            self._stream, self._pool = side_stream(where), torch.cuda.graph_pool_handle()
            self._tiny = torch.zeros(1, device=where)
            self._ballast = torch.zeros(2 * device.l2_bytes // 4, dtype=torch.float32, device=where)

    def screen(self, contender: Contender) -> float:
        """A quick estimate, in microseconds."""
        return min(
            self._sample([contender] * (2 if self._calls_of(contender) == 1 and self._is_cuda else 3))[1:]
        )

    def race(self, contenders: Sequence[Contender], seconds: float = 0.25) -> list[Timing]:
        """Interleaved in shuffled order, because a card under load throttles: only ratios hold."""
        first = dict(zip(contenders, self._sample(contenders), strict=True))
        limit = _HOPELESS * min(first.values()) if self._is_cuda else math.inf
        slow = {each: self._sample([each])[0] for each in contenders if first[each] > limit}
        timings = {each: Timing(time, 0) for each, time in slow.items() if time > limit}
        rivals = [each for each in contenders if each not in timings]
        round_us = sum(first[each] * self._calls_of(each) + 100 for each in rivals)
        raced = iter(self._interleave(rivals, round_us, seconds))
        return [timings.get(each) or next(raced) for each in contenders]

    @contextlib.contextmanager
    def giving_back(self) -> Iterator[None]:
        """Frees what a call's large temporaries took. torch would keep it once for each stream and graph."""
        before = torch.cuda.memory_reserved() if self._is_large else 0
        yield
        if self._is_large and torch.cuda.memory_reserved() > before + _MUCH_BYTES:
            torch.cuda.empty_cache()

    def _interleave(self, contenders: Sequence[Contender], round_us: float, seconds: float) -> list[Timing]:
        rounds = max(7, min(int(seconds * 1e6 / round_us), int(seconds * 120)))
        shuffler, indices = random.Random(0), range(len(contenders))
        orders = [shuffler.sample(indices, len(indices)) for _ in range(rounds)]
        samples = iter(self._sample([contenders[index] for order in orders for index in order]))
        return summarise(
            [[time for _, time in sorted(zip(order, samples, strict=False))] for order in orders]
        )

    def _sample(self, contenders: Sequence[Contender]) -> list[float]:
        replays = [self._record(contender) for contender in contenders]
        if not self._is_cuda:
            clock = [time.perf_counter(), *((replay(), time.perf_counter())[1] for replay in replays)]
            return [(end - start) * 1e6 for start, end in itertools.pairwise(clock)]
        spans = [
            (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in replays
        ]
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for replay, (start, end) in zip(replays, spans, strict=True):
                # Empties L2. A kernel that streams with evict-first would otherwise keep, and hit, what
                # the contender before it left there. This also hides the launch of the graph.
                self._ballast.max()
                start.record()
                replay()
                end.record()
        self._stream.synchronize()
        times = (start.elapsed_time(end) * 1e3 for start, end in spans)
        return [time / self._calls_of(each) for time, each in zip(times, contenders, strict=True)]

    def _calls_of(self, contender: Contender) -> int:
        return 1 if contender in self.slow else self._calls

    def _record(self, contender: Contender) -> Callable[[], object]:
        if contender not in self._recorded:
            self._recorded[contender] = self._capture(contender) if self._is_cuda else lambda: contender(0)
        return self._recorded[contender]

    def _capture(self, contender: Contender) -> Callable[[], object]:
        """By hand, since `torch.cuda.graph` collects garbage and empties the allocator each time."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            with self.giving_back():
                contender(0)  # libraries set themselves up on a first call, which a capture forbids
            self._tiny.add_(1)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                for call in range(self._calls_of(contender)):
                    contender(call % self.copies)
                    self._tiny.add_(1)  # as in a model; else dependent launch overlaps a kernel with itself
            finally:
                graph.capture_end()
        return graph.replay


@functools.cache
def side_stream(where: torch.device) -> torch.cuda.Stream:
    """One for all timers, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(where)
