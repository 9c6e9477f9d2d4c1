"""The kernels that a check builds and runs: a sample, and those that the user's results rely on."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

from autogemm import store
from autogemm.device import Device
from autogemm.families.cutlass import CutlassFamily
from autogemm.families.cutlass.spec import FAMILY, SCHEDULES, Spec
from autogemm.kernel import Candidate, digest
from autogemm.problem import Problem
from autogemm.tuning.cost import estimate_us


@dataclass(frozen=True)
class Case:
    problem: Problem
    candidate: Candidate

    @property
    def key(self) -> str:
        return digest(self.problem.to_json(), self.candidate.kernel.symbol, asdict(self.candidate.knobs))

    def __str__(self) -> str:
        return f"{self.candidate} for {self.problem}"


class Wish(NamedTuple):
    """A kernel for `problem`: of the first of these schedules that the GPU has, and near this tile."""

    problem: Problem
    schedules: tuple[str, ...]
    tile: tuple[int, int] = (128, 128)
    stream_k: bool = False


_TOGETHER, _APART = ("cooperative", "2sm", "multistage"), ("pingpong", "1sm", "multistage")

# Every schedule, and every kind of input to an epilogue, in few kernels: each costs seconds to build.
SAMPLE = (
    Wish(Problem(4096, 4096, 4096), _TOGETHER, (128, 256)),
    Wish(Problem(4096, 4096, 1024, dtype="fp16", epilogue="bias,gelu"), _APART),
    Wish(Problem(16, 4096, 4096, epilogue="bias,residual"), ("plain", *_APART), (64, 16)),
    Wish(Problem(768, 768, 16384, layout="crr", epilogue="s0 * acc + s1 * full0"), _TOGETHER, stream_k=True),
    Wish(Problem(2048, 2048, 2048, dtype="tf32"), _TOGETHER),
    Wish(Problem(4096, 4096, 4096, dtype="int8"), _TOGETHER),
    Wish(Problem(4096, 4096, 4096, dtype="e4m3", scaling="row", fast_accum=True), _APART),
    Wish(Problem(4096, 4096, 4096, dtype="e4m3", scaling="tensor"), _TOGETHER),
    Wish(Problem(4096, 4096, 4096, dtype="e4m3", scaling="block"), _TOGETHER),
    Wish(Problem(8192, 2048, 2048, op="grouped_mm", batch=8), _TOGETHER),
    Wish(Problem(2048, 2050, 2052, epilogue="bias"), ("multistage",)),
)


def sample(family: CutlassFamily, device: Device) -> Iterator[Case]:
    """As much of SAMPLE as this version of CUTLASS has for the GPU."""
    for wish in SAMPLE:
        ranks = {c: rank for c in family.candidates(wish.problem, device) if (rank := _rank(c, wish, device))}
        if ranks:
            yield Case(wish.problem, min(ranks, key=ranks.__getitem__))


def _rank(candidate: Candidate, wish: Wish, device: Device) -> tuple[int, bool, float, str] | None:
    spec = Spec.from_config(candidate.kernel.config)
    label = SCHEDULES[spec.schedule].label
    if label not in wish.schedules or spec.stream_k != wish.stream_k or candidate.knobs.splits > 1:
        return None
    estimate = estimate_us(wish.problem, device, candidate)
    return wish.schedules.index(label), spec.tile[:2] != wish.tile, estimate, spec.name


def relied_on(device: Device) -> Iterator[Case]:
    """Each stored result of this architecture whose winner is a CUTLASS kernel."""
    for _, result in store.everything():
        if result.arch == device.arch and result.measured and result.family == FAMILY:
            yield Case(result.problem, result.winner.candidate)
