"""The Jinja environment of templates/."""

import functools
from typing import TYPE_CHECKING, Any

from autogemm.epilogue import Const, Epilogue, Expr, Program, lower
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
    environment.filters.update(cuda_program=_cuda_program, triton_program=_triton_program)
    return environment


def _cuda_program(epilogue: Epilogue) -> Program:
    def spell(leaf: Expr) -> str:
        return f"{leaf}f" if isinstance(leaf, Const) else str(leaf)

    return lower(epilogue, spell)


def _triton_program(epilogue: Epilogue) -> Program:
    return lower(epilogue, lambda leaf: f"constant({leaf})" if isinstance(leaf, Const) else str(leaf))
