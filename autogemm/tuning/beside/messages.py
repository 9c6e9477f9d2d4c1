"""What a program and its tuner say to each other, beside the `Progress` of a session."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from autogemm.cache.results import Trial
from autogemm.problem.span import Span

# survey: time only torch's call. pick: verify the cost model's first choice. glance: race its first few.
# search: tune. build: only build what a search would, which needs no GPU and gets no answer.
Work = Literal["survey", "pick", "glance", "search", "build"]


class Request(NamedTuple):
    """One is under way at a time."""

    work: Work
    spans: Sequence[Span]
    is_awaited: bool  # the program stands still, and so needs neither cores nor more of the GPU's memory
    budget: float = math.inf
    hurries: bool = False  # a search may stop after its glance, if that has beaten torch
    may_put_off: bool = False  # a search that lacks slow builds may only start those, and is then asked again
    is_brief: bool = False  # a search has that effort


class Pause(NamedTuple):
    """Asks for a quiet GPU. The answer is the `time.monotonic` until which it stays so. 0 gives it back.

    An infinite answer holds for the rest of the request, and may come unasked.
    """

    seconds: float


class Picked(NamedTuple):
    span: Span
    trial: Trial


class Logged(NamedTuple):
    level: int
    text: str


class Done(NamedTuple):
    error: Exception | None
