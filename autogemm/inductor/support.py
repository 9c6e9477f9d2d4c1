"""When to take part in a compile, and how to leave one without harming it."""

import contextlib
from collections.abc import Iterator

import torch
from torch._inductor import config
from torch._inductor.virtualized import V

from autogemm import families
from autogemm.device import Device
from autogemm.errors import InputError, NotTunedError
from autogemm.log import logger, warn_once
from autogemm.runtime import host

BACKEND = "AUTOGEMM"
OLDEST, NEWEST = (2, 11), (2, 14)

_OBSTACLES = {
    "cpp_wrapper": "cpp_wrapper cannot call our kernels",
    "fx_wrapper": "fx_wrapper cannot call our kernels",
    "pipeline_max_autotune_gemm": "pipelined autotuning cannot call our kernels",
    "distributed_max_autotune_gemm": "distributed autotuning cannot call our kernels",
    "deterministic": "Inductor's deterministic mode forbids choices that are made by timing",
}


def backends(listed: str) -> list[str]:
    """The names in a value of `max_autotune_gemm_backends`."""
    names = [name.strip() for name in listed.upper().split(",") if name.strip()]
    if BACKEND in names and "ATEN" not in names:
        raise InputError(
            f"max_autotune_gemm_backends is {listed!r}, but {BACKEND} races against ATen and falls back "
            "to it; add ATEN to the list"
        )
    return names


def is_requested() -> bool:
    is_tuning = config.max_autotune or config.max_autotune_gemm
    return bool(is_tuning) and BACKEND in backends(config.max_autotune_gemm_backends)


def steps_aside() -> bool:
    """Whether Inductor's present settings, or its version, rule us out. The log says why."""
    reasons = [reason for name, reason in _OBSTACLES.items() if getattr(config, name, False)]
    if not OLDEST <= tuple(map(int, torch.__version__.split(".")[:2])) <= NEWEST:
        known = " to ".join(".".join(map(str, version)) for version in (OLDEST, NEWEST))
        reasons.insert(0, f"it knows torch {known}, not {torch.__version__}")
    elif V.aot_compilation is True:
        reasons.append("AOTInductor cannot call our kernels")
    if reasons:
        _explain(reasons[0])
    return bool(reasons)


def served_device(where: torch.device) -> Device | None:
    device = host.device_of(where)
    if device and families.any_serves(device.kind):
        return device
    _explain(f"no kernel family serves tensors on {where}")
    return None


def _explain(reason: str) -> None:
    warn_once(f"torch.compile runs without autogemm: {reason}")


@contextlib.contextmanager
def or_stock(work: str) -> Iterator[None]:
    """A failure of ours costs speed, and never the compile. Bad settings and strict mode still raise."""
    try:
        yield
    except (InputError, NotTunedError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        warn_once(f"cannot {work}, so torch's own code runs: {type(error).__name__}: {cause}")
        logger().debug("the failure came from:", exc_info=True)
