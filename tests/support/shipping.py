"""The steps of shipping a tuned cache, for the tests with a GPU and those without."""

import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

from autogemm.cache import store
from autogemm.compiler import nvcc

EXAMPLE = Path(__file__).parents[2] / "examples/run_kernel.cpp"

# Starts a program that must serve with neither a compiler nor a worker.
NO_PROCESSES = """
import sys, torch, autogemm
def forbid(event, args):
    if event == "subprocess.Popen":
        assert not any(word in str(args[1]) for word in ("nvcc", "autogemm")), f"serving started {args[1]}"
sys.addaudithook(forbid)
"""


def crown(model, problem, family):
    """Makes a family's best win by far, so that a test does not depend on who is fastest."""
    result = store.load(model, problem)
    ours = [trial for trial in result.finalists if trial.family == family]
    assert ours, f"no {family} kernel was timed: {[t.failure for t in result.trials if t.failure][:3]}"
    torch = replace(result.baseline, time_us=3 * ours[0].time_us)
    store.save(model, replace(result, finalists=(ours[0], torch)))
    return ours[0]


def serving_settings(cache, mode, nowhere):
    hidden = dict.fromkeys(("AUTOGEMM_NVCC", "AUTOGEMM_CUTLASS_DIR", "CUDA_HOME", "PATH"), nowhere)
    return {"AUTOGEMM_CACHE_DIR": cache, "AUTOGEMM_MODE": mode, "AUTOGEMM_LOG_LEVEL": "info", **hidden}


def run_example(bundle, folder, *more_flags):
    """Builds the C++ example against an unpacked bundle, and runs it."""
    with zipfile.ZipFile(bundle) as archive:
        archive.extractall(folder)
    compiler, program = nvcc.find(), folder / "run_kernel"
    flags = ["-O2", "-std=c++17", "-ldl", *map(str, more_flags)]
    subprocess.run(compiler.command(EXAMPLE, program, flags, [folder / "include"]), check=True)
    return subprocess.run([program, folder], capture_output=True, text=True, timeout=60)
