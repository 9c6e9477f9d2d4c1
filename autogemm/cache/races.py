"""torch.compile's races in the cache: races/<GPU model>/<key>.json.

With them every rank makes the same choice, and a frozen compile can fuse without timing anything.
"""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from autogemm import cache
from autogemm.cache.schema import KEY, MODEL, Amount
from autogemm.problem import Problem

Times = dict[str, float]  # microseconds, by the contender's name
FUSED, UNFUSED, REDUCTION = "fused", "unfused", "Inductor's reduction"

RACE = re.compile(rf"races/{MODEL}/{KEY}\.json")


def load(model: str, key: str, toolchain: Mapping[str, str | None]) -> Times | None:
    entry = cache.read_entry(_path(model, key)) or {}
    return _times(entry) if entry.get("toolchain") == toolchain else None


def gain(model: str, key: str) -> float:
    """Of a fusion over the code that it replaced; 0 if that is no longer known."""
    times = _times(cache.read_entry(_path(model, key)) or {}) or {}
    return round(times.get(UNFUSED, 0) / times[FUSED], 2) if times.get(FUSED) else 0


def _times(entry: Mapping[str, Any]) -> Times | None:
    with contextlib.suppress(ValueError):
        return msgspec.convert(entry.get("times"), dict[str, Amount])
    return None


def save(model: str, key: str, problem: Problem, toolchain: Mapping[str, str | None], times: Times) -> None:
    cache.write_entry(
        _path(model, key), {"problem": problem.to_json(), "toolchain": toolchain, "times": times}
    )


def everything() -> dict[str, dict[str, Any]]:
    """By their paths within the cache."""
    root = cache.root()
    names = filter(RACE.fullmatch, (path.relative_to(root).as_posix() for path in root.glob("races/*/*")))
    return {name: race for name in names if (race := cache.read_entry(root / name))}


def _path(model: str, key: str) -> Path:
    return cache.root() / "races" / model / f"{key}.json"
