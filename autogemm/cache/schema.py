"""Results as they are stored and sent. Reading checks every field, and passes over unknown ones."""

import functools
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from autogemm import cache
from autogemm.cache.results import Result, Trial
from autogemm.kernel import Candidate, Failure, Kernel, Knobs
from autogemm.problem import Problem

KEY = "[0-9a-f]{32}"
MODEL = "[a-z0-9-]{1,200}"

T = TypeVar("T")
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]

_knobs = functools.lru_cache(4096)(Knobs.of)  # a large cache has a million trials, and few distinct knobs


class _Trial(Struct):
    family: str
    kernel: str
    config: dict[str, Any]
    knobs: dict[str, Annotated[int, Meta(ge=0, lt=2**31)]]  # they go into 32-bit fields
    binary: Annotated[str, Meta(pattern=rf"\A{KEY}\Z")] | None  # it becomes a path
    time_us: Amount | None
    noise: Amount
    failure: Failure | None

    def decoded(self) -> Trial:
        candidate = Candidate(Kernel(self.family, self.kernel, self.config), _knobs(**self.knobs))
        return Trial(candidate, self.binary, self.time_us, self.noise, self.failure)


class _Result(Struct):
    problem: dict[str, Any]
    gpu: str
    arch: str
    finalists: list[_Trial]
    trials: list[_Trial]
    searched: dict[str, Literal["quick", "default", "full"]]
    toolchain: dict[str, str | None]
    earlier: list["_Result"]
    vetted: bool = False

    def decoded(self) -> Result:
        finalists, trials = (tuple(map(_Trial.decoded, each)) for each in (self.finalists, self.trials))
        earlier = tuple(map(_Result.decoded, self.earlier))
        problem = Problem.from_json(self.problem)
        return Result(
            problem,
            self.gpu,
            self.arch,
            finalists,
            trials,
            self.searched,
            self.toolchain,
            earlier,
            self.vetted,
        )


def encode_trial(trial: Trial) -> dict[str, Any]:
    return {
        "family": trial.family,
        "kernel": trial.candidate.kernel.name,
        "config": dict(trial.candidate.kernel.config),
        "knobs": trial.candidate.knobs.to_json(),
        "binary": trial.binary,
        "time_us": trial.time_us,
        "noise": trial.noise,
        "failure": asdict(trial.failure) if trial.failure else None,
    }


def decode_trial(data: object) -> Trial:
    return msgspec.convert(data, _Trial).decoded()


def encode(result: Result) -> dict[str, Any]:
    return {
        "problem": result.problem.to_json(),
        "gpu": result.gpu,
        "arch": result.arch,
        "finalists": list(map(encode_trial, result.finalists)),
        "trials": list(map(encode_trial, result.trials)),
        "searched": dict(result.searched),
        "toolchain": dict(result.toolchain),
        "earlier": list(map(encode, result.earlier)),
        **({"vetted": True} if result.is_vetted else {}),
    }


def read(file: Path, decoder: Callable[[object, bytes], T]) -> T | None:
    """None where the file is missing or damaged."""
    try:
        entry = cache.read_with_bytes(file)
        return decoder(*entry) if entry else None
    except (TypeError, ValueError):
        cache.report_damage(file)
        return None


def without(problem: Problem, size: str) -> dict[str, Any]:
    """What a key covers. Empty fields stay out, so that a release can add one."""
    return {name: value for name, value in problem.to_json().items() if value and name != size}


def decode(data: object, entry: bytes = b"") -> Result:
    """Raises ValueError or TypeError for one that is damaged."""
    result = msgspec.convert(data, _Result).decoded()
    object.__setattr__(result, "entry", entry)
    return result


def entry_of(result: Result) -> bytes:
    return result.entry or cache.entry_of(encode(result))
