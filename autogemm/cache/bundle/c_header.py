"""autogemm_kernels.h: a bundle's nvcc-built winners, as a table for C and C++."""

import re
from pathlib import Path

from autogemm.cache.bundle.contents import Bundle

_TEMPLATE = Path(__file__).with_name("autogemm_kernels.h.j2")


def render(bundle: Bundle) -> str:
    import jinja2

    winners = [(result, bundle.binary(result)) for _, result in bundle.results]
    kernels = [(result, binary) for result, binary in winners if binary and binary.file.endswith(".so")]
    kernels.sort(key=lambda pair: (pair[0].gpu, pair[0].problem.n, pair[0].problem.k, pair[0].problem.m))
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["literal"] = _literal
    symbols = sorted({binary.symbol for _, binary in kernels})
    return environment.from_string(_TEMPLATE.read_text()).render(kernels=kernels, symbols=symbols)


def _literal(text: str | None) -> str:
    """Whatever could end a C string, or start a trigraph, is spelled in octal."""
    escaped = re.sub(
        rb'[^ -~]|["\\?]', lambda found: b"\\%03o" % found[0][0], (text or "").encode(errors="replace")
    )
    return f'"{escaped.decode()}"'
