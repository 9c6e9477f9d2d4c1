"""Our own sm_90a kernels. They include no CUTLASS header, and build in seconds."""

import functools
from collections.abc import Iterator

from autogemm.families.base import Family
from autogemm.families.hopper.persistent import Persistent
from autogemm.families.hopper.skinny import Skinny
from autogemm.families.hopper.work import Work
from autogemm.gemm import epilogue
from autogemm.gemm.kernel import Candidate, Kernel, Source
from autogemm.gemm.problem import Problem
from autogemm.hardware.device import Device
from autogemm.templates.render import render

Form = Persistent | Skinny

_FORMS: dict[str, type[Form]] = {"persistent": Persistent, "skinny": Skinny}
_PREAMBLE = "".join(
    f'#include "autogemm/hopper/{name}.cuh"\n' for name in ("host", "reduction", "schedule", "tile_epilogue")
)


class HopperFamily(Family):
    def candidates(self, problem: Problem, device: Device) -> Iterator[Candidate]:
        if device.arch != "sm_90a" or problem.dtype == "fp32":
            return
        work = Work.of(problem)
        seen = problem.transposed() if work.transposed else problem
        for template, kind in _FORMS.items():
            for form in kind.legal(work):
                if work.gated or all(width % form.tile(work)[1] == 0 for width in seen.b_widths[:-1]):
                    kernel, tiling = _kernel(template, form, work), form.tiling(work)
                    for knobs, variants in form.knobs(work, seen, device):
                        yield Candidate(kernel, knobs, tiling, variants)

    def source(self, kernel: Kernel) -> Source:
        template, work = kernel.config["template"], Work(**kernel.config["work"])
        form = _FORMS[template](**kernel.config["form"])
        text = render(
            f"hopper/{template}.cu.j2",
            symbol=kernel.symbol,
            work=work,
            form=form,
            mma=form.mma(work),
            fused=epilogue.parse(work.epilogue),
        )
        return Source(kernel.symbol, text, preamble=_PREAMBLE)


@functools.lru_cache(maxsize=1 << 15)
def _kernel(template: str, form: Form, work: Work) -> Kernel:
    return Kernel(
        "hopper", form.name(work), {"template": template, "form": dict(vars(form)), "work": dict(vars(work))}
    )
