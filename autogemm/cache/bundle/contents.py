"""What a bundle holds, and what must be true of it before any of it enters a cache."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autogemm.cache.binaries import Binary, checksum
from autogemm.cache.results import Result


@dataclass(frozen=True)
class Bundle:
    results: Sequence[tuple[str, Result]]  # the ranges of the tables, each with its GPU model
    binaries: Mapping[str, Binary]  # by key
    files: Mapping[str, bytes]  # libraries and cubins, by name
    races: Mapping[str, Mapping[str, Any]]  # torch.compile's verdicts, by their path in a cache

    def binary(self, result: Result) -> Binary | None:
        """None where torch or a library won."""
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
                result.winner.binary is None or result.winner.binary in self.binaries,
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
        and not any(trial.is_torch and trial.binary for trial in (*result.finalists, *result.trials))
    )
