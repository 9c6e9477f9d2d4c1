"""What generated code calls: `extern_kernels.autogemm(*tensors, gemm=<text>, out=<tensor>)`.

The text names a problem and never a kernel, since a hit in Inductor's cache runs none of our compile-time
code and may outlive our own cache. The store picks the kernel for each size at run time.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autogemm import settings
from autogemm.cache import migrations
from autogemm.errors import CacheError
from autogemm.problem import Problem
from autogemm.problem.span import Size, Span
from autogemm.runtime import host
from autogemm.runtime.dispatch import Gemm, LaunchOrder
from autogemm.tuning import on_demand

FORMAT = 1


@dataclass(frozen=True)
class Call:
    problem: Problem  # at the sizes that the graph was compiled for
    dynamic: tuple[Size, int, int] | None = None  # the size that varies, with its least and its most
    scalars: tuple[float, ...] = ()
    order: LaunchOrder | None = None

    @property
    def job(self) -> Span:
        """What has to be tuned for every call to be served."""
        return Span(self.problem, *self.dynamic) if self.dynamic else Span.exactly(self.problem)

    def __str__(self) -> str:
        fields = {
            **self.problem.to_json(),
            "dynamic": self.dynamic,
            "scalars": self.scalars,
            "order": self.order,
        }
        return json.dumps({**{name: value for name, value in fields.items() if value}, "format": FORMAT})

    @classmethod
    def parse(cls, text: str) -> "Call":
        fields = json.loads(text)
        if fields.pop("format") > FORMAT:
            raise CacheError("a graph in Inductor's cache is from a later autogemm; clear that cache")
        fields = migrations.graph_call(fields)
        dynamic, scalars = (tuple(fields.pop(name, ())) for name in ("dynamic", "scalars"))
        order = fields.pop("order", None)
        return cls(Problem.from_json(fields), dynamic or None, scalars, order)


class Runner:
    """Never tunes: a size that is past its table goes to torch."""

    def __init__(self, call: Call) -> None:
        self._gemm, self._scalars = Gemm(call.problem.signature, tuner=None, order=call.order), call.scalars
        self.has_second_output = len(call.problem.expression.outputs) == 2

    def __call__(self, tensors: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
        gemm = self._gemm  # a graph's tensors are always aligned alike, so `is_torchs` says what `run` would
        (gemm.run_on_torch if gemm.is_torchs((*tensors, *outs)) else gemm.run)(tensors, self._scalars, outs)


_runners: dict[str, Runner] = {}


def run(*tensors: Tensor, gemm: str, out: Tensor) -> None:
    """A second output comes as the last of the tensors."""
    runner = _runners.get(gemm) or _first_call(gemm, out.device)
    if runner.has_second_output:
        runner(tensors[:-1], (out, tensors[-1]))
    else:
        runner(tensors, (out,))


def _first_call(text: str, where: torch.device) -> Runner:
    """Tunes again what the store has lost since the graph was compiled."""
    call, device = Call.parse(text), host.device_of(where)
    if device and not host.is_capturing(device):
        on_demand.tune_missing([call.job], device, settings.budget())
    _runners[text] = Runner(call)
    return _runners[text]
