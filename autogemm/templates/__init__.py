"""The kernels' source: renders its Jinja templates, and reads the headers that are part of its key."""

import functools
import hashlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autogemm.epilogue import Epilogue, Program, lower
from autogemm.kernel import digest

if TYPE_CHECKING:
    import jinja2

TEMPLATES = Path(__file__).parent
INCLUDE = TEMPLATES / "include"


def render(template: str, **values: Any) -> str:
    return environment(TEMPLATES, lowered=_lowered).get_template(template).render(**values)


@functools.cache
def environment(folder: Path, is_html: bool = False, **filters: Any) -> "jinja2.Environment":
    """A bundle's header and the report take theirs from here too."""
    import jinja2  # not at the top: serving a tuned call never renders

    made = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=is_html,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    made.filters.update(filters)
    return made


def _lowered(epilogue: Epilogue, **spellings: str) -> Program:
    """An epilogue as statements. `spellings` has a format for each class of leaf that a language renames."""
    return lower(epilogue, lambda leaf: spellings.get(type(leaf).__name__, "{}").format(leaf))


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
def version(*folders: str) -> str:
    """A digest of the templates and headers in these folders, or else of those that all families share."""
    if folders:
        roots = TEMPLATES, INCLUDE / "autogemm"
        return digest(*(tree_digest(root / folder) for folder in folders for root in roots))[:12]
    shared = (*TEMPLATES.glob("*.j2"), *INCLUDE.glob("*.h"), *INCLUDE.glob("autogemm/*.cuh"))
    return digest({path.name: path.read_text() for path in shared})[:12]


@functools.cache
def including(*folders: str) -> str:
    """The lines that include every header in these folders."""
    paths = (path for folder in folders for path in sorted(INCLUDE.glob(f"autogemm/{folder}/*.cuh")))
    return "".join(f'#include "{path.relative_to(INCLUDE)}"\n' for path in paths)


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
