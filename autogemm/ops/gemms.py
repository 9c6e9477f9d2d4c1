"""The Gemm of each signature, which all its callers share."""

import functools
import json
from collections.abc import Callable
from typing import Any

from autogemm.cache import migrations
from autogemm.device import Device
from autogemm.problem import Problem
from autogemm.problem.signature import Signature
from autogemm.problem.span import Size
from autogemm.runtime.dispatch import Gemm
from autogemm.runtime.ranges import Dear, Pending

_shared = functools.cache(Gemm)  # by all its arguments, however a caller spelled them


def gemm_for(
    signature: Signature, check: Callable[..., None] | None = None, weights: bool = False, dear: Dear = "none"
) -> Gemm:
    """What it meets untuned goes to the tuner."""
    return _shared(signature, _tune, check, weights, dear=dear)


@functools.cache
def gemm_of(check: Callable[..., None] | None = None, **keywords: Any) -> Gemm:
    return gemm_for(Signature.of(**keywords), check)


@functools.cache
def parse(text: str) -> Gemm:
    """From the text that a graph or an exported program holds."""
    return gemm_of(**migrations.signature_keywords(json.loads(text)))


def _tune(problem: Problem, varies: Size | None, device: Device) -> Pending | None:
    from autogemm.tuning import on_demand  # not at the top: a frozen server never needs the tuner

    return on_demand.for_call(problem, varies, device)
