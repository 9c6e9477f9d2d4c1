"""The Jinja environment of templates/."""

import functools
from typing import TYPE_CHECKING, Any

from autogemm.epilogue import Epilogue, Program, lower
from autogemm.templates.headers import TEMPLATES

if TYPE_CHECKING:
    import jinja2


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2  # not at the top: serving a tuned call never renders

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters["lowered"] = _lowered
    return environment


def _lowered(epilogue: Epilogue, **spellings: str) -> Program:
    """An epilogue as statements. `spellings` has a format for each class of leaf that a language renames."""
    return lower(epilogue, lambda leaf: spellings.get(type(leaf).__name__, "{}").format(leaf))
