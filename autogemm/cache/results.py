"""What tuning found out about one range of a GEMM's sizes, on one model of GPU."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta

from autogemm.kernel import ATEN, Candidate, Failure, Kernel
from autogemm.problem.problem import MAX_SIZE, Problem
from autogemm.problem.span import Size, Span
from autogemm.settings import BRIEF, DEPTHS

TORCH = Candidate(Kernel(ATEN, "torch"))

_Time = Annotated[float, Meta(gt=0, le=1e12)]


@dataclass(frozen=True)
class Trial:
    """One candidate's fate. With neither a time nor a failure, it was only built."""

    candidate: Candidate
    binary: str | None = None  # its key in the cache; torch's call and a library's kernel have none
    time_us: float | None = None
    noise: float = 0.0  # half the interquartile range of the samples, over their median
    failure: Failure | None = None
    bits: str | None = field(default=None, compare=False)  # a digest of its outputs, where all must agree

    @property
    def family(self) -> str:
        return self.candidate.kernel.family

    @property
    def is_torch(self) -> bool:
        return self.family == ATEN


WRONG_TORCH = Trial(TORCH, failure=Failure("wrong", "it differs from the reference"))


@dataclass(frozen=True)
class Probe:
    """A race at one size within a range."""

    size: Annotated[int, Meta(ge=1, le=MAX_SIZE)]
    kernel_us: _Time | None  # of the range's kernel, or of the one that came nearest; None where none ran
    torch_us: _Time | None  # None where its call is wrong


@dataclass(frozen=True)
class Result:
    """A range of sizes, with its winner and the race at its end. A search at one size gives a range of one.

    `problem`, `gpu`, `measured`, `family`, `kernel`, `time_us`, `baseline_us`, `speedup`, `best_generated`
    and `to_json` are public. Times are None where nothing was measured.
    """

    problem: Problem
    gpu: str
    arch: str
    finalists: tuple[Trial, ...] = ()  # of the last race, fastest first; torch is last where it may not run
    trials: tuple[Trial, ...] = ()  # every candidate, with the time that it was screened at
    searched: Mapping[str, str] = field(default_factory=dict)  # the effort completed for each family
    toolchain: Mapping[str, str | None] = field(default_factory=dict)
    earlier: tuple[Result, ...] = ()  # what other toolchains gave, oldest first
    varies: Size | None = None  # None after a search at exact sizes
    probes: tuple[Probe, ...] = ()  # along that size, from the range's first to its last
    # The file that it was read from, which spares a bundle encoding it again. `replace` drops it.
    entry: bytes = field(default=b"", init=False, compare=False, repr=False)

    @cached_property
    def span(self) -> Span:
        if self.varies is None:
            return Span.exactly(self.problem)
        return Span(self.problem, self.varies, self.probes[0].size, self.probes[-1].size)

    @property
    def measured(self) -> bool:
        return bool(self.finalists)

    @property
    def ranking(self) -> tuple[Trial, ...]:
        """By measurement, or else by the cost model."""
        return self.finalists or tuple(trial for trial in self.trials if not trial.failure)

    @property
    def winner(self) -> Trial:
        return self.ranking[0] if self.ranking else Trial(TORCH)

    @property
    def kernels(self) -> tuple[Trial, ...]:
        """The finalists that go before torch's call, fastest first."""
        return tuple(itertools.takewhile(lambda trial: not trial.is_torch, self.finalists))

    @property
    def family(self) -> str:
        return self.winner.family

    @property
    def kernel(self) -> str:
        return str(self.winner.candidate)

    @property
    def time_us(self) -> float | None:
        return self.winner.time_us if self.measured else None

    @property
    def baseline(self) -> Trial:
        return next((trial for trial in self.finalists if trial.is_torch), Trial(TORCH))

    @property
    def baseline_us(self) -> float | None:
        return self.baseline.time_us

    @property
    def speedup(self) -> float | None:
        return self.baseline_us / self.time_us if self.baseline_us and self.time_us else None

    @property
    def noise(self) -> float | None:
        """Of `speedup`, as a share of it."""
        return math.hypot(self.winner.noise, self.baseline.noise) if self.measured else None

    @property
    def tflops(self) -> float | None:
        return self.problem.flops / self.time_us / 1e6 if self.time_us else None

    @property
    def gbps(self) -> float | None:
        return self.problem.bytes_moved / self.time_us / 1e3 if self.time_us else None

    @property
    def best_generated(self) -> dict[str, Any] | None:
        """The `family`, `kernel` and `time_us` of our best, even where torch won."""
        best = next((trial for trial in self.ranking if not trial.is_torch), None)
        if best is None:
            return None
        time_us = best.time_us if self.measured else None
        return {"family": best.family, "kernel": str(best.candidate), "time_us": time_us}

    @property
    def failures(self) -> dict[str, int]:
        return dict(Counter(trial.failure.cause for trial in self.trials if trial.failure))

    @property
    def is_torch_wrong(self) -> bool:
        return any(t.is_torch and t.failure and t.failure.cause == "wrong" for t in self.trials)

    @property
    def is_finished(self) -> bool:
        """Whether a search has run to its end, on a machine that was in order."""
        return bool(self.searched)

    @property
    def is_brief(self) -> bool:
        return set(self.searched.values()) == {BRIEF}

    @property
    def is_decided(self) -> bool:
        """Whether it is known if a kernel beats torch. An unfinished search may yet find a faster one."""
        return self.is_finished or bool(self.kernels)

    def covers(self, depths: Mapping[str, str]) -> bool:
        """Whether a search of each family to its depth would add nothing."""
        return self.measured and all(
            self.searched.get(family) in DEPTHS[DEPTHS.index(depth) :] for family, depth in depths.items()
        )

    def changed_tools(self, toolchain: Mapping[str, str | None]) -> set[str]:
        """A tool that has only gone missing takes nothing from a result."""
        return {
            tool for tool, now in toolchain.items() if now is not None and now != self.toolchain.get(tool)
        }

    def is_stale(self, toolchain: Mapping[str, str | None]) -> bool:
        return bool(self.changed_tools(toolchain))

    def reopened(self, families: Collection[str] | None) -> Result:
        """A start for a new search of `families`, or of all. This result stays in it as an earlier one."""

        def holds(family: str) -> bool:
            return families is not None and family not in families

        return replace(
            self,
            finalists=(),
            trials=tuple(trial for trial in self.trials if holds(trial.family)),
            searched={family: effort for family, effort in self.searched.items() if holds(family)},
            earlier=(*self.earlier, replace(self, earlier=())),
        )

    def among(self, families: Collection[str]) -> Result:
        """As if only `families` and torch had run."""
        allowed = {*families, ATEN}
        return replace(
            self,
            finalists=tuple(trial for trial in self.finalists if trial.family in allowed),
            trials=tuple(trial for trial in self.trials if trial.family in allowed),
        )

    def to_json(self) -> dict[str, Any]:
        """As `autogemm tune --json` prints it."""
        winner = ("measured", "family", "kernel")
        figures = ("time_us", "baseline_us", "speedup", "noise", "tflops", "gbps")
        return {
            "problem": self.problem.to_json(),
            **{name: getattr(self, name) for name in (*winner, *figures, "best_generated", "gpu", "arch")},
            "candidates": sum(not trial.is_torch for trial in self.trials),
            "failures": self.failures,
        }
