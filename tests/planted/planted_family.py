"""A family of host kernels, registered as an outside package would be.

With it the whole pipeline runs without a GPU: nvcc, the worker, the store and the tensor functions.
PLANTED_FLAWS lists its kernels: "none" is sound, and each other name is a fault to catch.
PLANTED_DEVICE=cuda runs the same loops in a GPU thread for each element.
"""

import os
from pathlib import Path

import jinja2

from autogemm import epilogue
from autogemm.families import Family
from autogemm.kernel import Candidate, Kernel, Source

TEMPLATE = jinja2.Template(
    (Path(__file__).parent / "planted.cu.j2").read_text(), undefined=jinja2.StrictUndefined, trim_blocks=True
)


class PlantedFamily(Family):
    device_kind = os.environ.get("PLANTED_DEVICE", "cpu")

    def candidates(self, problem, device):
        if problem.dtype != "fp32" or problem.op not in ("matmul", "gated_linear"):
            return
        for flaw in os.environ.get("PLANTED_FLAWS", "none").split(","):
            config = {"flaw": flaw, "epilogue": problem.epilogue, "gated": problem.op == "gated_linear"}
            yield Candidate(Kernel("planted", flaw, config))

    def source(self, kernel):
        fused = epilogue.parse(kernel.config["epilogue"])
        text = TEMPLATE.render(
            kernel.config,
            symbol=kernel.symbol,
            fused=fused,
            program=epilogue.lower(fused),
            device=self.device_kind,
        )
        return Source(kernel.symbol, text, preamble='#include <math.h>\n#include "autogemm.h"\n')
