"""The way into the tuner."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence

from autogemm import families as registry
from autogemm import settings
from autogemm.cache.results import Result
from autogemm.compiler.builder import Builder
from autogemm.errors import InputError, NotTunedError
from autogemm.gemm import dtypes
from autogemm.gemm.problem import Problem, parse_shape
from autogemm.gemm.span import Span
from autogemm.hardware import device as devices
from autogemm.hardware.device import Device
from autogemm.tuning import client
from autogemm.tuning.session import Progress, Session


def tune(
    problems: Problem | str | Iterable[Problem | str],
    *,
    effort: str | None = None,
    budget: float | None = None,
    families: str | Iterable[str] | None = None,
) -> list[Result]:
    """Finds and stores the fastest verified kernel for each problem, as `autogemm tune` does.

    problems: `Problem`s, or shapes such as "16x4096x4096". The results come in the same order.
    effort:   "quick", "default" or "full". By default AUTOGEMM_EFFORT, or else "default".
    budget:   in seconds, for all together. What it leaves undone, the next call takes up.
    families: those to search, such as "cutlass,hopper". torch's own call always races.

    With no GPU, the best-ranked few are compiled, and no result is `measured`.
    """
    listed = [problems] if isinstance(problems, str) or not isinstance(problems, Iterable) else list(problems)
    if wrong := [item for item in listed if not isinstance(item, Problem | str)]:
        raise InputError(f"tune takes Problems, or shapes such as '16x4096x4096', not {wrong[0]!r}")
    parsed = [Problem(*parse_shape(item)) if isinstance(item, str) else item for item in listed]
    return run(parsed, devices.target(), effort=effort, budget=budget, families=families)


def run(
    problems: Iterable[Problem],
    device: Device,
    *,
    spans: Sequence[Span] = (),
    effort: str | None = None,
    budget: float | None = None,
    families: str | Iterable[str] | None = None,
    compile_only: bool = False,
    every_gpu: bool = True,
    observer: Callable[[Progress], None] = lambda _: None,
) -> list[Result]:
    """`tune`, for a chosen device; each of `spans` gets a table, in the cache.

    `every_gpu` shares the work among all visible GPUs of its model.
    """
    if budget is not None and not (isinstance(budget, int | float) and 0 < budget <= math.inf):
        raise InputError(f"budget must be a positive number of seconds, not {budget!r}")
    effort = settings.one_of("effort", effort or settings.effort() or "default", settings.EFFORTS)
    twins = [gpu for gpu in devices.gpus() if every_gpu and gpu.model == device.model and gpu != device]
    chosen = registry.select(families, device.kind)
    session = Session(
        [device, *twins], chosen, effort, budget, observer, builder=Builder, judge=client.borrow
    )
    problems = list(problems)
    distinct = list(dict.fromkeys(problems))
    for problem in (*distinct, *(span.problem for span in spans)):
        require_support(problem, device)
    if (mode := settings.mode()) != "tune" and (
        untuned := [*(p for p in distinct if not session.is_done(p)), *filter(session.undone, spans)]
    ):
        raise NotTunedError(f"AUTOGEMM_MODE is {mode}, which forbids tuning {untuned[0]}; unset it to tune")
    try:
        only_builds = compile_only or device.index is None
        results = session.build(distinct, spans) if only_builds else session.tune(distinct, spans)
    finally:
        if dispatch := sys.modules.get("autogemm.runtime.dispatch"):  # importing it would import torch
            dispatch.Gemm.forget_routes()
    by_problem = dict(zip(distinct, results, strict=True))
    return [by_problem[problem] for problem in problems]


def require_support(problem: Problem, device: Device) -> None:
    if problem.dtype in dtypes.FP8 and device.kind == "cuda" and not device.facts.has_fp8:
        raise InputError(
            f"{device.name} ({device.arch}) has no fp8; it takes fp16, bf16, fp32, tf32 and int8"
        )
