"""The ways in which one call can come to be run. All give the reference's values, or the same refusal."""

import contextlib
import os
from unittest import mock

import torch
from random_calls import TOLERANCES, Caller

from autogemm import families
from autogemm.cache import lookup, store
from autogemm.cache.results import TORCH, Result, Trial
from autogemm.compiler.builder import Builder
from autogemm.errors import InputError
from autogemm.runtime.dispatch import Gemm
from autogemm.tuning import awaited, on_demand


def choose_without_timing(jobs, device, *_):
    """Stands in for the tuner. The first kernel that a fast family offers wins, at the size that was met."""
    fast = {name: f for name, f in families.select(device_kind=device.kind).items() if not f.builds_slowly}
    for problem in (job.problem for job in jobs):
        offers = ((f, candidate) for f in fast.values() for candidate in f.offers(problem, device))
        finalists = [Trial(TORCH, None, 1e6)]
        if offer := next(offers, None):
            with Builder(device) as builder:
                binary = builder.submit([offer[0].source(offer[1].kernel)])[0].result()
            finalists.insert(0, Trial(offer[1], binary.key, 1.0))
        searched = dict.fromkeys(fast, "quick")
        store.save(
            device.model, Result(problem, device.name, device.arch, tuple(finalists), searched=searched)
        )


@contextlib.contextmanager
def tuning_at_once(tuner=choose_without_timing):
    """Each call that is not tuned waits for `tuner`, as only a tensor function's first does."""
    with mock.patch.object(awaited, "_tune", tuner), mock.patch.object(on_demand, "_waits", lambda *_: True):
        yield


def tune_at_once(monkeypatch, tuner=choose_without_timing):
    monkeypatch.setattr(awaited, "_tune", tuner)
    monkeypatch.setattr(on_demand, "_waits", lambda *_: True)


def torch_has_won(_model, problem, along=None):
    result = Result(problem, "", "", (Trial(TORCH, None, 1.0),), searched={"any": "quick"})
    return lookup.Range(along or "m", 1, 2**31 - 1, result)


def eagerly(function, args, kwargs):
    return function(*args, **kwargs)


def captured(function, args, kwargs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        function(*args, **kwargs)
        graph.capture_begin()
        try:
            result = function(*args, **kwargs)
        finally:
            graph.capture_end()
        result.detach().fill_(77)
        graph.replay()
        torch.cuda.synchronize()
    return result


def compiled(**options):
    def run(function, args, kwargs):
        torch._dynamo.reset()
        return torch.compile(lambda: function(*args, **kwargs), **options)()

    return run


def routes(call, seed, device, backend):
    """Each with its name and its circumstances. The frozen one is first, so that it often has no result."""
    frozen = mock.patch.dict(os.environ, AUTOGEMM_MODE="frozen")
    torch_wins = mock.patch.object(lookup, "lookup", torch_has_won)
    yield "frozen", frozen, eagerly
    yield "eager", tuning_at_once(), eagerly
    yield "torch as the winner", torch_wins, eagerly
    if device == "cuda":
        yield "captured", tuning_at_once(), captured
        yield "captured with torch as the winner", torch_wins, captured
    # torch.compile leaves the graph to resize an `out`, and to raise.
    options = {"fullgraph": call.expected is not None and call.out is None, "dynamic": seed % 8 == 0}
    if backend == "autogemm":
        options["options"] = {"max_autotune_gemm_backends": "ATEN", "compile_threads": 1}
    yield "compiled", frozen if seed % 2 else torch_wins, compiled(backend=backend, **options)


def wrongness(call, result, out):
    if isinstance(result, Exception):
        return f"{type(result).__name__}: {' '.join(str(result).split())[:300]}"
    if (result.shape, result.dtype) != (call.expected.shape, call.dtype):
        return f"gave {result.dtype}{list(result.shape)}"
    allowed = max(TOLERANCES[call.dtype], call.least_tolerance) * (1 + call.expected.abs())
    for tensor in (result, result if out is None else out):
        if tensor.shape != result.shape or not ((tensor - call.expected).abs() <= allowed).all():
            return f"is off by up to {(result - call.expected).abs().max():.3g}"
    return None


def faults(seed, device, backend):
    """What is wrong with the call that `seed` gives, on each route."""
    call, found, refusals = Caller(seed, device).call(), [], set()
    for name, circumstances, run in routes(call, seed, device, backend):
        Gemm.forget_routes()
        args, kwargs = call.arguments()
        with (
            circumstances,
            torch.autocast(device, torch.bfloat16) if call.autocast else contextlib.nullcontext(),
        ):
            try:
                result = run(call.function, args, kwargs)
            except Exception as error:
                result = error
        if call.expected is not None:
            fault = wrongness(call, result, kwargs.get("out"))
        elif isinstance(result, InputError):
            refusals.add(str(result).partition("\n")[0])
            fault = f"refusals differ: {refusals}" if len(refusals) > 1 else None
        else:
            fault = wrongness(call, result, None) if isinstance(result, Exception) else "was not refused"
        if fault:
            found.append(f"seed {seed}, {name}: {call}: {fault}")
    return found
