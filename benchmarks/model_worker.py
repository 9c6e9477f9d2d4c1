"""A process of models.py: times the compile of one model, or checks and times its steps.

It reads its task as JSON from stdin, and rewrites the task's `result` file as each figure comes in.
"""

import contextlib
import copy
import json
import os
import statistics
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from kernel_times import by_kind, kernel_times
from model_cases import CASES, Case
from model_peers import with_liger
from model_tasks import Figures, Task
from torch import Tensor
from torch._dynamo.utils import compilation_time_metrics, counters
from torch._inductor import list_mode_options
from torch._inductor.runtime.benchmarking import benchmarker

import autogemm
from autogemm import device, patching
from autogemm.cache import locks
from autogemm.runtime import host
from autogemm.tuning.timer import Timer, side_stream

# Our timer captures every contender alike, so Inductor's own CUDA graphs stay off.
MODE = "max-autotune-no-cudagraphs"
AS_UNDER_GRAPHS = {"triton.enable_pdl": True}


def with_autogemm(case: Case, **options: object) -> Callable[[], Tensor]:
    return torch.compile(case.for_autogemm(), backend="autogemm", options=AS_UNDER_GRAPHS | options)


def at_quick_effort(case: Case) -> Callable[[], Tensor]:
    """Its option changes nothing, but keeps Dynamo from serving it the default effort's graphs."""
    return with_autogemm(case, **{"triton.cudagraphs": False})


COMPILERS: dict[str, Callable[[Case], Callable[[], Tensor]]] = {
    "eager": lambda case: case,
    "compile": torch.compile,
    "max-autotune": lambda case: torch.compile(case, mode=MODE),
    "liger": with_liger,
    "autogemm": with_autogemm,
    "autogemm-quick": at_quick_effort,
    "autogemm-max-autotune": lambda case: with_autogemm(case, **list_mode_options(MODE)),
}

DESCENT = "CachingAutotuner.coordinate_descent_tuning"
BATCHES = 8  # that the errors are taken over: a classifier's differ threefold from one to the next
ROUNDS = 5  # of steps with no CUDA graph
MISSES = ("fxgraph_cache_miss", "fxgraph_cache_bypass")

Step = Callable[..., Sequence[Tensor]]


def step_of(case: Case, forward: Callable[[], Tensor]) -> Step:
    """Gives the output, and then any gradients."""
    parameters = [x for x in case.parameters() if x.requires_grad]

    def step(_copy: int = 0) -> Sequence[Tensor]:
        with torch.set_grad_enabled(case.is_training):
            output = forward()
        return (output.detach(), *(torch.autograd.grad(output, parameters) if case.is_training else ()))

    return step


def relative_error(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    differences = torch.stack([(x.float() - y).norm() for x, y in zip(found, wanted, strict=True)])
    return float(differences.norm() / torch.stack([y.norm() for y in wanted]).norm())


class Worker:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.figures: Figures = {name: {} for name in task.contenders}
        self.device = device.gpus()[0] if torch.cuda.is_available() else device.CPU
        if self.device.kind == "cuda":  # Liger keeps a node of autograd, which a capture needs on its stream
            torch.cuda.set_stream(side_stream(host.torch_device(self.device)))
        torch.manual_seed(0)
        with host.torch_device(self.device):
            self.case = CASES[task.model](task.layers, task.tiny)
        self.waited = 0.0
        benchmarker.benchmark_gpu = self.in_turn(benchmarker.benchmark_gpu)

    def in_turn(self, benchmark: Callable[..., float]) -> Callable[..., float]:
        """Makes Inductor's timer wait for the GPU as ours does, so that no compile misleads another."""

        def waiting(*arguments: Any, **keywords: Any) -> float:
            start = time.perf_counter()
            with locks.gpu(self.device):
                self.waited += time.perf_counter() - start
                return benchmark(*arguments, **keywords)

        return waiting

    @contextlib.contextmanager
    def recording(self, contender: str) -> Iterator[dict[str, Any]]:
        """One contender's failure is its own."""
        try:
            yield self.figures[contender]
        except Exception as error:
            traceback.print_exc()
            self.figures[contender]["failure"] = f"{type(error).__name__}: {error}".splitlines()[0]
        aside = self.task.result.with_suffix(".tmp")
        aside.write_text(json.dumps(self.figures))
        aside.replace(self.task.result)

    def wait(self) -> None:
        if self.device.kind == "cuda":
            torch.cuda.synchronize()

    def use_caches(self, name: str) -> None:
        folder = Path(self.task.folder) / name
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(folder), TRITON_CACHE_DIR=str(folder / "triton"))

    def first_step(self, contender: str) -> tuple[Step, float]:
        self.use_caches(contender)
        self.wait()
        start, self.waited = time.perf_counter(), 0.0
        step = step_of(self.case, COMPILERS[contender](self.case))
        with patching.variable("AUTOGEMM_EFFORT", "quick" if contender == "autogemm-quick" else ""):
            step()
        self.wait()
        return step, time.perf_counter() - start - self.waited

    def time_compile(self) -> None:
        """Descent is told apart, since torch 2.11 repeats it for some kernels after a hit in its cache."""
        (contender,), phase = self.figures, self.task.phase
        with self.recording(contender) as figures:
            _, figures[f"{phase}_s"] = self.first_step(contender)
            figures[f"{phase}_descent_s"] = sum(compilation_time_metrics.get(DESCENT, ()))
            figures[f"{phase}_misses"] = sum(counters["inductor"][name] for name in MISSES)

    def check_and_time(self) -> None:
        steps = {}
        for contender in self.figures:
            with self.recording(contender):
                step, _ = self.first_step(contender)
                step()  # a second call may compile again
                steps[contender] = step
        # Under our own lock, a compile would wait for ever, and so would a capture for the tuner.
        autogemm.wait()
        with locks.gpu(self.device), torch.compiler.set_stance("fail_on_recompile"):
            self.check(steps)
            self.time(steps)

    def check(self, steps: dict[str, Step]) -> None:
        errors = defaultdict(list)
        for _ in range(BATCHES if self.case.is_training else 1):
            exact = copy.deepcopy(self.case).to_reference()
            reference = step_of(exact, exact)()
            for contender, step in steps.items():
                values = step()
                errors[contender, "output_error"].append(relative_error(values[:1], reference[:1]))
                if self.case.is_training:
                    errors[contender, "gradient_error"].append(relative_error(values[1:], reference[1:]))
            self.case.shuffle()
        for (contender, name), each in errors.items():
            self.figures[contender][name] = statistics.fmean(each)

    def time(self, steps: dict[str, Step]) -> None:
        timer = Timer(self.device, bytes_moved=1 << 40, flops=1)  # one copy, and one step for each sample
        captured = {}
        rounds = [{name: self.uncaptured_us(step) for name, step in steps.items()} for _ in range(ROUNDS)]
        # Eager code may refuse a capture and spoil the context, so the others have raced by then.
        for names in ([name for name in steps if name != "eager"], steps.keys() & {"eager"}):
            for contender in names:
                with self.recording(contender) as figures:
                    uncaptured = statistics.median(each[contender] for each in rounds)
                    figures.update(time_us=uncaptured, uncaptured_us=uncaptured, graph=False)
                    timer.screen(steps[contender])
                    captured[contender] = steps[contender]
            if captured.keys() & names:
                self.race(timer, captured)
        for contender, step in captured.items() if self.task.profile else ():
            with self.recording(contender) as figures:
                figures["kernels"] = kernel_times(step)
                figures["kinds"] = by_kind(figures["kernels"])

    def race(self, timer: Timer, steps: dict[str, Step]) -> None:
        timings = timer.race(list(steps.values()), self.task.seconds)
        for contender, timing in zip(steps, timings, strict=True):
            with self.recording(contender) as figures:
                figures.update(time_us=timing.time_us, noise=timing.noise, graph=self.device.kind == "cuda")

    def uncaptured_us(self, step: Step, count: int = 8) -> float:
        self.wait()
        start = time.perf_counter()
        for _ in range(count):
            step()
        self.wait()
        return (time.perf_counter() - start) / count * 1e6


def main() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # makes the context while there is no task yet
    if not (text := sys.stdin.read()):
        return
    task = Task(**json.loads(text))
    with task.log.open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    if not task.use_store:
        os.environ["AUTOGEMM_CACHE_DIR"] = str(Path(task.folder) / "store")
    worker = Worker(task)
    worker.check_and_time() if task.phase == "timed" else worker.time_compile()
    sys.stdout.flush()
    os._exit(0)  # an orderly exit takes torch seconds


if __name__ == "__main__":
    main()
