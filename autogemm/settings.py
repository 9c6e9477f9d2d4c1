"""Every environment variable that autogemm reads. Each is read when it is needed, never at import."""

import logging
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from autogemm.errors import CacheError, InputError

EFFORTS = ("quick", "default", "full")
BRIEF = "brief"  # the effort of a server's start, where the user has set none
LIKELY = "likely"  # what `default` does for a slow family beside a fast one: it leaves out the long shots
DEPTHS = (BRIEF, "quick", LIKELY, "default", "full")
MODES = ("tune", "frozen", "record", "strict")
LOG_LEVELS = ("debug", "info", "warning", "error")


def one_of(what: str, value: object, choices: Sequence[str]) -> str:
    """`value` in lower case, if it is among `choices`."""
    word = str(value).strip().lower()
    if word not in choices:
        raise InputError(f"{what} must be one of {', '.join(choices)}, not {value!r}")
    return word


def _text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _path(name: str) -> Path | None:
    text = _text(name)
    return Path(text).expanduser().absolute() if text else None


def _choice(name: str, choices: Sequence[str]) -> str | None:
    text = _text(name)
    return one_of(name, text, choices) if text else None


def _count(name: str) -> int | None:
    text = _text(name)
    if text and (not text.isdecimal() or int(text) < 1):
        raise InputError(f"{name} must be a positive whole number, not {text!r}")
    return int(text) if text else None


# Each gives None where its variable is not set.
cuda_home = partial(_path, "CUDA_HOME")
cutlass_dir = partial(_text, "AUTOGEMM_CUTLASS_DIR")
effort = partial(_choice, "AUTOGEMM_EFFORT", EFFORTS)
families = partial(_text, "AUTOGEMM_FAMILIES")
max_m = partial(_count, "AUTOGEMM_MAX_M")
nvcc = partial(_text, "AUTOGEMM_NVCC")
# An older architecture, to whose instructions the triton family keeps.
triton_arch = partial(_choice, "AUTOGEMM_TRITON_ARCH", ("sm_80", "sm_89"))


def cache_dir() -> Path:
    try:
        return _path("AUTOGEMM_CACHE_DIR") or (_path("XDG_CACHE_HOME") or Path.home() / ".cache") / "autogemm"
    except RuntimeError:
        raise CacheError("this user has no home folder for the cache; set AUTOGEMM_CACHE_DIR") from None


def nvcc_flags() -> list[str]:
    """What nvcc adds to every command by itself."""
    return [f"{name}={text}" for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS") if (text := _text(name))]


def forbids_tf32() -> bool:
    """NVIDIA's libraries obey this whatever a program asks for."""
    return _text("NVIDIA_TF32_OVERRIDE") == "0"


def ray_uses_tls() -> bool:
    return (_text("RAY_USE_TLS") or "").lower() in ("1", "true")


def mode() -> str:
    return _choice("AUTOGEMM_MODE", MODES) or "tune"


def tunes_or_records() -> bool:
    """Whether anything is done about a problem that lacks a result."""
    return mode() in ("tune", "record")


def log_level() -> int | None:
    level = _choice("AUTOGEMM_LOG_LEVEL", LOG_LEVELS)
    return logging.getLevelNamesMapping()[level.upper()] if level else None


def budget() -> float | None:
    """In seconds, for one compile or first call."""
    text = _text("AUTOGEMM_BUDGET")
    if text and not re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", text):
        raise InputError(f"AUTOGEMM_BUDGET must be a number of seconds, not {text!r}")
    return float(text) if text else None


def seconds(what: str, value: object) -> float:
    if isinstance(value, bool) or not (isinstance(value, int | float) and value >= 0):
        raise InputError(f"{what} must be a number of seconds, not {value!r}")
    return value


def batch_invariant() -> str | None:
    """The mode, if it is on. Every call asks, and `os.environ` takes a microsecond to miss a name."""
    is_set = b"AUTOGEMM_BATCH_INVARIANT" in os.environ._data  # type: ignore[attr-defined]
    mode = _choice("AUTOGEMM_BATCH_INVARIANT", ("0", "1", "split")) if is_set else None
    return None if mode == "0" else mode


def max_jobs() -> int:
    return _count("MAX_JOBS") or len(os.sched_getaffinity(0))


def check() -> None:
    """Raises InputError for a setting that is wrong, before any work has begun."""
    for read in (effort, mode, log_level, budget, batch_invariant, max_m, max_jobs, triton_arch):
        read()
