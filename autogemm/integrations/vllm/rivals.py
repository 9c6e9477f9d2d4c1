"""A call of ours takes the place of one of vLLM's only where it gives the same values, and is faster."""

import bisect
import functools
import importlib.metadata
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from autogemm import families, settings
from autogemm.device import Device
from autogemm.inductor.select import race
from autogemm.log import logger, warn_once
from autogemm.problem import Problem
from autogemm.runtime import host, serving
from autogemm.tuning import awaited
from autogemm.tuning.timer import Contender

# Given so many tokens, which copy of the weights to use, and a source of random numbers: our call and vLLM's,
# on the same new inputs. Each gives its output.
Pair = Callable[[int, int, torch.Generator], tuple[Callable[[], Tensor], Callable[[], Tensor]]]

MARGIN = 1.02

_OURS = "autogemm"
_RACED = (1, 8, 16, 32, 64, 128, 256, 512, 2048)  # tokens, as far as the calls go
_SAMPLED = (1, 16, 128)
_HOST_US = 100  # of a step that is not captured, for each GEMM. Behind a shorter one the GPU would only wait.
_MOST_ERROR = 0.03  # of a row, relative. Two right kernels differ by their roundings, a sixth of this.


@dataclass(frozen=True)
class Speedups:
    """Of ours over vLLM's, by the number of tokens. There are none where ours must not run."""

    raced: Mapping[int, float] = field(default_factory=dict)

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return sorted(self.raced)

    def wins_at(self, tokens: int) -> bool:
        """Between two races, ours must have won both."""
        sizes = self._sizes
        if not 0 < tokens <= (sizes[-1] if sizes else 0):
            return False
        above = bisect.bisect_left(sizes, tokens)
        return min(self.raced[sizes[above]], self.raced[sizes[above - (sizes[above] != tokens)]]) > MARGIN


class Known(dict[object, Speedups]):
    """For each sort of call to one of vLLM's kernels."""

    def wins(self, key: object, rows: Tensor, compare: Callable[[Device], Speedups]) -> bool:
        """Whether ours takes this call. The first of its sort is compared, if the engine is starting."""
        if key not in self and (device := device_for(rows)):
            with race.really_running(device):  # until its copies of the weights are gone
                self[key] = compare(device)
        return key in self and self[key].wins_at(len(rows))


def device_for(tensor: Tensor) -> Device | None:
    """Its device, if a race may be run there now."""
    device, server = host.device_of(tensor.device), serving.server
    is_open = device and server and server.is_starting and not host.is_capturing(device)
    return device if device and is_open and families.any_serves(device.kind) else None


def compare(
    rival: str,
    problem: Problem,
    pair: Pair,
    device: Device,
    most: int | None = None,
    whole_error: float | None = None,
    is_for_good: bool = False,
) -> Speedups:
    """`problem` has the M of one token. Whatever goes wrong leaves the calls to `rival`, with a warning.

    `most` is the tokens of the largest call, if that is to be raced and not only those that are captured.
    `whole_error` is the most for the whole output, where a single row may be far off and still be right.
    A choice that `is_for_good` holds at all sizes. It comes before the compile, and so waits for only a few.
    A server that is listening just hears of our side's calls.
    """
    assert serving.server
    captured = serving.server.captured
    top = min(filter(None, (most or captured, settings.max_m())))
    sizes = sorted({min(size, top) for size in (*(_SAMPLED if is_for_good else _RACED), captured, top)})
    random = torch.Generator(host.torch_device(device)).manual_seed(0)
    try:
        with race.really_running(device):
            if serving.server.heard is not None:
                for size in sizes if is_for_good else [top]:
                    pair(size, 0, random)[0]()
                return Speedups()
            awaited.finish(device)
            if top > captured:
                pair(top, 0, random)[0]()  # our first call tunes its table
            ours, theirs = (call().float() for call in pair(min(top, captured), 0, random))
            dim, allowed = (None, whole_error) if whole_error else (-1, _MOST_ERROR)
            error = (ours - theirs).norm(dim=dim) - allowed * theirs.norm(dim=dim)
            if not bool((error <= 0).all()):
                warn_once(f"vLLM keeps {rival} for {problem}: its values differ from ours")
                return Speedups()
        if serving.server.is_invariant:  # a race could end otherwise at the next start, and change the bits
            return Speedups({top: math.inf})
        raced = dict(_race(rival, problem, sizes, lambda size, copy: pair(size, copy, random), device))
    except Exception as error:
        if settings.mode() == "strict":
            raise
        logger().debug("the failure came from:", exc_info=True)
        warn_once(f"vLLM keeps {rival}: {str(error).strip().partition(chr(10))[0]}")
        return Speedups()
    return Speedups(raced if len(raced) == len(sizes) else {})


def random_rows(count: int, width: int, dtype: torch.dtype, random: torch.Generator) -> Tensor:
    """Of magnitudes from 1 to 32, so that a clamp in vLLM's kernel shows."""
    rows = torch.randn(count, width, generator=random, device=random.device)
    return (rows * 2 ** (torch.arange(count, device=random.device)[:, None] % 6)).to(dtype)


def _race(
    rival: str,
    problem: Problem,
    sizes: list[int],
    pair: Callable[[int, int], tuple[Callable[[], Tensor], Callable[[], Tensor]]],
    device: Device,
) -> Iterator[tuple[int, float]]:
    """A race is stored, so none is run while our side lacks its table."""

    def enter(size: int, random: race.RandomTensors) -> dict[str, Contender]:
        calls = [pair(size, copy) for copy in range(random.copies)]
        return {_OURS: lambda copy: calls[copy][0](), rival: lambda copy: calls[copy][1]()}

    assert serving.server
    key = rival, _version()
    for size in sizes:
        sized = problem.with_m(size * problem.m)
        times = race.recall(device, race.name_of(sized, key))
        if not times and serving.server.is_tuned:
            times = race.race(sized, device, key, functools.partial(enter, size))
            logger().info("%s: %s", sized, ", ".join(f"{x} {us:.1f} µs" for x, us in (times or {}).items()))
        if times:
            can_gain = size <= serving.server.captured or times[rival] > _HOST_US
            yield size, times[rival] / times[_OURS] if can_gain else 1.0


@functools.cache
def _version() -> str:
    return importlib.metadata.version("vllm")
