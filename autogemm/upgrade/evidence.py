"""What a check learns about one version. Saved, it is a snapshot, and can stand in for that version."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from autogemm.cache.schema import Amount
from autogemm.cutlass_bridge import Operation
from autogemm.errors import InputError

FORMAT = 1
_KIND = "autogemm-cutlass-snapshot"


@dataclass(frozen=True)
class Build:
    label: str
    error: str = ""
    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Run:
    """torch's call runs in the same race, and is the yardstick between races."""

    label: str
    error: str = ""
    time_us: Amount = 0.0
    noise: Amount = 0.0
    torch_us: Amount = 0.0
    torch_noise: Amount = 0.0


@dataclass
class Evidence:
    version: str
    arch: Annotated[str, Meta(pattern=r"\Asm_[0-9]{2,3}a?\Z")]  # even one that this machine cannot check
    operations: list[Operation] = field(default_factory=list)
    tunable: dict[str, int] = field(default_factory=dict)  # how many main loops each dtype has for the tuner
    nvcc: str = ""
    builds: dict[str, Build] = field(default_factory=dict)  # by the kernel's symbol
    bench: str = ""  # the GPU and the torch of the runs
    runs: dict[str, Run] = field(default_factory=dict)  # by Case.key

    def to_text(self) -> str:
        """JSON with a line for each kernel, so that a change of baseline reads well in a diff."""

        def rows(items: list[str]) -> str:
            return "".join(f"\n  {item}," for item in items).removesuffix(",") + "\n"

        head = {"kind": _KIND, "format": FORMAT}
        head |= {name: getattr(self, name) for name in ("version", "arch", "nvcc", "bench", "tunable")}
        parts = {name: json.dumps(value) for name, value in head.items()}
        for name in ("builds", "runs"):
            table = sorted(getattr(self, name).items())
            parts[name] = "{" + rows([f'"{key}": {json.dumps(asdict(row))}' for key, row in table]) + "}"
        parts["operations"] = "[" + rows([json.dumps(row) for row in sorted(self.operations)]) + "]"
        return "{\n" + ",\n".join(f'"{name}": {text}' for name, text in parts.items()) + "\n}\n"

    @classmethod
    def read(cls, path: Path) -> Evidence:
        try:
            data = json.loads(path.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError):
            data = None
        if not isinstance(data, dict) or data.get("kind") != _KIND:
            raise InputError(f"{path} is neither a wheel nor a whole snapshot, which --save-snapshot writes")
        if data.get("format") != FORMAT:
            raise InputError(f"{path} has format {data.get('format')!r}, not {FORMAT}; upgrade autogemm")
        try:
            return msgspec.convert({each.name: data[each.name] for each in fields(cls)}, cls)
        except (KeyError, ValueError):
            raise InputError(f"the snapshot {path} is damaged; write it again with --save-snapshot") from None
