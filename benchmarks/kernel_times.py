"""Where a step's time goes: its kernels, as torch's profiler sees them."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch.profiler import ProfilerActivity, profile

REPLAYS = 9
IDLE = "idle"
# A kernel is of the first kind whose pattern is in its name.
KINDS = {
    IDLE: f"^{IDLE}$",
    "Inductor's loops": "^triton_(poi|red|per|for)",  # whose names tell of their neighbours
    "our GEMMs": "autogemm|^_triton_",
    "attention": "flash|fmha|sdpa|attention|attn|cudnn::fusion",
    "other GEMMs": "nvjet|gemm|gemv|cublas|cutlass|machete|marlin|fused_moe_kernel|triton_tem",
    "the rest": "",
}


def by_kind(times: Iterable[tuple[str, float]]) -> dict[str, float]:
    sums = dict.fromkeys(KINDS, 0.0)
    for name, time in times:
        sums[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name, re.IGNORECASE))] += time
    return sums


class Recorder:
    """For all that a process runs. vLLM mixes this into its worker, whose methods a client calls by name."""

    def record_kernels(self) -> None:
        self._kernel_profiler = profile(activities=[ProfilerActivity.CUDA])
        self._kernel_profiler.start()

    def recorded_kernels(self) -> list[tuple[str, float]]:
        """The microseconds of each kind, and then of each kernel. Time that two share is the first's."""
        torch.cuda.synchronize()
        self._kernel_profiler.stop()
        events = self._kernel_profiler.profiler.kineto_results.events()  # the parsed ones take seconds
        on_card = (each for each in events if each.device_type() == torch.autograd.DeviceType.CUDA)
        times, counts, last = Counter[str](), Counter[str](), 0
        for end, start, name in sorted((each.end_ns(), each.start_ns(), each.name()) for each in on_card):
            times[IDLE] += max(start - (last or start), 0)
            times[name] += end - max(start, last)
            counts[name], last = counts[name] + 1, end
        kinds = by_kind((name, time / 1e3) for name, time in times.items())
        return [
            *kinds.items(),
            *((f"{counts[x]} of {x}", time / 1e3) for x, time in times.most_common() if counts[x]),
        ]


def kernel_times(step: Callable[[], object]) -> list[tuple[str, float]]:
    """Each launch's name and median microseconds, in order, over replays of a CUDA graph.

    A launch counts from the end of the one before it. So the times add up to the step's, gaps included, and
    a kernel that starts early by dependent launch is not charged for its wait. The current stream must not be
    the default one.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(REPLAYS):
            graph.replay()
        torch.cuda.synchronize()
    launches = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    launches.sort(key=lambda event: event.time_range.end)
    ends = [launches[0].time_range.start, *(event.time_range.end for event in launches)]
    count = len(launches) // REPLAYS
    return [
        (event.name, statistics.median(ends[i + 1] - ends[i] for i in range(place, len(launches), count)))
        for place, event in enumerate(launches[:count])
    ]
