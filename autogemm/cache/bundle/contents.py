"""What a bundle holds, and what must be true of it before any of it enters a cache."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from autogemm.cache.binaries import Binary, checksum
from autogemm.cache.results import Result, Trial
from autogemm.gemm.kernel import ATEN
from autogemm.settings import EFFORTS

KEY = "[0-9a-f]{32}"
MODEL = "[a-z0-9-]{1,200}"
RACE = re.compile(rf"races/{MODEL}/{KEY}\.json")


@dataclass(frozen=True)
class Bundle:
    results: Sequence[tuple[str, Result]]  # each with its GPU model
    binaries: Mapping[str, Binary]  # by key
    files: Mapping[str, bytes]  # libraries and cubins, by name
    races: Mapping[str, Mapping[str, Any]]  # torch.compile's verdicts, by their path in a cache

    def binary(self, result: Result) -> Binary | None:
        """None where torch won."""
        return self.binaries[result.winner.binary] if result.winner.binary else None

    def check(self) -> None:
        """Raises ValueError, with the reason."""
        for name, content in self.files.items():
            _require(name.partition(".")[0] == checksum(content), f"{name} is not named by its checksum")
        for key, binary in self.binaries.items():
            _require(binary.file in self.files, f"the file of the binary {key} is missing")
            _require(re.fullmatch(r"[A-Za-z_]\w*", binary.symbol, re.A), f"the binary {key} has a bad symbol")
            is_cubin = binary.file.endswith(".cubin")
            _require(bool(binary.launch) == is_cubin, f"the binary {key} has bad launch parameters")
        for _, result in self.results:
            _require(_is_sound(result), f"the result for {result.problem} is not valid")
            _require(
                result.family == ATEN or result.winner.binary in self.binaries,
                f"the winning binary for {result.problem} is missing",
            )


def _require(holds: object, reason: str) -> None:
    if not holds:
        raise ValueError(reason)


def _is_sound(result: Result) -> bool:
    return (
        result.measured
        and (result.baseline_us is not None or result.is_torch_wrong)
        and not result.earlier
        and all(trial.time_us and not trial.failure for trial in result.finalists)
        and all(map(_is_sound_trial, (*result.finalists, *result.trials)))
        and all(effort in EFFORTS for effort in result.searched.values())
        and all(isinstance(version, str | None) for version in result.toolchain.values())
    )


def _is_sound_trial(trial: Trial) -> bool:
    """Its key becomes a path, and its knobs go into 32-bit fields."""
    return (
        (trial.binary is None or (trial.family != ATEN and bool(re.fullmatch(KEY, trial.binary))))
        and (trial.time_us is None or 0 < trial.time_us < math.inf)
        and 0 <= trial.noise < math.inf
        and all(0 <= knob < 2**31 for knob in astuple(trial.candidate.knobs))
        and (trial.failure is None or all(isinstance(text, str) for text in astuple(trial.failure)))
    )
