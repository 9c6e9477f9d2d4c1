"""A start of vLLM's engine that serves nothing, and leaves the cache with all that a later start needs.

A model's config cannot tell that much. Which fusions a start tries depends on vLLM's graphs, and it races
against Inductor's code and vLLM's kernels.
"""

import argparse
import asyncio
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence

from autogemm import settings
from autogemm.compiler.processes import Child, python_module
from autogemm.errors import AutogemmError, InputError

_REFUSED, _UNTUNED = 2, 3  # the first is argparse's
_FIXED = {"AUTOGEMM_MODE": "tune", "AUTOGEMM_BUDGET": "", "VLLM_ENGINE_READY_TIMEOUT_S": "86400"}


def tune(arguments: Sequence[str], variables: Mapping[str, str]) -> None:
    """`arguments` are the model and the engine's options. vLLM's log goes to the standard error."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # A graph that came from these would run none of its races.
        caches = {name: f"{folder}/{name}" for name in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR")}
        effort = {"AUTOGEMM_EFFORT": settings.effort() or "quick"}  # where a start would be brief
        environment = {**os.environ, **effort, **variables, **_FIXED, **caches}
        child = Child(python_module(__name__, *arguments), stdout=2, env=environment)
        try:
            status = child.process.wait()
        finally:
            child.kill()
    if status == _REFUSED:
        raise InputError(
            "vLLM refused these arguments; give the model and the engine's options, not the server's"
        )
    if status == _UNTUNED:
        raise AutogemmError(
            "vLLM started, but some of its GEMMs are not tuned; AUTOGEMM_LOG_LEVEL=debug shows why"
        )
    if status:
        raise AutogemmError("vLLM did not start with autogemm; its log says why")


def main() -> None:
    sys.exit(0 if asyncio.run(_start(*sys.argv[1:])) else _UNTUNED)


async def _start(model: str, *options: str) -> bool:
    """As `vllm serve` starts it, whose default limits are not those of `LLM`."""
    from vllm import AsyncEngineArgs, AsyncLLMEngine
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm", usage=argparse.SUPPRESS))
    given = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", model, *options]))
    given.additional_config = {**given.additional_config, "autogemm": True}
    engine = AsyncLLMEngine.from_engine_args(given, usage_context=UsageContext.OPENAI_API_SERVER)
    try:
        return all(await engine.collective_rpc("autogemm_is_tuned"))
    finally:
        engine.shutdown()
