"""Results as they are stored and sent. Reading checks every field, and passes over unknown ones."""

import functools
import sys
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from autogemm.cache.results import Probe, Result, Trial
from autogemm.kernel import Candidate, Failure, Kernel, Knobs, digest
from autogemm.problem import Problem
from autogemm.problem.span import Size

KEY = "[0-9a-f]{32}"
MODEL = "[a-z0-9-]{1,200}"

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
    searched: dict[str, Literal["brief", "quick", "likely", "default", "full"]]
    toolchain: dict[str, str | None]
    earlier: list["_Result"]
    varies: Size | None = None
    probes: tuple[Probe, ...] = ()

    def decoded(self) -> Result:
        finalists, trials = (tuple(map(_Trial.decoded, each)) for each in (self.finalists, self.trials))
        earlier = tuple(map(_Result.decoded, self.earlier))
        search = finalists, trials, self.searched, self.toolchain, earlier
        return Result(_problem(**self.problem), self.gpu, self.arch, *search, self.varies, self.probes)


def _problem(m: int, k: int, **fields: Any) -> Problem:
    """The ranges of a table differ only in their sizes, so all else is checked once."""
    fields["k"] = k if fields.get("weights") else 2  # a weight's groups must divide it, and fp4's pairs
    return _problem_of_one_row(msgspec.json.encode(fields)).resized(m=m, k=k)


@functools.lru_cache(1024)
def _problem_of_one_row(fields: bytes) -> Problem:
    return Problem(m=1, **msgspec.json.decode(fields))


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
        "varies": result.varies,
        "probes": list(map(asdict, result.probes)),
    }


def decode(data: object) -> Result:
    """Raises ValueError or TypeError for one that is damaged."""
    result = msgspec.convert(data, _Result).decoded()
    sizes = [probe.size for probe in result.probes]
    last = [getattr(result.problem, result.varies)] if result.varies else []
    if sizes != sorted(set(sizes)) or sizes[-1:] != last:
        raise ValueError("the probes of a range are out of order")
    if not all(
        result.measured and (x.torch_us if result.winner.is_torch else x.kernel_us) for x in result.probes
    ):
        raise ValueError("a range has no time for its winner")
    return result


def key(problem: Mapping[str, Any], without: Collection[str]) -> str:
    """The key of a problem's JSON, less some sizes. Empty fields stay out, so that a release can add one."""
    return digest({name: value for name, value in problem.items() if value and name not in without})
