"""Runs CUTLASS's generator in a process of its own, through a link in the cache.

Importing it parses `sys.argv` and writes to `builtins`, and one process could hold only one version.
"""

import json
import os
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autogemm import cache
from autogemm.compiler.diagnostics import last_line
from autogemm.compiler.processes import execute
from autogemm.cutlass_bridge.installation import PACKAGE, Installation
from autogemm.errors import CacheError, ToolchainError

SCRIPT = Path(__file__).with_name("script.py")
_TIMEOUT_SECONDS = 600


class GeneratorError(ToolchainError):
    """`step` is "import", "enumerate" or "emit"; `place` is a file and line of the generator."""

    def __init__(self, step: str, exception: str, place: str) -> None:
        super().__init__(f"CUTLASS's generator fails to {step}: {exception} ({place})")
        self.step, self.exception, self.place = step, exception, place


def link(installation: Installation) -> Path:
    """The generator imports itself as cutlass_library, whatever its own folder is called."""
    path = cache.root() / "links" / installation.generator_digest / PACKAGE
    with cache.writing(path):
        if not path.is_symlink() and path.exists():
            raise CacheError(f"{path} should be a link to CUTLASS's generator, but is not a link; remove it")
        if not path.is_symlink() or path.readlink() != installation.generator:
            aside = path.with_name(f".{uuid.uuid4().hex}.tmp")
            aside.symlink_to(installation.generator, target_is_directory=True)
            os.replace(aside, path)
    return path


def ask(installation: Installation, request: Mapping[str, Any]) -> list[list[Any]]:
    """The rows that script.py gives for a request."""
    # -I -S: the standard library alone, so that no other installed cutlass_library can be picked up.
    command = [sys.executable, "-I", "-S", "-B", str(SCRIPT), str(link(installation)), json.dumps(request)]
    with cache.scratch() as folder, cache.writing(folder / "reply.json"):
        status, log = execute(command, _TIMEOUT_SECONDS, cwd=folder)
        if status != 0 or not (folder / "reply.json").is_file():
            raise GeneratorError(
                "enumerate", f"it ended with status {status}: {last_line(log)}", "generator.py"
            )
        reply = json.loads((folder / "reply.json").read_bytes())
    if "error" in reply:
        raise GeneratorError(**reply["error"])
    return list(reply["rows"])
