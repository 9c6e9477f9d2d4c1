"""The wall clock, for work that the host may limit."""

import time
from collections.abc import Callable

import torch


def seconds(work: Callable[[], object]) -> float:
    """With all that it queues on the GPU."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


class Clock(list[float]):
    """A streamer for `generate`, which notes when each token came."""

    def put(self, _token: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        """transformers' streamers have this."""
