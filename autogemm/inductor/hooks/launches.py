"""Dependent launch for Inductor's own Triton kernels, in our graphs that have `triton.enable_pdl`.

Each lets the next kernel start at once, so that a GEMM sets up and loads its weights meanwhile, and waits
before its own first access. Inductor's rule waits only for what the kernel just before wrote, which is too
little once three overlap.
"""

import functools
from typing import Any

from torch._inductor import config
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.virtualized import V
from torch.fx import Graph

from autogemm.inductor import values

_NEEDED = ("_filter_pdl", "_enable_pdl_codegen", "GDC_WAIT", "GDC_LAUNCH")


def overlap(graph: Graph) -> None:
    is_possible = config.triton.enable_pdl and all(hasattr(TritonKernel, name) for name in _NEEDED)
    if is_possible and values.has_one_stream(graph):  # a fence guards only its own
        _patch()
        graph.output_node().meta[values.OVERLAPS] = True


@functools.cache
def _patch() -> None:
    theirs = TritonKernel._filter_pdl

    def place(kernel: Any, code: Any) -> None:
        module: Any = V.graph.module
        if kernel._enable_pdl_codegen() and values.overlaps(module.graph):
            rest = [x for x in code._lines if not (isinstance(x, str) and "tl.extra.cuda.gdc_" in x)]
            code._lines = [kernel.GDC_LAUNCH, kernel.GDC_WAIT, *rest]
        else:
            theirs(kernel, code)

    TritonKernel._filter_pdl = place  # type: ignore[method-assign, assignment]
