"""A worker's start: it loads the model, runs it once to size the KV cache, and then warms up and captures."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from autogemm import patching, settings
from autogemm.imports import when_imported
from autogemm.inductor import tuning
from autogemm.integrations.vllm import foresight
from autogemm.runtime import serving
from autogemm.tuning.beside import link

_USUALLY_CAPTURED = 512  # for an engine that captures nothing
_RELEASE_SECONDS = 2


def begin(config: Any, is_invariant: bool) -> None:
    """For each model that loads, a draft model too."""
    captured = max(config.compilation_config.cudagraph_capture_sizes or [_USUALLY_CAPTURED])
    serving.server = serving.Server(
        min(captured, config.scheduler_config.max_num_batched_tokens), is_invariant
    )
    if is_invariant:  # for the whole process, as vLLM's own mode is
        os.environ["AUTOGEMM_BATCH_INVARIANT"] = settings.batch_invariant() or "1"
    tuning.expect()
    _watch_workers()


def end() -> None:
    link.close_all()
    if serving.server:
        serving.server.is_starting = False


@functools.cache
def _watch_workers() -> None:
    when_imported("vllm.v1.worker.gpu_worker", _wrap_worker)


def _wrap_worker(module: ModuleType) -> None:
    worker, measure = module.Worker, module.Worker.determine_available_memory

    @functools.wraps(measure)
    def determine_available_memory(self: Any, *args: Any, **kwargs: Any) -> Any:
        runner, run = self.model_runner, self.model_runner.profile_run

        def profile_run(*args: Any, **kwargs: Any) -> None:
            with foresight.tuning_ahead(runner.get_model(), self.vllm_config):
                run(*args, **kwargs)
            _release_memory()

        with (
            patching.attribute(runner, "profile_run", profile_run),
            _starting_cublas_first(runner),
            patching.attribute(serving.server, "is_measuring", True),
        ):
            return measure(self, *args, **kwargs)

    worker.determine_available_memory = determine_available_memory
    worker.compile_or_warm_up_model = _followed(worker.compile_or_warm_up_model, end)
    worker.autogemm_is_tuned = lambda _: bool(serving.server and serving.server.is_tuned)


def _followed(theirs: Callable[..., Any], ours: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def both(*args: Any, **kwargs: Any) -> Any:
        result = theirs(*args, **kwargs)
        ours()
        return result

    return both


def _starting_cublas_first(runner: Any) -> contextlib.AbstractContextManager[None]:
    """vLLM 0.26's first runner sets aside for each graph as much as its second capture took.

    If ours ran all GEMMs of the first, that would be cuBLAS's workspace for the stream, fifty times over.
    """
    if not (theirs := getattr(runner, "_warmup_and_capture", None)):
        return contextlib.nullcontext()

    def capture(*args: Any, **kwargs: Any) -> Any:
        torch.cuda.current_blas_handle()
        return theirs(*args, **kwargs)

    return patching.attribute(runner, "_warmup_and_capture", capture)


def _release_memory() -> None:
    """vLLM is about to count all that the card holds against the KV cache, the tuner's worker included."""
    free, deadline = torch.cuda.mem_get_info()[0], time.monotonic() + _RELEASE_SECONDS
    if link.close_all():
        while torch.cuda.mem_get_info()[0] <= free and time.monotonic() < deadline:
            time.sleep(0.05)
