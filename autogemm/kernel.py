"""The values that pass from a family, through the compiler, to the tuner."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

# torch's own call. It is in every race and builds nothing, so it is no Family; see runtime/fallback.py.
ATEN = "aten"

ABI_VERSION = 1  # of templates/include/autogemm.h


def digest(*parts: object) -> str:
    """A stable key for plain data."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Kernel:
    """One thing to build. `config` is plain data, and all that its family needs to render it."""

    family: str  # as its entry point names it
    name: str  # for people; kernels that differ only in dtype, layout or epilogue share it
    config: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def symbol(self) -> str:
        """The C identifier that its entry points start with."""
        return "autogemm_" + digest(self.family, self.config)[:16]

    def __hash__(self) -> int:
        return hash(self.symbol)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self.symbol == other.symbol


_COMMON_KNOBS = ("splits", "swizzle", "raster", "prefetch")


@dataclass(frozen=True)
class Knobs:
    """What a kernel takes at run time, so that trying another value needs no build.

    autogemm_plan carries the first four. A family names any others itself, and its launcher reads them.
    """

    splits: int = 1  # of K; 0 asks for Stream-K
    swizzle: int = 1  # how many tiles wide a band of the tile order is
    raster: int = 0  # 0: consecutive tiles run down M within a band; 1: along N
    prefetch: int = 0  # 1 asks L2 for operands before shared memory has room for them
    own: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, /, **values: int) -> Knobs:
        common = {name: values.pop(name) for name in _COMMON_KNOBS if name in values}
        return cls(**common, own=tuple(sorted(values.items())))

    def to_json(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in _COMMON_KNOBS} | dict(self.own)

    def __str__(self) -> str:
        words = (
            "stream-k" if self.splits == 0 else f"splits={self.splits}" if self.splits > 1 else "",
            f"swizzle={self.swizzle}" if self.swizzle > 1 else "",
            "raster=n" if self.raster else "",
            "prefetch" if self.prefetch else "",
            *(f"{name}={value}" for name, value in self.own),
        )
        return " ".join(filter(None, words))


@dataclass(frozen=True)
class Tiling:
    """What the cost model needs to know of a kernel. Sizes are along the problem's own M and N."""

    m: int  # output rows of one block
    n: int  # output columns of one block
    k: int
    stages: int = 4
    cluster: tuple[int, int] = (1, 1)  # blocks along M and N that share their loads
    instruction: tuple[int, int] = (64, 128)  # the tile of one MMA: 64-row side first
    swapped: bool = False  # the instruction's 64-row side runs along N
    hides_epilogue: bool = False  # another tile's main loop runs meanwhile
    cluster_reduction: bool = False  # splits of K meet in shared memory, not in a workspace
    reduction_trips: int = 0  # to L2, in which a tile's last block reads a split's sums; 0 if it does not
    trims_loads: bool = False  # a tile with more rows than A has loads only those
    residents: int = 1  # blocks that share an SM
    extra_us: float = 0.0  # of each launch, such as for a memset before it
    efficiency: float = 1.0  # of the main loop, against the best that the GPU can do
    warpgroups: int = 2  # of a block, that are in its main loop at once
    narrows: bool = False  # a group's last tile takes a narrower MMA
    copies_rows: bool = False  # a routed GEMM's A is gathered by a kernel before it


@dataclass(frozen=True)
class Candidate:
    """A kernel with its knobs: one entrant of a search.

    tiling:       lets the cost model rank it. With none it is always built and tried, ahead of the rest.
    variants:     other knobs, which are tried if it does well.
    is_canonical: for a batch-invariant problem, a family marks one, the same at every size. Others must give
                  its bits.
    loses_to:     a family whose kernels beat its sort. If its own family `builds_slowly` and that one is in
                  the search, only the effort `full` builds it.
    """

    kernel: Kernel
    knobs: Knobs = Knobs()
    tiling: Tiling | None = field(default=None, compare=False)
    variants: tuple[Knobs, ...] = field(default=(), compare=False)
    is_canonical: bool = field(default=False, compare=False)
    loses_to: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.kernel.name} {self.knobs}".strip()


@dataclass(frozen=True)
class BuildCost:
    """Of one file, and of each kernel after its first. Kernels share files where that pays."""

    seconds: float = 3
    seconds_each: float = 2
    gigabytes: float = 0.5
    gigabytes_each: float = 0.05


@dataclass(frozen=True)
class Source:
    """A rendered kernel.

    For nvcc, `text` defines `<symbol>_prepare` and `<symbol>_run` as autogemm.h describes, and keeps
    all else in a namespace of its own: sources that agree in `preamble`, `flags` and `include_dirs`
    may be joined into one file. For Triton, `text` is a module as compiler/triton_aot.py describes.
    """

    symbol: str
    text: str
    compiler: Literal["nvcc", "triton"] = "nvcc"
    preamble: str = ""
    flags: tuple[str, ...] = ()
    include_dirs: tuple[Path, ...] = ()  # autogemm's own headers are always found
    cost: BuildCost = BuildCost()


@dataclass(frozen=True)
class Failure:
    """Why a candidate is out of the race."""

    cause: Literal["compile", "unsupported", "launch", "wrong", "crash", "hang", "resources"]
    detail: str

    @property
    def is_transient(self) -> bool:
        """The machine's trouble says nothing about the kernel, so it is never stored."""
        return self.cause == "resources"
