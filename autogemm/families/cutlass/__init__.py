"""The `cutlass` family: kernels from CUTLASS's generator."""

import functools
from collections.abc import Iterator

from autogemm import cutlass_bridge
from autogemm.cutlass_bridge import Installation
from autogemm.device import Device
from autogemm.errors import ToolchainError
from autogemm.families.base import BLOCK_SCALES, HALF, TENSOR_CORE_TYPES, Family
from autogemm.families.cutlass import source, space
from autogemm.kernel import Candidate, Kernel, Source
from autogemm.log import warn_once
from autogemm.problem import Problem
from autogemm.templates import headers

_BLOCK_SCALES_SINCE = (4, 2)


class CutlassFamily(Family):
    """Of one copy of CUTLASS: by default, the one that the settings name when it is first needed."""

    builds_slowly = True
    supports = (
        TENSOR_CORE_TYPES | {"fp32", "epilogue"},
        HALF | {"grouped"},
        BLOCK_SCALES | {"e4m3", "e5m2", "grouped"},
    )

    def __init__(self, installation: Installation | None = None) -> None:
        self._given = installation
        self._options = functools.lru_cache(64)(space.options)

    @functools.cached_property
    def installation(self) -> Installation:
        return self._given or cutlass_bridge.locate()

    def candidates(self, problem: Problem, device: Device) -> Iterator[Candidate]:
        for query in space.queries(problem, device, self._generations(problem, device)):
            for option in self._options(query, device, self.installation):
                yield from space.candidates(problem, device, option)

    def source(self, kernel: Kernel) -> Source:
        return source.source(kernel, self.installation.include)

    def toolchain(self) -> dict[str, str | None]:
        try:
            identity = self.installation.identity
        except ToolchainError:
            identity = None
        return {"cutlass": identity, "cutlass templates": headers.version("common", "cutlass")}

    def _generations(self, problem: Problem, device: Device) -> tuple[int, ...]:
        """An older copy's 3.x kernels would build for a later GPU, and do nothing on it."""
        generations, is_blockwise = device.facts.cutlass_generations, problem.scaling == "block"
        since = max(device.facts.cutlass_since, _BLOCK_SCALES_SINCE if is_blockwise else (0, 0))
        if max(generations, default=0) < 90 or not self.installation.is_older_than(*since):
            return generations
        warn_once(
            f"CUTLASS {self.installation.version} has no {'block-scaled' if is_blockwise else '3.x'} kernels "
            f"for {device.arch}; {since[0]}.{since[1]} has: pip install --upgrade nvidia-cutlass"
        )
        return generations[:-1]
