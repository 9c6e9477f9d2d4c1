"""Renders the kernels' templates. A bundle's header and the report take their environment from here too."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autogemm.epilogue import Epilogue, Program, lower
from autogemm.templates.headers import TEMPLATES

if TYPE_CHECKING:
    import jinja2


def render(template: str, **values: Any) -> str:
    return environment(TEMPLATES, lowered=_lowered).get_template(template).render(**values)


@functools.cache
def environment(folder: Path, is_html: bool = False, **filters: Any) -> "jinja2.Environment":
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
