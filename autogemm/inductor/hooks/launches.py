"""Dependent launch for Inductor's own Triton kernels, in our graphs.

Each lets the next kernel start at once, so that a GEMM sets up and loads its weights meanwhile. Under CUDA
graphs, or with `triton.enable_pdl`, each also starts early itself, and waits before its first access.
Inductor's own rule waits only for what the kernel just before wrote, which is too little once three overlap.
"""

import functools
from typing import Any

from torch._inductor import config
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.virtualized import V
from torch.fx import Graph

from autogemm.inductor import values
from autogemm.inductor.graph import sites
from autogemm.inductor.hooks import support
from autogemm.runtime import host

_FIRST_CAPABILITY = 90


def overlap(graph: Graph) -> None:
    """A launch that may start early costs the host more, which only a captured graph does not pay."""
    if not any(node.target in sites.READERS for node in graph.nodes):
        return
    tensors = [x for x in map(values.value, graph.nodes) if getattr(x, "is_cuda", False)]
    devices = [host.device_of(where) for where in {x.device for x in tensors}]
    if devices and all(x and x.capability >= _FIRST_CAPABILITY for x in devices) and _patch():
        graph.output_node().meta[values.OVERLAPS] = True
        config.triton.enable_pdl |= bool(config.triton.cudagraphs)


@functools.cache
def _patch() -> bool:
    if not all(
        hasattr(TritonKernel, name)
        for name in ("_filter_pdl", "_enable_pdl_codegen", "GDC_WAIT", "GDC_LAUNCH")
    ):
        return False
    theirs = TritonKernel._filter_pdl

    def place(kernel: Any, code: Any) -> None:
        graph: Any = V.graph.module.graph
        starts_early = kernel._enable_pdl_codegen()
        if graph.output_node().meta.get(values.OVERLAPS) or (starts_early and support.is_listed()):
            rest = [x for x in code._lines if not (isinstance(x, str) and "tl.extra.cuda.gdc_" in x)]
            code._lines = [kernel.GDC_LAUNCH, *[kernel.GDC_WAIT] * starts_early, *rest]
        else:
            theirs(kernel, code)

    TritonKernel._filter_pdl = place  # type: ignore[method-assign, assignment]
    return True
