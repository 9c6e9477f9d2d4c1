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
from autogemm.cache import migrations, races
from autogemm.device import Device
from autogemm.errors import CacheError
from autogemm.inductor import tuning
from autogemm.inductor.codegen.repeats import Repeat, on_kernel, stocks_call
from autogemm.log import or_torch
from autogemm.problem import Problem
from autogemm.problem.span import Size, Span
from autogemm.runtime import host, serving
from autogemm.runtime.dispatch import Gemm, LaunchOrder
from autogemm.runtime.ranges import Tuner
from autogemm.runtime.routes import Bound
from autogemm.tuning import awaited, on_demand
from autogemm.tuning.cost import can_repay, is_near_torch

FORMAT = 1


@dataclass(frozen=True)
class Call:
    problem: Problem  # at the sizes that the graph was compiled for
    dynamic: tuple[Size, int, int] | None = None  # the size that varies, with its least and its most
    scalars: tuple[float, ...] = ()
    order: LaunchOrder | None = None
    race: str = ""  # for a fusion: what its times are stored as, beside those of the code that it replaces
    is_joined: bool = False  # the last two outputs come as one tensor, of which they are the halves

    @property
    def is_extended(self) -> bool:
        return self.is_joined or self.problem.expression.is_extended

    @property
    def job(self) -> Span:
        """All the sizes that its calls may have."""
        return Span(self.problem, *self.dynamic) if self.dynamic else Span.exactly(self.problem)

    @property
    def table(self) -> Span:
        """Those of them that are tuned, where whole ranges are."""
        return serving.server.table(self.job) if serving.server else self.job

    def to_tune(self, device: Device) -> list[Span]:
        """What a compile waits for: its own sizes, unless they vary and another compile has had the GEMM.

        One that hurries leaves a GEMM that is near torch until its calls have paid for a search.
        """
        if tuning.wants_whole_ranges():
            return [] if self.dynamic and tuning.defers_tables(device) else [self.table]
        if tuning.hurries() and is_near_torch(self.problem):
            return []
        is_known = self.dynamic and not awaited.is_new(self.problem, self.dynamic[0], device)
        return [Span.exactly(self.problem)] if not is_known and can_repay(self.problem, device) else []

    def __str__(self) -> str:
        fields = {
            **self.problem.to_json(),
            "dynamic": self.dynamic,
            "scalars": self.scalars,
            "order": self.order,
            "race": self.race,
            "joined": self.is_joined,
        }
        return json.dumps({**{name: value for name, value in fields.items() if value}, "format": FORMAT})

    @classmethod
    def parse(cls, text: str) -> "Call":
        fields = json.loads(text)
        if fields.pop("format") > FORMAT:
            raise CacheError("a graph in Inductor's cache is from a later autogemm; clear that cache")
        fields = migrations.graph_call(fields)
        dynamic, scalars = (tuple(fields.pop(name, ())) for name in ("dynamic", "scalars"))
        order, race, is_joined = (
            fields.pop("order", None),
            fields.pop("race", ""),
            fields.pop("joined", False),
        )
        return cls(Problem.from_json(fields), dynamic or None, scalars, order, race, is_joined)


class Runner:
    def __init__(self, call: Call, tuner: Tuner | None = None, gain: float = 0) -> None:
        signature = call.problem.signature
        self._gemm = Gemm(signature, tuner, order=call.order, gain=gain)
        self._scalars, self._arguments = call.scalars, len(signature.arguments)
        self._is_a_fence, self._stocks_call = call.order == "fence", stocks_call(signature)

    def __call__(self, tensors: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
        self._gemm.run(tensors, self._scalars, outs)

    def on_torch(self, tensors: Sequence[Tensor], outs: Sequence[Tensor]) -> Repeat:
        """Gives what does the same for later calls."""
        if (write := self._gemm.fallback.in_place) and write(tensors, outs):
            return self._stocks_call or self._again_on_torch
        self._gemm.run_on_torch(tensors, self._scalars, outs)
        return self._again_on_torch

    def first(self, given: tuple[Tensor, ...], out: Tensor, repeats: int) -> Repeat:
        """Makes a call of generated code, and gives what makes its repeats. The tuner hears of all now."""
        tensors, outs = given[: self._arguments], (out, *given[self._arguments :])
        bound = None if self._is_a_fence else self._gemm.bound_for(tensors + outs, 1 + repeats)
        if bound is None:  # its layout is new
            self(tensors, outs)
            bound = self._gemm.bound_for(tensors + outs, repeats) if repeats else None
            return self._repeat_of(bound) if bound else self._long_way
        if bound.launch is None:
            return self.on_torch(tensors, outs)
        (repeat := self._repeat_of(bound))(*given, out=out)
        return repeat

    def _repeat_of(self, bound: Bound) -> Repeat:
        if bound.launch is None:
            return self._again_on_torch
        return on_kernel(bound, self._arguments, self._scalars, self._long_way)

    def _long_way(self, *given: Tensor, out: Tensor) -> None:
        self(given[: self._arguments], (out, *given[self._arguments :]))

    def _again_on_torch(self, *given: Tensor, out: Tensor) -> None:
        self.on_torch(given[: self._arguments], (out, *given[self._arguments :]))


class _JoinedRunner(Runner):
    def first(self, given: tuple[Tensor, ...], out: Tensor, repeats: int) -> Repeat:
        first = super().first
        return self._halving(self._halving(lambda *its, out: first(its, out, repeats))(*given, out=out))  # type: ignore[arg-type]

    def _halving(self, function: Repeat) -> Repeat:
        def call(*given: Tensor, out: Tensor) -> object:
            first, *others = halved((out, *given[self._arguments :]))
            return function(*given[: self._arguments], *others, out=first)

        return call


def halved(outs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of a joined call, as its kernel has them."""
    return [*outs[:-1], *outs[-1].chunk(2, -1)]


_runners: dict[str, Runner] = {}


def run(*tensors: Tensor, gemm: str, out: Tensor, repeats: int = 0) -> Repeat:
    """Any further outputs come as the last of the tensors.

    So many `repeats` follow in this run of the graph, and differ only in their tensors' addresses. They call
    what this returns.
    """
    return (_runners.get(gemm) or _first_call(gemm, out.device)).first(tensors, out, repeats)


def _first_call(text: str, where: torch.device) -> Runner:
    """Tunes again what the store has lost since the graph was compiled."""
    call, device = Call.parse(text), host.device_of(where)
    gain = 0.0
    if device:
        if serving.server:  # whose tuner has had the GPU to itself
            awaited.finish(device)
        awaited.tune_missing(call.to_tune(device), device, settings.budget(), hurries=tuning.hurries())
        with or_torch("use the cache"):
            gain = races.gain(device.model, call.race) if call.race else 0
    tuner = on_demand.for_graph(bool(call.race), is_static=not call.dynamic)
    _runners[text] = (_JoinedRunner if call.is_joined else Runner)(call, tuner, gain)
    return _runners[text]
