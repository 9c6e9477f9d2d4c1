"""Where a step's time goes: its kernels, as torch's profiler sees them in replays of a CUDA graph."""

import statistics
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

REPLAYS = 9


def kernel_times(step: Callable[[], object]) -> list[tuple[str, float]]:
    """Each launch's name and median microseconds, in order.

    A launch counts from the end of the one before it. So the times add up to the step's, gaps included, and
    a kernel that starts early by dependent launch is not charged for its wait.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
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
