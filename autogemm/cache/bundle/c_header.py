"""autogemm_kernels.h: a bundle's nvcc-built winners, as a table for C and C++."""

import re
from pathlib import Path

from autogemm.cache.bundle.contents import Bundle
from autogemm.cache.results import Result
from autogemm.cache.store import Extent
from autogemm.problem import Problem
from autogemm.problem.span import SIZES
from autogemm.templates import environment


def render(bundle: Bundle) -> str:
    kernels = [
        (result, binary, [Extent.of(result.span).along(size)[0] for size in SIZES])
        for result in sorted((result for _, result in bundle.results), key=_order)
        if (binary := bundle.binary(result)) and binary.file.endswith(".so")
    ]
    symbols = sorted({binary.symbol for _, binary, _ in kernels})
    templates = environment(Path(__file__).parent, literal=_literal, operation=_operation)
    return templates.get_template("autogemm_kernels.h.j2").render(kernels=kernels, symbols=symbols)


def _operation(problem: Problem) -> str:
    """A program that looks for a plain GEMM must never take one of these for it."""
    grouping = f"top={problem.top}" if problem.top else "along_k" * problem.along_k
    norm = problem.norm and f"{problem.norm}_norm {problem.norm_eps!r}"
    low_rank = f"low_rank={problem.low_rank}" if problem.low_rank else ""
    pieces = f"k_pieces={problem.k_pieces}" if problem.k_pieces else ""  # which gives other bits
    return " ".join(filter(None, (problem.op, grouping, norm, low_rank, pieces)))


def _order(result: Result) -> tuple[object, ...]:
    """autogemm_choose takes the first that fits, so searches at exact sizes go before wider ranges."""
    problem = result.problem
    return (None, *SIZES).index(result.varies), result.gpu, problem.n, problem.k, problem.m, problem.batch


def _literal(text: str | None) -> str:
    """Whatever could end a C string, or start a trigraph, is spelled in octal."""
    escaped = re.sub(
        rb'[^ -~]|["\\?]', lambda found: b"\\%03o" % found[0][0], (text or "").encode(errors="replace")
    )
    return f'"{escaped.decode()}"'
