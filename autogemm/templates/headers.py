"""The content of the headers that a source includes, which is part of its key."""

import functools
import hashlib
import re
from pathlib import Path

from autogemm.kernel import digest

TEMPLATES = Path(__file__).parent
INCLUDE = TEMPLATES / "include"


def tree_digest(folder: Path, pattern: str = "*") -> str:
    """Of the names and content of the files below `folder`, wherever that is."""
    total = hashlib.sha256()
    for path in sorted(folder.rglob(pattern)):
        if path.is_file():
            total.update(
                f"{path.relative_to(folder)}\0".encode() + hashlib.sha256(path.read_bytes()).digest()
            )
    return total.hexdigest()[:32]


@functools.cache
def version(family: str | None = None) -> str:
    """Of one family's templates and headers, or of those that all families share."""
    if family:
        return digest(tree_digest(TEMPLATES / family), tree_digest(INCLUDE / "autogemm" / family))[:12]
    shared = (*TEMPLATES.glob("*.j2"), *INCLUDE.glob("*.h"), *INCLUDE.glob("autogemm/*.cuh"))
    return digest({path.name: path.read_text() for path in shared})[:12]


def own_headers(text: str) -> dict[str, str]:
    """Those of autogemm's headers that `text` reaches, so that a change to one spares other families."""
    found: dict[str, str] = {}
    pending = [text]
    while pending:
        for name in re.findall(r'^#include "(autogemm[^"]*)"', pending.pop(), re.M):
            if name not in found and (INCLUDE / name).is_file():
                found[name] = (INCLUDE / name).read_text()
                pending.append(found[name])
    return found
